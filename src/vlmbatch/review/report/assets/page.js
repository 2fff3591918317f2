// The controls. `view` says what is on screen, and is kept in the address. Only one page of cards exists at a time.

const PAGE_SIZE = 60;
const CHART_FILTERS = ["label", "truth", "status"];
const FILTERS = ["search", "group", ...CHART_FILTERS];
const STATUSES = ["succeeded", "right", "wrong", "missed", "wrongly given", "cut off", "looped", "corrected", "edited here"];
const chartButtons = new Map(); // each one's filters
const view = {}; // the filters, `order`, `page` from 1, and the number of the `row` in the large view
let defaults;
let matches = [];
let isGoingBack = false; // the large view was closed, and its history entry is being left

const pageCount = () => Math.max(1, Math.ceil(matches.length / PAGE_SIZE));
const openRow = () => (view.row === "" ? undefined : rows[view.row]);
const isChosen = (values) => CHART_FILTERS.every((id) => view[id] === (values[id] ?? ""));

function writeAddress(method = "replaceState", state = history.state) {
  const changed = Object.entries(view).filter(([key, value]) => value !== defaults[key]);
  const hash = String(new URLSearchParams(changed));
  try {
    history[method](state, "", location.href.split("#")[0] + (hash && `#${hash}`));
  } catch {
    // Browsers limit how often this may be called, as while an arrow key is held down.
  }
}

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const reached = openRow();
  const before = JSON.stringify([...FILTERS, "order"].map((id) => view[id]));
  for (const id of [...FILTERS, "order"]) {
    $(id).value = given.get(id) ?? defaults[id];
    if ($(id).selectedIndex === -1) $(id).value = defaults[id];
    view[id] = $(id).value;
  }
  const hasSameFilters = before === JSON.stringify([...FILTERS, "order"].map((id) => view[id]));
  const row = /^\d+$/.test(given.get("row")) && rows[given.get("row")];
  if (reached && !row && hasSameFilters) return closeRow(); // Back, which stays on the page reached
  view.row = "";
  applyFilters(Number(given.get("page")));
  if (row) showRow(row);
  else closeRow();
}

function setFilters(values) {
  for (const [id, value] of Object.entries(values)) view[id] = $(id).value = value;
  applyFilters(1);
  scrollToCards();
}

function applyFilters(page) {
  matches = select(view);
  $("clear").hidden = FILTERS.every((id) => view[id] === "");
  for (const [button, values] of chartButtons) button.ariaPressed = isChosen(values);
  const all = counted(rows.length, "row");
  $("count").textContent = matches.length < rows.length ? `${number(matches.length)} of ${all}` : all;
  showPage(page);
}

function filterButton(button, values) {
  chartButtons.set(button, values);
  button.onclick = () => {
    setFilters({ label: "", truth: "", status: "", ...(isChosen(values) ? {} : values) });
    if ($("cards").getBoundingClientRect().top > innerHeight - 200) $("controls").scrollIntoView();
  };
  return button;
}

function scrollToCards() {
  scrollTo(0, Math.min(scrollY, $("cards").offsetTop - $("controls").offsetHeight));
}

function cardButton(row) {
  const open = () => {
    history.scrollRestoration = "manual"; // Back must not scroll away from the row reached
    showRow(row, "pushState");
  };
  const element = card(row);
  // A drag that selects a card's text ends in a click too.
  element.onclick = ({ target }) => {
    const isSelecting = !getSelection().isCollapsed && element.contains(getSelection().anchorNode);
    if (target.closest(".stage") || !isSelecting) open();
  };
  element.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    open();
  };
  return element;
}

function groupHeading(group) {
  const isQuery = about.groupColumn === "query";
  const count = matches.reduce((sum, row) => sum + (row.group === group), 0);
  return heading(isQuery ? group : `Group ${group}`, counted(count, isQuery ? "hit" : "file"));
}

function showPage(wanted) {
  const pages = pageCount();
  view.page = Math.min(Math.max(Math.trunc(wanted) || 1, 1), pages);
  const shown = matches.slice((view.page - 1) * PAGE_SIZE, view.page * PAGE_SIZE);
  const cards = shown.flatMap((row, at) => [...(row.group === shown[at - 1]?.group ? [] : [groupHeading(row.group)]), cardButton(row)]);
  $("cards").replaceChildren(...(cards.length ? cards : [make("p", rows.length ? "No row matches." : "There are no rows.")]));
  $("pager").hidden = $("lower-pager").hidden = pages === 1;
  set($("page"), { value: view.page, max: pages });
  $("pages").textContent = `/ ${number(pages)}`;
  $("lower-pages").textContent = `${number(view.page)} / ${number(pages)}`;
  $("previous").ariaDisabled = $("lower-previous").ariaDisabled = view.page === 1;
  $("next").ariaDisabled = $("lower-next").ariaDisabled = view.page === pages;
  writeAddress();
}

