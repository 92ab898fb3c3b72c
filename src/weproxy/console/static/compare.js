// One query's time against its precision, under each plan.
import { Scatter } from "./chart.js";
import { count, duration, headings, html, percent, Table } from "./parts.js";

const KINDS = ["exact", "ivfadc", "pq", "bits", "lsh"];
const TIMES = [0.1, 1, 10, 100, 1e3, 1e4, 1e5].flatMap((power) => [power, 2 * power, 5 * power]);
const MISSES = [0, 1, 5, 10, 20, 30, 50, 75, 100];
const colourOf = (kind) => (KINDS.includes(kind) ? `var(--series-${KINDS.indexOf(kind)})` : "var(--faint)");

export function Comparison({ request: { reply, isBusy }, kinds }) {
  if (isBusy) return html`<p class="note" role="status">Running it under each plan…</p>`;
  const lacksIndexes =
    !kinds.length && html`<p class="note">There is no index yet. <code>weproxy index SPACE</code> builds one.</p>`;
  if (!reply || reply.error) {
    const purpose = "Compare runs the query exactly and with each index, and plots the time against the precision.";
    return html`<p class="note">${purpose}</p>${lacksIndexes}`;
  }
  const { trials, rows, skipped } = reply;
  // The scale stretches the last few percent, where most plans lie.
  const points = trials.map(({ name, kind, seconds, precision }) => ({
    x: 1000 * seconds,
    y: 100 - 100 * precision,
    label: name,
    colour: colourOf(kind),
  }));
  const times = points.map(({ x }) => x);
  const [fastest, slowest, mostMissed] = [
    Math.min(...times) / 1.5,
    Math.max(...times) * 1.5,
    Math.max(5, ...points.map(({ y }) => y)),
  ];
  const options = {
    height: 320,
    marginTop: 40,
    marginBottom: 42,
    inset: 12,
    grid: true,
    x: {
      type: "log",
      label: "time (ms)",
      domain: [fastest, slowest],
      tickFormat: "~f",
      ticks: TIMES.filter((time) => fastest <= time && time <= slowest),
    },
    y: {
      type: "sqrt",
      label: "↑ precision (%)",
      labelArrow: false,
      domain: [mostMissed, 0],
      tickFormat: (missed) => 100 - missed,
      ticks: MISSES.filter((missed) => missed <= mostMissed),
    },
  };
  const row = ({ name, kind, seconds, precision, sql }) => [
    html`<span class="plan" title=${sql}><span class="swatch" style=${{ background: colourOf(kind) }} />${name}</span>
      ${!name.startsWith(kind) && html` <span class="note">${kind}</span>`}`,
    duration(seconds),
    `${(trials[0].seconds / seconds).toFixed(trials[0].seconds < seconds ? 2 : 1)}×`,
    percent(precision),
  ];
  return html`<section class="card stack" aria-label="Comparison">
    <div class="pair">
      <${Scatter} points=${points} options=${options} label="Time against precision" />
      <${Table} label="Plans" columns=${headings("plan", "#time", "#speed", "#precision")} rows=${trials.map(row)} />
    </div>
    <p class="note" role="status">
      Precision is the share of the ${count(rows, "exact row")} that a plan gave too. Times are medians of up to seven
      runs. ${skipped.length > 0 && ` These do not apply to this query: ${skipped.join("; ")}.`}
    </p>
    ${lacksIndexes}
  </section>`;
}
