// Elements, number formats and axes. Text reaches the page only as text nodes, never as markup.

const PALETTE = ["#2f6f9f", "#d1772b", "#3f9463", "#b0443f", "#7d5ba6", "#8a6a4f", "#c9639f", "#6b7780"];

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) if (child !== null) element.append(child);
  return element;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const tooltip = (text) => svg("title", {}, text);

const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const extent = (values) =>
  values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
const shortened = (text, most) => (text.length > most ? text.slice(0, most - 1) + "…" : text);

function formatNumber(value) {
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-4)) return value.toExponential(1).replace(".0", "");
  if (size >= 1e6) return formatNumber(value / 1e6) + "M";
  return size >= 1e4 ? formatNumber(value / 1e3) + "k" : String(Number(value.toPrecision(4)));
}
const formatSeconds = (seconds) =>
  Math.abs(seconds) < 1e-3 ? (seconds * 1e6).toFixed(1) + " µs" : (seconds * 1e3).toFixed(2) + " ms";
function formatBytes(bytes) {
  if (bytes < 2 ** 20) return (bytes / 2 ** 10).toFixed(1) + " KiB";
  return bytes < 2 ** 30 ? (bytes / 2 ** 20).toFixed(1) + " MiB" : (bytes / 2 ** 30).toFixed(2) + " GiB";
}

// An axis has ticks, and `share` maps a value to its place from 0 to 1.
function linearAxis(title, [low, high]) {
  if (low === high) [low, high] = [Math.min(low, 0), Math.max(2 * high, 0) || 1];
  const power = 10 ** Math.floor(Math.log10((high - low) / 5));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power * 6 >= high - low);
  const first = Math.ceil(low / step - 1e-9);
  const ticks = Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, i) => (first + i) * step);
  return { title, ticks, low, high, share: (value) => (value - low) / (high - low) };
}
function logAxis(title, [low, high]) {
  const first = Math.floor(Math.log10(low));
  const count = Math.max(Math.ceil(Math.log10(high)) - first, 1);
  const ticks = Array.from({ length: count + 1 }, (_, i) => 10 ** (first + i));
  return { title, ticks, low: ticks[0], high: ticks[count], share: (value) => (Math.log10(value) - first) / count };
}

// `draw` is given the functions from values to pixels, and returns the marks.
function chart(width, height, xAxis, yAxis, draw) {
  const [left, right, top, bottom] = [56, width - 14, 8, height - 34];
  const x = (value) => left + xAxis.share(value) * (right - left);
  const y = (value) => bottom - yAxis.share(value) * (bottom - top);
  const middle = { "text-anchor": "middle" };
  return svg("svg", { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img" },
    xAxis.ticks.flatMap((tick) => [
      svg("line", { class: "grid", x1: x(tick), x2: x(tick), y1: top, y2: bottom }),
      svg("text", { x: x(tick), y: bottom + 14, ...middle }, formatNumber(tick))]),
    yAxis.ticks.flatMap((tick) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: left - 5, y: y(tick) + 4, "text-anchor": "end" }, formatNumber(tick))]),
    svg("text", { x: (left + right) / 2, y: height - 4, ...middle }, xAxis.title),
    svg("text", { transform: `translate(10 ${(top + bottom) / 2}) rotate(-90)`, ...middle }, yAxis.title),
    draw(x, y));
}

const polyline = (points, x, y, color) =>
  svg("polyline", { fill: "none", stroke: color, "stroke-width": 1.5, "stroke-linejoin": "round",
                    points: points.map(([a, b]) => `${x(a).toFixed(1)},${y(b).toFixed(1)}`).join(" ") });

const legend = (entries) =>
  html("div", { class: "legend" },
    entries.map(([name, color]) => html("span", {}, html("i", { style: `background: ${color}` }), name)));

const section = (id, title, note, ...content) =>
  html("section", { id }, html("h2", {}, title), note ? html("p", { class: "note" }, note) : null, ...content);
