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

const NOTHING = Object.freeze([]);
const STOPS = { length: "cut off", repetition: "looped" };
const BOX_FIELDS = ["label", "x1", "y1", "x2", "y2", "score", "time"];

// A row has one part for each step. The results of a single task have one step, which has no name.
const steps = about.steps.map((step, index) => ({ ...step, index }));
const labelledSteps = steps.filter((step) => ["label", "labels", "boxes"].includes(step.kind));
const judgedSteps = steps.filter((step) => step.truthColumn);
const partOf = (row, step) => row.parts[step.index];
const byName = (a, b) => a.endsWith(")") - b.endsWith(")") || a.localeCompare(b, "en", { numeric: true });

// Filters and charts know a label by its key, which is its name after that of its step.
const keyOf = (step, label) => (step.name ? `${step.name}: ${label}` : label);
const nameOf = (step, key) => key.slice(keyOf(step, "").length);
const noLabel = (step) => (step.kind === "boxes" ? "(nothing found)" : "(no label)");

// The step's result as the result file has it.
function savedValue(row, step) {
  const { value = null } = partOf(row, step);
  if (step.kind !== "boxes" || value === null) return value;
  return value.map((box) => Object.fromEntries(BOX_FIELDS.map((name, at) => [name, box[at]])));
}

function givenLabels(row, step) {
  const { value } = partOf(row, step);
  if (step.kind === "boxes") return [...new Set(value?.map(([label]) => label))];
  return [value ?? NOTHING].flat().map(String);
}

function labelKeys(row, step) {
  const given = givenLabels(row, step);
  const { error, skipped } = partOf(row, step);
  if (!given.length && !error && !skipped) given.push(noLabel(step));
  return given.map((label) => keyOf(step, label));
}

function judge(row, step) {
  const part = partOf(row, step);
  if (!part.truth || !step.truthColumn || part.error) return void delete part.truth;
  const given = givenLabels(row, step).map((label) => keyOf(step, label));
  part.truth = [...new Set(part.truth.map((number) => keyOf(step, step.truths[number])))];
  const wronglyGiven = given.filter((key) => !part.truth.includes(key));
  if (step.kind === "labels") {
    part.missed = part.truth.filter((key) => !given.includes(key));
    part.wronglyGiven = wronglyGiven;
    part.right = !part.missed.length && !wronglyGiven.length;
  } else {
    part.right = given.length > 0 && !wronglyGiven.length;
    if (part.right) part.truth = given; // of several acceptable labels, the one given
  }
}

// The keys in `truth`, `missed` or `wronglyGiven`, over all steps.
const judgedKeys = (row, name) => row.parts.flatMap((part) => part[name] ?? NOTHING);

for (const [number, row] of rows.entries()) {
  row.number = number;
  row.labels = labelledSteps.flatMap((step) => labelKeys(row, step));
  if (about.groupColumn) row.group = String(row.parts[0].value ?? "(none)");
  for (const step of steps) judge(row, step);
}

function statusesOf(row) {
  const statuses = row.errorKind ? ["failed", `error: ${row.errorKind}`] : ["succeeded"];
  for (const [reason, status] of Object.entries(STOPS)) {
    if (row.parts.some((part) => part.stopped === reason)) statuses.push(status);
  }
  const judged = row.parts.filter((part) => part.truth);
  if (judged.length) statuses.push(judged.every((part) => part.right) ? "right" : "wrong");
  if (judged.some((part) => part.missed?.length)) statuses.push("missed");
  if (judged.some((part) => part.wronglyGiven?.length)) statuses.push("wrongly given");
  for (const step of steps) if (partOf(row, step).skipped) statuses.push(`not asked: ${step.name}`);
  if (row.parts.some((part) => part.corrected)) statuses.push("corrected");
  if (row.edits) statuses.push("edited here");
  if (row.changed) statuses.push("file changed");
  return statuses;
}

function tally(items, keysOf) {
  const counts = new Map();
  for (const item of items) for (const key of keysOf(item)) counts.set(key, (counts.get(key) ?? 0) + 1);
  return counts;
}

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

// Each question with its answer, or each field with its value.
function pairsOf(step, value) {
  if (value === null || value === undefined) return NOTHING;
  if (step.kind === "answers") return value.map(({ question, answer }) => [question, answer]);
  if (step.kind === "data") return Object.entries(isObject(value) ? value : { data: value });
  return NOTHING;
}

// Case and the accents of Latin, Greek and Cyrillic letters do not count.
const fold = (text) =>
  text.normalize("NFKD").toLowerCase().replace(/[\u0300-\u036f]/g, "").replaceAll("ß", "ss").normalize("NFC");

function searchText(row) {
  if (row.text === undefined) {
    const texts = [row.id, row.group, (row.source ?? row.url)?.split("/").pop()];
    for (const step of steps) {
      const { value, error, raw } = partOf(row, step);
      texts.push(error, raw, ...pairsOf(step, value).map(([, each]) => asText(each)));
      if (step.kind === "text") texts.push(value, row.edits?.[step.column]?.value);
    }
    for (const step of labelledSteps) texts.push(givenLabels(row, step).join("\n"));
    for (const [, text] of row.cells ?? NOTHING) texts.push(text);
    row.text = fold(texts.join("\n"));
  }
  return row.text;
}

// What the rows can be sorted by: their weakest decision, each step's, and each field's.
const confidences = new Map([["", (row) => row.confidence]]);
for (const step of steps) {
  if (step.name) confidences.set(step.name, (row) => partOf(row, step).confidence);
  for (const field of tally(rows, (row) => Object.keys(partOf(row, step).fields ?? NOTHING)).keys()) {
    confidences.set(step.name ? `${step.name}.${field}` : field, (row) => partOf(row, step).fields?.[field]);
  }
}

const orders = new Map();

// `order` is `input`, `least` or `most`, or `least NAME` for a step or a field. Groups stay together.
function ordered(order) {
  if (!orders.has(order)) {
    const confidenceOf = confidences.get(order.split(" ").slice(1).join(" "));
    const sign = order === "most" ? -1 : 1;
    const scored = order === "input" ? [] : rows.filter((row) => confidenceOf(row) !== undefined);
    scored.sort((a, b) => sign * (confidenceOf(a) - confidenceOf(b)));
    const all = [...new Set([...scored, ...rows])];
    orders.set(order, about.groupColumn ? [...Map.groupBy(all, (row) => row.group).values()].flat() : all);
  }
  return orders.get(order);
}

function hasStatus(row, { status, label, truth }) {
  if (status === "missed" && truth) return judgedKeys(row, "missed").includes(truth);
  if (status === "wrongly given" && label) return judgedKeys(row, "wronglyGiven").includes(label);
  return statusesOf(row).includes(status);
}

// Every word, and every "quoted phrase", must occur in the row.
function select(view) {
  const terms = (fold(view.search).match(/"[^"]+"|[^\s"]+/g) ?? []).map((term) => term.replaceAll('"', ""));
  return ordered(view.order).filter(
    (row) =>
      (!view.label || row.labels.includes(view.label)) &&
      (!view.truth || judgedKeys(row, "truth").includes(view.truth)) &&
      (!view.group || row.group === view.group) &&
      (!view.status || hasStatus(row, view)) &&
      terms.every((term) => searchText(row).includes(term)),
  );
}
