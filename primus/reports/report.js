// Redraws the charts of curves.py, so that a reader can zoom and hide runs. A run's text is only read from the page.
const WIDTH = 600, HEIGHT = 300, LEFT = 56, RIGHT = 590, TOP = 10, BOTTOM = 276;
const figures = [...document.querySelectorAll(".charts figure")];
const labels = [...document.querySelectorAll(".legend label")];
const tip = Object.assign(document.body.appendChild(document.createElement("div")), { className: "tip", hidden: true });
let steps = null; // the zoom: its steps are every chart's, and its values one chart's own

function add(parent, name, attributes, text = "") {
  const element = parent.appendChild(document.createElementNS(parent.namespaceURI, name));
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return element;
}

const isShown = (line) => labels[line.run].control.checked;
const extent = (values) => values.reduce(([a, b], v) => [Math.min(a, v), Math.max(b, v)], [Infinity, -Infinity]);
const short = (v) => (v && (Math.abs(v) < 1e-3 || Math.abs(v) >= 1e7) ? (+v.toPrecision(4)).toExponential() : String(+v.toPrecision(7)));

function padded([low, high], share) {
  const margin = (high - low) * share || (low === high ? Math.abs(low) / 10 || 1 : 0);
  return low > high ? [0, 1] : [low - margin, high + margin];
}

function ticks([low, high], least = 0) {
  const unit = 10 ** Math.floor(Math.log10((high - low) / 6));
  const gap = Math.max(least, unit * [1, 2, 5, 10].find((each) => (high - low) / (unit * each) <= 7));
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, n) => (first + n) * gap);
}

function valueTicks(chart, [low, high]) {
  if (!chart.is_log) return ticks([low, high]);
  if (high - low < 1) return ticks([10 ** low, 10 ** high]);
  const decades = ticks([Math.floor(low), high], 1).map((power) => 10 ** power);
  const all = high - low < 2.5 ? decades.flatMap((each) => [each, 2 * each, 5 * each]) : decades;
  return all.filter((each) => each >= 10 ** low && each <= 10 ** high);
}

function draw(chart, number) {
  const scale = chart.is_log ? Math.log10 : (value) => value;
  const lines = chart.lines.filter(isShown), calm = lines.filter((line) => line.sets_range);
  const across = steps ?? padded(extent(lines.flatMap((line) => line.steps)), 0.01);
  const pointsOf = (line) => line.steps.map((step, at) => [step, line.values[at]]).filter(([, v]) => isFinite(scale(v)));
  const inView = (calm.length ? calm : lines).flatMap(pointsOf).filter(([s]) => s >= across[0] && s <= across[1]);
  const up = chart.zoom ?? padded(extent(inView.map(([, value]) => scale(value))), 0.05);
  const x = (step) => LEFT + ((step - across[0]) / (across[1] - across[0])) * (RIGHT - LEFT);
  const y = (value) => Math.max(-1e5, BOTTOM - ((scale(value) - up[0]) / (up[1] - up[0])) * (BOTTOM - TOP));

  const old = figures[number].querySelector("svg"), svg = document.createElementNS(old.namespaceURI, "svg");
  svg.setAttribute("viewBox", `0 0 ${WIDTH} ${HEIGHT}`);
  old.replaceWith(svg);
  for (const step of ticks(across, 1)) {
    add(svg, "line", { class: "grid", x1: x(step), x2: x(step), y1: TOP, y2: BOTTOM });
    add(svg, "text", { x: x(step), y: BOTTOM + 17, "text-anchor": "middle" }, step.toLocaleString("en"));
  }
  for (const value of valueTicks(chart, up)) {
    add(svg, "line", { class: "grid", x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) });
    add(svg, "text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, short(value));
  }
  const box = { x: LEFT, y: TOP, width: RIGHT - LEFT, height: BOTTOM - TOP };
  const plot = add(svg, "svg", { ...box, viewBox: Object.values(box).join(" ") });
  const points = [];
  for (const line of lines) {
    const group = add(plot, "g", { "data-run": line.run, stroke: line.colour, fill: line.colour });
    const own = pointsOf(line).map(([step, value]) => ({ x: x(step), y: y(value), step, value, run: line.run }));
    add(group, "polyline", { points: own.map((p) => `${p.x},${p.y}`).join(" "), "stroke-dasharray": line.dashes.join(" ") });
    for (const p of line.has_dots ? own : []) add(group, "circle", { cx: p.x, cy: p.y, r: 2 });
    for (const p of line.ends_in_branch ? own.slice(-1) : []) add(group, "path", { d: `M${p.x} ${p.y - 5}l5 5-5 5-5-5z` });
    for (const step of line.changes) add(group, "path", { class: "change", d: `M${x(step - 0.5)} ${TOP}V${BOTTOM}` });
    points.push(...own);
  }
  listen(chart, svg, points, (p) => [
    across[0] + ((p.x - LEFT) / (RIGHT - LEFT)) * (across[1] - across[0]),
    up[0] + ((BOTTOM - p.y) / (BOTTOM - TOP)) * (up[1] - up[0]),
  ]);
}

