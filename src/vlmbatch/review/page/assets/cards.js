// One row as a card, and the pieces that the large view shares with it.

const ON_CARD = { labels: 12, pairs: 4, scores: 3 };

// The folders give way, so that the file's name always shows.
function title(row) {
  const cut = row.id.replace(/\/+$/, "").lastIndexOf("/") + 1;
  return set(make("h3", make("span.folders", row.id.slice(0, cut)), make("span.name", row.id.slice(cut))), { title: row.id });
}

function rowTags(row) {
  const isCorrected = row.parts.some((part) => "model" in part);
  const tags = [
    row.copy?.keep !== undefined && make(row.copy.keep ? "span.tag.good.solid" : "span.tag.plain", row.copy.keep ? "keep" : "copy"),
    row.parts.some((part) => part.corrected) && (!row.copy || row.copy.keep) &&
      make("span.tag.good", row.copy ? "✓ chosen" : isCorrected ? "corrected" : "✓ accepted"),
    row.isDoubtful && make("span.tag.warn", "worth a look"),
    row.differs?.includes(view.compare) && make("span.tag.warn", "they differ"),
    row.changed && make("span.tag.warn", "file changed after the run"),
    row.copy?.isGone && make("span.tag.bad", "file is gone"),
    row.errorKind && make("span.tag.bad", row.errorKind),
    row.group && row.confidence !== undefined && make("span.tag.plain", `score ${row.confidence.toFixed(3)}`),
  ];
  return tags.some(Boolean) && make("div.tags.status", tags);
}

function labelTags(row, step, limit) {
  const labels = step.kind === "boxes" ? strongBoxes(row, step)?.map((box) => box.label) : [valueOf(row, step) ?? NOTHING].flat();
  const counts = [...tally(labels ?? NOTHING, (label) => [String(label)])];
  const { value, truth, right, error } = partOf(row, step);
  const hidden = step.kind === "boxes" && value ? value.length - labels.length : 0;
  const tag = ([label, count]) => {
    const tone = !truth ? "" : truth.includes(label) ? ".good" : ".bad";
    const text = [label, count > 1 && ` × ${count}`];
    return step.kind === "boxes" ? tinted(make("span.tag.tinted", text), label) : make(`span.tag${tone}`, text);
  };
  return [
    counts.slice(0, limit).map(tag),
    counts.length > limit && make("span.tag.plain", `and ${number(counts.length - limit)} more`),
    hidden > 0 && make("span.tag.plain", `${number(hidden)} below the slider`),
    !counts.length && !hidden && !error && make("span.tag.plain", noLabel(step)),
    truth && !right && make("span.tag.plain", `truth: ${truth.join(", ") || "none"}`),
  ];
}

function stepTags(row, step, limit) {
  const { stopped, scores, confidence, fields, corrected } = partOf(row, step);
  const isLabelled = labelledSteps.includes(step);
  const showsConfidence = !(isLabelled || step.crops || scores || fields || corrected || row.group) && confidence !== undefined;
  const tags = make(
    "div.tags",
    isLabelled && labelTags(row, step, limit),
    stopped && make("span.tag.warn", STOPS[stopped]),
    showsConfidence && make("span.tag.plain", `confidence ${percent(confidence)}`),
  );
  return tags.hasChildNodes() && tags;
}

function pairName(row, step, name) {
  const { fields = {} } = partOf(row, step);
  return Object.hasOwn(fields, name) ? `${name} · ${percent(fields[name])}` : name;
}

// Each box by its label and number, with what the step made of it.
function cropPairs(row, step) {
  const { value, itemScores } = partOf(row, step);
  const boxes = boxesOf(row, steps.find(({ name }) => name === step.crops));
  return (value ?? NOTHING).map((item, at) => {
    const score = itemScores?.[at] ?? null;
    return [`${boxes[at]?.label ?? "box"} ${at + 1}${score === null ? "" : ` · ${percent(score)}`}`, item];
  });
}

function inWords(value) {
  if (value === null || value === undefined || value === "") return "—";
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (Array.isArray(value)) return value.map((item) => inWords(item?.answer ?? item?.label ?? item)).join(", ") || "none";
  return isObject(value) ? Object.entries(value).map(([name, each]) => `${name}: ${inWords(each)}`).join("; ") : String(value);
}

function namedValues(row, step) {
  if (step.kind === "crops") return cropPairs(row, step).map(([name, each]) => [name, inWords(each)]);
  return pairsOf(step, valueOf(row, step)).map(([name, each]) => [pairName(row, step, name), inWords(each)]);
}

