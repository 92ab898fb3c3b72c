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
  const shortened = (cell) => (cell?.length > LONGEST_CELL ? html`<${LongCell} key=${cell} text=${cell} />` : cell);
  const outcome = `${columns.length ? amount : reply.status} in ${duration(reply.seconds)}`;
  const table = () => html`<${Table} label="Rows" columns=${columns} rows=${rows.map((row) => row.map(shortened))} />`;
  return html`<section class="card flush" aria-label="Result" aria-busy=${!!isBusy}>
    <div class="bar">
      <div class="switch">
        <button aria-pressed=${!showsPlan} onClick=${() => setShowsPlan(false)}>Rows</button>
        <button aria-pressed=${showsPlan} onClick=${() => setShowsPlan(true)}>Plan</button>
      </div>
      <span class="note" role="status">${isBusy ? "Running…" : outcome}</span>
      <span class="gap" />
      ${columns.length > 0 && html`<button class="quiet" onClick=${() => download(reply)}>Download CSV</button>`}
    </div>
    ${notices}
    ${showsPlan ? html`<${Plan} fields=${fields} />` : columns.length > 0 && table()}
  </section>`;
}

function LongCell({ text }) {
  const [isWhole, setIsWhole] = useState(false);
  return html`${isWhole ? text : `${text.slice(0, LONGEST_CELL)}…`}
    <button class="quiet" onClick=${() => setIsWhole(!isWhole)}>${isWhole ? "Less" : "More"}</button>`;
}

/** A spreadsheet would run text that starts like a formula, unless an apostrophe comes first. */
function download({ columns, rows }) {
  const asText = (cell) => cell?.replace(/^(?=\s*[=+\-@]|[\t\r])/, "'");
  const lines = [
    columns.map(({ name }) => asText(name)),
    ...rows.map((row) => row.map((cell, at) => (columns[at].is_number ? cell : asText(cell)))),
  ];
  const href = URL.createObjectURL(new Blob(["\ufeff", csvFormatRows(lines), "\n"], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "weproxy.csv" }).click();
  URL.revokeObjectURL(href);
}

function Plan({ fields }) {
  const { start, reply, error } = useRequest("explain");
  useEffect(() => void start({ sql: fields.sql, settings: fields.settings }), [fields]);
  if (error) return html`<div class="inset"><${Problem} error=${error} /></div>`;
  if (!reply) return html`<p class="inset note">Planning…</p>`;
  const calls = callsOf(reply.weproxy);
  const listing = (label, text, isSql) => html`<div><h3>${label}</h3><${Code} ...${{ label, text, isSql }} /></div>`;
  return html`<div class="inset stack">
    ${!calls.length && html`<p class="note">weproxy passes this statement through untouched.</p>`}
    ${calls.map(Call)}
    ${reply.bound && listing("Bound SQL", reply.bound, true)}
    ${listing("Postgres's plan", reply.postgres, false)}
  </div>`;
}

function Call({ name, verdict, ways }) {
  const columns = headings("outcome", "plan", "estimate or reason");
  return html`<div>
    <h3><code>${name}</code> <span class=${verdict.startsWith("accelerated") ? "good" : "note"}>${verdict}</span></h3>
    ${ways.length > 0 && html`<${Table} label="The plans for ${name}" columns=${columns} rows=${ways} />`}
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
    const shown =
      outcome === "chosen"
        ? html`<strong class="good">chosen</strong>`
        : outcome.replaceAll("_", " ").replace(" by", ":");
    const indented = html`<span class=${indent.length > 2 ? "nested" : undefined}>${shown}</span>`;
    calls.at(-1).ways.push([indented, plan, details.join(": ")]);
  }
  return calls;
}
