// The report's sections, from the data that `cortado report` put in the page.

const [FORWARD, BACKWARD, WORKSPACE] = PALETTE;

// Training curves

function curveSection(id, title, series) {
  const points = series.flatMap((line) => line.points);
  const [low, high] = extent(points.map((point) => point[1]));
  const yAxis = id === "loss" && low > 0 && high / low > 30 ? logAxis("", [low, high]) : linearAxis("", [Math.min(low, 0), high]);
  const color = (i) => PALETTE[i % PALETTE.length];
  const marks = (x, y) => series.flatMap((line, i) => [
    polyline(line.points, x, y, color(i)),
    ...(line.points.length > 40 ? [] : line.points).map(([iteration, value]) =>
      svg("circle", { cx: x(iteration), cy: y(value), r: 2.5, fill: color(i) },
        tooltip(`${line.name} = ${value} at iteration ${iteration}`)))]);
  return section(id, title, "",
    chart(380, 200, linearAxis("iteration", extent(points.map((point) => point[0]))), yAxis, marks),
    legend(series.map((line, i) => [`${line.name}: ${formatNumber(line.points.at(-1)[1])}`, color(i)])));
}

function curves(runs) {
  const groups = { loss: ["Loss"], accuracy: ["Accuracy"], rate: ["Learning rate"], other: ["Other outputs"] };
  for (const [run, metrics] of Object.entries(runs)) {
    for (const [name, all] of Object.entries(metrics)) {
      const points = all.filter((point) => point[1] !== null);
      // "loss" is the smoothed form of "train/loss", and a tensor's values would swamp a chart.
      const repeats = name === "train/loss" && "loss" in metrics;
      if (points.length === 0 || repeats || name.endsWith("]") || name === "iterations_per_second") continue;
      const group = /acc|top[-_]?\d|iou|precision|recall|f1/i.test(name) ? "accuracy" : /loss/i.test(name) ? "loss" : name === "rate" ? name : "other";
      groups[group].push({ name: Object.keys(runs).length > 1 ? `${run} ${name}` : name, points });
    }
  }
  return html("div", { class: "columns" }, Object.entries(groups)
    .filter(([, group]) => group.length > 1)
    .map(([id, [title, ...series]]) => curveSection(id, title, series)));
}

// The step

function figures(step) {
  const seconds = step.measured ? step.timing.step : sum(step.launches, (launch) => launch.seconds);
  const entries = [
    [formatSeconds(seconds), step.measured ? "a step, measured" : "a step, estimated"],
    [formatSeconds(sum(step.launches, (launch) => launch.floor_seconds)), "its launches' floor"],
    [formatNumber(step.config.batch / seconds), "samples a second"],
    [step.launches.length, `launches for ${step.layers.length} layers`],
    [formatBytes(sum(step.launches, (launch) => launch.bytes)), "read and written"],
    [formatBytes(step.arena_bytes + step.fixed_bytes), "of memory"]];
  return html("div", { class: "figures" }, entries.map(([value, name]) => html("div", {}, html("b", {}, value), name)));
}

const launchText = (launch, number) =>
  `#${number} ${launch.labels.join(" + ")}\n${launch.problem}\n` +
  `${[launch.choice.engine, launch.choice.config].filter(Boolean).join(":")}: ` +
  `${formatSeconds(launch.seconds)}, floor ${formatSeconds(launch.floor_seconds)}`;

function roofline(step) {
  const launches = step.launches.map((launch, number) => ({ ...launch, number }))
    .filter((launch) => launch.bytes > 0 && launch.seconds > 0)
    .sort((a, b) => b.seconds - a.seconds);
  if (launches.length === 0) return null;
  const peak = step.flops_per_second / 1e12;
  const bandwidth = step.bytes_per_second / 1e12;
  // Launches that only move bytes are drawn at the left edge, and tiny ones at the bottom.
  const intensity = (launch) => Math.max(launch.flops / launch.bytes, 1);
  const rate = (launch) => Math.max((intensity(launch) * launch.bytes) / launch.seconds / 1e12, bandwidth / 30);
  const xAxis = logAxis("FLOP per byte", extent([...launches.map(intensity), (2 * peak) / bandwidth, 1]));
  const yAxis = logAxis("TFLOP/s", extent([...launches.map(rate), peak, xAxis.low * bandwidth]));
  const kinds = ["conv_fprop", "conv_dgrad", "conv_wgrad", "matmul", "other"];
  const color = (name) => PALETTE[kinds.findIndex((kind) => kind === "other" || name.startsWith(kind))];
  const roof = [[xAxis.low, xAxis.low * bandwidth], [peak / bandwidth, peak], [xAxis.high, peak]];
  return section("roofline", "Roofline", "A circle's area is a launch's time. Those that only move bytes are drawn at 1 FLOP per byte.",
    chart(580, 270, xAxis, yAxis, (x, y) => [
      polyline(roof, x, y, "#2a2420"),
      ...launches.map((launch) => svg("circle", {
        cx: x(intensity(launch)), cy: y(rate(launch)), fill: color(launch.primitive), "fill-opacity": 0.55,
        r: Math.max(1.5, 9 * Math.sqrt(launch.seconds / launches[0].seconds)),
      }, tooltip(launchText(launch, launch.number))))]),
    legend(kinds.map((kind) => [kind, color(kind)])));
}

