// Maps of words in two contexts, and the advisor.
import { Advisor } from "./advisor.js";
import { useRequest } from "./api.js";
import { Scatter } from "./chart.js";
import { arrow, useEffect, useState } from "./libraries/bundle.js";
import { Field, html, Problem, submitting } from "./parts.js";

const [WORD, ANALOGY] = [["apple"], ["man", "king", "woman"]];

export const Explore = ({ catalog }) =>
  html`<div class="stack"><${Maps} contexts=${catalog.contexts} /><${Advisor} tables=${catalog.tables} /></div>`;

function Maps({ contexts }) {
  const [words, setWords] = useState(WORD);
  const isAnalogy = words.length > 1;
  const names = contexts.filter(({ has_values }) => has_values).map(({ name }) => name);
  const firsts = ["brands", "fruit"].every((name) => names.includes(name))
    ? ["brands", "fruit"]
    : [names[0], names[1] ?? names[0]];
  const input = (label, at) =>
    html`<${Field} key=${label} label=${label}><input name=${label} defaultValue=${words[at]} required /><//>`;
  return html`<section class="card stack" aria-label="Map">
    <form class="fields" onSubmit=${submitting((fields) => setWords(Object.values(fields).map((word) => word.trim())))}>
      <div class="switch">
        <button type="button" aria-pressed=${!isAnalogy} onClick=${() => isAnalogy && setWords(WORD)}>Neighbours</button>
        <button type="button" aria-pressed=${isAnalogy} onClick=${() => isAnalogy || setWords(ANALOGY)}>Analogy</button>
      </div>
      ${(isAnalogy ? ["This", "is to this", "as this is to…"] : ["Word"]).map(input)}
      <button class="primary">Draw</button>
    </form>
    ${
      names.length
        ? html`<div class="pair">${firsts.map((first) => html`<${WordMap} ...${{ words, names, first }} />`)}</div>`
        : html`<p class="note">
            There is nothing to draw yet. <code>weproxy load FILE --space NAME</code> adds word vectors, and a rule with
            a model adds the values of its columns.
          </p>`
    }
  </section>`;
}

const ranked = ({ word, similarity }) =>
  html`<li><span title=${word}>${word}</span> <span class="note">${similarity.toFixed(2)}</span></li>`;

function WordMap({ words, names, first }) {
  const [context, setContext] = useState(first);
  const { start, reply, fields, error, isBusy } = useRequest("map");
  useEffect(() => void start({ words, context }), [words, context]);
  const points = (reply?.points ?? []).map(({ word, x, y, similarity }, at) => {
    const isAnswer = at === 3 && fields.words.length === 3;
    const colour = similarity === null ? "var(--accent)" : isAnswer ? "var(--good)" : "var(--faint)";
    return { x, y, label: word, colour, isStrong: similarity === null || isAnswer };
  });
  const found = reply?.points.slice(fields.words.length) ?? [];
  const steps = points[3]?.isStrong ? [points.slice(0, 2), points.slice(2, 4)] : [];
  const ends = { x1: ([{ x }]) => x, y1: ([{ y }]) => y, x2: ([, { x }]) => x, y2: ([, { y }]) => y };
  const marks = [arrow(steps, { ...ends, inset: 8, stroke: "var(--faint)" })];
  const options = { height: 340, margin: 28, x: { axis: null }, y: { axis: null } };
  return html`<figure aria-busy=${!!isBusy}>
    <${Field} label="Context">
      <select value=${context} onChange=${({ target }) => setContext(target.value)}>
        ${names.map((name) => html`<option>${name}</option>`)}
      </select>
    <//>
    <${Problem} error=${error} />
    ${
      found.length > 0
        ? html`<${Scatter} ...${{ points, options, marks }} label="Words in the context ${context}" />
            <ol class="ranking" aria-label="Ranking in the context ${context}">${found.map(ranked)}</ol>`
        : reply && html`<p class="warn">No answer: this context has no other value that is similar enough.</p>`
    }
    <figcaption class="note">${reply?.note}</figcaption>
  </figure>`;
}
