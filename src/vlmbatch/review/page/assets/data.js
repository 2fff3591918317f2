// What the page knows of the results, and the choice of rows that it shows. Nothing here touches what is on screen.

function readBlocks(kind) {
  return [...document.querySelectorAll(`script.${kind}`)].flatMap((block) => {
    block.remove();
    return JSON.parse(block.textContent).items;
  });
}

const [about] = readBlocks("about");
const view = {}; // the filters, `order`, `compare`, `score`, `page` from 1, and the key of the `row` in the large view

const NOTHING = Object.freeze([]);
const STOPS = { length: "cut off", repetition: "looped" };
const EDGES = ["x1", "y1", "x2", "y2"];
const BOX_FIELDS = ["label", ...EDGES, "score", "time"];

// A row has one part for each step. The results of a single task have one step, which has no name.
const steps = about.steps.map((step, index) => ({ ...step, index }));
const labelledSteps = steps.filter((step) => ["label", "labels", "boxes"].includes(step.kind));
const boxSteps = steps.filter((step) => step.item === "boxes"); // also one that looks within each box of another
const cropSteps = steps.filter((step) => step.kind === "crops");
const areCopies = about.groupColumn === "group";
const partOf = (row, step) => row.parts[step.index];
const comparedSteps = () => (Object.hasOwn(about.pairs, view.compare) ? about.pairs[view.compare].map((at) => steps[at]) : undefined);
const byName = (a, b) => a.endsWith(")") - b.endsWith(")") || a.localeCompare(b, "en", { numeric: true });
const isSame = (a, b) => JSON.stringify(a) === JSON.stringify(b);
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

// Filters and charts know a label by its key, which is its name after that of its step.
const keyOf = (step, label) => (step.name ? `${step.name}: ${label}` : label);
const nameOf = (step, key) => key.slice(keyOf(step, "").length);
const noLabel = (step) => (step.kind === "boxes" ? "(nothing found)" : "(no label)");

function unpacked(step, value = null) {
  if (step.kind !== "boxes" || value === null) return value;
  return value.map((box) => Object.fromEntries(BOX_FIELDS.map((name, at) => [name, box[at]])));
}

const valueOf = (row, step) => unpacked(step, partOf(row, step).value);
const scoresOf = (row, step) => (partOf(row, step).scores ?? NOTHING).map(([label, score]) => [typeof label === "number" ? step.labels[label] : label, score]);

const boxesOf = (row, step) => (valueOf(row, step) ?? NOTHING).flat().filter(Boolean);

// Whether a box passes the slider. One that a person drew or changed always does.
function isStrong(row, step, box) {
  if (box.score === null || box.score >= view.score / 100) return true;
  const { model } = partOf(row, step);
  return model !== undefined && !unpacked(step, model)?.flat().some((each) => isSame(each, box));
}

const strongBoxes = (row, step) => valueOf(row, step)?.filter((box) => isStrong(row, step, box));

// Each question with its answer, or each field with its value.
function pairsOf(step, value) {
  if (value === null || value === undefined) return NOTHING;
  if (step.kind === "answers") return value.map(({ question, answer }) => [question, answer]);
  if (step.kind === "data" || step.kind === "facts") return Object.entries(isObject(value) ? value : { data: value });
  return NOTHING;
}

function tally(items, keysOf) {
  const counts = new Map();
  for (const item of items) for (const key of keysOf(item)) counts.set(key, (counts.get(key) ?? 0) + 1);
  return counts;
}

// A tag is a facet and a value in it, such as ["status", "failed"]. `totals` has each with its count of rows.
let totals = about.totals;

function countsOf(facet, step) {
  const own = totals.tags.filter(([[name, value]]) => name === facet && (!step || value.startsWith(keyOf(step, ""))));
  return new Map(own.map(([[, value, other], count]) => [other === undefined ? value : [value, other], count]));
}

// Case, the shapes of quotes, and the accents of Latin, Greek and Cyrillic letters do not count.
function fold(text) {
  const plain = text.normalize("NFKD").toLowerCase().replace(/[\u0300-\u036f]/g, "").replaceAll("ß", "ss");
  return plain.replace(/[“”„«»]/g, '"').replace(/[‘’]/g, "'").normalize("NFC");
}

// A row must have all of `tags`, and each of `words`, where a "quoted phrase" is one.
function choiceOfRows() {
  const { label, truth, group, status, order, compare } = view;
  const own = { missed: truth, "wrongly given": label }[status];
  const tags = [["label", label], ["truth", truth], ["group", group], own ? [status, own] : ["status", status]];
  const words = (fold(view.search).match(/"[^"]+"|[^\s"]+/g) ?? []).map((term) => term.replaceAll('"', ""));
  return { tags: tags.filter(([, value]) => value), words, order, differ: compare };
}
