// The schema, the editor and the settings, which the views Query and Compare share.
import { useRequest } from "./api.js";
import { Comparison } from "./compare.js";
import { Editor } from "./editor.js";
import { useEffect, useLayoutEffect, useRef, useState } from "./libraries/bundle.js";
import { Code, Field, html, Problem, submitting } from "./parts.js";
import { Results } from "./results.js";

const ANALOGIES = { "3cosadd": "3CosAdd", "3cosmul": "3CosMul", pair_direction: "pair direction" };

export function Workbench({ catalog, isComparing, onWrite }) {
  const [place, editor, onRun] = [useRef(), useRef(), useRef()];
  const [text, setText] = useState("");
  const [settings, setSettings] = useState({});
  const [mayWrite, setMayWrite] = useState(false);
  const [errorLine, setErrorLine] = useState();
  const [running, comparing] = [useRequest("run"), useRequest("compare")];
  const request = isComparing ? comparing : running;

  useLayoutEffect(() => {
    editor.current = new Editor(place.current, { onChange: setText, onRun: () => onRun.current() });
    return () => editor.current.view.destroy();
  }, []);
  useEffect(() => {
    editor.current.complete(catalog);
    if (!editor.current.text && catalog.examples.length) editor.current.replace(catalog.examples[0].sql);
  }, [catalog]);

  onRun.current = async () => {
    if (request.isBusy) return;
    const [chosen, may_write] = [editor.current.chosen, mayWrite && !isComparing];
    const { error } = await request.start({ sql: chosen.sql, settings, may_write });
    setErrorLine(editor.current.mark(error, chosen));
    if (may_write) onWrite();
  };

  function chooseExample({ target }) {
    if (target.value) editor.current.replace(catalog.examples[target.value].sql);
  }

  const numbered = catalog.examples.map((example, number) => ({ ...example, number }));
  const groups = [...new Set(numbered.map(({ group }) => group))];
  const option = ({ number, title }) => html`<option value=${number}>${title}</option>`;
  const optionsIn = (name) => numbered.filter(({ group }) => group === name).map(option);
  return html`<div class="workbench">
    <${Schema} tables=${catalog.tables} onPick=${(name) => editor.current.insert(name)} />
    <div class="stack">
      <section class="card flush" aria-label="Statement">
        <div class="bar">
          <button class="primary" onClick=${onRun.current} aria-disabled=${!!request.isBusy}>
            ${isComparing ? "Compare" : "Run"}
          </button>
          ${request.isBusy ? html`<button onClick=${request.cancel}>Cancel</button>` : html`<kbd>Ctrl+Enter</kbd>`}
          <span class="gap" />
          <label class="check" hidden=${isComparing}>
            <input type="checkbox" checked=${mayWrite} onChange=${({ target }) => setMayWrite(target.checked)} />
            Allow writes
          </label>
          <select aria-label="Examples" onChange=${chooseExample}>
            <option value="">Examples…</option>
            ${groups.map((name) => html`<optgroup label=${name}>${optionsIn(name)}</optgroup>`)}
          </select>
        </div>
        <div class="editor" ref=${place} />
        <${Settings} ...${{ text, settings, setSettings, isComparing }} kinds=${catalog.indexes} />
      </section>
      <${Problem} error=${request.error}>
        ${errorLine && html`<p>It is marked in line ${errorLine}.</p>`}
        ${request.error?.sqlstate === "25006" && !isComparing && html`<p>Tick “Allow writes” to run it.</p>`}
      <//>
      <${isComparing ? Comparison : Results} request=${request} kinds=${catalog.indexes} />
    </div>
  </div>`;
}

function Schema({ tables, onPick }) {
  const [filter, setFilter] = useState("");
  const [isOpen] = useState(() => matchMedia("(min-width: 56rem)").matches);
  const fits = ({ sql }) => sql.toLowerCase().includes(filter.toLowerCase());
  const find = ({ target }) => setFilter(target.value);
  const shown = tables.filter((table) => fits(table) || table.columns.some(fits));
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
      tables.length > 8 &&
      html`<input type="search" aria-label="Find a table or column" placeholder="Find…" onInput=${find} />`
    }
    ${!shown.length && html`<p class="note">${tables.length ? "None has that name." : "This role can read none."}</p>`}
    ${shown.map(
      (table) =>
        html`<details key=${table.sql} open=${shown.length <= 8}>
          <summary>${table.sql}</summary>
          <ul>
            ${table.columns.map(column)}
          </ul>
        </details>`,
    )}
  </details>`;
}

function Settings({ text, settings, setSettings, kinds, isComparing }) {
  const tuned = useRequest("tuned");
  const given = Object.entries(settings);
  useEffect(() => {
    const timer = setTimeout(
      () => (given.length && text.trim() ? tuned.start({ sql: text, settings }) : tuned.clear()),
      150,
    );
    return () => clearTimeout(timer);
  }, [text, settings]);

  function change({ target: { name, type, value } }) {
    const { [name]: _, ...others } = settings;
    setSettings(value === "" ? others : { ...others, [name]: type === "number" ? Number(value) : value });
  }

  const choices = (none, entries) =>
    [["", none], ...entries].map(([value, title]) => html`<option value=${value}>${title}</option>`);
  return html`<details class="settings">
    <summary>Settings ${given.map(([name, value]) => html`<span class="tag">${name} ${value}</span>`)}</summary>
    <form class="fields" onInput=${change} onReset=${() => setSettings({})} onSubmit=${submitting(() => {})}>
      <${Field} label="Recall">
        <input name="recall" type="number" min="0.01" max="1" step="any" placeholder="exact" disabled=${isComparing} />
      <//>
      <${Field} label="Index">
        <select name="plan" disabled=${isComparing}>
          ${choices(
            "the planner's",
            ["exact", ...kinds].map((kind) => [kind, kind]),
          )}
        </select>
      <//>
      <${Field} label="Lists probed"><input name="probes" type="number" min="1" placeholder="auto" /><//>
      <${Field} label="Candidates verified"><input name="verify" type="number" min="0" placeholder="auto" /><//>
      <${Field} label="Analogy method">
        <select name="analogy">${choices("as written", Object.entries(ANALOGIES))}</select>
      <//>
      <button type="reset" class="quiet">Reset</button>
    </form>
    ${
      (settings.probes || settings.verify >= 0) &&
      !settings.recall &&
      !settings.plan &&
      !isComparing &&
      html`<p class="note">Lists and candidates count only in a search with a recall or an index.</p>`
    }
    <${Problem} error=${tuned.error} />
    ${
      tuned.reply &&
      !isComparing &&
      (tuned.reply === tuned.fields.sql
        ? html`<p class="note">
            No call in this statement takes these. A search by pgvector or cosine_similarity gets its recall from a rule.
          </p>`
        : html`<${Code} text=${tuned.reply} label="The statement with these settings" />`)
    }
  </details>`;
}