function arena(step) {
  if (step.placements.length === 0) return null;
  const MIB = 2 ** 20;
  const color = (buffer) =>
    buffer.label.endsWith(" workspace") ? WORKSPACE : buffer.label.includes(" backward ") ? BACKWARD : FORWARD;
  return section("arena", `Arena: ${formatBytes(step.arena_bytes)}`,
    `A box for each buffer, over the launches for which it lives. Unshared, they would take ${formatBytes(sum(step.placements, (buffer) => buffer.bytes))}.`,
    chart(580, 270, linearAxis("launch", [0, step.launches.length]), linearAxis("offset, MiB", [0, step.arena_bytes / MIB]),
      (x, y) => step.placements.map((buffer) => svg("rect", {
        x: x(buffer.first_step), width: x(buffer.last_step + 1) - x(buffer.first_step),
        y: y((buffer.offset + buffer.bytes) / MIB), height: y(0) - y(buffer.bytes / MIB),
        fill: color(buffer), "fill-opacity": 0.8, stroke: "#fff", "stroke-width": 0.3,
      }, tooltip(`${buffer.label}: ${formatBytes(buffer.bytes)}, #${buffer.first_step} to #${buffer.last_step}`)))),
    legend([["made going forward", FORWARD], ["made going backward", BACKWARD], ["workspace", WORKSPACE]]));
}

// The net's layers and then the work that belongs to none, each with its launches and their times.
function rowsOf(step) {
  const rows = step.layers.map((layer) => ({ ...layer }));
  for (const { layer } of step.launches) {
    if (!rows.some((row) => row.name === layer)) rows.push({ name: layer, type: "", bottoms: [], tops: [] });
  }
  rows.forEach((row, index) => Object.assign(row, { index, launches: [], details: [], lane: 0 }));
  const byName = new Map(rows.map((row) => [row.name, row]).reverse());
  step.launches.forEach((launch, number) => {
    byName.get(launch.layer).launches.push(launch);
    byName.get(launch.layer).details.push(launchText(launch, number));
    // Neighbours that share a launch of the forward pass form a fused group.
    const fused = new Set(launch.labels.map((label) => byName.get(label)?.index));
    for (const index of fused) if (fused.has(index - 1)) rows[index].joinsPrevious = true;
    for (const label of launch.labels.slice(1)) {
      const row = byName.get(label) ?? byName.get(label.replace(/ backward$/, ""));
      if (row && row.name !== launch.layer) row.fusedInto ??= launch.layer;
    }
  });
  for (const row of rows) {
    row.forward = sum(row.launches, (launch) => (launch.backward ? 0 : launch.seconds));
    row.backward = sum(row.launches, (launch) => (launch.backward ? launch.seconds : 0));
    row.floor = sum(row.launches, (launch) => launch.floor_seconds);
  }
  return rows;
}

const timeLegend = () => legend([["forward", FORWARD], ["backward", BACKWARD], ["floor", "#2a2420"]]);

function layerTimes(step, rows) {
  const busy = rows.filter((row) => row.launches.length > 0);
  const longest = extent(busy.map((row) => Math.max(row.forward + row.backward, row.floor)))[1];
  const bar = (x, y, i, from, to, color) => svg("rect", {
    x: x(i + 0.1), width: x(0.8) - x(0), y: y(to * 1e3), height: y(from * 1e3) - y(to * 1e3), fill: color });
  const xAxis = { ...linearAxis("layers, in order; the list below names them", [0, busy.length]), ticks: [] };
  return section("times", "Time by layer", step.measured ? "" : "These are the cost model's estimates; nothing was run.",
    chart(1180, 150, xAxis, linearAxis("ms", [0, longest * 1e3]), (x, y) => busy.map((row, i) =>
      svg("g", {}, tooltip(`${row.name}: ${formatSeconds(row.forward + row.backward)}`),
        bar(x, y, i, 0, row.forward, FORWARD), bar(x, y, i, row.forward, row.forward + row.backward, BACKWARD),
        polyline([[i + 0.1, row.floor * 1e3], [i + 0.9, row.floor * 1e3]], x, y, "#2a2420")))),
    timeLegend());
}

