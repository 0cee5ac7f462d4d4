// Plots the gaps between two runs. Text from the reports reaches the page only through textContent.
const { points, weights, parting } = JSON.parse(document.getElementById("data").textContent);
const PARTS = new Map([["forward", "#1f77b4"], ["backward", "#e08600"], ["weight gradient", "#c2389b"], ["weights", "#2e9e5b"]]);
const [LEFT, RIGHT, TOP, BOTTOM] = [64, 980, 54, 236];
const tensors = points.map(([step, part, name, gap, allowed]) => ({ step, part, name, gap, allowed }));
const steps = [...new Set(tensors.map((tensor) => tensor.step))];

// Draws an empty plot, and returns it with the function that gives a gap's height. A gap of null is not finite.
function frame(id, label, gaps, parts) {
  const parent = document.getElementById(id);
  parent.replaceChildren();
  const svg = shape(parent, "svg", { viewBox: "0 0 1000 300", role: "img", "aria-label": `gap against ${label}` });
  const y = logAxis([1, ...gaps.filter((gap) => gap > 0)], 10, BOTTOM, TOP);
  const [above, below] = [TOP - 17, BOTTOM + 17];
  for (const [height, text] of [[above, "NaN, Inf"], [below, "0"], ...y.ticks.map((t) => [y.at(t), tickLabel(t)])]) {
    shape(svg, "line", { x1: LEFT, x2: RIGHT, y1: height, y2: height });
    shape(svg, "text", { x: LEFT - 6, y: height + 4, "text-anchor": "end" }, text);
  }
  shape(svg, "text", { x: (LEFT + RIGHT) / 2, y: 292, "text-anchor": "middle" }, label);
  parts.forEach((part, index) => shape(svg, "text", { x: LEFT + 130 * index, y: 16, style: `fill: ${PARTS.get(part)}` }, `● ${part}`));
  return [svg, (gap) => (gap === null ? above : gap > 0 ? y.at(gap) : below)];
}

function mark(svg, cx, cy, part, text) {
  shape(shape(svg, "circle", { cx, cy, r: 3, fill: PARTS.get(part) }), "title", {}, text);
}

function plotDepth() {
  const own = tensors.filter((tensor) => tensor.step === Number(document.getElementById("step").value));
  const gaps = own.flatMap((tensor) => [tensor.gap, tensor.allowed]);
  const [svg, height] = frame("by-depth", "tensors, in the order of the step", gaps, [...PARTS.keys()].slice(0, 3));
  const across = (index) => LEFT + ((index + 0.5) / own.length) * (RIGHT - LEFT);
  const line = own.map((tensor, index) => `${across(index)},${height(tensor.allowed)}`);
  shape(svg, "polyline", { points: line.join(" "), fill: "none", stroke: "#888" });
  own.forEach(({ part, name, gap }, index) => mark(svg, across(index), height(gap), part, `${name}: ${gap ?? "not finite"}`));
}

function plotSteps() {
  const series = new Map([...PARTS.keys()].map((part) => [part, new Map(part === "weights" ? weights : [])]));
  for (const { step, part, gap } of tensors) {
    const largest = series.get(part).get(step);
    series.get(part).set(step, gap === null || largest === null ? null : Math.max(gap, largest ?? 0));
  }
  const all = [...series.values()].flatMap((gaps) => [...gaps]);
  const [svg, height] = frame("by-step", "step", all.map(([, gap]) => gap), [...PARTS.keys()]);
  const x = logAxis(all.map(([step]) => step), 2, LEFT + 12, RIGHT - 12);
  for (const tick of x.ticks.filter((tick) => tick >= 1)) shape(svg, "text", { x: x.at(tick), y: 274, "text-anchor": "middle" }, tick);
  for (const [part, gaps] of series) {
    const line = [...gaps].map(([step, gap]) => `${x.at(step)},${height(gap)}`);
    shape(svg, "polyline", { points: line.join(" "), fill: "none", stroke: PARTS.get(part) });
    for (const [step, gap] of gaps) mark(svg, x.at(step), height(gap), part, `${part}, step ${step}: ${gap ?? "not finite"}`);
  }
}

const choice = document.getElementById("step");
choice.append(...steps.map((step) => new Option(step, step, false, step === parting)));
choice.addEventListener("input", plotDepth);
plotDepth();
plotSteps();
