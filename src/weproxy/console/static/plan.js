// The plan of a statement that has run.
import { Code, headings, html, Table } from "./parts.js";

export function Plan({ plan }) {
  if (!plan) return html`<p class="inset note">This statement ran no query, so it has no plan.</p>`;
  const { calls, bound, postgres, error } = plan;
  const listing = (label, text, isSql) => html`<div><h3>${label}</h3><${Code} ...${{ label, text, isSql }} /></div>`;
  return html`<div class="inset stack">
    ${error && html`<p class="note">The plan could not be read: ${error.message}</p>`}
    ${!calls.length && !error && html`<p class="note">weproxy found no search to accelerate in this statement.</p>`}
    ${calls.map(Call)} ${bound && listing("The rewritten SQL", bound, true)}
    ${postgres && listing("Postgres's plan", postgres, false)}
  </div>`;
}

function Call({ name, verdict, notes }) {
  const columns = headings("outcome", "plan", "estimate or reason");
  return html`<div>
    <h3><code>${name}</code> <span class=${verdict.startsWith("accelerated") ? "good" : "note"}>${verdict}</span></h3>
    ${notes.length > 0 && html`<${Table} label="The plans for ${name}" columns=${columns} rows=${notes.map(rowOf)} folds />`}
  </div>`;
}

function rowOf(note) {
  const [outcome, plan = "", ...details] = note.trim().split(": ");
  const shown =
    outcome === "chosen"
      ? html`<strong class="good">chosen</strong>`
      : outcome.replaceAll("_", " ").replace(" by", ":");
  return [html`<span class=${note.startsWith(" ") ? "nested" : undefined}>${shown}</span>`, plan, details.join(": ")];
}
