// Talks to the review server. The page keeps no edit: each is sent at once, and the answer says what the results hold.

const POLL_MS = 1000;
const known = new Map(); // each row on screen is one object, whose content follows the results
const changedRows = new Set();
const drafted = new Set(); // controls with a value that is not sent yet
const problems = new Map(); // edits that were not saved, which stay in sight until a person settles them
const [undoStack, redoStack] = [[], []]; // this tab's actions, as lists of a row's `key` and its states `from` and `to`
let state = about.state;
let shownVersion = state.version;
let sending = 0;
let lastSent = Promise.resolve();
let savedNote = "";
let fault = "";

async function call(name, asked = {}) {
  const body = JSON.stringify(asked);
  // A request that is kept alive outlasts the page, but must be small.
  const response = await fetch(name, { method: "POST", body, keepalive: name === "edit" && body.length < 20000 }).catch(() => {});
  const answer = await response?.json().catch(() => {});
  if (!answer) throw new Error("The server has stopped. Start vlmbatch review again, and open its new address.");
  if (!response.ok) throw new Error(answer.fault);
  return answer;
}

// An answer that was overtaken by a newer one changes nothing.
function adopt(card, version) {
  if (!card) return card;
  const row = known.get(card.key)?.deref() ?? {};
  const json = JSON.stringify(card);
  known.set(card.key, new WeakRef(row));
  if (row.version > version || row.json === json) return set(row, { version: Math.max(version, row.version) });
  if (row.key) changedRows.add(row);
  for (const name of Object.keys(row)) delete row[name];
  return set(row, card, { version, json });
}

function takeAnswer(answer) {
  const { version } = answer.state;
  if (version >= state.version) state = answer.state;
  if (answer.totals && version >= state.version && !isSame(answer.totals, totals)) {
    totals = answer.totals;
    showTotals();
  }
  return { ...answer, rows: answer.rows?.map((card) => adopt(card, version)), row: adopt(answer.row, version) };
}

function showChangedRows() {
  for (const row of changedRows) showChanged(row);
  changedRows.clear();
  showSaving();
}

async function fetchRows(asked) {
  try {
    const answer = takeAnswer(await call("rows", asked));
    shownVersion = answer.state.version;
    fault = "";
    return answer;
  } catch (error) {
    fault = error.message;
  } finally {
    showChangedRows();
  }
}

async function poll() {
  const [start, wasReading] = [performance.now(), state.isReading];
  try {
    if (!document.hidden) takeAnswer({ state: await call("state") });
    if (!document.hidden) fault = "";
  } catch (error) {
    fault = error.message;
  }
  const isBusy = sending > 0 || drafted.size > 0;
  if (state.outline !== about.state.outline && !isBusy && !problems.size) return location.reload();
  const isUntouched = view.page === 1 && !openRow && !selected.size && !undoStack.length && scrollY < 200;
  if (wasReading && !state.isReading && isUntouched) await sortAgain();
  else if (state.version !== shownVersion && !fault) await refresh();
  showSaving();
  setTimeout(poll, Math.max(POLL_MS, 4 * (performance.now() - start)));
}

// Edits go one after another, as each rests on what the one before it left. `settle` sees the answer first.
function send(makeEdits, settle) {
  sending++;
  showSaving();
  lastSent = lastSent.then(async () => {
    let answer = { cards: NOTHING, moves: NOTHING, refused: {} };
    try {
      const edits = await makeEdits();
      if (edits.length) {
        const given = await call("edit", { edits });
        const stateOf = (key) => given.rows.find((card) => card.key === key)?.state;
        const moves = Object.entries(given.before).map(([key, from]) => ({ key, from, to: stateOf(key) }));
        answer = { ...takeAnswer(given), cards: given.rows, moves: moves.filter(({ from, to }) => from !== to) };
        if (given.state.version === shownVersion + 1 && moves.length) shownVersion++;
      }
    } catch ({ message }) {
      answer.refused = { all: { reason: message, isFault: true } };
    }
    sending--;
    try {
      settle(answer);
    } finally {
      showChangedRows();
    }
  }).catch(reportError);
  return lastSent;
}

