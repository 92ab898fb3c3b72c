// The settings of one run, and the SQL that they lead to.
import { useRequest } from "./api.js";
import { useEffect } from "./libraries/bundle.js";
import { Code, Field, html, Problem, submitting } from "./parts.js";

const ANALOGIES = { "3cosadd": "3CosAdd", "3cosmul": "3CosMul", pair_direction: "pair direction" };

export function Settings({ text, settings, setSettings, kinds, isComparing }) {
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
