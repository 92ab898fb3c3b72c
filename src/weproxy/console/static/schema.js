// The tables that the role can read, with their columns.
import { useState } from "./libraries/bundle.js";
import { html } from "./parts.js";

const FEW = 8;

/** `tables` is undefined while they are not known. */
export function Schema({ tables, onPick }) {
  const [filter, setFilter] = useState("");
  const [isOpen] = useState(() => matchMedia("(min-width: 56rem)").matches);
  const fits = ({ sql }) => sql.toLowerCase().includes(filter.trim().toLowerCase());
  const find = ({ target }) => setFilter(target.value);
  const shown = (tables ?? []).filter((table) => fits(table) || table.columns.some(fits));
  const column = ({ name, sql, type, context, key }) =>
    html`<li>
      <button onClick=${() => onPick(sql)} title="Insert into the statement">${name}</button>
      ${key && html`<span class="tag" title="Its pgvector searches are accelerated">attached</span>`}
      ${context && html`<span class="tag" title="Its context">${context}</span>`}
      ${!key && !context && html`<span class="note">${type}</span>`}
    </li>`;
  return html`<details class="card schema" open=${isOpen}>
    <summary><h2>Tables</h2></summary>
    ${
      (tables?.length > FEW || filter) &&
      html`<input type="search" aria-label="Find a table or column" placeholder="Find…" value=${filter} onInput=${find} />`
    }
    ${tables && !shown.length && html`<p class="note">${tables.length ? "None has that name." : "This role can read none."}</p>`}
    ${shown.map(
      (table) =>
        html`<details key=${table.sql} open=${shown.length <= FEW}>
          <summary>${table.sql}</summary>
          <ul>
            ${table.columns.map(column)}
          </ul>
        </details>`,
    )}
  </details>`;
}