// One edge from each blob's writer to each reader. An edge that skips layers takes a free lane at the side.
function edgesOf(rows) {
  const writers = new Map();
  const edges = [];
  for (const row of rows) {
    for (const blob of row.bottoms) if (writers.has(blob)) edges.push({ from: writers.get(blob), to: row.index });
    for (const blob of row.tops) writers.set(blob, row.index);
  }
  const placed = [];
  for (const edge of edges.sort((a, b) => a.to - a.from - (b.to - b.from))) {
    edge.lane = edge.to - edge.from > 1 ? 1 : 0;
    while (placed.some((other) => other.lane === edge.lane && other.from < edge.to && edge.from < other.to)) ++edge.lane;
    if (edge.lane > 0) placed.push(edge);
  }
  return edges;
}

function net(rows) {
  const [ROW, LANE, WIDTH, TYPE, BARS, BAR_WIDTH] = [19, 9, 1180, 260, 410, 250];
  const edges = edgesOf(rows);
  const left = 12 + LANE * extent([0, ...edges.map((edge) => edge.lane)])[1];
  const y = (index) => (index + 0.5) * ROW;
  const longest = extent(rows.map((row) => Math.max(row.forward + row.backward, row.floor)))[1] || 1;
  const length = (seconds) => (BAR_WIDTH * seconds) / longest;

  const groups = [];
  for (const row of rows) {
    if (!row.joinsPrevious) continue;
    if (!rows[row.index - 1].joinsPrevious) groups.push({ first: row.index - 1 });
    groups.at(-1).last = row.index;
  }
  const layer = (row) => {
    const engines = [...new Set(row.launches.map((launch) => `${launch.primitive} (${launch.choice.engine})`))];
    const words = engines.length > 0 ? engines.join(", ") : row.fusedInto ? `fused into ${row.fusedInto}` : "";
    const bar = (from, seconds, color) =>
      svg("rect", { x: BARS + length(from), width: length(seconds), y: -5, height: 10, fill: color });
    return svg("g", { class: "layer", transform: `translate(${left} ${y(row.index)})` },
      tooltip([row.name, ...row.details].join("\n\n")),
      svg("rect", { class: "row", x: -6, y: -ROW / 2, width: WIDTH, height: ROW, fill: "transparent" }),
      svg("circle", { r: 3, fill: "#5c5249" }),
      svg("text", { x: 12, y: 4 }, shortened(row.name, 34)),
      svg("text", { class: "minor", x: TYPE, y: 4 }, shortened(row.type, 20)),
      row.launches.length === 0 ? [] : [
        bar(0, row.forward, FORWARD), bar(row.forward, row.backward, BACKWARD),
        svg("rect", { x: BARS + length(row.floor), width: 1.5, y: -7, height: 14, fill: "#2a2420" }),
        svg("text", { x: BARS + BAR_WIDTH + 70, y: 4, "text-anchor": "end" }, formatSeconds(row.forward + row.backward))],
      svg("text", { class: "minor", x: BARS + BAR_WIDTH + 84, y: 4 }, shortened(words, 62)));
  };
  return section("net", "The net", "Shaded layers share launches, whose time counts towards the main one. Point at a layer for its calls.",
    timeLegend(),
    html("div", { class: "net" }, svg("svg", { width: WIDTH + Math.max(left - 60, 0), height: rows.length * ROW },
      groups.map(({ first, last }) => svg("rect", {
        class: "fused", x: left - 7, y: first * ROW + 1, width: BARS - 4, height: (last - first + 1) * ROW - 2, rx: 5 })),
      edges.map(({ from, to, lane }) => {
        const side = left - lane * LANE;
        return svg("path", { class: "edge", d: `M${left} ${y(from)}L${side} ${y(from + 0.5)}V${y(to - 0.5)}L${left} ${y(to)}` });
      }),
      rows.map(layer))));
}

function draw({ title, runs, results, step }) {
  document.title = title ?? (Object.keys(runs).length > 0 ? `Training: ${Object.keys(runs).join(", ")}` : "Results");
  const parts = [html("h1", {}, document.title), results && resultFigures(results), step && figures(step), curves(runs)];
  if (results) parts.push(html("div", { class: "columns" }, labelTable(results), confusionMatrix(results)), worstMistakes(results));
  if (step) {
    const rows = rowsOf(step);
    parts.push(html("div", { class: "columns" }, roofline(step), arena(step)), layerTimes(step, rows), net(rows));
  }
  fill(document.querySelector("main"), {}, parts);
}

draw(JSON.parse(document.getElementById("data").textContent));
