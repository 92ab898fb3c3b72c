// How far mirrors, indexes and embedding have got. Of several workers, the one that is worst off counts.
import { useEffect, useState } from "./libraries/bundle.js";
import { count, html, number } from "./parts.js";

const CURRENT_SECONDS = 10; // a mirror is checked every second, or every five with hundreds of spaces

export const bad = (text) => html`<span class="bad">${text}</span>`;
export const warn = (text) => html`<span class="warn">${text}</span>`;

/** Without a `max`, the bar only shows that work is going on. */
const bar = (label, value, max) => html`<progress aria-label=${label} ...${max ? { value, max } : {}} />`;

/** `time` is in milliseconds, as from Date.now(). */
export function Ago({ time }) {
  const [, redraw] = useState();
  useEffect(() => {
    const timer = setInterval(() => redraw({}), 1000);
    return () => clearInterval(timer);
  }, []);
  const seconds = Math.max(Math.floor((Date.now() - time) / 1000), 0);
  if (seconds < 120) return `${seconds} s ago`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min ago` : `${Math.floor(seconds / 3600)} h ago`;
}

/** `mirrors` are those of one space, as read at the time `readAt`. */
export function mirrorState(mirrors, readAt) {
  const most = (name) => Math.max(0, ...mirrors.map((mirror) => mirror[name]));
  const fault = mirrors.find(({ fault }) => fault)?.fault;
  if (fault) return bad(fault);
  if (!mirrors.length) return warn("not mirrored yet");
  if (mirrors.some(isBeingBuilt)) {
    const [copied, all] = [most("copied_rows"), most("estimated_rows")];
    const share = all >= copied && all ? `${number(copied)} of about ${count(all, "row")}` : count(copied, "row");
    const isCopying = mirrors.some(({ copied_rows }) => copied_rows !== null);
    return html`${warn(isCopying ? `copied ${share}` : "being built")}${bar("Mirror", copied, isCopying && all)}`;
  }
  const age = most("age_seconds");
  const state = age > CURRENT_SECONDS ? warn("last current") : html`<span class="good">current</span> as of`;
  return html`${count(most("vectors"), "vector")}, ${state} <${Ago} time=${readAt - 1000 * age} />`;
}

/** `copies` are the workers' own of one index. */
export function indexState(copies, workers) {
  const ready = copies.filter(({ obstacle }) => !obstacle).length;
  if (ready >= workers) return html`<span class="good">ready</span>`;
  const why = copies.find(({ obstacle }) => obstacle)?.obstacle ?? "the proxy has not loaded it";
  return warn(`${ready ? `ready on ${ready} of ${workers} workers` : "not ready"}: ${why}`);
}

export function storeState(store) {
  if (store.fault) return bad(store.state);
  const [, rows, , pending] = store.counts ?? [];
  return html`${store.state}${isEmbedding(store) && bar("Embedding", rows, rows + pending)}`;
}

export const isInProgress = ({ mirrors, mirror_indexes, stores }) =>
  mirrors.some(isBeingBuilt) ||
  mirror_indexes.some(({ obstacle }) => obstacle?.includes("encoding")) ||
  stores.some(isEmbedding);

const isBeingBuilt = ({ vectors, copied_rows, fault }) => !fault && (vectors === null || copied_rows !== null);
const isEmbedding = ({ counts, fault }) => !fault && counts?.[3] > 0;
