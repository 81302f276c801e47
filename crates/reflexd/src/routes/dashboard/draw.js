// Elements, tables and charts. Text only ever becomes text nodes, never markup.

import { sum } from "./format.js";

const SVG = "http://www.w3.org/2000/svg";

// These are a chart's width and its margins, in the units of its view box.
const WIDTH = 540;
const LEFT = 56;
const TOP = 8;
const BOTTOM = 20;

/** @typedef {Node | string} Child */
/**
 * A null among the values leaves a gap.
 * @typedef {{name: string, color: string, values: (number | null)[]}} Series
 */
/**
 * @typedef {object} Axes
 * @property {(value: number) => string} format
 * @property {string[]} ends The labels at the left and at the right.
 * @property {number} [height]
 * @property {number} [most] A fixed value for the top.
 */

/** @param {string} id */
export const byId = (id) => document.getElementById(id);

/** @param {string} tag @param {string} className @param {...Child} children */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** @param {string} tag @param {object} attributes @param {...Child} children */
function shape(tag, attributes, ...children) {
  const made = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** @param {string} text */
export const note = (text) => element("p", "quiet", text);

/** @param {string} text @param {string} title What a pointer on it shows. */
export const titled = (text, title) => Object.assign(element("span", "", text), { title });

const drawnFrom = new Map();

/**
 * Fills an element, unless it shows this data already. Drawing it again would undo a reader's
 * selection, scrolling and choices.
 * @param {string} id @param {any} data @param {() => Child[]} draw
 */
export function redraw(id, data, draw) {
  const fingerprint = JSON.stringify(data);
  if (drawnFrom.get(id) === fingerprint) return;
  drawnFrom.set(id, fingerprint);
  byId(id).replaceChildren(...draw());
}

/**
 * Offers these names in a select, and keeps its choice.
 * @param {string} id @param {string[]} names
 */
export function offer(id, names) {
  const chosen = byId(id).value;
  redraw(id, names, () => names.map((name) => new Option(name, name, false, name === chosen)));
}

/** @param {string[]} header @param {Child[][]} rows */
export function table(header, rows) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  return element("table", "", row("th", header), ...rows.map((cells) => row("td", cells)));
}

/** @param {string} name @param {number} part From 0 to 1. @param {string} caption */
export function share(name, part, caption) {
  const bar = Object.assign(element("progress", ""), { value: part || 0, ariaLabel: name });
  return element("div", "share", element("span", "", name), bar, element("span", "quiet", caption));
}

/** Rounds up to a number that suits the top of an axis. @param {number} value */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return value > 0
    ? [1, 2, 4, 6, 8, 10].map((step) => step * unit).find((round) => round >= value)
    : 2;
}

/**
 * @param {Series[]} series @param {Axes} axes @param {number} highest
 * @param {(x: (index: number) => number, y: (value: number) => number) => Node[]} marks
 */
function chart(series, { format, ends, height = 170, most }, highest, marks) {
  const top = most ?? ceiling(highest);
  const x = (index) => LEFT + ((index + 0.5) * (WIDTH - LEFT)) / series[0].values.length;
  const y = (value) => TOP + (1 - value / top) * (height - TOP - BOTTOM);
  const rules = [0, top / 2, top].flatMap((value) => [
    shape("line", { class: "rule", x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    shape("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  const [first, last] = ends;
  const frame = {
    viewBox: `0 0 ${WIDTH} ${height}`,
    role: "img",
    "aria-label": series.map(({ name }) => name).join(", "),
  };
  return element(
    "div",
    "",
    element("p", "legend", ...series.map(({ name, color }) => element("span", color, `● ${name}`))),
    shape(
      "svg",
      frame,
      ...rules,
      shape("text", { x: LEFT, y: height - 4 }, first),
      shape("text", { x: WIDTH, y: height - 4, "text-anchor": "end" }, last),
      ...marks(x, y),
    ),
  );
}

/** @param {Series[]} series @param {Axes} axes */
export function lines(series, axes) {
  return chart(series, axes, Math.max(...series.flatMap(({ values }) => values)), (x, y) =>
    series.flatMap(({ color, values }) => {
      const points = values.flatMap((value, index) =>
        value === null ? [] : [[x(index), y(value)]],
      );
      const dots = points.length > values.length / 2 ? [] : points;
      return [
        shape("path", {
          class: color,
          d: points.map((point, index) => `${index ? "L" : "M"}${point}`).join(""),
        }),
        ...dots.map(([cx, cy]) => shape("circle", { class: color, cx, cy, r: 2.5 })),
      ];
    }),
  );
}

/** Stacks the series, with the first at the bottom. @param {Series[]} series @param {Axes} axes */
export function bars(series, axes) {
  const below = (layers, index) => sum(series.slice(0, layers).map(({ values }) => values[index]));
  const highest = Math.max(...series[0].values.map((_, index) => below(series.length, index)));
  return chart(series, axes, highest, (x, y) =>
    series.flatMap(({ name, color, values }, layer) =>
      values.map((value, index) => {
        const width = 0.75 * (x(1) - x(0));
        const top = y(below(layer + 1, index));
        const place = {
          class: color,
          x: x(index) - width / 2,
          y: top,
          width,
          height: y(0) - y(value),
        };
        return shape("rect", place, shape("title", {}, `${name}: ${axes.format(value)}`));
      }),
    ),
  );
}