function turnPage(wanted) {
  const hadFocus = $("cards").contains(document.activeElement) || $("lower-pager").contains(document.activeElement);
  const before = view.page;
  showPage(wanted);
  if (view.page !== before) scrollToCards();
  if (hadFocus) $("cards").querySelector(".card")?.focus({ preventScroll: true });
}

function showRow(row, method = "replaceState") {
  const place = matches.indexOf(row);
  if (place >= 0 && Math.floor(place / PAGE_SIZE) + 1 !== view.page) showPage(place / PAGE_SIZE + 1);
  view.row = row.number;
  writeAddress(method, method === "pushState" ? { canGoBack: true } : history.state);
  const hadFocus = $("row").contains(document.activeElement);
  $("row").replaceChildren(largeMedia(row), rowEditor(row, () => showEdits(row)));
  $("row").scrollTop = 0;
  $("position").textContent = place < 0 ? "" : `${number(place + 1)} of ${number(matches.length)}`;
  $("previous-row").ariaDisabled = place <= 0;
  $("next-row").ariaDisabled = place === matches.length - 1;
  showEditButtons(row);
  if ($("detail").open && !hadFocus) return;
  if (!$("detail").open) $("detail").showModal();
  $("detail").focus();
}

function stepRow(step) {
  const row = matches[matches.indexOf(openRow()) + step];
  if (row) showRow(row);
}

function closeRow() {
  const row = openRow();
  view.row = "";
  $("detail").close();
  $("row").replaceChildren(); // stops a video
  if (row) $(`row-${row.number}`)?.focus();
  if (!isGoingBack) writeAddress("replaceState", null);
  if (row && !isGoingBack) history.scrollRestoration = "auto";
}

function leaveRow() {
  if (!openRow()) return;
  isGoingBack = Boolean(history.state?.canGoBack);
  closeRow();
  if (isGoingBack) history.back();
}

function onHistoryChange() {
  if (!isGoingBack) return readAddress();
  isGoingBack = false; // what is on screen by now is newer than this entry
  writeAddress("replaceState", null);
  history.scrollRestoration = "auto";
}

function showEditButtons(row) {
  const canEdit = editableSteps.length > 0 && !obstacle(row);
  $("keys").hidden = !canEdit;
  $("right").hidden = !canEdit || !checkableSteps(row).length;
  $("right").ariaPressed = isChecked(row);
  $("undo").hidden = !row.edits;
}

// Brings all that shows edits up to date, after `row` or, without one, any row has changed.
function showEdits(row, note = "") {
  const count = editedRows().length;
  const warning = storageWorks ? "" : " This browser does not keep them, so save before you leave.";
  $("edits").hidden = count === 0;
  $("edits-note").replaceChildren(`${counted(count, "row")} edited or marked as right.${warning} `, note);
  const option = [...$("status").options].find(({ value }) => value === "edited here");
  if (option) set(option, { text: `edited here (${number(count)})`, hidden: count === 0 });
  if (row) $(`row-${row.number}`)?.replaceWith(cardButton(row));
  if (openRow()) showEditButtons(openRow());
}

function changeOpenRow(change) {
  const row = openRow();
  change(row);
  if (document.activeElement === $("undo")) $("detail").focus();
  showEdits(row);
  showRow(row);
}

