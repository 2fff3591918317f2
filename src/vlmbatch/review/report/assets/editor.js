// The text side of the large view, where a row is corrected. `change(value)` records a step's new value.

function textBox(text, name, change) {
  const box = set(make("textarea", text ?? ""), { ariaLabel: name, dir: "auto" });
  box.rows = Math.min(14, box.value.split("\n").reduce((lines, line) => lines + 1 + Math.floor(line.length / 48), 0));
  box.oninput = () => change(box.value);
  return box;
}

// A field keeps its type: anything but text is typed as JSON, and counts once it is valid.
function fieldBox(value, name, change) {
  if (typeof value === "string" || value === null) return textBox(value, name, (text) => change(text || value && ""));
  const box = textBox(asText(value), name, (text) => {
    let parsed;
    try {
      parsed = JSON.parse(text);
    } catch {
      parsed = undefined;
    }
    const fits = parsed === null || parsed?.constructor === value.constructor;
    box.ariaInvalid = !fits;
    if (fits) change(parsed);
  });
  return box;
}

function pairsEditor(row, step, change) {
  const withPair = (at, name, text) => {
    const value = valueOf(row, step);
    if (step.kind === "answers") return value.with(at, { ...value[at], answer: text });
    return isObject(value) ? { ...value, [name]: text } : text;
  };
  return pairs(
    pairsOf(step, valueOf(row, step)).map(([name, each], at) => [
      pairName(row, step, name),
      fieldBox(each, name, (text) => change(withPair(at, name, text))),
    ]),
  );
}

// The bars are buttons that choose a label, or with several labels switch one on and off.
function labelEditor(row, step, change) {
  const { scores = NOTHING, moreScores } = partOf(row, step);
  const given = () => [valueOf(row, step) ?? NOTHING].flat();
  const toggled = (label) => (given().includes(label) ? given().filter((each) => each !== label) : [...given(), label]);
  const choose = (label) => {
    change(step.kind === "labels" ? toggled(label) : label || null);
    update();
  };
  const bars = (from, to) =>
    scoreBars(row, step, from, to, "button").map((button) => set(button, { onclick: () => choose(button.value) }));
  const rest = make("details", make("summary", `${number(scores.length - MIN_SCORES_SHOWN)} more scores`));
  rest.ontoggle = () => rest.childElementCount === 1 && (rest.append(make("div.scroll", bars(MIN_SCORES_SHOWN))), update());
  const options = [...new Set([...step.labels, ...given()])].sort(byName).map((label) => new Option(label, label));
  const menu = make("select", new Option(step.kind === "labels" ? "Another label…" : noLabel(step), ""), options);
  menu.ariaLabel = step.name || "Label";
  // A closed menu changes with each arrow key, so a label is added only by the button.
  const add = step.kind === "labels" && set(make("button", "Add or remove"), { onclick: () => menu.value && choose(menu.value) });
  if (!add) menu.onchange = () => choose(menu.value);
  const editor = make(
    "div.labels",
    make("div.choice", menu, add),
    make("div", bars(0, MIN_SCORES_SHOWN)),
    scores.length > MIN_SCORES_SHOWN && rest,
    moreScores && make("p.note", `The result file has ${counted(moreScores, "lower score")}.`),
  );
  function update() {
    const labels = new Set(given());
    if (!add) menu.value = given()[0] ?? "";
    for (const button of editor.querySelectorAll(".bar")) {
      button.classList.toggle("given", labels.has(button.value));
      button.ariaPressed = labels.has(button.value);
    }
  }
  update();
  return editor;
}

function describeBox({ label, x1, y1, x2, y2, score, time }) {
  const corners = `(${Math.round(x1)}, ${Math.round(y1)}) to (${Math.round(x2)}, ${Math.round(y2)})`;
  return [`${label}: ${corners}`, score !== null && percent(score), time !== null && `at ${seconds(time)}`]
    .filter(Boolean)
    .join(", ");
}

// Each box has a checkbox that keeps it. The box under the pointer or the focus stands out in the picture.
function boxEditor(row, step, change) {
  const boxes = savedValue(row, step) ?? NOTHING;
  const kept = new Set(valueOf(row, step)?.map(boxId));
  const checks = boxes.map((box) => set(make("input"), { type: "checkbox", checked: kept.has(boxId(box)) }));
  const highlight = (box) => {
    for (const each of $("row").querySelectorAll(".box")) each.classList.toggle("chosen", each.dataset.box === (box && boxId(box)));
  };
  const lines = boxes.map((box, at) => {
    checks[at].onchange = () => {
      change(boxes.filter((_, each) => checks[each].checked));
      $("row").querySelector(".media").replaceWith(largeMedia(row));
      highlight(box);
    };
    const line = tinted(make("label", checks[at], make("span", describeBox(box))), box.label);
    for (const event of ["pointerenter", "focusin"]) line.addEventListener(event, () => highlight(box));
    for (const event of ["pointerleave", "focusout"]) line.addEventListener(event, () => highlight());
    return line;
  });
  return lines.length > 0 && [make("p.note", "Untick a box to drop it."), make("div.boxes.scroll", lines)];
}

const EDITORS = {
  text: (row, step, change) => textBox(valueOf(row, step), step.name || "Caption", change),
  answers: pairsEditor,
  data: pairsEditor,
  label: labelEditor,
  labels: labelEditor,
  boxes: boxEditor,
};

// `changed()` is called after each edit. The controls stay in place, so that they keep the focus.
function rowEditor(row, changed) {
  const reason = editableSteps.length > 0 && obstacle(row);
  const tags = make("div.slot", rowTags(row));
  const stepEditor = (_, step) => {
    const { error, original } = partOf(row, step);
    const ownTags = make("div.slot", stepTags(row, step, Infinity));
    const change = (value) => {
      edit(row, step, value);
      tags.replaceChildren(rowTags(row) || "");
      ownTags.replaceChildren(stepTags(row, step, Infinity) || "");
      changed();
    };
    const editor = make("fieldset", EDITORS[step.kind]?.(row, step, change));
    if (reason) for (const control of editor.elements) control[control.matches("textarea") ? "readOnly" : "disabled"] = true;
    return [ownTags, error && make("p.text.error", error), editor, original && make("p.note.text", `The model gave: ${original}`)];
  };
  return make("div.body", title(row), tags, reason && make("p.note", reason), sections(row, stepEditor), facts(row));
}
