// What the review page adds to the report: editors, a selection of cards, and the actions on both.

const editableSteps = steps.filter((step) => step.isEditable);
const relabelledSteps = labelledSteps.filter((step) => step.isEditable);
const selected = new Set(); // of rows, on any page
let lastSelected;

const EDITORS = {
  text: wholeTextEditor,
  answers: answersEditor,
  data: (row, step) => pairs(typedControls(row, step, "", WHOLE, step.type)),
  label: labelEditor,
  labels: labelEditor,
  boxes: (row, step) => partOf(row, step).size && boxEditor(row, step),
  crops: cropsEditor,
};

const answeredSteps = (row) => editableSteps.filter((step) => !(partOf(row, step).error || partOf(row, step).skipped || areCopies));

// `change` gives a step's new value, or undefined for a step that it leaves alone.
function changed(row, change, more) {
  const own = answeredSteps(row).map((step) => [step, change(step)]).filter(([, value]) => value !== undefined);
  const values = Object.fromEntries(own.map(([step, value]) => [step.column, value]));
  const seen = Object.fromEntries(own.map(([step]) => [step.column, valueOf(row, step)]));
  return own.length > 0 && editOf(row, { ...values, ...more }, seen);
}

// While two steps are compared, a card shows no others.
const isOnScreen = (step) => Boolean(openRow) || comparedSteps()?.includes(step) !== false;
const weakCount = (row, step) => (step.kind === "boxes" && isOnScreen(step) ? boxesOf(row, step).filter((box) => !isStrong(row, step, box)).length : 0);

function hiddenBoxes(rows) {
  const count = rows.flatMap((row) => answeredSteps(row).map((step) => weakCount(row, step))).reduce((a, b) => a + b, 0);
  return count > 0 && counted(count, "hidden box", "hidden boxes");
}

// A person vouches for what is on screen, so the boxes that the slider hides are deleted.
function accept(rows) {
  const thinned = new Set();
  const edit = (row) => {
    if ([...problems.values()].some((problem) => problem.row === row && problem.discard)) return; // it is not as on screen
    if (hiddenBoxes([row])) thinned.add(row.key);
    const isUnseen = (step) => !isOnScreen(step) || (step.crops && (thinned.has(row.key) || !valueOf(row, step)?.some((item) => item !== null)));
    const value = (step) => (isUnseen(step) ? undefined : weakCount(row, step) ? strongBoxes(row, step) : valueOf(row, step));
    return changed(row, value, { corrected: true });
  };
  return sendAction(rows, edit, (moves) => moves.some(({ key }) => thinned.has(key)) && "Hidden boxes deleted; Ctrl+Z undoes it");
}

function relabellings() {
  return relabelledSteps.flatMap((step) =>
    knownLabels(step).flatMap((label) => {
      const name = relabelledSteps.length > 1 ? `${label} (${step.name})` : label;
      const others = (row) => (valueOf(row, step) ?? NOTHING).filter((each) => each !== label);
      const renamed = (row) => valueOf(row, step)?.map((box) => (isStrong(row, step, box) ? { ...box, label } : box));
      const ways = {
        label: [[name, () => label]],
        labels: [[`${name}: add`, (row) => (valueOf(row, step)?.includes(label) ? valueOf(row, step) : [...others(row), label])], [`${name}: remove`, others]],
        boxes: [[`${name}: all boxes`, renamed]],
      };
      return ways[step.kind].map(([text, change]) => ({ text, step, change }));
    }),
  );
}

// A row that has the label already is marked as right, as the person has now said so.
function relabel() {
  const way = relabellings().find(({ text }) => text === $("relabel").value);
  if (!way) return $("relabel").focus();
  const { step, change } = way;
  const edit = (row) => {
    const value = partOf(row, step).skipped ? undefined : change(row);
    return value !== undefined && editOf(row, { [step.column]: value, corrected: step.kind === "label" || undefined }, { [step.column]: valueOf(row, step) });
  };
  sendAction(takeSelection(), edit);
}

