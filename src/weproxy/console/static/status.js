// Spaces, stores, mirrors, indexes and the statements seen.
import { useRequest } from "./api.js";
import { useEffect } from "./libraries/bundle.js";
import { count, duration, headings, html, percent, Problem, Table } from "./parts.js";

const number = (value) => value.toLocaleString("en");
const bad = (text) => html`<span class="bad">${text}</span>`;

export function Status() {
  const { start, reply, error, isBusy } = useRequest("status");
  useEffect(() => void start(), []);
  if (!reply) return html`<${Problem} error=${error} />${isBusy && html`<p class="note" role="status">Loading…</p>`}`;
  const { spaces, stores, mirrors, indexes, statements, totals } = reply;
  const spaceRow = ({ name, rows, dimensions, size, is_tracked }) => [
    name,
    rows === null ? "" : number(rows),
    dimensions,
    size,
    rows === null
      ? html`<span class="note">this role may not read it</span>`
      : freshness(
          mirrors.filter(({ space }) => space === name),
          is_tracked,
        ),
  ];
  const storeRow = ({ context, columns, model, revision, fault, counts, state }) => [
    context,
    columns.join(", ") || html`<span class="note">none</span>`,
    model ? html`<span title=${revision}>${model}</span>` : html`<span class="note">word vectors</span>`,
    fault ? bad(state) : state,
    counts?.[0]
      ? freshness(
          mirrors.filter(({ space }) => space === `context:${context}`),
          true,
        )
      : "",
  ];
  const indexRow = ({ name, space, kind, parameters, built_at, drift, rebuild }) => [
    name,
    space,
    [kind, ...Object.entries(parameters).map(([what, value]) => `${number(value)} ${what}`)].join(", "),
    built_at,
    rebuild ? bad(`${percent(drift)}; run ${rebuild}`) : percent(drift),
  ];
  const statementRow = ({ statement, role, calls, accelerated, mean_ms, plan }) => [
    html`<code>${statement}</code>`,
    role,
    number(calls),
    percent(accelerated / calls),
    duration(mean_ms / 1000),
    html`<span class=${plan?.includes("not accelerated") ? "warn" : undefined}>${plan}</span>`,
  ];
  const summary =
    `${count(totals.clients, "client")} on ${count(totals.workers, "worker")}. ` +
    `${count(totals.statements, "statement")} with searches so far, ${number(totals.accelerated_statements)} accelerated.`;
  return html`<div class="stack" aria-busy=${!!isBusy}>
    <div class="fields">
      <span class="note">${summary}</span>
      <span class="gap" />
      <button onClick=${() => start()}>Refresh</button>
    </div>
    <${Listing}
      title="Spaces"
      columns=${headings("space", "#rows", "#dimensions", "#size", "mirror")}
      rows=${spaces.map(spaceRow)}
      none="None."
    />
    <${Listing}
      title="Stored values"
      columns=${headings("context", "columns", "model", "state", "mirror")}
      rows=${stores.map(storeRow)}
      none="None. A context with a model stores those of its columns."
    />
    <${Listing}
      title="Indexes"
      columns=${headings("index", "space", "kind", "built", "#rows changed")}
      rows=${indexes.map(indexRow)}
      none="None, so every search is exact."
    />
    <${Listing}
      title="Statements, the costliest first"
      columns=${headings("statement", "role", "#calls", "#accelerated", "#mean", "the last plan")}
      rows=${statements.map(statementRow)}
      none="None yet that this role may see."
    />
  </div>`;
}

function Listing({ title, columns, rows, none }) {
  return html`<section class="card flush listing" aria-label=${title}>
    <div class="bar"><h2>${title}</h2></div>
    ${rows.length > 0 && html`<${Table} label=${title} columns=${columns} rows=${rows} />`}
    ${!rows.length && html`<p class="note inset">${none}</p>`}
  </section>`;
}

/** That of the worker which is worst off. */
function freshness(mirrors, isTracked) {
  const fault = mirrors.find(({ fault }) => fault)?.fault;
  if (fault || !isTracked) return bad(fault ?? "its changes are not tracked");
  if (!mirrors.length || mirrors.some(({ vectors }) => vectors === null))
    return html`<span class="warn">being built</span>`;
  const age = Math.max(...mirrors.map(({ age_seconds }) => age_seconds));
  return html`<span class="good">current</span> as of ${duration(age)} ago`;
}
