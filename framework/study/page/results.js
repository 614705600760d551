// What trained weights score on a set: the measures, the confusion matrix and the worst mistakes.

const formatMeasure = (value) => (value === null ? "-" : formatNumber(value));
const inWords = (name) => name.replaceAll("_", " ").replace("iou", "IoU").replace("f1", "F1");

function resultFigures(results) {
  const entries = [...Object.entries(results.measures), ["samples scored", results.samples]];
  return html("div", { class: "figures" },
    entries.map(([name, value]) => html("div", {}, html("b", {}, formatMeasure(value)), inWords(name))));
}

function labelTable({ task, labels }) {
  if (labels.length === 0) return null;
  const columns = Object.keys(labels[0]).filter((key) => key !== "name" && key !== "label" && key !== "count");
  const what = { classes: "class", masks: "class", tags: "tag", numbers: "column" }[task];
  const row = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  return section("labels", `By ${what}`, "",
    html("div", { class: "scroll" }, html("table", {},
      row("th", [what, task === "masks" ? "pixels" : "samples", ...columns.map(inWords)]),
      labels.map((label) => row("td", [label.name, formatNumber(label.count), ...columns.map((key) => formatMeasure(label[key]))])))));
}

function confusionMatrix({ task, labels, confusion }) {
  if (confusion.length === 0) return null;
  const [MOST, CELL, MARGIN] = [24, 34, 120];
  const wrong = new Map();
  const totals = new Map();
  const add = (map, key, count) => map.set(key, (map.get(key) ?? 0) + count);
  for (const [truth, predicted, count] of confusion) {
    add(totals, truth, count);
    if (truth !== predicted) for (const label of [truth, predicted]) add(wrong, label, count);
  }
  const shown = labels.toSorted((a, b) => (wrong.get(b.label) ?? 0) - (wrong.get(a.label) ?? 0))
    .slice(0, MOST).sort((a, b) => a.label - b.label);
  const places = new Map(shown.map(({ label }, i) => [label, i]));
  const at = (place) => MARGIN + (place + 0.5) * CELL;
  const side = MARGIN + shown.length * CELL;
  const cell = ([truth, predicted, count]) => {
    const [row, column] = [places.get(truth), places.get(predicted)];
    const share = count / totals.get(truth);
    const text = task === "masks" || count > 9999 ? `${Math.round(100 * share)}%` : count;
    return svg("g", { class: "cell", transform: `translate(${at(column)} ${at(row)})` },
      tooltip(`${count} of ${shown[row].name} taken for ${shown[column].name}`),
      svg("rect", { x: -CELL / 2, y: -CELL / 2, width: CELL - 1, height: CELL - 1,
        fill: PALETTE[truth === predicted ? 0 : 3], "fill-opacity": 0.12 + 0.88 * share }),
      svg("text", { y: 4, "text-anchor": "middle", class: share > 0.55 ? "light" : "dark" }, text));
  };
  const some = labels.length > MOST ? ` These are the ${MOST} classes with the most mistakes.` : "";
  return section("confusion", "Confusion", `A row for each true class, and a column for each predicted one.${some}`,
    svg("svg", { viewBox: `0 0 ${side} ${side}`, width: side, class: "matrix", role: "img" },
      shown.flatMap(({ name }, i) => [
        svg("text", { x: MARGIN - 6, y: at(i) + 4, "text-anchor": "end" }, tooltip(name), shortened(name, 18)),
        svg("text", { transform: `translate(${at(i) + 4} ${MARGIN - 6}) rotate(-90)` }, tooltip(name), shortened(name, 18))]),
      confusion.filter(([truth, predicted]) => places.has(truth) && places.has(predicted)).map(cell)));
}

function worstMistakes({ task, mistakes, pictures, legend: colours }) {
  if (mistakes.length === 0) return section("mistakes", "The worst mistakes", "There are none.");
  const masks = task === "masks";
  const figure = ({ file, truth, prediction, error }, i) => html("figure", { title: file },
    html("div", {}, pictures[i].map((src) => html("img", { src, alt: file }))),
    html("figcaption", {}, html("b", {}, file.split("/").slice(-2).join("/")),
      masks ? `${Math.round(100 * error)}% of the pixels are wrong`
        : [html("span", {}, `is: ${truth}`), html("span", {}, `said: ${prediction}`)]));
  return section("mistakes", "The worst mistakes",
    masks ? "Each has its true mask on the left, and the net's on the right. The first class is not tinted, and ignored pixels are hatched."
      : "As the net saw them. Some may be wrong labels.",
    masks ? legend(colours) : null,
    html("div", { class: masks ? "pictures pairs" : "pictures" }, mistakes.map(figure)));
}
