// The advisor's report on a text column.
import { useRequest } from "./api.js";
import { Code, count, Field, headings, html, number, percent, Problem, submitting, Table } from "./parts.js";

export function Advisor({ tables }) {
  const { start, cancel, clear, reply, error, isBusy } = useRequest("advise");
  const columns = tables.flatMap((table) =>
    table.columns.filter(({ is_text }) => is_text).map(({ sql }) => `${table.sql}.${sql}`),
  );
  return html`<section class="card stack" aria-label="Advisor">
    <form class="fields" onSubmit=${submitting(start)}>
      <${Field} label="How well do the vectors know this column?">
        <select name="column" required onChange=${clear}>
          ${columns.map((name) => html`<option key=${name} value=${name}>${name}</option>`)}
        </select>
      <//>
      <button class="primary" disabled=${!columns.length}>Advise</button>
      ${isBusy && html`<button type="button" onClick=${cancel}>Cancel</button>`}
      <span class="note" role="status">${isBusy && "Examining…"}</span>
    </form>
    <${Problem} error=${error} />
    ${reply && html`<${Report} ...${reply} />`}
  </section>`;
}

function Report({ advice, sections, rule }) {
  const steps = Object.keys(advice.spaces[0]?.steps ?? {});
  const row = (space) => [
    space.name,
    ...steps.map((step) => number(space.steps[step])),
    percent(space.coverage),
    space.fit.toFixed(2),
  ];
  const line = (text) => html`<li class=${text.startsWith(" ") ? "nested note" : undefined}>${text.trim()}</li>`;
  const section = ([title, lines]) => html`<div><h3>${title}</h3><ul class="plain">${lines.map(line)}</ul></div>`;
  const columns = headings("space", ...steps.map((step) => `#${step}`), "#coverage", "#fit");
  const rows = advice.spaces.map(row);
  const source = (advice.is_sampled ? "a sample of about " : "") + count(advice.rows, "row");
  return html`<div class="pair">
    <div class="stack">
      <div>
        <h3>${advice.column}: ${count(advice.values, "distinct value")} in ${source}</h3>
        ${rows.length > 0 && html`<${Table} label="Coverage" columns=${columns} rows=${rows} />`}
      </div>
      ${Object.entries(sections).map(section)}
    </div>
    <div>
      <h3>The proposed rule${advice.context && `, to replace the rule of the context ${advice.context}`}</h3>
      <${Code} text=${rule} isSql=${false} label="The proposed rule" />
    </div>
  </div>`;
}
