// The histogram and the confusion matrix, both of all rows. `filter(values)` makes a button set the filters.

const MAX_BARS = 200;
const MAX_MATRIX_LABELS = 30;

function heading(title, note) {
  return make("h2", title, " ", make("span.note", note));
}

function histogram(step, filter) {
  const counts = tally(rows, (row) => labelKeys(row, step));
  const sorted = [...counts].sort((a, b) => b[1] - a[1] || byName(a[0], b[0]));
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
  const button = set(make(isRight ? "button.good" : "button.bad", number(count)), { title });
  button.style.setProperty("--share", percent(0.12 + (0.43 * count) / total));
  return make("td", filter(button, values));
}

function table(head, lines) {
  return make("div.scroll", make("table", make("thead", make("tr", make("th"), head)), make("tbody", lines)));
}

function confusionMatrix(step, judged, filter) {
  const pairOf = (row) => [partOf(row, step).truth[0], labelKeys(row, step)[0]];
  const totals = tally(judged, (row) => [pairOf(row)[0]]);
  const cells = tally(judged, (row) => [String(pairOf(row))]);
  const mistakes = tally(judged, (row) => (partOf(row, step).right ? NOTHING : pairOf(row)));
  const all = [...tally(judged, pairOf).keys()];
  all.sort((a, b) => (mistakes.get(b) ?? 0) - (mistakes.get(a) ?? 0));
  const labels = all.slice(0, MAX_MATRIX_LABELS).sort(byName);
  const line = (truth) =>
    make(
      "tr",
      headCell(nameOf(step, truth)),
      labels.map((label) => {
        const title = `${nameOf(step, truth)} taken for ${nameOf(step, label)}`;
        const count = cells.get(String([truth, label]));
        return countCell(count, totals.get(truth), truth === label, title, { truth, label }, filter);
      }),
    );
  const part = all.length > labels.length ? `; the ${labels.length} most confused of ${number(all.length)} labels` : "";
  return [
    heading(keyOf(step, "Confusion matrix"), `${step.truthColumn} down, the model's label across${part}`),
    table(
      labels.map((label) => headCell(nameOf(step, label), "span.upright")),
      labels.filter((label) => totals.has(label)).map(line),
    ),
  ];
}

// A row with several labels has no one cell in a matrix, so each label gets its own counts.
function labelTable(step, judged, filter) {
  const truths = tally(judged, (row) => partOf(row, step).truth);
  const missed = tally(judged, (row) => partOf(row, step).missed);
  const wronglyGiven = tally(judged, (row) => partOf(row, step).wronglyGiven);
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
