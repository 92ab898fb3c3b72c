// Pieces that several views use. Preact sets all values as text, never as markup.
import { classHighlighter, h, highlightCode, htm, PostgreSQL, useState } from "./libraries/bundle.js";

export const html = htm.bind(h);

const LONGEST_CELL = 300;

export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) =>
  share.toLocaleString("en", {
    style: "percent",
    maximumFractionDigits: 1,
    roundingMode: share > 0.999 ? "floor" : "halfExpand",
  });

export function duration(seconds) {
  const [value, unit] = seconds < 1 ? [seconds * 1000, "ms"] : [seconds, "s"];
  return `${value.toLocaleString("en", { maximumSignificantDigits: 3 })} ${unit}`;
}

export function Problem({ error, children }) {
  if (!error) return null;
  if (error.sqlstate === "57014" && error.message.includes("user request")) {
    return html`<p class="note" role="status">Cancelled.</p>`;
  }
  return html`<div class="problem" role="alert">
    <strong>${error.message}</strong>
    ${[error.detail, error.hint].filter(Boolean).map((line) => html`<p>${line}</p>`)} ${children}
  </div>`;
}

/** Each column is {name, is_number}. A cell is text, null or an element. One that `folds` is a list on a phone. */
export function Table({ label, columns, rows, folds }) {
  const kind = (at) => (columns[at].is_number ? "number" : undefined);
  const cellOf = (cell, at) =>
    html`<td class=${kind(at)} data-name=${folds && columns[at].name}>${cell ?? html`<i class="null">NULL</i>`}</td>`;
  return html`<div class=${folds ? "table folds" : "table"} tabindex="0" role="region" aria-label=${label}>
    <table>
      <thead>
        <tr>
          ${columns.map(({ name }, at) => html`<th scope="col" class=${kind(at)}>${name}</th>`)}
        </tr>
      </thead>
      <tbody>
        ${rows.map((row) => html`<tr>${row.map(cellOf)}</tr>`)}
      </tbody>
    </table>
  </div>`;
}

/** A statement's rows. */
export function Rows({ label, columns, rows }) {
  const shortened = (cell) => (cell?.length > LONGEST_CELL ? html`<${LongCell} key=${cell} text=${cell} />` : cell);
  return html`<${Table} label=${label} columns=${columns} rows=${rows.map((row) => row.map(shortened))} />`;
}

function LongCell({ text }) {
  const [isWhole, setIsWhole] = useState(false);
  return html`${isWhole ? text : `${text.slice(0, LONGEST_CELL)}…`}
    <button class="quiet" onClick=${() => setIsWhole(!isWhole)}>${isWhole ? "Less" : "More"}</button>`;
}

/** Columns for a Table. A name that starts with # is that of numbers. */
export const headings = (...names) =>
  names.map((name) => ({ name: name.replace("#", ""), is_number: name[0] === "#" }));

export function Code({ text, label, isSql = true }) {
  const [copied, setCopied] = useState();
  const parts = isSql ? [] : [text];
  if (isSql) {
    const put = (part, classes) => parts.push(classes ? html`<span class=${classes}>${part}</span>` : part);
    highlightCode(text, PostgreSQL.language.parser.parse(text), classHighlighter, put, () => parts.push("\n"));
  }
  const copy = () => navigator.clipboard.writeText(text).then(() => setCopied(text));
  return html`<div class="code" role="group" aria-label=${label}>
    <pre tabindex="0">${parts}</pre>
    <button type="button" class="quiet" onClick=${copy}>${copied === text ? "Copied" : "Copy"}</button>
  </div>`;
}

export const Field = ({ label, children }) => html`<label class="field"><span>${label}</span>${children}</label>`;

export function submitting(handle) {
  return (event) => {
    event.preventDefault();
    handle(Object.fromEntries(new FormData(event.target)));
  };
}
