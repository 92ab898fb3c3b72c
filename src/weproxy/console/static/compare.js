// One query's time against its precision, under each plan.
import { Scatter } from "./chart.js";
import { count, duration, headings, html, percent, Table } from "./parts.js";

const KINDS = ["exact", "ivfadc", "pq", "bits", "lsh"];
const colourOf = (kind) => (KINDS.includes(kind) ? `var(--series-${KINDS.indexOf(kind)})` : "var(--faint)");

export function Comparison({ request: { reply, isBusy }, kinds }) {
  if (isBusy) return html`<p class="note" role="status">Running it under each plan…</p>`;
  const lacksIndexes = !kinds.length && html`<p class="note">There is no index yet. <code>weproxy index SPACE</code> builds one.</p>`;
  if (!reply || reply.error) {
    return html`<p class="note">Compare runs the query exactly and with each index, and plots the time against the precision.</p>${lacksIndexes}`;
  }
  const { trials, rows, skipped } = reply;
  const points = trials.map(({ name, kind, seconds, precision }) => ({ x: 1000 * seconds, y: 100 * precision, label: name, colour: colourOf(kind) }));
  const [times, lowest] = [points.map(({ x }) => x), Math.min(...points.map(({ y }) => y))];
  const options = {
    height: 320,
    marginTop: 40,
    marginBottom: 42,
    inset: 12,
    grid: true,
    x: { type: "log", label: "time (ms)", domain: [Math.min(...times) / 1.5, Math.max(...times) * 1.5], tickFormat: "~f", ticks: 8 },
    y: { label: "precision (%)", domain: [Math.max(0, Math.min(lowest - 5, 90)), 100] },
  };
  const row = ({ name, kind, seconds, precision, sql }) => [
    html`<span title=${sql}><span class="swatch" style=${{ background: colourOf(kind) }} />${name}</span>`,
    kind,
    duration(seconds),
    `${(trials[0].seconds / seconds).toFixed(trials[0].seconds < seconds ? 2 : 1)}×`,
    percent(precision),
  ];
  return html`<section class="card stack" aria-label="Comparison">
    <div class="pair">
      <${Scatter} points=${points} options=${options} label="Time against precision" />
      <${Table} label="Plans" columns=${headings("plan", "searched by", "#time", "#speed", "#precision")} rows=${trials.map(row)} />
    </div>
    <p class="note" role="status">
      Precision is the share of the ${count(rows, "exact row")} that a plan gave too. Times are medians of up to seven runs.
      ${skipped.length > 0 && ` These do not apply to this query: ${skipped.join("; ")}.`}
    </p>
    ${lacksIndexes}
  </section>`;
}
