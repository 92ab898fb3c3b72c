// A result as a CSV file. As in Postgres's own, NULL is an empty field and the empty text is "".
import { csvFormatValue } from "./libraries/bundle.js";

/** A spreadsheet would run text that starts like a formula, unless an apostrophe comes first. */
function field(cell, isSigned) {
  if (cell === "") return '""';
  return csvFormatValue(isSigned ? cell : cell?.replace(/^(?=\s*[=+\-@]|[\t\r])/, "'"));
}

export function download({ columns, rows, is_cut }) {
  const lines = [
    columns.map(({ name }) => field(name, false)),
    ...rows.map((row) => row.map((cell, at) => field(cell, columns[at].is_signed))),
  ];
  const file = new Blob(["\ufeff", ...lines.map((line) => `${line.join(",")}\n`)], { type: "text/csv" });
  const [href, name] = [URL.createObjectURL(file), is_cut ? `weproxy-first-${rows.length}-rows.csv` : "weproxy.csv"];
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
}