function listen(chart, svg, points, valuesAt) {
  const place = (event) => new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  const frame = add(svg, "path", { class: "frame" });
  let start = null;
  svg.onpointerdown = (event) => (start = place(event));
  svg.onpointermove = (event) => {
    const here = place(event), distance = (p) => Math.hypot(p.x - here.x, p.y - here.y);
    frame.setAttribute("d", start ? `M${start.x} ${start.y}H${here.x}V${here.y}H${start.x}z` : "");
    const nearest = points.reduce((best, p) => (distance(p) < (best ? distance(best) : 20) ? p : best), null);
    tip.hidden = !nearest;
    highlight(nearest?.run);
    if (!nearest) return;
    tip.textContent = `${labels[nearest.run].textContent}\nstep ${nearest.step}: ${short(nearest.value)}`;
    tip.style.translate = `calc(min(${event.clientX + 14}px, 100vw - 100% - 20px)) ${event.clientY + 14}px`;
  };
  svg.onpointerup = (event) => {
    const end = place(event), [from, to] = [start ?? end, end].map(valuesAt);
    if (start && Math.abs(end.x - start.x) > 8 && Math.abs(to[0] - from[0]) >= 1) {
      steps = extent([from[0], to[0]]);
      chart.zoom = Math.abs(end.y - start.y) > 20 ? extent([from[1], to[1]]) : null;
      CHARTS.forEach(draw);
    }
    start = null;
  };
  svg.onpointerleave = () => ((start = null), (tip.hidden = true), frame.removeAttribute("d"), highlight());
  svg.ondblclick = () => ((steps = null), CHARTS.forEach((each) => (each.zoom = null)), CHARTS.forEach(draw));
}

function highlight(run) {
  for (const each of document.querySelectorAll("g[data-run]")) {
    each.classList.toggle("faint", run !== undefined && +each.dataset.run !== run);
  }
}

function showChosen() {
  for (const bar of document.querySelectorAll(".bars [data-run]")) bar.hidden = !isShown(bar.dataset);
  CHARTS.forEach(draw);
}

labels.forEach((label, run) => {
  label.onchange = showChosen;
  label.onpointerenter = () => highlight(run);
  label.onpointerleave = () => highlight();
  label.ondblclick = () => {
    const isAlone = labels.every((each) => each === label || !each.control.checked);
    for (const each of labels) each.control.checked = isAlone || each === label;
    showChosen();
  };
});
CHARTS.forEach((chart, number) => {
  const label = figures[number].firstChild.appendChild(document.createElement("label"));
  const box = Object.assign(document.createElement("input"), { type: "checkbox", checked: chart.is_log });
  box.onchange = () => ((chart.is_log = box.checked), (chart.zoom = null), draw(chart, number));
  label.append(box, "log");
});
document.querySelector(".help").textContent =
  "Drag to zoom, and double-click to see it all. Untick a run to hide it, or double-click it to see it alone.";
showChosen();
