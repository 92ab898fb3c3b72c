// A statement's rows, and its plan.
import { useRequest } from "./api.js";
import { csvFormatRows, useEffect, useState } from "./libraries/bundle.js";
import { Code, count, duration, headings, html, Problem, Table } from "./parts.js";

const LONGEST_CELL = 300;

export function Results({ request: { reply, fields, isBusy } }) {
  const [showsPlan, setShowsPlan] = useState(false);
  const notices = reply?.notices.map((line) => html`<p class="note notice">${line}</p>`);
  if (!reply || reply.error) {
    return isBusy ? html`<p class="note" role="status">Running…</p>` : notices;
  }
  const { columns, rows } = reply;
  const amount = `${reply.is_cut ? "The first " : ""}${count(rows.length, "row")}`;
  const shortened = (cell) => (cell?.length > LONGEST_CELL ? `${cell.slice(0, LONGEST_CELL)}…` : cell);
  return html`<section class="card flush" aria-label="Result" aria-busy=${!!isBusy}>
    <div class="bar">
      <div class="switch">
        <button aria-pressed=${!showsPlan} onClick=${() => setShowsPlan(false)}>Rows</button>
        <button aria-pressed=${showsPlan} onClick=${() => setShowsPlan(true)}>Plan</button>
      </div>
      <span class="note" role="status">${isBusy ? "Running…" : `${columns.length ? amount : reply.status} in ${duration(reply.seconds)}`}</span>
      <span class="gap" />
      ${columns.length > 0 && html`<button class="quiet" onClick=${() => download(reply)}>Download CSV</button>`}
    </div>
    ${notices}
    ${showsPlan
      ? html`<${Plan} fields=${fields} />`
      : columns.length > 0 && html`<${Table} label="Rows" columns=${columns} rows=${rows.map((row) => row.map(shortened))} />`}
  </section>`;
}

/** A spreadsheet would run text that starts like a formula, unless an apostrophe comes first. */
function download({ columns, rows }) {
  const asText = (cell) => cell?.replace(/^(?=\s*[=+\-@]|[\t\r])/, "'");
  const lines = [columns.map(({ name }) => asText(name)), ...rows.map((row) => row.map((cell, at) => (columns[at].is_number ? cell : asText(cell))))];
  const href = URL.createObjectURL(new Blob(["\ufeff", csvFormatRows(lines), "\n"], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "weproxy.csv" }).click();
  URL.revokeObjectURL(href);
}

function Plan({ fields }) {
  const { start, reply, error, isBusy } = useRequest("explain");
  useEffect(() => void start({ sql: fields.sql, settings: fields.settings }), [fields]);
  if (error || !reply) return html`<div class="inset"><${Problem} error=${error} />${isBusy && html`<p class="note">Planning…</p>`}</div>`;
  const calls = callsOf(reply.weproxy);
  return html`<div class="inset stack">
    ${!calls.length && html`<p class="note">weproxy passes this statement through untouched.</p>`}
    ${calls.map(
      ({ name, verdict, ways }) =>
        html`<div>
          <h3><code>${name}</code> <span class=${verdict.startsWith("accelerated") ? "good" : "note"}>${verdict}</span></h3>
          ${ways.length > 0 && html`<${Table} label="The plans for ${name}" columns=${headings("outcome", "plan", "estimate or reason")} rows=${ways} />`}
        </div>`,
    )}
    ${reply.bound && html`<div><h3>Bound SQL, which also runs without the proxy</h3><${Code} text=${reply.bound} label="Bound SQL" /></div>`}
    <div><h3>Postgres's plan</h3><${Code} text=${reply.postgres} isSql=${false} label="Postgres's plan" /></div>
  </div>`;
}

/** EXPLAIN has a line for each call, and indented ones for the plans that it weighed. */
function callsOf(lines) {
  const calls = [];
  for (const line of lines) {
    const [, name, indent, rest] = line.match(/^(.*?): ( *)(.*)$/s);
    if (!indent) {
      calls.push({ name, verdict: rest, ways: [] });
      continue;
    }
    const [outcome, plan, ...details] = rest.split(": ");
    const shown = outcome === "chosen" ? html`<strong class="good">chosen</strong>` : outcome.replaceAll("_", " ").replace(" by", ":");
    calls.at(-1).ways.push([html`<span class=${indent.length > 2 ? "nested" : undefined}>${shown}</span>`, plan, details.join(": ")]);
  }
  return calls;
}
