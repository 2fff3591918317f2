// The histogram and the confusion matrix, both of all rows. `filter(values)` makes a button set the filters.

const MOST_BARS = 200;
const MOST_MATRIX_LABELS = 30;

function heading(title, note) {
  return make("h2", title, " ", make("span.note", note));
}

function histogram(counts, filter) {
  const sorted = [...counts].sort((a, b) => b[1] - a[1] || byName(a[0], b[0]));
  const bars = sorted
    .slice(0, MOST_BARS)
    .map(([label, count]) => filter(bar("button.bar", nameOf(label), count / sorted[0][1], number(count)), { label }));
  const note = sorted.length > MOST_BARS ? `the ${MOST_BARS} most common of ${number(sorted.length)}` : "by number of rows";
  return [heading("Labels", note), make("div.scroll", bars)];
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

function confusionMatrix(judged, filter) {
  const pairOf = (row) => [row.truth[0], labelsOf(row)[0]];
  const totals = tally(judged, (row) => [row.truth[0]]);
  const cells = tally(judged, (row) => [String(pairOf(row))]);
  const mistakes = tally(judged, (row) => (row.right ? NOTHING : pairOf(row)));
  const all = [...tally(judged, pairOf).keys()];
  all.sort((a, b) => (mistakes.get(b) ?? 0) - (mistakes.get(a) ?? 0));
  const labels = all.slice(0, MOST_MATRIX_LABELS).sort(byName);
  const line = (truth) =>
    make(
      "tr",
      headCell(nameOf(truth)),
      labels.map((label) => {
        const title = `${nameOf(truth)} taken for ${nameOf(label)}`;
        const count = cells.get(String([truth, label]));
        return countCell(count, totals.get(truth), truth === label, title, { truth, label }, filter);
      }),
    );
  const part = all.length > labels.length ? `; the ${labels.length} most confused of ${number(all.length)} labels` : "";
  return [
    heading("Confusion matrix", `${about.truthColumn} down, the model's label across${part}`),
    table(
      labels.map((label) => headCell(nameOf(label), "span.upright")),
      labels.filter((label) => totals.has(label)).map(line),
    ),
  ];
}

// A row with several labels has no one cell in a matrix, so each label gets its own counts.
function labelTable(judged, filter) {
  const found = tally(judged, (row) => row.truth.filter((label) => labelsOf(row).includes(label)));
  const truths = tally(judged, (row) => row.truth);
  const given = tally(judged, (row) => row.labels ?? NOTHING);
  const labels = [...new Set([...truths.keys(), ...given.keys()])].sort(byName);
  const line = (label) => {
    const [both, isTrue, isGiven] = [found, truths, given].map((counts) => counts.get(label) ?? 0);
    const total = isTrue + isGiven - both;
    return make(
      "tr",
      headCell(nameOf(label)),
      countCell(both, total, true, "", { truth: label, label }, filter),
      countCell(isTrue - both, total, false, "", { truth: label, status: "wrong" }, filter),
      countCell(isGiven - both, total, false, "", { label, status: "wrong" }, filter),
    );
  };
  return [
    heading("Confusion by label", `against ${about.truthColumn}`),
    table(["found", "missed", "wrongly given"].map((text) => headCell(text)), labels.slice(0, MOST_BARS).map(line)),
  ];
}
