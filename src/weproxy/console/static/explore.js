// Maps of words in two contexts, and the advisor.
import { useRequest } from "./api.js";
import { Scatter } from "./chart.js";
import { arrow, useEffect, useState } from "./libraries/bundle.js";
import { Code, count, Field, headings, html, percent, Problem, submitting, Table } from "./parts.js";

const [WORD, ANALOGY] = [["apple"], ["man", "king", "woman"]];

export const Explore = ({ catalog }) =>
  html`<div class="stack"><${Maps} contexts=${catalog.contexts} /><${Advisor} tables=${catalog.tables} /></div>`;

function Maps({ contexts }) {
  const [words, setWords] = useState(WORD);
  const isAnalogy = words.length > 1;
  const names = contexts.filter(({ has_values }) => has_values).map(({ name }) => name);
  const firsts = ["brands", "fruit"].every((name) => names.includes(name))
    ? ["brands", "fruit"]
    : [names[0], names[1] ?? names[0]];
  const input = (label, at) =>
    html`<${Field} key=${label} label=${label}><input name=${label} defaultValue=${words[at]} required /><//>`;
  return html`<section class="card stack" aria-label="Map">
    <form class="fields" onSubmit=${submitting((fields) => setWords(Object.values(fields)))}>
      <div class="switch">
        <button type="button" aria-pressed=${!isAnalogy} onClick=${() => setWords(WORD)}>Neighbours</button>
        <button type="button" aria-pressed=${isAnalogy} onClick=${() => setWords(ANALOGY)}>Analogy</button>
      </div>
      ${(isAnalogy ? ["This", "is to this", "as this is to…"] : ["Word"]).map(input)}
      <button class="primary">Draw</button>
    </form>
    ${
      names.length
        ? html`<div class="pair">${firsts.map((first) => html`<${WordMap} ...${{ words, names, first }} />`)}</div>`
        : html`<p class="note">
            There is nothing to draw yet. <code>weproxy load FILE --space NAME</code> adds word vectors, and a rule with
            a model adds the values of its columns.
          </p>`
    }
  </section>`;
}

function WordMap({ words, names, first }) {
  const [context, setContext] = useState(first);
  const { start, reply, error, isBusy } = useRequest("map");
  useEffect(() => void start({ words, context }), [words, context]);
  const points = (reply?.points ?? []).map(({ word, x, y, similarity }, at) => {
    const isAnswer = at === 3 && reply.points[2].similarity === null;
    const colour = similarity === null ? "var(--accent)" : isAnswer ? "var(--good)" : "var(--faint)";
    return { x, y, label: word, colour, isStrong: similarity === null || isAnswer };
  });
  const steps = points[3]?.isStrong ? [points.slice(0, 2), points.slice(2, 4)] : [];
  const ends = { x1: ([{ x }]) => x, y1: ([{ y }]) => y, x2: ([, { x }]) => x, y2: ([, { y }]) => y };
  const marks = [arrow(steps, { ...ends, inset: 8, stroke: "var(--faint)" })];
  const options = { height: 340, margin: 28, x: { axis: null }, y: { axis: null } };
  return html`<figure aria-busy=${!!isBusy}>
    <${Field} label="Context">
      <select value=${context} onChange=${({ target }) => setContext(target.value)}>
        ${names.map((name) => html`<option>${name}</option>`)}
      </select>
    <//>
    <${Problem} error=${error} />
    ${reply && html`<${Scatter} ...${{ points, options, marks }} label="Words in the context ${context}" />`}
    <figcaption class="note">${reply?.note}</figcaption>
  </figure>`;
}

function Advisor({ tables }) {
  const { start, cancel, reply, error, isBusy } = useRequest("advise");
  const columns = tables.flatMap((table) =>
    table.columns.filter(({ is_text }) => is_text).map(({ sql }) => `${table.sql}.${sql}`),
  );
  return html`<section class="card stack" aria-label="Advisor">
    <form class="fields" onSubmit=${submitting(start)}>
      <${Field} label="How well do the vectors know this column?">
        <select name="column" required>${columns.map((name) => html`<option value=${name}>${name}</option>`)}</select>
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
    ...steps.map((step) => space.steps[step].toLocaleString("en")),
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
        <h3>${count(advice.values, "distinct value")} in ${source}</h3>
        ${rows.length > 0 && html`<${Table} label="Coverage" columns=${columns} rows=${rows} />`}
      </div>
      ${Object.entries(sections).map(section)}
    </div>
    <div>
      <h3>The proposed rule${advice.context && `, in place of that of the context ${advice.context}`}</h3>
      <${Code} text=${rule} isSql=${false} label="The proposed rule" />
    </div>
  </div>`;
}
