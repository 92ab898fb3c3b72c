// The SQL editor.
import * as lib from "./libraries/bundle.js";

export class Editor {
  #language = new lib.Compartment();

  constructor(parent, { onChange, onRun }) {
    const extensions = [
      lib.Prec.highest(
        lib.keymap.of([{ key: "Mod-Enter", run: (view) => (lib.closeCompletion(view), onRun(), true) }]),
      ),
      lib.keymap.of([...lib.defaultKeymap, ...lib.historyKeymap]),
      lib.history(),
      lib.lineNumbers(),
      lib.bracketMatching(),
      lib.autocompletion({ icons: false }),
      lib.syntaxHighlighting(lib.classHighlighter),
      lib.EditorView.lineWrapping,
      lib.EditorView.contentAttributes.of({ "aria-label": "SQL" }),
      lib.EditorView.updateListener.of((update) => update.docChanged && onChange(this.text)),
      this.#language.of([]),
    ];
    this.view = new lib.EditorView({ parent, extensions });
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

  complete({ tables, functions }) {
    const columnsOf = ({ columns }) => columns.map(({ sql, type }) => ({ label: sql, detail: type }));
    const schema = Object.fromEntries(tables.map((table) => [table.sql, columnsOf(table)]));
    const calls = Object.entries(functions).map(([label, usage]) => ({
      label,
      detail: usage.slice(label.length),
      boost: 1,
    }));
    const columns = new Map(tables.flatMap(columnsOf).map((column) => [column.label, column]));
    const autocomplete = lib.ifNotIn(
      ["String", "LineComment", "BlockComment", ".", "CompositeIdentifier"],
      lib.completeFromList([...calls, ...columns.values()]),
    );
    const language = [
      lib.sql({ dialect: lib.PostgreSQL, schema, upperCaseKeywords: true }),
      lib.PostgreSQL.language.data.of({ autocomplete }),
    ];
    this.view.dispatch({ effects: this.#language.reconfigure(language) });
  }
}