// What is typed into one control without leaving it is one action, which `run` stands for.
function remember(moves, run) {
  if (!moves.length) return;
  const last = undoStack.at(-1);
  if (run && last?.run === run && last[0].to === moves[0].from) last[0].to = moves[0].to;
  else undoStack.push(set([...moves], { run }));
  redoStack.length = 0;
  savedNote = "Saved";
}

const sentence = (text) => text.replace(/\.?$/, ".");

// For edits that a person can simply make again, such as a click on Accept. `note` may say more than "Saved".
function sendAction(rows, makeEdit, note) {
  flushDrafts();
  return send(
    () => rows.map(makeEdit).filter(Boolean),
    ({ moves, refused }) => {
      remember(moves);
      savedNote = note?.(moves) || savedNote;
      for (const row of rows) {
        problems.delete(row.key);
        if (refused[row.key]) problems.set(row.key, { row, reason: refused[row.key].reason });
      }
      if (refused.all) problems.set("all", refused.all);
    },
  );
}

const editOf = (row, values, seen, picture = row.picture) => ({ key: row.key, picture, values, seen });

// `take` gives the moves to reverse. What that does goes onto `stack`, to be reversed in turn.
function reverse(take, stack, word) {
  flushDrafts();
  const edits = async () => (await take()).map(({ key, from, to }) => ({ key, from: to, to: from }));
  return send(edits, ({ moves, rows, refused }) => {
    if (moves.length) stack.push([...moves]);
    const moved = rows?.filter((row) => moves.some(({ key }) => key === row.key)) ?? NOTHING;
    savedNote = moved.length ? `${word}: ${moved.length === 1 ? moved[0].id : counted(moved.length, "row")}` : `Nothing to be ${word.toLowerCase()}`;
    for (const [key, { reason }] of Object.entries(refused)) problems.set(key, { reason });
    if (moved.length && openRow && !moved.includes(openRow)) goToRow(moved[0].key);
  });
}

// This tab knows its own actions exactly. For older ones, the row says which state came before, and after.
function movesOfRow(row, stack, otherState) {
  const isLast = ({ key, to }) => key === row.key && to === row.state;
  const moves = stack.findLast((each) => each.some(isLast));
  if (!moves) return otherState === undefined ? NOTHING : [{ key: row.key, from: otherState, to: row.state }];
  const own = moves.splice(areCopies ? 0 : moves.findIndex(isLast), areCopies ? moves.length : 1);
  if (!moves.length) stack.splice(stack.indexOf(moves), 1);
  return own;
}

// With no action of its own left, a tab goes on to older corrections, and shows each row as it does.
async function olderMoves() {
  const row = openRow?.undo !== undefined ? openRow : takeAnswer(await call("last-edited")).row;
  if (row && row !== openRow) await goToRow(row.key);
  return row ? movesOfRow(row, [], row.undo) : NOTHING;
}

const undo = () => reverse(() => undoStack.pop() ?? olderMoves(), redoStack, "Undone");
const redo = () => reverse(() => redoStack.pop() ?? (openRow ? movesOfRow(openRow, [], openRow.redo) : NOTHING), undoStack, "Redone");
const undoRow = (row) => reverse(() => movesOfRow(row, undoStack, row.undo), redoStack, "Undone");
const redoRow = (row) => reverse(() => movesOfRow(row, redoStack, row.redo), undoStack, "Redone");

function flushDrafts() {
  for (const control of [...drafted]) control.flush();
}