function keep(row) {
  const keeper = () => shown.find((each) => each.group === row.group && each.copy.keep)?.key;
  sendAction([row], () => ({ ...editOf(row, { keep: true, corrected: true }, { keep: row.copy.keep }), keeper: keeper() }));
}

function withdraw(row) {
  sendAction([row], () => row.state && { key: row.key, from: row.state, to: "" });
}

function setSelected(rows, isOn) {
  for (const row of [...rows]) {
    selected[isOn ? "add" : "delete"](row);
    const check = $(`row-${row.key}`)?.querySelector(".select input");
    if (check) check.checked = isOn;
  }
  showActions();
}

// With Shift, it takes all cards from the last one that was selected.
function toggleSelected(row, isRange) {
  const ends = [shown.indexOf(lastSelected), shown.indexOf(row)].sort((a, b) => a - b);
  setSelected(isRange && ends[0] >= 0 ? shown.slice(ends[0], ends[1] + 1) : [row], isRange || !selected.has(row));
  lastSelected = row;
}

function takeSelection() {
  const rows = selected.size ? [...selected] : [focusedRow()].filter(Boolean);
  if ($("selection").contains(document.activeElement)) ($(`row-${lastSelected?.key}`) ?? $("select-all")).focus({ preventScroll: true });
  setSelected(selected, false);
  return rows;
}

const canSelect = editableSteps.length > 0 && !areCopies;
const selectPage = () => canSelect && setSelected(shown, !shown.every((row) => selected.has(row)));

function showActions() {
  const has = (stack, row) => stack.some((moves) => moves.some(({ key, to }) => key === row.key && to === row.state));
  const isBusy = sending > 0 || drafted.size > 0;
  const hidden = hiddenBoxes(openRow ? [openRow] : [...selected]);
  const acceptance = hidden ? `✓ Accept, and delete ${hidden}` : "✓ Accept";
  for (const each of [$("accept"), $("right")]) if (each.textContent !== acceptance) each.textContent = acceptance;
  set($("card-actions"), { hidden: Boolean(openRow) || !editableSteps.length });
  set($("row-actions"), { hidden: !openRow || !editableSteps.length });
  $("select-all").hidden = !canSelect;
  $("selection").hidden = !selected.size;
  $("selected").textContent = `${number(selected.size)} selected`;
  $("relabel").hidden = $("apply").hidden = !relabelledSteps.length;
  if (selected.size) fillSelect($("relabel"), [["", "Relabel as…"], ...relabellings().map(({ text }) => [text, text])]);
  $("undo").ariaDisabled = !undoStack.length && !countsOf("status").has("reviewed");
  $("redo").ariaDisabled = !redoStack.length;
  if (!openRow) return;
  $("undo-row").ariaDisabled = !isBusy && openRow.undo === undefined && !has(undoStack, openRow);
  $("redo-row").ariaDisabled = openRow.redo === undefined && !has(redoStack, openRow);
  $("withdraw").ariaDisabled = !openRow.state;
  $("right").hidden = !answeredSteps(openRow).length || Boolean(openRow.isLocked);
}

function focusEditor() {
  const control = $("row").querySelector(".body :is(textarea, select, .box-line:not([hidden]) .grip, input:not([type=range], .box-line *))");
  control?.focus();
  if (control?.matches("textarea")) control.selectionStart = control.value.length;
}

function acceptAndGoOn() {
  if (!$("right").hidden) accept([openRow]);
  stepRow(1);
}

