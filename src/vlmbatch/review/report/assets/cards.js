// One row on screen, as a card or in the large view.

const ON_CARD = { labels: 12, pairs: 3, scores: 3 };
const MIN_SCORES_SHOWN = 10;

// The folders give way, so that the file's name always shows.
function title(row) {
  const cut = row.id.replace(/\/+$/, "").lastIndexOf("/") + 1;
  return set(make("h3", make("span.folders", row.id.slice(0, cut)), make("span.name", row.id.slice(cut))), { title: row.id });
}

function rowTags(row) {
  const values = Object.values(row.edits ?? {});
  const tags = [
    values.some(({ value, before }) => !isSame(value, before)) && make("span.tag.warn", "edited"),
    isChecked(row) && make("span.tag.good", "✓ marked as right"),
    row.parts.some((part) => part.corrected) && make("span.tag.good", "corrected"),
    row.changed && make("span.tag.warn", "file changed after the run"),
    row.errorKind && make("span.tag.bad", row.errorKind),
    row.group && row.confidence !== undefined && make("span.tag.plain", `score ${row.confidence.toFixed(3)}`),
  ];
  return tags.some(Boolean) && make("div.tags", tags);
}

function labelTags(row, step, limit) {
  const value = valueOf(row, step);
  const labels = step.kind === "boxes" ? value?.map((box) => box.label) : [value ?? NOTHING].flat();
  const counts = [...tally(labels ?? NOTHING, (label) => [String(label)])];
  const { truth, right, error } = partOf(row, step);
  const tag = ([label, count]) => {
    const tone = !truth ? "" : truth.includes(keyOf(step, label)) ? ".good" : ".bad";
    const text = [label, count > 1 && ` × ${count}`];
    return step.kind === "boxes" ? tinted(make("span.tag.tinted", text), label) : make(`span.tag${tone}`, text);
  };
  const trueNames = truth && truth.map((key) => nameOf(step, key));
  return [
    counts.slice(0, limit).map(tag),
    counts.length > limit && make("span.tag.plain", `and ${number(counts.length - limit)} more`),
    !counts.length && !error && make("span.tag.plain", noLabel(step)),
    truth && !right && make("span.tag.plain", `truth: ${trueNames.join(", ") || "none"}`),
  ];
}

function stepTags(row, step, limit) {
  const { stopped, scores, confidence } = partOf(row, step);
  const isLabelled = labelledSteps.includes(step);
  const showsConfidence = !isLabelled && !scores && !row.group && confidence !== undefined;
  const tags = make(
    "div.tags",
    isLabelled && labelTags(row, step, limit),
    stopped && make("span.tag.warn", STOPS[stopped]),
    showsConfidence && make("span.tag.plain", `confidence ${percent(confidence)}`),
  );
  return tags.hasChildNodes() && tags;
}

function pairName(row, step, name) {
  const confidence = partOf(row, step).fields?.[name];
  return confidence === undefined ? name : `${name} · ${percent(confidence)}`;
}

function scoreBars(row, step, from, to, selector = "div") {
  const given = new Set([valueOf(row, step)].flat());
  return (partOf(row, step).scores ?? NOTHING).slice(from, to).map(([index, score]) => {
    const label = step.labels[index];
    return set(bar(`${selector}.bar${given.has(label) ? ".given" : ""}`, label, score, percent(score)), { value: label });
  });
}

function stepSummary(row, step) {
  const value = valueOf(row, step);
  const all = pairsOf(step, value);
  const { error, scores } = partOf(row, step);
  return [
    stepTags(row, step, ON_CARD.labels),
    step.kind === "text" && value && make("p.text", value),
    pairs(all.slice(0, ON_CARD.pairs).map(([name, each]) => [pairName(row, step, name), asText(each)])),
    all.length > ON_CARD.pairs && make("p.note", `and ${all.length - ON_CARD.pairs} more`),
    scores && !step.name && make("div", scoreBars(row, step, 0, ON_CARD.scores)),
    error && make("p.text.error", error),
  ];
}

// A row whose file could not be read has the same error in every step, and shows it once.
function sections(row, content) {
  const hasOneError = row.parts.every((part) => part.error && part.error === row.parts[0].error) && !row.edits;
  const shown = steps.filter((step) => step.kind !== "vector" || partOf(row, step).error);
  if (hasOneError && content === stepSummary) return content(row, steps[0]);
  const body = (step) => (partOf(row, step).skipped ? make("p.note", "not asked") : content(row, step));
  return shown.map((step) => (step.name ? make("section", make("h4", step.name), body(step)) : body(step)));
}

function card(row) {
  const body = make("div.body", title(row), rowTags(row), sections(row, stepSummary));
  return set(make("article.card", stages(row, false), body), { tabIndex: 0, id: `row-${row.number}` });
}

function facts(row) {
  const place = row.movedTo ?? row.source ?? row.url;
  const href = row.original && canReachFiles && fileUrl(row) + (row.page ? `#page=${row.page}` : "");
  const all = [
    [about.groupColumn, row.group],
    ["size", row.parts.find((part) => part.size)?.size.join(" × ")],
    ...steps.map((step) => [`${step.name} raw`.trim(), partOf(row, step).raw]),
    ...(row.cells ?? NOTHING),
    ["source", href ? set(make("a", place), { href, target: "_blank" }) : place],
  ];
  return pairs(all.filter(([, value]) => value));
}
