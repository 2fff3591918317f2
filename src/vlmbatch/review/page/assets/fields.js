// The controls that edit text, labels and typed fields. `cell` has the `read` and `write` of `link`.

const TYPING_MS = 700;
const CHOOSING_MS = 400; // a closed menu changes with each key

function textControl(row, step, name, cell = {}, { toCell = (text) => text, toText = (value) => value ?? "", delay = TYPING_MS } = {}) {
  const box = set(make("textarea"), { ariaLabel: name, dir: "auto", rows: 1 });
  const fit = () => (box.rows = Math.min(30, box.value.split("\n").reduce((lines, line) => lines + 1 + Math.floor(line.length / 48), 0)));
  const control = link(row, step, name, box, { ...cell, show: (value) => ((box.value = toText(value)), fit()) });
  box.oninput = () => (fit(), control.change(toCell(box.value), delay));
  return box;
}

// A number counts once it is whole, and so not at each key. The server reads `12,50`, and says why it refuses a text.
function numberControl(row, step, name, cell, type) {
  const input = set(make("input"), { ariaLabel: name, inputMode: type === "integer" ? "numeric" : "decimal", placeholder: "empty" });
  const control = link(row, step, name, input, { ...cell, show: (value) => (input.value = value ?? "") });
  const toCell = (text) => (/^-?(\d{1,15}|\d*\.\d+)$/.test(text) ? Number(text) : text || null);
  input.oninput = () => control.change(toCell(input.value.trim()), Infinity);
  input.onchange = control.flush;
  return input;
}

function dateControl(row, step, name, cell) {
  const input = set(make("input"), { ariaLabel: name, type: "date" });
  const control = link(row, step, name, input, { ...cell, show: (value) => (input.value = value ?? "") });
  input.oninput = () => control.change(input.value || null, Infinity);
  input.onkeydown = ({ key }) => void (key === "Enter" && control.flush());
  return input;
}

// `choices` are values with their texts. The one that the row has is always among them.
function menuControl(row, step, name, cell, choices) {
  const menu = set(make("select"), { ariaLabel: name });
  const show = (value = null) => {
    if (!choices.some(([each]) => each === value)) choices = [...choices, [value, inWords(value)]];
    fillSelect(menu, choices.map(([each, text]) => [String(each ?? ""), text]));
    menu.selectedIndex = choices.findIndex(([each]) => each === value);
  };
  const control = link(row, step, name, menu, { ...cell, show });
  menu.onchange = () => menu.isConnected && control.change(choices[menu.selectedIndex][0], CHOOSING_MS);
  return set(menu, { choose: (value) => (show(value), control.change(value), control.endRun()) });
}

function checksControl(row, step, name, cell, choices) {
  const checks = choices.map((choice) => set(make("input"), { type: "checkbox", value: choice }));
  const group = set(make("div.checks", checks.map((check) => make("label", check, check.value))), { role: "group", ariaLabel: name });
  const show = (value) => checks.forEach((check) => (check.checked = Boolean(value?.includes(check.value))));
  const control = link(row, step, name, group, { ...cell, show });
  group.onchange = () => control.change(checks.filter((check) => check.checked).map((check) => check.value));
  return group;
}

function jsonCell(text) {
  try {
    return text.trim() ? JSON.parse(text) : null;
  } catch {
    return text; // which the server refuses, in words
  }
}

const within = (outer, read, write) => ({
  read: (value) => read(outer.read(value)) ?? null,
  write: (value, cell) => outer.write(value, write(outer.read(value), cell)),
});
const WHOLE = { read: (value) => value, write: (_, cell) => cell };

// Gives names with their controls, as an object has one for each field.
function typedControls(row, step, name, cell, { type, fields, choices }, title = name) {
  if (type === "object") {
    return fields.flatMap(([field, own]) => {
      const inner = within(cell, (value) => value?.[field], (value, each) => ({ ...value, [field]: each }));
      const path = name ? `${name}.${field}` : field;
      return typedControls(row, step, path, inner, own, name ? path : pairName(row, step, field));
    });
  }
  const own = [row, step, name || step.name || "data", cell];
  const empty = [null, "(empty)"];
  const lines = { toCell: (text) => text.split("\n").map((line) => line.trim()).filter(Boolean), toText: (value) => value?.join("\n") ?? "" };
  const controls = {
    boolean: () => menuControl(...own, [empty, [true, "yes"], [false, "no"]]),
    choice: () => menuControl(...own, [empty, ...choices.map((choice) => [choice, choice])]),
    integer: () => numberControl(...own, type),
    number: () => numberControl(...own, type),
    date: () => (/^(\d{4}-\d\d-\d\d)?$/.test(cell.read(valueOf(row, step)) ?? "") ? dateControl(...own) : controls.text()),
    text: () => textControl(...own, { toCell: (text) => text || null }),
    list: () => (choices ? checksControl(...own, choices) : set(textControl(...own, { ...lines, delay: Infinity }), { placeholder: "one on each line" })),
    json: () => textControl(...own, { toCell: jsonCell, toText: (value) => (value === null ? "" : JSON.stringify(value)), delay: Infinity }),
  };
  return [[title || "data", controls[type]()]];
}