const editing = {
  editor: (row, step) => step.isEditable && !row.isLocked && EDITORS[step.kind]?.(row, step),

  onCard(row) {
    if (!areCopies || !editableSteps.length || (row.copy.keep && row.state)) return;
    return button(row.copy.keep ? "✓ Accept" : "Keep this one", () => keep(row), { title: "Key: K" });
  },

  checkbox(row) {
    const check = set(make("input"), { type: "checkbox", tabIndex: -1, checked: selected.has(row), ariaLabel: `Select ${row.id}` });
    check.onclick = ({ shiftKey }) => (toggleSelected(row, shiftKey), check.closest(".card").focus({ preventScroll: true }));
    return canSelect && make("label.select", check);
  },

  // Returns whether a click on a card selects it, rather than opens it.
  takesClick(row, { shiftKey, ctrlKey, metaKey }) {
    const isSelecting = canSelect && (shiftKey || ctrlKey || metaKey || selected.size > 0);
    if (isSelecting) toggleSelected(row, shiftKey);
    return isSelecting;
  },

  leaveRow() {
    flushDrafts();
    boxEditors.clear();
  },

  // The large view covers the page, so it takes the bar along.
  showRow() {
    const home = openRow ? $("detail") : document.body;
    if ($("desk").parentNode !== home) home.append($("desk"));
    showActions();
  },

  sync() {
    for (const { control } of $("row").querySelectorAll(".linked")) control.sync();
  },

  showActions,

  anyKeys: [
    [["ctrl+z"], "Undo the last edit, also yesterday's", undo],
    [["ctrl+shift+z", "ctrl+y"], "Redo it", redo],
  ],
  cardKeys: [
    canSelect && [["x", " ", "shift+x", "shift+ "], "Select the card; with Shift, all up to it", ({ shiftKey }) => focusedRow() && toggleSelected(focusedRow(), shiftKey)],
    canSelect && [["a"], "Select the page", selectPage],
    canSelect && [["escape"], "Select none", () => takeSelection()],
    canSelect && [["r"], "Accept the selection, or the card", () => accept(takeSelection())],
    relabelledSteps.length > 0 && [["l"], "Relabel it: type, and press Enter", () => (selected.size || (focusedRow() && toggleSelected(focusedRow())), $("relabel").focus())],
    areCopies && [["k"], "Keep this copy", () => focusedRow() && keep(focusedRow())],
    [["u", "shift+u"], "Undo, or redo, the last edit", ({ shiftKey }) => (shiftKey ? redo() : undo())],
  ],
  rowKeys: [
    canSelect && [["e"], "Edit; Tab goes on, and Esc leaves the field", focusEditor],
    canSelect && [["r", "ctrl+enter"], "Accept the row, and go to the next", acceptAndGoOn],
    steps.some(({ kind }) => kind.startsWith("label")) && [[..."123456789"], "Pick the label of that bar", ({ key }) => $("row").querySelectorAll("button.bar")[key - 1]?.click()],
    boxSteps.length > 0 && [["n"], "Add a box; in a video, on the frame that has the focus", () => (boxEditors.get(chosenBox?.step) ?? [...boxEditors.values()][0])?.addInMiddle()],
    boxSteps.length > 0 && [["arrows"], "On a box in the list: move it; with Shift, resize it; with Alt, by one pixel"],
    boxSteps.length > 0 && [["enter", "delete"], "On a box in the list: relabel it; delete it"],
    areCopies && [["k"], "Keep this copy", () => keep(openRow)],
    [["u", "shift+u"], "Undo, or redo, this row's last edit", ({ shiftKey }) => (shiftKey ? redoRow : undoRow)(openRow)],
  ],

  start() {
    const clicks = {
      "select-all": selectPage,
      "select-none": takeSelection,
      accept: () => accept(takeSelection()),
      apply: relabel,
      undo,
      redo,
      "undo-row": () => undoRow(openRow),
      "redo-row": () => redoRow(openRow),
      withdraw: () => withdraw(openRow),
      right: acceptAndGoOn,
    };
    for (const [id, action] of Object.entries(clicks)) $(id).onclick = () => void action();
    $("relabel").onkeydown = (event) => void (event.key === "Enter" && (event.preventDefault(), relabel()));
    $("row").onpointerdown = onFramePress;
    $("row").onpointermove = onFrameMove;
    document.body.classList.add("editing");
    document.addEventListener("visibilitychange", flushDrafts);
    addEventListener("beforeunload", (event) => {
      flushDrafts();
      const isLost = [...problems.values()].some(({ discard }) => discard);
      if (isLost || sending > 1) event.preventDefault();
    });
    showSaving();
    setTimeout(poll, POLL_MS);
  },
};
