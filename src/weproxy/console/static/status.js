// Spaces, stored values, indexes, columns that could be attached, and the statements seen.
import { useRequest } from "./api.js";
import { useEffect, useState } from "./libraries/bundle.js";
import { count, duration, headings, html, number, percent, Problem, Table } from "./parts.js";
import { Ago, bad, indexState, isInProgress, mirrorState, storeState, warn } from "./readiness.js";

const LEAST_PAUSE = 2000; // ms
const REST = 5; // times as long as a reading took, before the next: it counts the rows of every space

const note = (text) => html`<span class="note">${text}</span>`;
const code = (text) => html`<code>${text}</code>`;

export function Status() {
  const { start, error, isBusy } = useRequest("status");
  const [report, setReport] = useState();

  async function refresh() {
    const asked = Date.now();
    const { reply } = await start();
    if (!reply) return;
    const totals = Object.fromEntries(reply.stats.map(({ name, value }) => [name, value]));
    setReport({ ...reply, totals, readAt: Date.now(), took: Date.now() - asked });
  }

  useEffect(() => void refresh(), []);
  useEffect(() => {
    if (!report || !isInProgress(report)) return;
    const timer = setTimeout(refresh, Math.max(LEAST_PAUSE, REST * report.took));
    return () => clearTimeout(timer);
  }, [report]);

  return html`<div class="stack">
    <div class="fields">
      ${report && html`<span class="note">${summary(report.totals)} Read <${Ago} time=${report.readAt} />.</span>`}
      <span class="gap" />
      <span class="note" role="status">${isBusy && "Loading…"}</span>
      <button onClick=${refresh}>Refresh</button>
    </div>
    <${Problem} error=${error} />
    ${report && [Spaces, Attachable, Stores, Indexes, Statements, Shadow].map((Part) => html`<${Part} ...${report} />`)}
  </div>`;
}

const summary = ({ clients = 0, workers = 0, statements = 0, accelerated_statements = 0 }) =>
  `${count(clients, "client")} on ${count(workers, "worker")}. ` +
  `${count(statements, "statement")} with searches so far, ${number(accelerated_statements)} accelerated.`;

function Spaces({ spaces, mirrors, problems, readAt }) {
  const state = (name) => mirrorState(ofSpace(mirrors, name), readAt);
  const row = ({ name, rows, dimensions, size, is_tracked, why_unreadable }) => [
    name,
    rows === null ? "" : number(rows),
    dimensions ?? "",
    size,
    why_unreadable ? warn(why_unreadable) : is_tracked ? state(name) : bad("its changes are not tracked"),
  ];
  const mirrored = [...new Set(mirrors.map(({ space }) => space))].filter((name) => !name.startsWith("context:"));
  return html`<${Listing}
    title="Spaces"
    columns=${headings("space", "#rows", "#dimensions", "#size", "mirror")}
    rows=${problems.spaces ? mirrored.map((name) => [name, "", "", "", state(name)]) : spaces.map(row)}
    problem=${problems.spaces ?? problems.mirrors}
    none="None."
  />`;
}

function Attachable({ attachable, problems }) {
  const row = ({ column, rows, obstacle, command, findings }) => [
    column,
    number(rows),
    obstacle ? warn(`It cannot be attached: ${obstacle}.`) : code(command),
    findings.join("\n"),
  ];
  return html`<${Listing}
    title="Columns that could be attached"
    columns=${headings("column", "#estimated rows", "command", "once attached")}
    rows=${attachable.map(row)}
    problem=${problems.attachable}
    none="None among the vector columns that this role owns."
  />`;
}

function Stores({ stores, mirrors, problems, readAt }) {
  const row = (store) => [
    store.context,
    store.columns.join(", ") || note("none"),
    store.model ? html`<span title=${store.revision}>${store.model}</span>` : note("word vectors"),
    storeState(store),
    store.counts?.[0] ? mirrorState(ofSpace(mirrors, `context:${store.context}`), readAt) : "",
  ];
  return html`<${Listing}
    title="Embedded columns"
    columns=${headings("context", "columns", "model", "state", "mirror")}
    rows=${stores.map(row)}
    problem=${problems.stores}
    none="None. A context with a model embeds the values of its columns."
  />`;
}

function Indexes({ indexes, mirror_indexes, totals, problems }) {
  const keyOf = ({ space, name }) => JSON.stringify([space, name]);
  // The proxy's automatic indexes are not in the database, so only its workers know of them.
  const all = new Map([...mirror_indexes, ...indexes].map((index) => [keyOf(index), index]));
  const copies = Object.groupBy(mirror_indexes, keyOf);
  const row = ([key, { name, space, kind, parameters = {}, built_at, drift, rebuild }]) => [
    name,
    space,
    [kind, ...Object.entries(parameters).map(([what, value]) => `${number(value)} ${what}`)].join(", "),
    built_at ?? "",
    rebuild ? bad(`${percent(drift)}; run ${rebuild}`) : built_at ? percent(drift) : "",
    indexState(copies[key] ?? [], totals.workers),
  ];
  return html`<${Listing}
    title="weproxy's indexes"
    columns=${headings("index", "space", "kind", "built", "rows changed", "state")}
    rows=${[...all].map(row)}
    problem=${problems.indexes}
    none="None on the spaces that this role may read."
  />`;
}

function Statements({ statements, problems }) {
  const row = ({ statement, role, calls, accelerated, errors, mean_ms, plan, last_reason }) => [
    code(statement),
    role,
    number(calls),
    percent(accelerated / Math.max(calls, 1)),
    errors ? bad(number(errors)) : "0",
    duration(mean_ms / 1000),
    html`<p class=${plan?.includes("not accelerated") ? "warn" : undefined}>${plan}</p>
      ${last_reason && last_reason !== plan && html`<p class="warn">Earlier: ${last_reason}</p>`}`,
  ];
  return html`<${Listing}
    title="Statements, the costliest first"
    columns=${headings("statement", "role", "#calls", "#accelerated", "#errors", "#mean", "the last plan")}
    rows=${statements.map(row)}
    problem=${problems.statements}
    none="None yet that this role may see."
  />`;
}

function Shadow({ shadow }) {
  const row = ({ statement, compared, speedup, exact_rows, lost_today, missing_rows }) => [
    code(statement),
    number(compared),
    `${speedup}×`,
    ...[exact_rows, lost_today, missing_rows].map(number),
  ];
  const names = ["#compared", "#speed-up", "#exact rows", "#Postgres's index lost", "#weproxy would lose"];
  const columns = headings("statement", ...names);
  return shadow.length > 0 && html`<${Listing} title="Shadow mode" columns=${columns} rows=${shadow.map(row)} />`;
}

const ofSpace = (mirrors, name) => mirrors.filter(({ space }) => space === name);

function Listing({ title, columns, rows, problem, none }) {
  return html`<section class="card flush listing" aria-label=${title}>
    <div class="bar"><h2>${title}</h2></div>
    ${problem && html`<p class="warn inset">${problem}</p>`}
    ${rows.length > 0 && html`<${Table} label=${title} columns=${columns} rows=${rows} folds />`}
    ${!rows.length && !problem && html`<p class="note inset">${none}</p>`}
  </section>`;
}