// A row that failed has no answers yet, and gets the step's questions.
function answersEditor(row, step) {
  const questions = valueOf(row, step)?.map(({ question }) => question) ?? step.questions ?? NOTHING;
  const control = (question, at) => {
    const rank = questions.slice(0, at).filter((each) => each === question).length;
    const find = (answers) => answers?.filter((each) => each.question === question)[rank];
    const write = (answers, answer) =>
      find(answers) ? answers.map((each) => (each === find(answers) ? { ...each, answer } : each)) : [...(answers ?? NOTHING), { question, answer }];
    return [pairName(row, step, question), textControl(row, step, question, within(WHOLE, (answers) => find(answers)?.answer, write))];
  };
  return pairs(questions.map(control));
}

function knownLabels(step, row) {
  const counted = [...countsOf("label", step).keys()].map((key) => nameOf(step, key)).filter((label) => label !== noLabel(step));
  return [...new Set([...step.labels, ...(row ? scoresOf(row, step) : NOTHING).map(([label]) => label), ...counted])].sort(byName);
}

// The bars are buttons that choose a label, or with several labels switch one on and off.
function labelEditor(row, step) {
  const name = step.name || "Label";
  const choices = knownLabels(step, row).map((label) => [label, label]);
  const bars = (choose) => (from, to) => scoreBars(row, step, from, to, "button").map((each) => set(each, { onclick: () => choose(each.value) }));
  const editor = make("div.labels");
  const mark = (labels) => {
    for (const each of editor.querySelectorAll(".bar")) each.classList.toggle("given", (each.ariaPressed = labels.includes(each.value)));
  };
  if (step.kind === "label") {
    const menu = menuControl(row, step, name, WHOLE, [[null, noLabel(step)], ...choices]);
    editor.append(...make("div", menu, allScores(row, step, bars(menu.choose)), slot(() => mark([valueOf(row, step)]))).childNodes);
    return editor;
  }
  let given;
  const toggle = (label) => {
    mark((given = given.includes(label) ? given.filter((each) => each !== label) : [...given, label]));
    control.change(given);
    control.endRun();
  };
  // A closed menu changes with each arrow key, so a label is switched only by the button, or by Enter.
  const menu = set(fillSelect(make("select"), [["", "Another label…"], ...choices], ""), { ariaLabel: name });
  const switchChosen = () => menu.value && toggle(menu.value);
  menu.onkeydown = (event) => void (event.key === "Enter" && (event.preventDefault(), switchChosen()));
  editor.append(...make("div", make("div.choice", menu, button("Add or remove", switchChosen)), allScores(row, step, bars(toggle))).childNodes);
  const control = link(row, step, name, editor, { show: (value) => mark((given = value ?? [])) });
  return editor;
}

// A step with a result for each box. Pointing at one shows its box.
function cropsEditor(row, step) {
  const boxStep = steps.find(({ name }) => name === step.crops);
  const controls = ([title], at) => {
    const shownBoxes = boxes;
    const write = (items, item) => {
      if (shownBoxes !== JSON.stringify(partOf(row, boxStep).value)) throw new Error("Its boxes have changed meanwhile.");
      return items.with(at, item);
    };
    const cell = within(WHOLE, (items) => items?.[at], write);
    const name = `${step.name} ${at + 1}`;
    const choices = [[null, noLabel(step)], ...step.labels.map((label) => [label, label])];
    const own = {
      label: () => [[title, menuControl(row, step, name, cell, choices)]],
      labels: () => [[title, checksControl(row, step, name, cell, step.labels)]],
      text: () => [[title, textControl(row, step, name, cell)]],
      data: () => typedControls(row, step, name, cell, step.type, title),
    }[step.item];
    return (own?.() ?? [[title, make("span", inWords(cell.read(valueOf(row, step))))]]).map(([each, control]) => [each, pointingAt(control, boxStep, at)]);
  };
  // Its controls go by the boxes' places, so they are made again when the boxes change.
  const editor = make("div");
  let boxes;
  const fill = () => {
    if (boxes === (boxes = JSON.stringify(partOf(row, boxStep).value))) return;
    editor.replaceChildren(pairs(cropPairs(row, step).flatMap(controls)) || "");
  };
  return [editor, slot(fill)];
}

function wholeTextEditor(row, step) {
  const box = set(textControl(row, step, step.name || (step.column === "caption" ? "Caption" : "Text")), { step });
  box.classList.add("whole");
  for (const event of ["keyup", "pointerup", "select", "focus"]) box.addEventListener(event, () => markLine(box));
  return box;
}
