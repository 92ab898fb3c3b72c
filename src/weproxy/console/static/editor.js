// The SQL editor.
import { completion } from "./completion.js";
import * as lib from "./libraries/bundle.js";

export class Editor {
  #completion = new lib.Compartment();

  constructor(parent, doc, { onChange, onRun }) {
    const extensions = [
      lib.Prec.highest(
        lib.keymap.of([{ key: "Mod-Enter", run: (view) => (lib.closeCompletion(view), onRun(), true) }]),
      ),
      lib.keymap.of([...lib.defaultKeymap, ...lib.historyKeymap]),
      lib.history(),
      lib.lineNumbers(),
      lib.bracketMatching(),
      lib.PostgreSQL,
      lib.syntaxHighlighting(lib.classHighlighter),
      lib.EditorView.lineWrapping,
      lib.EditorView.contentAttributes.of({ "aria-label": "SQL" }),
      lib.EditorView.updateListener.of((update) => update.docChanged && onChange(this.text)),
      this.#completion.of([]),
    ];
    this.view = new lib.EditorView({ parent, doc, extensions });
  }

  get text() {
    return this.view.state.doc.toString();
  }

  /** What a run takes: the selection, or else all. */
  get chosen() {
    const { from, to, empty } = this.view.state.selection.main;
    return empty ? { from: 0, sql: this.text } : { from, sql: this.text.slice(from, to) };
  }

  replace(insert) {
    this.view.dispatch({ changes: { from: 0, to: this.text.length, insert }, selection: { anchor: 0 } });
    this.mark(null);
  }

  insert(text) {
    this.view.dispatch(this.view.state.replaceSelection(text));
    this.view.focus();
  }

  /** Underlines the word at an error, and returns its line. Postgres counts characters, and JavaScript UTF-16 units. */
  mark(error, { from, sql } = {}) {
    const { state } = this.view;
    const marks = [];
    if (error?.position != null && this.text.startsWith(sql, from)) {
      const at = Math.min(from + [...sql].slice(0, error.position).join("").length, state.doc.length - 1);
      marks.push({
        from: at,
        to: Math.max(state.wordAt(at)?.to ?? 0, at + 1),
        severity: "error",
        message: error.message,
      });
    }
    this.view.dispatch(lib.setDiagnostics(state, marks));
    return marks.length ? state.doc.lineAt(marks[0].from).number : null;
  }

  complete(catalog) {
    this.view.dispatch({ effects: this.#completion.reconfigure(completion(catalog)) });
  }
}
