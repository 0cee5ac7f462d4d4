// Text from the report reaches the page only through textContent.
const PAGE = 100;
const $ = (id) => document.getElementById(id);
const { cases, statuses } = JSON.parse($("data").textContent);
const filters = $("filters").elements;
const FACETS = ["probe", "dtype", "status", "cause"];
const distinct = (values) => [...new Set(values)].filter(Boolean);
const probes = distinct([...$("overview").querySelectorAll("button")].map((button) => button.dataset.probe));
let matching = [];

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function offer(select, names) {
  const chosen = select.value;
  select.replaceChildren(...names.map((name) => new Option(name, name)));
  if (names.includes(chosen)) select.value = chosen;
}

function showMore() {
  const body = $("cases").tBodies[0];
  for (const c of matching.slice(body.rows.length, body.rows.length + PAGE)) {
    const row = add(body, "tr");
    add(add(row, "td"), "span", c.status, c.known ? "known" : c.status);
    const cell = add(row, "td", [c.id, c.where].filter(Boolean).join(" "));
    add(cell, "small", [c.cause, c.message].filter(Boolean).join(": "));
    add(cell, "code", c.command);
    for (const figure of c.figures) add(row, "td", figure);
  }
  $("shown").textContent = `${body.rows.length} of ${matching.length} shown`;
  $("more").hidden = body.rows.length === matching.length;
}

function showPlots() {
  const measured = matching.filter((c) => c.figures[0] !== "-" && Object.keys(c.sizes).length);
  const present = new Set(measured.map((c) => c.probe));
  offer($("plot-probe"), probes.filter((probe) => present.has(probe)));
  const own = measured.filter((c) => c.probe === $("plot-probe").value);
  const spread = (name) => distinct(own.map((c) => c.sizes[name])).length;
  offer($("plot-size"), distinct(own.flatMap((c) => Object.keys(c.sizes))).sort((a, b) => spread(b) - spread(a)));
  const size = $("plot-size").value, points = own.filter((c) => c.sizes[size]);
  $("plots").replaceChildren();
  $("legend").replaceChildren();
  $("plot-controls").hidden = !points.length;
  if (!points.length) return add($("plots"), "p", "No matching case has a size.");
  for (const figure of ["ratio", "error"]) plot($("plots"), points, size, figure);
  for (const dtype of distinct(points.map((c) => c.dtype))) add($("legend"), "span", `■ ${dtype}`).style.color = colourOf(dtype);
  add($("legend"), "span", "● finding ○ pass");
}

function refresh() {
  const text = filters.text.value.toLowerCase(), chosen = FACETS.filter((name) => filters[name].value);
  const wanted = chosen.map((name) => [name, filters[name].value]);
  matching = cases.filter(
    (c) => wanted.every(([name, value]) => c[name] === value) && `${c.id} ${c.message ?? ""}`.toLowerCase().includes(text),
  );
  const findings = matching.filter((c) => c.status !== "pass" && c.status !== "skip");
  const groups = new Set(findings.map((c) => JSON.stringify([c.probe, c.cause])));
  for (const article of $("findings").querySelectorAll("[data-group]")) {
    article.hidden = !groups.has(JSON.stringify(JSON.parse(article.dataset.group)));
  }
  $("cases").tBodies[0].replaceChildren();
  showMore();
  showPlots();
}

function choose({ probe = "", dtype = "" }) {
  $("filters").reset();
  filters.probe.value = probe;
  filters.dtype.value = dtype;
  refresh();
}

const isNew = (c) => c.status !== "pass" && c.status !== "skip" && !c.known;
cases.sort((a, b) => isNew(b) - isNew(a) || statuses.indexOf(a.status) - statuses.indexOf(b.status) || (b.excess ?? 0) - (a.excess ?? 0));
for (const name of FACETS) {
  filters[name].append(...distinct(cases.map((c) => c[name])).sort().map((value) => new Option(value, value)));
}
$("filters").addEventListener("input", refresh);
$("filters").addEventListener("submit", (event) => event.preventDefault());
$("clear").addEventListener("click", () => choose({}));
$("overview").addEventListener("click", ({ target }) => {
  if (!target.dataset.probe) return;
  choose(target.dataset);
  $("known-in-full")?.setAttribute("open", "");
  ($("findings").querySelector("article:not([hidden])") ?? $("plots")).scrollIntoView({ block: "center" });
});
$("plot-controls").addEventListener("input", showPlots);
$("more").addEventListener("click", showMore);
refresh();
