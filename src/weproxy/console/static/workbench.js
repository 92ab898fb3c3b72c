// The editor and what surrounds it, which the views Query and Compare share.
import { useRequest } from "./api.js";
import { Comparison } from "./compare.js";
import { draftOf, keepDraft } from "./drafts.js";
import { Editor } from "./editor.js";
import { useEffect, useLayoutEffect, useRef, useState } from "./libraries/bundle.js";
import { html, Problem } from "./parts.js";
import { Progress, Results } from "./results.js";
import { Schema } from "./schema.js";
import { Settings } from "./settings.js";

/** `catalog` is undefined until it has been read. */
export function Workbench({ session, catalog, isComparing, onWrite }) {
  const [place, editor, onRun] = [useRef(), useRef(), useRef()];
  const [text, setText] = useState(() => draftOf(session) ?? "");
  const [settings, setSettings] = useState({});
  const [mayWrite, setMayWrite] = useState(false);
  const [errorLine, setErrorLine] = useState();
  const [running, comparing] = [useRequest("run"), useRequest("compare")];
  const request = isComparing ? comparing : running;
  const source = JSON.stringify([text.trim(), settings]);
  const [kinds, examples] = [catalog?.indexes ?? [], catalog?.examples ?? []];

  useLayoutEffect(() => {
    const onChange = (text) => (setText(text), keepDraft(session, text));
    editor.current = new Editor(place.current, text, { onChange, onRun: () => onRun.current() });
    return () => editor.current.view.destroy();
  }, []);
  useEffect(() => {
    if (!catalog) return;
    editor.current.complete(catalog);
    if (draftOf(session) === null && !editor.current.text && examples.length) editor.current.replace(examples[0].sql);
  }, [catalog]);

  onRun.current = async () => {
    if (request.isBusy) return;
    const [chosen, may_write] = [editor.current.chosen, mayWrite && !isComparing];
    const { error } = await request.start({ sql: chosen.sql, settings, may_write }, source);
    setErrorLine(editor.current.mark(error, chosen));
    if (may_write) onWrite();
  };

  function chooseExample(sql) {
    editor.current.replace(sql);
    for (const old of [running, comparing]) if (!old.isBusy) old.clear();
  }

  const isStale = !request.isBusy && request.source && request.source !== source;
  return html`<div class="workbench">
    <${Schema} tables=${catalog?.tables} onPick=${(name) => editor.current.insert(name)} />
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
          <${Examples} examples=${examples} text=${text} onChoose=${chooseExample} />
        </div>
        <div class="editor" ref=${place} />
        <${Settings} ...${{ text, settings, setSettings, isComparing, kinds }} />
      </section>
      ${isStale && html`<p class="warn">The SQL or its settings have changed since the result below.</p>`}
      ${
        request.reply?.earlier &&
        !request.isBusy &&
        html`<${Progress} reply=${request.reply} mayWrite=${request.fields.may_write} />`
      }
      <${Problem} error=${request.error}>
        ${errorLine && !isStale && html`<p>It is marked in line ${errorLine}.</p>`}
        ${request.error?.sqlstate === "25006" && !isComparing && html`<p>Tick “Allow writes” to run it.</p>`}
      <//>
      <${isComparing ? Comparison : Results} request=${request} kinds=${kinds} />
    </div>
  </div>`;
}

/** It names an example only while the editor holds that example. */
function Examples({ examples, text, onChoose }) {
  const value = examples.some(({ sql }) => sql === text) ? text : "";
  const option = ({ sql, title }) => html`<option value=${sql}>${title}</option>`;
  const group = ([name, some]) => html`<optgroup label=${name}>${some.map(option)}</optgroup>`;
  return html`<select aria-label="Examples" value=${value} onChange=${({ target }) => onChoose(target.value)}>
    <option value="" disabled>Examples…</option>
    ${Object.entries(Object.groupBy(examples, ({ group }) => group)).map(group)}
  </select>`;
}
