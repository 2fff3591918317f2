// The text side of the large view. The review page puts its editors in the place of these viewers.

const MIN_SCORES_SHOWN = 10;

// The first bars, and the others on request. `bars(from, to)` makes them.
function allScores(row, step, bars) {
  const { scores = NOTHING, moreScores } = partOf(row, step);
  const rest = make("details", make("summary", `${number(scores.length - MIN_SCORES_SHOWN)} more scores`));
  rest.ontoggle = () => rest.childElementCount === 1 && rest.append(make("div.scroll", bars(MIN_SCORES_SHOWN)));
  return [
    make("div", bars(0, MIN_SCORES_SHOWN)),
    scores.length > MIN_SCORES_SHOWN && rest,
    moreScores && make("p.note", `The result file has ${counted(moreScores, "lower score")}.`),
  ];
}

function describeBox({ label, x1, y1, x2, y2, score, time }) {
  const corners = `(${Math.round(x1)}, ${Math.round(y1)}) to (${Math.round(x2)}, ${Math.round(y2)})`;
  return [`${label}: ${corners}`, score !== null && percent(score), time !== null && `at ${seconds(time)}`].filter(Boolean).join(", ");
}

// The box stands out in the picture while the element has the pointer or the focus.
function pointingAt(element, step, at) {
  for (const event of ["pointerenter", "focusin"]) element.addEventListener(event, () => chooseBox(step, at));
  for (const event of ["pointerleave", "focusout"]) element.addEventListener(event, () => element.matches(":focus-within") || chooseBox());
  return element;
}

function scoreSlider() {
  const input = set(make("input.score"), { type: "range", min: 0, max: 100, value: view.score, ariaLabel: "Least score of a box" });
  input.oninput = () => setScore(input.valueAsNumber);
  return make("label.slider", "Score ≥", input, make("output", `${view.score}%`));
}

function viewer(row, step) {
  const value = valueOf(row, step);
  if (step.kind === "text") return value && set(make("p.text.whole", value), { step });
  if (step.kind === "label" || step.kind === "labels") return allScores(row, step, (from, to) => scoreBars(row, step, from, to));
  if (step.kind === "facts") return make("div.facts", pairs(namedValues(row, step)));
  if (step.kind !== "boxes") return pairs(namedValues(row, step));
  const line = (box, at) => pointingAt(tinted(set(make("p", describeBox(box)), { tabIndex: 0 }), box.label), step, at);
  return value?.length > 0 && [scoreSlider(), make("div.boxes.scroll", value.map(line))];
}

// A click on a line in the picture selects it in the text. Of equal lines, it takes the one of its rank.
function selectLine({ step, text, rank }) {
  const element = [...$("row").querySelectorAll(".whole")].find((each) => each.step === step);
  const whole = element?.value ?? element?.textContent ?? "";
  const lines = whole.split("\n");
  const filled = [...lines.keys()].filter((at) => lines[at].trim());
  const at = filled.filter((each) => lines[each].includes(text)).sort((a, b) => Math.abs(a - filled[rank]) - Math.abs(b - filled[rank]))[0] ?? filled[rank];
  if (at === undefined || !element) return;
  const start = lines.slice(0, at).reduce((sum, line) => sum + line.length + 1, 0);
  if (!element.matches("textarea")) return getSelection().setBaseAndExtent(element.firstChild, start, element.firstChild, start + lines[at].length);
  element.setSelectionRange(start, start);
  element.focus(); // which scrolls to the caret, and not to a selection
  element.setSelectionRange(start, start + lines[at].length);
}

// The line of the picture that the caret is in stands out.
function markLine(box) {
  const before = box.value.slice(0, box.selectionStart).split("\n");
  const text = box.value.split("\n")[before.length - 1].trim();
  const rank = before.slice(0, -1).filter((line) => line.trim()).length;
  const all = [...$("row").querySelectorAll(".line")].filter(({ reads }) => reads.step === box.step);
  const distance = ({ reads }) => Math.abs(reads.rank - rank) + (reads.text.trim() === text ? 0 : all.length);
  const [nearest] = text ? all.toSorted((a, b) => distance(a) - distance(b)) : NOTHING;
  for (const line of all) line.classList.toggle("chosen", line === nearest);
  if (isZoomed) nearest?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function facts(row) {
  const place = row.movedTo ?? row.source ?? row.url;
  const href = row.original && canReachFiles && fileUrl(row) + (row.page ? `#page=${row.page}` : "");
  const all = [
    [about.groupColumn, row.group],
    ["size", !row.copy && row.parts.find((part) => part.size)?.size.join(" × ")],
    ...steps.map((step) => [`${step.name} raw`.trim(), partOf(row, step).raw]),
    ...(row.cells ?? NOTHING),
    ["source", href ? set(make("a", place), { href, target: "_blank" }) : place],
  ];
  return make("div.facts.last", pairs(all.filter(([, value]) => value)));
}

// Its content is made again whenever the row changes. Editors are not, so that they keep the focus.
function slot(content) {
  const element = make("div.slot");
  element.fill = () => element.replaceChildren(...make("div", content()).childNodes);
  element.fill();
  return element;
}

function stepDetails(row, step) {
  const notes = () => {
    const part = partOf(row, step);
    const words = () => (step.kind === "boxes" ? counted(part.model.length, "box", "boxes") : inWords(part.model));
    if (!("model" in part)) return;
    const later = step.isNeeded && make("p.note", "Later steps follow this when the job is run again.");
    return [make("p.note.text.model", `The model gave: ${part.model === null ? "nothing" : words()}`), later];
  };
  const error = () => partOf(row, step).error && make("p.text.error", partOf(row, step).error);
  return [slot(() => [stepTags(row, step, Infinity), error()]), editing?.editor(row, step) || slot(() => viewer(row, step)), slot(notes)];
}

function rowDetails(row) {
  const own = row.copy ? slot(() => [copyFacts(row), editing?.onCard(row)]) : sections(row, stepDetails);
  const warning = row.isLocked && make("p.note", "The result is of the file as it was. Run it again, and then edit it.");
  return make("div.body", title(row), slot(() => rowTags(row)), warning, own, facts(row));
}
