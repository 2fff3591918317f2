// The reviewer's edits. They stay in the browser's storage until the result file has them.
// `row.edits` maps a column to its new `value`, to the value that it had `before`, and to the `picture` that was looked at.

const STORAGE_PREFIX = `vlmbatch ${about.path} `;
const editableSteps = steps.filter((step) => step.isEditable);
let storageWorks = true;
let hasUnsavedEdits = false;

const isSame = (a, b) => JSON.stringify(a) === JSON.stringify(b);
// What `vlmbatch correct` finds the row by. A URL is left out, as the page does not hold it whole.
const identityOf = ({ id, source, start, page }) => ({ id, source, start, page });
const storageKey = (row) => STORAGE_PREFIX + JSON.stringify(identityOf(row));
const editedRows = () => rows.filter((row) => row.edits);
const valueOf = (row, step) => (row.edits?.[step.column] ? row.edits[step.column].value : savedValue(row, step));

// Why the row cannot be corrected, if it cannot.
function obstacle(row) {
  const twin = rows.find((other) => other.id === row.id && other !== row && storageKey(other) === storageKey(row));
  return twin && "Another row has the same id and file, so a correction could not tell them apart.";
}

function setEdits(row, edits) {
  row.edits = Object.keys(edits).length ? edits : undefined;
  row.text = undefined;
  try {
    if (row.edits) localStorage.setItem(storageKey(row), JSON.stringify(edits));
    else localStorage.removeItem(storageKey(row));
  } catch {
    storageWorks = false;
  }
}

// An edit that restores the saved value is dropped, unless the row is marked as right.
function edit(row, step, value) {
  const { [step.column]: earlier, ...edits } = row.edits ?? {};
  const before = savedValue(row, step);
  if (earlier?.isChecked || !isSame(value, before)) edits[step.column] = { ...earlier, value, before, picture: row.picture };
  setEdits(row, edits);
  hasUnsavedEdits = true;
}

const checkableSteps = (row) =>
  editableSteps.filter((step) => !(partOf(row, step).error || partOf(row, step).skipped) || row.edits?.[step.column]);
const isChecked = (row) => Object.values(row.edits ?? {}).some((each) => each.isChecked);

function markAsRight(row, isRight) {
  const edits = {};
  for (const step of checkableSteps(row)) {
    const [value, before] = [valueOf(row, step), savedValue(row, step)];
    const earlier = row.edits?.[step.column];
    if (isRight || !isSame(value, before)) edits[step.column] = { ...earlier, value, before, picture: row.picture, isChecked: isRight };
  }
  setEdits(row, edits);
  hasUnsavedEdits = true;
}

// An edit is done with once the result file has it, or has been corrected in another way since.
function isPending(row, step, { value, before }) {
  const saved = savedValue(row, step);
  return !partOf(row, step).corrected || (isSame(saved, before) && !isSame(saved, value));
}

function loadEdits() {
  let stored;
  try {
    stored = new Map(Object.entries(localStorage).filter(([key]) => key.startsWith(STORAGE_PREFIX)));
  } catch {
    return void (storageWorks = false);
  }
  for (const row of rows) {
    const text = stored.size ? stored.get(storageKey(row)) : undefined;
    if (!text && !row.edits) continue;
    const edits = JSON.parse(text ?? "{}");
    const pending = editableSteps.filter((step) => edits[step.column] && isPending(row, step, edits[step.column]));
    setEdits(row, Object.fromEntries(pending.map(({ column }) => [column, edits[column]])));
  }
}

const correctionsName = `${about.name.replace(/\.[^.]*$/, "")}-corrections.jsonl`;

// `seen` lets `vlmbatch correct` tell whether the row has changed since. It may have taken a value that was `saved` here.
function lineOf(row) {
  const edits = Object.entries(row.edits);
  const each = (pick) => Object.fromEntries(edits.map(([column, edit]) => [column, pick(edit)]));
  const picture = edits.map(([, edit]) => edit.picture).find((one) => one && one !== row.picture) ?? row.picture;
  const seen = { picture, values: each(({ before, saved = NOTHING }) => [before, ...saved]) };
  setEdits(row, each((edit) => ({ ...edit, saved: [...(edit.saved ?? NOTHING).filter((one) => !isSame(one, edit.value)), edit.value] })));
  return { ...identityOf(row), ...each((edit) => edit.value), corrected: isChecked(row) || undefined, seen };
}

function saveCorrections() {
  const lines = editedRows().map((row) => `${JSON.stringify(lineOf(row))}\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  Object.assign(document.createElement("a"), { href, download: correctionsName }).click();
  hasUnsavedEdits = false;
}
