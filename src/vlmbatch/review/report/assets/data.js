// The rows, and which of them a choice of filters leaves. Nothing here touches what is on screen.

function readBlocks(kind) {
  return [...document.querySelectorAll(`script.${kind}`)].flatMap((block) => {
    block.remove();
    return JSON.parse(block.textContent).items;
  });
}

const [about] = readBlocks("about");
const rows = readBlocks("rows");
for (const [number, pictures] of readBlocks("pictures")) rows[number].pictures = pictures;

const NO_LABEL = -1;
const NOTHING = Object.freeze([]);
const UNLABELLED = Object.freeze([NO_LABEL]);
const STOPS = { length: "cut off", repetition: "looped" };

const nameOf = (label) => about.labels[label] ?? (about.localized ? "(nothing found)" : "(no label)");
const labelsOf = (row) => row.labels ?? (row.error || !about.labelled ? NOTHING : UNLABELLED);
const byName = (a, b) => (a === NO_LABEL) - (b === NO_LABEL) || nameOf(a).localeCompare(nameOf(b));

for (const row of rows) {
  const isJudged = row.truth && about.truthColumn && !row.error;
  row.truth = isJudged ? [...new Set(row.truth.map((label) => about.canonical[label]))] : undefined;
  if (!isJudged) continue;
  const given = labelsOf(row);
  const allTrue = given.every((label) => row.truth.includes(label));
  row.right = about.multiLabel ? row.truth.length === (row.labels?.length ?? 0) && (allTrue || !row.labels) : allTrue;
  if (row.right && !about.multiLabel) row.truth = given;  // of several acceptable labels, the one given
}

function statusesOf(row) {
  const statuses = row.error ? ["failed", `error: ${row.kind}`] : ["succeeded"];
  if (row.stopped) statuses.push(STOPS[row.stopped]);
  if (row.truth) statuses.push(row.right ? "right" : "wrong");
  return statuses;
}

function tally(items, keysOf) {
  const counts = new Map();
  for (const item of items) for (const key of keysOf(item)) counts.set(key, (counts.get(key) ?? 0) + 1);
  return counts;
}

const fold = (text) => text.normalize("NFKC").toLowerCase();

function searchText(row) {
  if (row.text === undefined) {
    const parts = [row.id, row.caption, row.error, row.raw];
    for (const label of row.labels ?? NOTHING) parts.push(nameOf(label));
    for (const pairs of [row.answers, row.data, row.cells]) for (const pair of pairs ?? NOTHING) parts.push(pair[1]);
    parts.push(row.source?.slice(row.source.lastIndexOf("/") + 1));
    row.text = fold(parts.join("\n"));
  }
  return row.text;
}

const orders = { input: rows };

function ordered(order) {
  if (!orders[order]) {
    const sign = order === "least" ? 1 : -1;
    const scored = rows.filter((row) => row.confidence !== undefined);
    scored.sort((a, b) => sign * (a.confidence - b.confidence));
    orders[order] = scored.concat(rows.filter((row) => row.confidence === undefined));
  }
  return orders[order];
}

// Every word, and every "quoted phrase", must occur in the row.
function select({ search, label, truth, status, order }) {
  const terms = (fold(search).match(/"[^"]+"|[^\s"]+/g) ?? []).map((term) => term.replaceAll('"', ""));
  return ordered(order).filter(
    (row) =>
      (label === "" || labelsOf(row).includes(Number(label))) &&
      (truth === "" || row.truth?.includes(Number(truth))) &&
      (status === "" || statusesOf(row).includes(status)) &&
      terms.every((term) => searchText(row).includes(term)),
  );
}
