"use strict";
const COLOURS = new Map([["float32", "#1f77b4"], ["float16", "#e08600"], ["bfloat16", "#c2389b"]]);
const colourOf = (dtype) => COLOURS.get(dtype) ?? "#808080";

function shape(parent, tag, attributes, text) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (text !== undefined) node.textContent = text;
  return parent.appendChild(node);
}

// A logarithmic axis over whole powers of `base`, drawn from pixel `from` to pixel `to`.
function logAxis(values, base, from, to) {
  const log = (value) => Math.log(value) / Math.log(base);
  let low = Math.floor(values.reduce((least, value) => Math.min(least, log(value)), Infinity) + 1e-6);
  let high = Math.ceil(values.reduce((most, value) => Math.max(most, log(value)), -Infinity) - 1e-6);
  if (low === high) [low, high] = [low - 1, high + 1];
  const ticks = [];
  for (let power = low; power <= high; power += Math.ceil((high - low) / 6)) ticks.push(base ** power);
  return { ticks, at: (value) => from + ((log(value) - low) / (high - low)) * (to - from) };
}

const tickLabel = (value) => (value >= 0.01 && value < 1e6 ? String(+value.toPrecision(5)) : value.toExponential(0));

// A log axis has no place for zero, NaN or Inf: those lie in a band below it and a band above it.
function plot(parent, cases, size, figure) {
  const [left, right, top, bottom] = [56, 440, 44, 186];
  const svg = shape(parent, "svg", { viewBox: "0 0 460 244", role: "img", "aria-label": `${figure} against ${size}` });
  const finite = cases.map((c) => c[figure]).filter((value) => value > 0);
  const x = logAxis(cases.map((c) => c.sizes[size]), 2, left + 8, right - 8);
  const nearOne = figure === "ratio" && finite.every((value) => value > 1 / 64 && value < 64);
  const y = logAxis(figure === "ratio" || !finite.length ? [1, ...finite] : finite, nearOne ? 2 : 10, bottom, top);
  shape(svg, "text", { x: left, y: 14, "font-weight": "bold" }, figure);
  shape(svg, "text", { x: (left + right) / 2, y: 238, "text-anchor": "middle" }, size);
  for (const tick of x.ticks) {
    shape(svg, "line", { x1: x.at(tick), x2: x.at(tick), y1: top, y2: bottom });
    shape(svg, "text", { x: x.at(tick), y: 223, "text-anchor": "middle" }, tickLabel(tick));
  }
  const [above, below] = [top - 17, bottom + 17];
  for (const [height, label] of [[above, "NaN, Inf"], [below, "0"], ...y.ticks.map((t) => [y.at(t), tickLabel(t)])]) {
    shape(svg, "line", { x1: left, x2: right, y1: height, y2: height });
    shape(svg, "text", { x: left - 5, y: height + 4, "text-anchor": "end" }, label);
  }
  // One mark for each pixel, dtype and verdict bounds the work. Cases come worst first, and the worst is drawn last.
  const marks = new Map();
  for (const c of cases) {
    const value = c[figure], found = c.status !== "pass";
    if (value === undefined && !found) continue;
    const [cx, cy] = [x.at(c.sizes[size]), value === undefined ? above : value > 0 ? y.at(value) : below].map(Math.round);
    const key = [cx, cy, c.dtype, found].join();
    if (!marks.has(key)) marks.set(key, { c, cx, cy, found });
  }
  for (const { c, cx, cy, found } of [...marks.values()].reverse()) {
    const colour = colourOf(c.dtype);
    const mark = shape(svg, "circle", { cx, cy, r: found ? 4 : 3, stroke: colour, fill: found ? colour : "transparent" });
    shape(mark, "title", {}, `${c.status} ${c.id}\nratio ${c.figures[1]}, error ${c.figures[3]}`);
  }
}
