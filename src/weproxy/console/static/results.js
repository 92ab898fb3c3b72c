// What became of a run: its earlier statements, and the last one's rows.
import { download } from "./csv.js";
import { useState } from "./libraries/bundle.js";
import { count, duration, html, number, Rows } from "./parts.js";
import { Plan } from "./plan.js";

/** Also after an error, as earlier statements may have been committed. */
export function Progress({ reply: { earlier, notices }, mayWrite }) {
  const line = ({ line, status, is_committed }) =>
    html`<li>Line ${line}: <code>${status}</code>${is_committed && mayWrite && ", committed"}</li>`;
  if (!earlier.length && !notices.length) return null;
  return html`<ul class="card plain log" aria-label="Messages" tabindex="0">
    ${earlier.map(line)} ${notices.map((notice) => html`<li class="note">${notice}</li>`)}
  </ul>`;
}

export function Results({ request: { reply, isBusy } }) {
  const [showsPlan, setShowsPlan] = useState(false);
  if (!reply || reply.error) return isBusy && html`<p class="note" role="status">Running…</p>`;
  const { columns, rows, plan, is_cut } = reply;
  const outcome = `${columns.length ? amount(reply) : reply.status} in ${duration(reply.seconds)}`;
  const saving = is_cut ? `Download the first ${count(rows.length, "row")} as CSV` : "Download CSV";
  const hasTable = columns.length > 0 && !(is_cut && !rows.length);
  return html`<section class="card flush" aria-label="Result" aria-busy=${!!isBusy}>
    <div class="bar">
      <div class="switch">
        <button aria-pressed=${!showsPlan} onClick=${() => setShowsPlan(false)}>Rows</button>
        <button aria-pressed=${showsPlan} onClick=${() => setShowsPlan(true)}>Plan</button>
      </div>
      <span class="note" role="status">${isBusy ? "Running…" : outcome}</span>
      <span class="gap" />
      ${hasTable && html`<button class="quiet" onClick=${() => download(reply)}>${saving}</button>`}
    </div>
    ${
      plan?.served_by &&
      html`<p class="inset served">
        Served by <strong>${plan.served_by}</strong>. <a href="#compare">Does it lose rows?</a>
      </p>`
    }
    ${showsPlan ? html`<${Plan} plan=${plan} />` : hasTable && html`<${Rows} label="Rows" ...${{ columns, rows }} />`}
  </section>`;
}

function amount({ rows, row_count, is_cut, was_stopped }) {
  const all = was_stopped ? `at least ${count(row_count, "row")}` : count(row_count, "row");
  if (!is_cut) return all;
  if (!rows.length) return `The first row is over 8 MB, too large to show; ${all}`;
  return `The first ${number(rows.length)} of ${all}`;
}
