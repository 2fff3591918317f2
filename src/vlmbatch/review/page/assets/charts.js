// The histogram and the confusion matrix, both of all rows. `filter(values)` makes a button set the filters.

const MAX_BARS = 200;
const MAX_MATRIX_LABELS = 30;

function heading(title, note) {
  return make("h2", title, " ", make("span.note", note));
}

function histogram(step, filter) {
  const sorted = [...countsOf("label", step)].sort((a, b) => b[1] - a[1] || byName(a[0], b[0]));
  const bars = sorted
    .slice(0, MAX_BARS)
    .map(([label, count]) => filter(bar("button.bar", nameOf(step, label), count / sorted[0][1], number(count)), { label }));
  const note = sorted.length > MAX_BARS ? `the ${MAX_BARS} most common of ${number(sorted.length)}` : "by number of rows";
  return [heading(step.name || "Labels", note), make("div.scroll", bars)];
}

function headCell(text, selector = "span") {
  return make("th", set(make(selector, text), { title: text }));
}

function countCell(count, total, isRight, title, values, filter) {
  if (!count) return make("td");
  const cell = set(make(isRight ? "button.good" : "button.bad", number(count)), { title });
  cell.style.setProperty("--share", percent(0.12 + (0.43 * count) / total));
  return make("td", filter(cell, { ...values, search: "", group: "" })); // it promises just these rows
}

function table(head, lines) {
  return make("div.scroll", make("table", make("thead", make("tr", make("th"), head)), make("tbody", lines)));
}

function confusionMatrix(step, filter) {
  const [cells, sums, mistakes] = [new Map(), new Map(), new Map()];
  const add = (counts, key, count) => counts.set(key, (counts.get(key) ?? 0) + count);
  for (const [[truth, label], count] of countsOf("pair", step)) {
    add(cells, JSON.stringify([truth, label]), count);
    add(sums, truth, count);
    for (const each of [truth, label]) add(mistakes, each, truth === label ? 0 : count);
  }
  const all = [...mistakes.keys()].sort((a, b) => mistakes.get(b) - mistakes.get(a));
  const labels = all.slice(0, MAX_MATRIX_LABELS).sort(byName);
  const line = (truth) =>
    make(
      "tr",
      headCell(nameOf(step, truth)),
      labels.map((label) => {
        const title = `${nameOf(step, truth)} taken for ${nameOf(step, label)}`;
        const count = cells.get(JSON.stringify([truth, label]));
        return countCell(count, sums.get(truth), truth === label, title, { truth, label }, filter);
      }),
    );
  const part = all.length > labels.length ? `; the ${labels.length} most confused of ${number(all.length)} labels` : "";
  return [
    heading(keyOf(step, "Confusion matrix"), `${step.truthColumn} down, the result's label across${part}`),
    table(
      labels.map((label) => headCell(nameOf(step, label), "span.upright")),
      labels.filter((label) => sums.has(label)).map(line),
    ),
  ];
}

// A row with several labels has no one cell in a matrix, so each label gets its own counts.
function labelTable(step, filter) {
  const [truths, missed, wronglyGiven] = ["truth", "missed", "wrongly given"].map((facet) => countsOf(facet, step));
  const mistakes = (label) => (missed.get(label) ?? 0) + (wronglyGiven.get(label) ?? 0);
  const all = [...new Set([...truths.keys(), ...wronglyGiven.keys()])].sort((a, b) => mistakes(b) - mistakes(a));
  const line = (label) => {
    const name = nameOf(step, label);
    const [isTrue, isMissed, isWrong] = [truths, missed, wronglyGiven].map((counts) => counts.get(label) ?? 0);
    const total = isTrue + isWrong;
    return make(
      "tr",
      headCell(name),
      countCell(isTrue - isMissed, total, true, `${name} found`, { truth: label, label }, filter),
      countCell(isMissed, total, false, `${name} missed`, { truth: label, status: "missed" }, filter),
      countCell(isWrong, total, false, `${name} wrongly given`, { label, status: "wrongly given" }, filter),
    );
  };
  const part = all.length > MAX_BARS ? `; the ${MAX_BARS} most confused of ${number(all.length)} labels` : "";
  return [
    heading(keyOf(step, "Confusion by label"), `against ${step.truthColumn}${part}`),
    table(["found", "missed", "wrongly given"].map((text) => headCell(text)), all.slice(0, MAX_BARS).sort(byName).map(line)),
  ];
}

function charts(filter) {
  const judged = steps.filter((step) => countsOf("judged").has(step.name) && step.truthColumn);
  const tables = judged.map((step) => (step.kind === "labels" ? labelTable : confusionMatrix)(step, filter));
  return [
    ...steps.filter((step) => ["label", "labels", "boxes"].includes(step.item) && countsOf("label", step).size).map((step) => make("section.histogram", histogram(step, filter))),
    ...(tables.length ? [set(make("section", tables), { id: "matrix" })] : []),
  ];
}