// Joins a control to one cell of a step's value. `read` takes the cell out of a value, and `write` puts one in.
// The control remembers the cell as it last showed it, so that an edit never replaces a value that nobody saw.
function link(row, step, name, element, { read = (value) => value, write = (_, cell) => cell, show }) {
  const id = JSON.stringify([row.key, step.index, name]);
  const now = () => read(valueOf(row, step));
  let { picture } = row;
  let seen = now();
  let [draft, timer, run, unanswered] = [undefined, undefined, {}, 0];

  const edit = (cell) => {
    const value = valueOf(row, step);
    return [editOf(row, { [step.column]: write(value, cell) }, { [step.column]: write(value, seen) }, picture)];
  };
  const takeTheirs = () => {
    problems.delete(id);
    [seen, picture, element.ariaInvalid] = [now(), row.picture, false];
    show(seen);
  };
  const settle = (cell, ownRun, { cards, moves, refused }) => {
    const refusal = refused[row.key] ?? refused.all;
    unanswered--;
    element.ariaInvalid = Boolean(refusal);
    if (refusal) {
      const keepMine = () => (takeTheirs(), show(cell), control.change(cell));
      const again = refusal.isConflict ? ["Keep mine", keepMine] : refusal.isFault && ["Try again", () => control.change(cell)];
      return problems.set(id, { row, reason: refusal.reason, cell, again, discard: takeTheirs });
    }
    problems.delete(id);
    remember(moves, ownRun);
    seen = read(valueOf(cards.find(({ key }) => key === row.key), step));
    const isAsTyped = typeof cell === "string" && (seen ?? "").trim?.() === cell.trim();
    if (!draft && !unanswered && !isAsTyped && !isSame(seen, cell)) show(seen);
  };
  const control = {
    // A value is sent after `delay`, and at the latest when the control or its row is left.
    change(cell, delay = 0) {
      clearTimeout(timer);
      for (const other of drafted) if (other !== control) other.flush(); // edits are saved in the order in which they were made
      draft = { cell };
      drafted.add(control);
      if (!delay) return control.flush();
      if (delay < Infinity) timer = setTimeout(control.flush, delay);
      showSaving();
    },
    flush() {
      if (!draft) return;
      const [{ cell }, ownRun] = [draft, run];
      clearTimeout(timer);
      drafted.delete(control);
      [draft, unanswered] = [undefined, unanswered + 1];
      send(() => edit(cell), (answer) => settle(cell, ownRun, answer));
    },
    endRun() {
      control.flush();
      run = {};
    },
    sync() {
      if (draft || unanswered || problems.has(id)) return;
      picture = row.picture;
      if (!isSame(seen, now())) show((seen = now()));
    },
  };
  element.classList.add("linked");
  element.addEventListener("focusout", control.endRun);
  show(seen);
  return (element.control = control);
}

const notices = new WeakMap();

function notice(id, problem) {
  const { row, reason, cell, again, discard } = problem;
  const act = (action) => () => {
    action?.();
    (openRow ? $("detail") : $("undo")).focus();
    showSaving();
  };
  const element = make(
    "div.notice",
    make("p", make("strong", `Not saved${row ? `: ${row.id}` : ""}. `), sentence(reason), discard && make("span.text.mine", `Yours: ${inWords(cell)}`)),
    again && button(again[0], act(again[1])),
    button(discard ? "Discard mine" : "Dismiss", act(discard ?? (() => problems.delete(id)))),
  );
  return notices.set(problem, element).get(problem);
}

function showSaving() {
  const trouble = fault || state.fault;
  const all = [...problems].map(([id, problem]) => notices.get(problem) ?? notice(id, problem));
  const old = [...$("notices").children];
  if (old.length !== all.length || all.some((each, at) => each !== old[at])) $("notices").replaceChildren(...all);
  const isSaving = sending > 0 || drafted.size > 0;
  const [tone, text] = isSaving
    ? ["plain", "Saving…"]
    : problems.size
      ? ["bad", `${counted(problems.size, "edit")} not saved`]
      : ["good", savedNote && `✓ ${savedNote}`];
  const hint = editableSteps.length ? "Each edit is saved at once" : "These results have nothing to edit";
  $("saved").className = text ? tone : "hint";
  if ($("saved").textContent !== (text || hint)) $("saved").textContent = text || hint; // a screen reader says each change
  const reading = state.isReading && `Reading the rows${state.share ? `: ${percent(state.share)}` : ""}. Filters and counts cover those read so far.`;
  set($("activity"), { className: trouble ? "error" : "note", textContent: trouble || reading || (state.isRunning ? "A run is writing these results." : "") });
  showActions();
}