function save() {
  if (!editedRows().length) return;
  const quoted = (text) => (/^[\w./@+-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
  saveCorrections();
  const command = `vlmbatch correct ${quoted(about.path)} ${quoted(correctionsName)}`;
  showEdits(undefined, make("span", "To apply the download, run ", make("code", command)));
}

function discard() {
  if (!confirm(`Discard the edits of ${counted(editedRows().length, "row")}?`)) return;
  for (const row of editedRows()) setEdits(row, {});
  showEdits();
  applyFilters(view.page);
}

function focusEditor() {
  const control = $("row").querySelector("textarea, select, input");
  control?.focus();
  if (control?.matches("textarea")) control.selectionStart = control.value.length;
}

const clickIfShown = (id) => $(id).hidden || $(id).click();
const PAGE_KEYS = { arrowleft: () => turnPage(view.page - 1), arrowright: () => turnPage(view.page + 1), s: save };
const ROW_KEYS = {
  arrowleft: () => stepRow(-1),
  arrowright: () => stepRow(1),
  e: focusEditor,
  r: () => clickIfShown("right"),
  u: () => clickIfShown("undo"),
  s: save,
};

function onKey(event) {
  if (event.altKey || event.metaKey || event.ctrlKey || event.isComposing) return;
  if (event.target.matches("input:not([type=checkbox]), select, textarea, video")) {
    if (event.key !== "Escape" || !openRow()) return;
    event.preventDefault(); // the first Esc leaves the field, and the second closes the view
    return $("detail").focus();
  }
  const action = (openRow() ? { ...ROW_KEYS, escape: leaveRow } : PAGE_KEYS)[event.key.toLowerCase()];
  if (!action || (event.shiftKey && event.key.startsWith("Arrow"))) return;
  event.preventDefault();
  action();
}

function listen() {
  for (const id of [...FILTERS, "order"]) $(id).oninput = () => setFilters({ [id]: $(id).value });
  $("controls").onsubmit = (event) => event.preventDefault();
  $("clear").onclick = () => setFilters(Object.fromEntries(FILTERS.map((id) => [id, ""])));
  $("previous").onclick = $("lower-previous").onclick = PAGE_KEYS.arrowleft;
  $("next").onclick = $("lower-next").onclick = PAGE_KEYS.arrowright;
  $("page").onchange = () => turnPage($("page").value);
  $("previous-row").onclick = ROW_KEYS.arrowleft;
  $("next-row").onclick = ROW_KEYS.arrowright;
  $("right").onclick = () => changeOpenRow((row) => markAsRight(row, !isChecked(row)));
  $("undo").onclick = () => changeOpenRow((row) => setEdits(row, {}));
  $("save").onclick = save;
  $("discard").onclick = discard;
  $("close").onclick = leaveRow;
  $("detail").onclose = () => $("detail").open || leaveRow();
  // A drag that starts in a text box and ends outside must not close the view.
  $("detail").onpointerdown = (down) => {
    $("detail").onclick = (up) => void (down.target === $("detail") && up.target === $("detail") && leaveRow());
  };
  addEventListener("keydown", onKey);
  addEventListener("popstate", onHistoryChange);
  addEventListener("storage", () => (loadEdits(), showEdits(), openRow() || showPage(view.page))); // another tab
  addEventListener("beforeunload", (event) => hasUnsavedEdits && !storageWorks && event.preventDefault());
}

function fillSelect(id, all, counts, compare) {
  const keys = compare ? [...counts.keys()].sort(compare) : [...counts.keys()];
  $(id).append(new Option(all, ""));
  for (const key of keys) $(id).append(new Option(`${key} (${number(counts.get(key))})`, key));
  $(id).hidden = counts.size === 0;
}

function fillOrders() {
  const names = [...confidences.keys()].filter((name) => rows.some((row) => confidences.get(name)(row) !== undefined));
  const isSorted = names.length > 0 && !about.groupColumn;
  if (isSorted) $("order").append(new Option("Least confident first", "least"), new Option("Most confident first", "most"));
  $("order").append(new Option("Input order", "input"));
  for (const name of names.filter(Boolean)) $("order").append(new Option(`Least confident in ${name}`, `least ${name}`));
  $("order").hidden = !isSorted;
}

function showRun(statuses, judged) {
  const settings = about.settings ?? {};
  const models = new Set([settings, ...Object.values(settings.steps ?? {})].map(({ model }) => model));
  document.title = `${about.name} – vlmbatch report`;
  $("name").textContent = about.name;
  $("run").textContent = [about.task, ...models].filter(Boolean).join(" · ");
  const total = (name, value) => $("totals").append(make("div", make("dt", name), make("dd", value)));
  total(rows.length === 1 ? "row" : "rows", number(rows.length));
  total("failed", number(statuses.get("failed") ?? 0));
  for (const status of [...Object.values(STOPS), "corrected", "file changed"]) {
    if (statuses.has(status)) total(status, number(statuses.get(status)));
  }
  for (const [step, own] of judged) {
    const right = own.filter((row) => partOf(row, step).right);
    total(keyOf(step, `right, of ${number(own.length)}`), percent(right.length / own.length, 1));
  }
  const shown = Object.entries(settings).filter(([, value]) => value !== null);
  $("settings").append(pairs(shown.map(([key, value]) => [key, asText(value)])) || "");
  $("settings").hidden = !about.settings;
}

function showCharts(judged) {
  for (const step of labelledSteps.filter((each) => rows.some((row) => !partOf(row, each).skipped))) {
    $("matrix").before(make("section.histogram", histogram(step, filterButton)));
  }
  for (const [step, own] of judged) $("matrix").append(...(step.kind === "labels" ? labelTable : confusionMatrix)(step, own, filterButton));
  $("matrix").hidden = !judged.length;
}

function start() {
  loadEdits();
  const statuses = tally(rows, statusesOf);
  // Each step that has true labels, with the rows that have them.
  const judged = judgedSteps.map((step) => [step, rows.filter((row) => partOf(row, step).truth)]).filter(([, own]) => own.length);
  const rank = (status) => [...STATUSES, "file changed", "failed", status].indexOf(status);
  if (editableSteps.length) statuses.set("edited here", 0);
  showRun(statuses, judged);
  fillSelect("group", `Any ${about.groupColumn}`, tally(about.groupColumn ? rows : NOTHING, (row) => [row.group]));
  fillSelect("label", "Any label", tally(rows, (row) => row.labels), byName);
  fillSelect("truth", "Any truth", tally(rows, (row) => judgedKeys(row, "truth")), byName);
  fillSelect("status", "Any status", statuses, (a, b) => rank(a) - rank(b) || a.localeCompare(b));
  fillOrders();
  showCharts(judged);
  defaults = { ...Object.fromEntries(FILTERS.map((id) => [id, ""])), order: $("order").options[0].value, page: 1, row: "" };
  set(view, defaults);
  showEdits();
  listen();
  readAddress();
}

start();
