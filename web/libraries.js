// All that the console uses of other people's code. `make console-libraries` bundles it.
export { h, render } from "preact";
export { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
export { default as htm } from "htm";
export {
  acceptCompletion,
  autocompletion,
  closeCompletion,
  completeFromList,
  ifNotIn,
  moveCompletionSelection,
} from "@codemirror/autocomplete";
export { defaultKeymap, history, historyKeymap } from "@codemirror/commands";
export { keywordCompletionSource, PostgreSQL, schemaCompletionSource } from "@codemirror/lang-sql";
export { bracketMatching, matchBrackets, syntaxHighlighting } from "@codemirror/language";
export { setDiagnostics } from "@codemirror/lint";
export { Compartment, Prec } from "@codemirror/state";
export { EditorView, keymap, lineNumbers } from "@codemirror/view";
export { classHighlighter, highlightCode } from "@lezer/highlight";
export { arrow, dot, plot, text } from "@observablehq/plot";
export { csvFormatValue } from "d3-dsv";