function scoreBars(row, step, from, to, selector = "div") {
  const given = new Set([valueOf(row, step)].flat());
  return scoresOf(row, step)
    .slice(from, to)
    .map(([label, score]) => set(bar(`${selector}.bar${given.has(label) ? ".given" : ""}`, label, score, percent(score)), { value: label }));
}

function stepSummary(row, step) {
  const { error, scores, value, summary } = partOf(row, step);
  const all = summary ? NOTHING : namedValues(row, step);
  return [
    stepTags(row, step, ON_CARD.labels),
    step.kind === "text" && value !== undefined && make(value ? "p.text" : "p.note", value || "no text"),
    summary && make(step.name ? "p.text.note" : "p.text", summary),
    step.crops && value?.length === 0 && make("p.note", "no boxes"),
    pairs(all.slice(0, ON_CARD.pairs)),
    all.length > ON_CARD.pairs && make("p.note", `and ${all.length - ON_CARD.pairs} more`),
    scores && (!step.name || comparedSteps()) && make("div", scoreBars(row, step, 0, ON_CARD.scores)),
    error && make("p.text.error", error),
  ];
}

// A row whose file could not be read has the same error in every step, and a card shows it once.
function sections(row, content) {
  const isCard = content === stepSummary;
  if (isCard && row.parts.every((part) => part.error && part.error === row.parts[0].error)) return content(row, steps[0]);
  const body = (step) => (partOf(row, step).skipped ? make("p.note", "not asked") : content(row, step));
  const section = (step) => (step.name ? make("section", make("h4", step.name), body(step)) : body(step));
  const compared = comparedSteps();
  const others = steps.filter((step) => !compared?.includes(step) && (step.kind !== "vector" || partOf(row, step).error));
  others.sort((a, b) => (a.item === "facts") - (b.item === "facts")); // what a model said comes first
  return [compared && make("div.compared", compared.map(section)), !(compared && isCard) && others.map(section)];
}

function fileSize(bytes) {
  const unit = clamp(Math.floor(Math.log10(bytes || 1) / 3), 0, 3);
  return `${Number((bytes / 1000 ** unit).toPrecision(3))} ${["bytes", "kB", "MB", "GB"][unit]}`;
}

// What a person chooses among copies by. The largest of its group, and the oldest, are marked.
function copyFacts(row) {
  const group = shown.filter((each) => each.group === row.group);
  const marked = (text, word, measure) => {
    const values = group.map(measure).filter((value) => !Number.isNaN(value));
    const isBest = measure(row) === Math.max(...values) && measure(row) !== Math.min(...values);
    return [text, isBest && make("span.best", ` ${word}`)];
  };
  const { bytes, modified } = row.copy;
  const { size } = row.parts[0];
  const foldersOf = (each) => (each.movedTo ?? each.source ?? each.url ?? "").split(/(?<=\/)/).slice(0, -1);
  const folders = foldersOf(row);
  // What all copies share gives way, but for the last folder.
  const shared = folders.findIndex((name, at) => at === folders.length - 1 || group.some((each) => foldersOf(each)[at] !== name));
  const place = set(make("span", shared > 1 && "…/", folders.slice(shared > 1 ? shared : 0).map((name) => [name, make("wbr")])), { title: folders.join("") });
  const date = new Date(1000 * modified).toLocaleString("sv").slice(0, 16); // as in ISO 8601
  const all = [
    size && ["pixels", marked(size.join(" × "), "most", ({ parts }) => parts[0].size?.[0] * parts[0].size?.[1])],
    bytes !== undefined && ["size", marked(fileSize(bytes), "largest", ({ copy }) => +copy.bytes)],
    modified !== undefined && ["modified", marked(date, "oldest", ({ copy }) => -Math.floor(copy.modified / 60))],
    folders.length > 0 && ["folder", place],
  ];
  return make("div.facts", pairs(all.filter(Boolean)));
}

function cardBody(row) {
  return make("div.body", title(row), rowTags(row), row.copy ? copyFacts(row) : sections(row, stepSummary), editing?.onCard(row));
}

const looksOf = (row) => JSON.stringify([row.pictures, row.changed, row.parts.map(({ size, lines }) => [size, lines?.length]), view.compare]);

// The element and its picture stay, so that the focus does, and nothing flickers.
function fillCard(element, row) {
  if (element.looks === looksOf(row)) redrawBoxes(element);
  else element.firstChild.replaceChildren(...stages(row, "card"));
  element.lastChild.replaceWith(cardBody(row));
  return set(element, { looks: looksOf(row) });
}

function card(row) {
  const element = make("article.card", make("div.stages"), editing?.checkbox(row), make("div.body"));
  return fillCard(set(element, { row, tabIndex: 0, id: `row-${row.key}`, ariaLabel: row.id }), row);
}
