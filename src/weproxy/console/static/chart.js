// A scatter plot with labels that keep out of each other's way.
import { dot, plot, text, useEffect, useRef } from "./libraries/bundle.js";
import { html } from "./parts.js";

const [LETTER, LINE, GAP] = [6.8, 14, 8]; // pixels
const LONGEST_LABEL = 32; // a model's values may be whole paragraphs
const ANCHORS = ["end", "middle", "start"];
const HALO = { fill: "currentColor", stroke: "var(--behind)", strokeWidth: 4 };

/** Each point is {x, y, label, colour, isStrong}. `options` go to Observable Plot. */
export function Scatter({ points, label, options, marks = [] }) {
  const place = useRef();
  useEffect(() => {
    const observer = new ResizeObserver(([{ contentRect }]) => contentRect.width && draw(contentRect.width));
    function draw(width) {
      const base = { width, style: { fontSize: "12px", fontFamily: "inherit" }, ariaLabel: label, ...options };
      const dots = () => dot(points, { x: "x", y: "y", fill: "colour", r: 4.5 });
      const trial = plot({ ...base, marks: [dots()] });
      const names = placed(points.map(shortened), trial, width).map(({ point, side, dy }) => {
        const position = { x: "x", y: "y", dx: side * GAP, dy, textAnchor: ANCHORS[side + 1] };
        const fontWeight = point.isStrong ? 700 : 400;
        return text([point], { ...position, ...HALO, text: "label", title: "whole", fontWeight });
      });
      place.current?.replaceChildren(plot({ ...base, marks: [...marks, dots(), ...names] }));
    }
    observer.observe(place.current);
    return () => observer.disconnect();
  }, [JSON.stringify(points)]);
  return html`<div class="chart" ref=${place} style=${{ height: `${options.height}px` }} />`;
}

function shortened(point) {
  const letters = [...point.label.replaceAll(/\s+/g, " ")];
  if (letters.length <= LONGEST_LABEL) return point;
  return { ...point, label: `${letters.slice(0, LONGEST_LABEL - 1).join("")}…`, whole: point.label };
}

/** Each label takes the nearest place around its dot that covers least. */
function placed(points, trial, width) {
  const [toX, toY] = [trial.scale("x").apply, trial.scale("y").apply];
  const taken = points.map(({ x, y }) => ({ x: toX(x), y: toY(y), width: 10, height: 10 }));
  const shared = (one, other, at, size) => Math.max(0, (one[size] + other[size]) / 2 - Math.abs(one[at] - other[at]));
  return points.map((point, number) => {
    const [size, home] = [{ width: point.label.length * LETTER, height: LINE }, taken[number]];
    const spots = [0, -1, 1, -2, 2].flatMap((row) => (row ? [0, 1, -1] : [1, -1]).map((side) => [side, row * LINE]));
    const options = spots.map(([side, dy], rank) => {
      const box = { ...size, x: home.x + side * (size.width / 2 + GAP), y: home.y + dy };
      const covered = taken.reduce(
        (sum, other) => sum + shared(box, other, "x", "width") * shared(box, other, "y", "height"),
        0,
      );
      const outside = Math.max(0, Math.abs(box.x - width / 2) + size.width / 2 - width / 2);
      return { box, side, dy, cost: covered + 100 * outside + 4 * rank };
    });
    const best = options.reduce((one, other) => (other.cost < one.cost ? other : one));
    taken.push(best.box);
    return { point, ...best };
  });
}
