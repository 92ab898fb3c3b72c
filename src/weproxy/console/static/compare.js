// One query's time against its precision, under each plan.
import { Scatter } from "./chart.js";
import { Code, count, duration, headings, html, number, percent, Rows, Table } from "./parts.js";

const KINDS = ["exact", "ivfadc", "pq", "bits", "lsh"];
const TIMES = [0.1, 1, 10, 100, 1e3, 1e4, 1e5].flatMap((power) => [power, 2 * power, 5 * power]);
const MISSES = [0, 1, 5, 10, 20, 30, 50, 75, 100];
const colourOf = (kind) => (KINDS.includes(kind) ? `var(--series-${KINDS.indexOf(kind)})` : "var(--faint)");

export function Comparison({ request: { reply, isBusy }, kinds }) {
  if (isBusy) return html`<p class="note" role="status">Running it under each plan…</p>`;
  if (!reply || reply.error) {
    return html`<p class="note">
      Compare runs the query exactly and with each index. It shows the time of each, and which rows it loses.
    </p>`;
  }
  const { trials, rows, columns, skipped, unsteady, why_unmeasurable } = reply;
  const remarks = [
    why_unmeasurable
      ? `Precision is not measured, because ${why_unmeasurable}.`
      : `Precision is the share of the ${count(rows, "exact row")} that a plan returned.`,
    unsteady.length > 0 && `These columns change from run to run, so they are not compared: ${unsteady.join(", ")}.`,
    "Times are medians of up to seven runs.",
  ];
  const names = headings("plan", "#time", "#speed", "#precision");
  const lacksIndexes = !kinds.length && trials[0].name === "exact";
  return html`<section class="card stack" aria-label="Comparison">
    <div class="pair">
      ${!why_unmeasurable && html`<${Chart} trials=${trials} />`}
      <${Table} label="Plans" columns=${names} rows=${trials.map(rowOf)} folds />
    </div>
    <p class="note" role="status">${remarks.filter(Boolean).join(" ")}</p>
    ${skipped.length > 0 && html`<ul class="plain warn">${skipped.map((line) => html`<li>Not run: ${line}</li>`)}</ul>`}
    ${
      lacksIndexes &&
      html`<p class="note">This role sees no index to compare with. <code>weproxy index SPACE</code> builds one.</p>`
    }
    <div>${trials.map((trial) => html`<${Details} ...${{ trial, columns, rows }} />`)}</div>
  </section>`;
}

const isNamedAfter = (name, kind) => name.split(",")[0] === kind;

const rowOf = ({ name, kind, served_by, reasons, seconds, speedup, precision }) => [
  html`<span class="plan"><span class="swatch" style=${{ background: colourOf(kind) }} />${name}</span>
    ${!isNamedAfter(name, kind) && html`<p class="note">${served_by}</p>`}
    ${reasons.map((reason) => html`<p class="warn">${reason}</p>`)}`,
  duration(seconds),
  speedup === null ? "–" : `${speedup.toFixed(speedup < 1 ? 2 : 1)}×`,
  precision === null ? "–" : percent(precision),
];

function Details({ trial: { name, sql, lost, lost_rows }, columns, rows }) {
  const loss = html`<span class="warn">the ${number(lost)} of ${count(rows, "row")} that it lost</span>`;
  return html`<details class="trial">
    <summary>${name}: its SQL${lost > 0 && html`, and ${loss}`}</summary>
    <${Code} text=${sql} label="The SQL of ${name}" />
    ${lost > lost_rows.length && html`<p class="note">The first ${lost_rows.length} of them:</p>`}
    ${lost > 0 && html`<${Rows} label="Rows lost by ${name}" columns=${columns} rows=${lost_rows} />`}
  </details>`;
}

function Chart({ trials }) {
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
  return html`<${Scatter} points=${points} options=${options} label="Time against precision" />`;
}
