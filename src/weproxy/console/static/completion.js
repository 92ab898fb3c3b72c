// What the editor offers while one types. Tab accepts an offer; Enter does so only after an arrow key has chosen one.
import * as lib from "./libraries/bundle.js";

const QUALIFIED = /("[^"]+"|[\w)\]]+)\.\w*/;

export function completion({ tables, functions }) {
  const columnsOf = ({ columns }) => columns.map(({ name, sql, type }) => ({ label: name, apply: sql, detail: type }));
  const schema = Object.fromEntries(
    tables.map((table) => [
      [table.schema, table.name]
        .filter(Boolean)
        .map((name) => name.replaceAll(".", "\\."))
        .join("."), // lang-sql splits a name at its dots
      { self: { label: table.name, apply: table.own_sql }, children: columnsOf(table) },
    ]),
  );
  const results = functions.flatMap(({ columns }) => columns.map((label) => ({ label })));
  const calls = functions.map(({ name, usage }) => ({ label: name, detail: usage.slice(name.length), boost: 1 }));
  const unqualified = (source) => (context) => (context.matchBefore(QUALIFIED) ? null : source(context));
  const override = [
    // Any name that may stand alone counts as one of `tables`, so that lang-sql sees to its quotes.
    lib.schemaCompletionSource({ dialect: lib.PostgreSQL, schema, tables: [...results, ...tables.flatMap(columnsOf)] }),
    unqualified(lib.keywordCompletionSource(lib.PostgreSQL, true)),
    unqualified(inCode(lib.completeFromList(calls))),
    inCode((context) => columnsOfCall(context, functions)),
  ];
  return [
    lib.autocompletion({ override, icons: false, selectOnOpen: false, interactionDelay: 0, activateOnTypingDelay: 0 }),
    lib.keymap.of([{ key: "Tab", run: acceptChosenOrFirst }]),
  ];
}

const inCode = (source) => lib.ifNotIn(["String", "QuotedIdentifier", "LineComment", "BlockComment"], source);

const acceptChosenOrFirst = (view) =>
  lib.acceptCompletion(view) || (lib.moveCompletionSelection(true)(view) && lib.acceptCompletion(view));

/** After `t.`, where the text has `knn(...) t`. */
function columnsOfCall(context, functions) {
  const [alias, typed] = context.matchBefore(/\w+\.\w*/)?.text.split(".") ?? [];
  if (!alias) return null;
  const text = context.state.doc.toString();
  const names = [...text.matchAll(new RegExp(`\\)\\s*(?:as\\s+)?${alias}\\b`, "gi"))].map(({ index }) => {
    const opening = lib.matchBrackets(context.state, index + 1, -1)?.end?.from ?? 0;
    return text.slice(Math.max(opening - 80, 0), opening).match(/(\w*)\s*$/)[1];
  });
  const called = functions.find(({ name }) => [...names, alias].some((written) => written.toLowerCase() === name));
  const options = called?.columns.map((label) => ({ label }));
  return called ? { from: context.pos - typed.length, options, validFor: /^\w*$/ } : null;
}
