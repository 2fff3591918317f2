// The controls. `view` says what is on screen, and is kept in the address. Only one page of cards exists at a time.

const PAGE_SIZE = 60;
const SPILL = areCopies ? 30 : 0; // cards by which a page grows, so that it ends with a whole group
const CHART_FILTERS = ["label", "truth", "status"];
const FILTERS = ["search", "group", ...CHART_FILTERS];
const CHOICES = [...FILTERS, "order", "compare"];
const STATUSES = ["worth a look", "not reviewed", "reviewed", "succeeded", "right", "wrong", "missed", "wrongly given", "cut off", "looped", "file changed", "failed"];
const hasConfidence = () => countsOf("order").size > 0 && !about.groupColumn;
const defaults = { ...Object.fromEntries(CHOICES.map((id) => [id, ""])), order: hasConfidence() ? "least" : "input", score: 0, page: 1, row: "" };
let listName; // the rows of one choice keep their places for as long as it stays the same
let shown = []; // the rows of this page
let span = { from: 0, to: 0, count: 0 }; // their places in the list, and its length
let openRow;
let isZoomed = false;
let lastLoad = 0;
let steppedTo = Promise.resolve();
let waitingWrite; // while the large view's history entry is being left: how the next one is to be written

const pageCount = () => Math.max(1, Math.ceil(span.count / PAGE_SIZE));
const isChosen = (values) => CHART_FILTERS.every((id) => view[id] === (values[id] ?? ""));
const focusedRow = () => document.activeElement?.closest(".card")?.row;
const cardOf = (key) => key && $(`row-${key}`);

function writeAddress(method = "replaceState", more = history.state) {
  if (waitingWrite) return void (method === "pushState" && (waitingWrite = [method, more]));
  const hash = String(new URLSearchParams(Object.entries(view).filter(([key, value]) => value !== defaults[key])));
  try {
    history[method]({ ...more, scroll: scrollY, focus: focusedRow()?.key }, "", location.href.split("#")[0] + (hash && `#${hash}`));
  } catch {
    // Browsers limit how often this may be called, as while an arrow key is held down.
  }
}

// Back then returns to what is on screen now.
function changeView(values, state = null) {
  const isStillTyping = state?.isTyping && history.state?.isTyping;
  if (!isStillTyping) writeAddress();
  set(view, values);
  writeAddress(isStillTyping ? "replaceState" : "pushState", state);
}

async function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const asked = Object.fromEntries(Object.entries(defaults).map(([id, value]) => [id, value.constructor(given.get(id) ?? value) || value]));
  const hasSameRows = CHOICES.every((id) => asked[id] === view[id]);
  if (openRow && !asked.row && hasSameRows) return closeRow(); // Back, which stays on the page reached
  const { scroll, focus } = history.state ?? {};
  if (!asked.row) hideRow();
  set(view, asked);
  if (!hasSameRows) listName = Math.random();
  showControls();
  if (!(await load())) return;
  if (scroll !== undefined) scrollTo(0, scroll);
  if (!openRow) cardOf(focus)?.focus({ preventScroll: true });
  writeAddress();
}

// Gives the place at which a page begins. `rows` are those from the place `start` on.
function pageStart(page, rows, start) {
  const first = (page - 1) * PAGE_SIZE;
  const beginsGroup = (at) => at >= span.count || rows[at - start]?.group !== rows[at - start - 1]?.group;
  for (let at = first; first && at < first + SPILL; at++) if (beginsGroup(at)) return at;
  return first;
}

// Shows the page that `view` asks for, or that of its row. Returns false if a later request has taken its place.
async function load({ staysOnPage = false } = {}) {
  const turn = ++lastLoad;
  view.page = Math.max(1, Math.trunc(view.page) || 1);
  const start = Math.max(0, (view.page - 1) * PAGE_SIZE - Math.sign(SPILL));
  const row = view.row;
  const answer = await fetchRows({ list: listName, ...choiceOfRows(), start, count: PAGE_SIZE + SPILL + Math.sign(SPILL), row });
  if (!answer || turn !== lastLoad) return false;
  const { rows, count, place, added } = answer;
  span.count = count;
  const [from, to] = [view.page, view.page + 1].map((page) => Math.min(count, pageStart(page, rows, start)));
  const pageOfRow = Math.floor(place / PAGE_SIZE) + 1;
  const isElsewhere = place >= 0 && (place < from || place >= to) && row === view.row && !staysOnPage;
  if (isElsewhere || (from >= to && view.page > 1)) {
    view.page = !isElsewhere ? Math.min(view.page - 1, pageCount()) : pageOfRow === view.page ? pageOfRow - 1 : pageOfRow;
    return load({ staysOnPage });
  }
  span = { from, to, count };
  shown = rows.slice(from - start, to - start).filter(Boolean);
  set($("sort"), { hidden: !added, textContent: `Sort in ${counted(added ?? 0, "new row")}` });
  showCards();
  if (row && row === view.row) {
    $("lost").hidden = Boolean(answer.row);
    if (!answer.row) closeRow();
    else if (answer.row !== openRow) showRow(answer.row);
    else showPosition();
  }
  return true;
}

const refresh = () => steppedTo.then(() => load({ staysOnPage: true }));

async function sortAgain() {
  listName = Math.random();
  if (await load()) writeAddress();
}

function setFilters(values, state) {
  changeView({ ...values, page: 1 }, state);
  $("lost").hidden = true;
  showControls();
  scrollToCards();
  return sortAgain();
}

function scrollToCards() {
  scrollTo(0, Math.min(scrollY, $("cards").offsetTop - $("controls").offsetHeight));
}

function groupSection(group, rows, cards) {
  const title = areCopies ? `Group ${group}` : group;
  return make("section.group", heading(title, counted(rows[0].groupSize, areCopies ? "file" : "hit")), make("div.grid", cards));
}

function showCards() {
  const old = [...$("cards").querySelectorAll(".card")];
  const focused = document.activeElement;
  const isSamePage = old.length === shown.length && old.every((each, at) => each.row === shown[at] && each.compare === view.compare);
  if (!isSamePage || !shown.length) {
    const cardFor = (row) => old.find((each) => each.row === row && each.compare === view.compare) ?? set(card(row), { compare: view.compare });
    const groups = [...Map.groupBy(shown, (row) => row.group)];
    const all = about.groupColumn ? groups.map(([group, rows]) => groupSection(group, rows, rows.map(cardFor))) : shown.map(cardFor);
    $("cards").className = areCopies ? "copies" : about.groupColumn ? "" : view.compare ? "grid wide" : "grid";
    $("cards").replaceChildren(...(all.length ? all : [make("p.empty", totals.count ? "No row matches." : "There are no rows.")]));
    if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
  }
  const pages = span.to < span.count ? pageCount() : view.page;
  const all = counted(totals.count, "row");
  $("count").textContent = span.count < totals.count ? `${number(span.count)} of ${all}` : all;
  $("pager").hidden = $("lower-pager").hidden = pages === 1;
  if (document.activeElement !== $("page") || $("page").shows !== view.page) set($("page"), { value: view.page, shows: view.page, max: pages });
  $("pages").textContent = `/ ${number(pages)}`;
  $("lower-pages").textContent = `${number(view.page)} / ${number(pages)}`;
  $("previous").ariaDisabled = $("lower-previous").ariaDisabled = view.page === 1;
  $("next").ariaDisabled = $("lower-next").ariaDisabled = view.page === pages;
}

async function turnPage(wanted, focusAt = 0) {
  const page = clamp(Math.trunc(wanted) || 1, 1, pageCount());
  const hadFocus = focusedRow() || $("lower-pager").contains(document.activeElement);
  if (page === view.page) return void ($("page").value = page);
  changeView({ page });
  if (!(await load())) return;
  scrollToCards();
  if (hadFocus) cardOf(shown.at(focusAt)?.key)?.focus({ preventScroll: !focusAt });
  writeAddress();
}

// Brings all that shows a row up to date.
function showChanged(row) {
  const element = cardOf(row.key);
  const hadFocus = element?.contains(document.activeElement);
  if (element) fillCard(element, row);
  if (hadFocus) element.focus({ preventScroll: true });
  if (row !== openRow) return;
  if ($("row").looks !== looksOf(row) + row.parts.map((part) => part.skipped)) return showRow(row);
  const hadRowFocus = $("row").contains(document.activeElement);
  editing?.sync();
  for (const each of $("row").querySelectorAll(".slot")) each.fill();
  redrawBoxes($("row"));
  if (hadRowFocus && !$("row").contains(document.activeElement)) $("detail").focus();
}

function setScore(score) {
  view.score = score;
  showSliders();
  for (const element of $("cards").querySelectorAll(".card")) fillCard(element, element.row);
  for (const each of $("row").querySelectorAll(".slot:not(:has(.slider))")) each.fill();
  redrawBoxes($("row"));
  editing?.showActions();
  writeAddress();
}

function showSliders() {
  for (const input of document.querySelectorAll("input.score")) [input.value, input.nextSibling.value] = [view.score, `${view.score}%`];
}

function showPosition() {
  const at = shown.indexOf(openRow);
  $("position").textContent = at < 0 ? "" : `${number(span.from + at + 1)} of ${number(span.count)}`;
  $("previous-row").ariaDisabled = at < 0 || span.from + at === 0;
  $("next-row").ariaDisabled = at === shown.length - 1 && span.to === span.count;
}

function showRow(row) {
  const hadFocus = $("row").contains(document.activeElement);
  if (hadFocus) $("detail").focus();
  editing?.leaveRow();
  drafts.clear();
  [openRow, view.row, chosenBox] = [row, row.key, undefined];
  $("row").replaceChildren();
  const details = rowDetails(row);
  $("row").replaceChildren(largeMedia(row, isZoomed), details);
  set($("row"), { scrollTop: 0, looks: looksOf(row) + row.parts.map((part) => part.skipped) });
  $("row").classList.toggle("reading", row.parts.some((part) => part.lines) || Boolean(view.compare));
  showPosition();
  if (!$("detail").open) $("detail").showModal(), $("detail").focus();
  editing?.showRow();
}

function openCard(row) {
  changeView({ row: row.key }, { canGoBack: true });
  showRow(row);
}

async function goToRow(key) {
  if (openRow) view.row = key;
  else changeView({ row: key }, { canGoBack: true });
  if (await load()) writeAddress();
}

function stepRow(step) {
  const go = async () => {
    if (!openRow) return;
    let row = shown[shown.indexOf(openRow) + step];
    if (!row && shown.includes(openRow) && (step > 0 ? span.to < span.count : span.from > 0)) {
      view.page += step;
      if (await load({ staysOnPage: true })) row = shown.at(step > 0 ? 0 : -1);
    }
    if (row && openRow) showRow(row), writeAddress();
    const next = shown[shown.indexOf(row) + step]?.pictures;
    if (editing && Array.isArray(next)) new Image().src = `${next[0][1]}&size=large`;
  };
  steppedTo = steppedTo.then(go);
}

function toggleZoom() {
  const old = $("row").querySelector(".media");
  if (old.contains(document.activeElement)) $("detail").focus();
  $("zoom").ariaPressed = isZoomed = !isZoomed;
  old.replaceWith(largeMedia(openRow, isZoomed));
  if (isZoomed) $("row").querySelector(".stage").focus();
}

function hideRow() {
  editing?.leaveRow();
  [openRow, view.row] = [undefined, ""];
  $("detail").close();
  $("row").replaceChildren(); // stops a video
  editing?.showRow();
}

function closeRow() {
  const key = openRow?.key;
  hideRow();
  cardOf(key)?.focus();
  writeAddress("replaceState", null);
}

function leaveRow() {
  if (!openRow) return;
  const canGoBack = history.state?.canGoBack && !waitingWrite;
  if (canGoBack || waitingWrite) waitingWrite = ["replaceState", null];
  closeRow();
  if (canGoBack) history.back();
}

function onHistoryChange() {
  if (!waitingWrite) return readAddress();
  const asked = waitingWrite; // what is on screen by now is newer than this entry
  waitingWrite = undefined;
  writeAddress(...asked);
}

function moveFocus({ key }) {
  const step = key === "ArrowLeft" || key === "ArrowUp" ? -1 : 1;
  const isSideways = key === "ArrowLeft" || key === "ArrowRight";
  const cards = [...$("cards").querySelectorAll(".card")];
  const at = shown.indexOf(focusedRow());
  if (at < 0) return isSideways ? turnPage(view.page + step) : cards.find((each) => each.getBoundingClientRect().top > 0)?.focus();
  if (isSideways) return cards[at + step] ? cards[at + step].focus() : turnPage(view.page + step, Math.min(0, step));
  const here = cards[at].getBoundingClientRect();
  const distance = ({ top, left }) => ((top - here.top) * step > 10 ? 100 * Math.abs(top - here.top) + Math.abs(left - here.left) : Infinity);
  const [[nearest, far]] = cards.map((each) => [each, distance(each.getBoundingClientRect())]).sort((a, b) => a[1] - b[1]);
  if (far < Infinity) nearest.focus();
}

// Each has its keys, what they do in words, and the action. Keys with no action are those of a control.
const ANY_KEYS = [...(editing?.anyKeys ?? NOTHING), [["?"], "Show these keys", () => $("keys").showModal()]];
const CARD_KEYS = [
  [["arrowleft", "arrowright", "arrowup", "arrowdown"], "Go to another card", moveFocus],
  [["enter"], "Open the card", () => focusedRow() && openCard(focusedRow())],
  [["[", "]"], "Turn the page", ({ key }) => turnPage(view.page + (key === "]" ? 1 : -1))],
  [["/"], "Search", () => $("search").select() ?? $("search").focus()],
  ...(editing?.cardKeys ?? NOTHING),
].filter(Boolean);
const ROW_KEYS = [
  [["arrowleft", "arrowright"], "Go to another row", ({ key }) => stepRow(key === "ArrowLeft" ? -1 : 1)],
  [["z"], "Zoom", toggleZoom],
  [["escape"], "Close it", leaveRow],
  ...(editing?.rowKeys ?? NOTHING),
].filter(Boolean);

function onKey(event) {
  const { target, key = "", shiftKey } = event;
  const hasControl = event.ctrlKey || event.metaKey;
  const isSymbol = key.length === 1 && key !== " " && key.toLowerCase() === key.toUpperCase(); // which may need Shift or Alt
  if ((event.altKey && !isSymbol) || event.isComposing || $("keys").open) return;
  const name = `${hasControl && !event.altKey ? "ctrl+" : ""}${shiftKey && !isSymbol ? "shift+" : ""}${key.toLowerCase()}`;
  if (target.matches("input:not([type=checkbox]), select, textarea, video, .grip, .zoomed .stage")) {
    if (key === "Escape") {
      event.preventDefault(); // the first Esc leaves the field, and the second closes the view
      return openRow ? $("detail").focus() : cardOf(shown[0]?.key)?.focus({ preventScroll: true });
    }
    // In a closed menu, a browser would take these for Up and Down, and change the label.
    const leavesMenu = openRow && target.matches("select") && (name === "arrowleft" || name === "arrowright");
    const isTyped = target.matches("textarea, input:not([type=range])") || (target.matches("select") && !hasControl);
    if (!leavesMenu && name !== "ctrl+enter" && (isTyped || key.startsWith("Arrow") || (key === " " && target.matches("video")))) return;
    if (leavesMenu) $("detail").focus();
  }
  if ((key === "Enter" || key === " ") && !hasControl && !target.matches(".card")) return;
  const action = [...ANY_KEYS, ...(openRow ? ROW_KEYS : CARD_KEYS)].find(([names, , own]) => own && names.includes(name))?.[2];
  if (!action) return;
  event.preventDefault();
  action(event);
}

function showKeys() {
  const words = { arrowleft: "←", arrowright: "→", arrowup: "↑", arrowdown: "↓", " ": "Space", escape: "Esc" };
  const spelt = (name) => name.split("+").map((part) => words[part] ?? part[0].toUpperCase() + part.slice(1)).join("+");
  const line = ([names, text]) => [(names.length > 8 ? ["1", "…", "9"] : names).map((name) => make("kbd", spelt(name))), text];
  const lists = [["Anywhere", ANY_KEYS], ["Among the cards", CARD_KEYS], ["In the large view", ROW_KEYS]];
  $("keys").append(...lists.map(([title, keys]) => make("section.facts", make("h4", title), pairs(keys.map(line)))));
}

// A drag that selects a card's text ends in a click too.
function onCardClick(event) {
  const element = event.target.closest(".card");
  if (!element || event.target.closest("button, .select") || editing?.takesClick(element.row, event)) return;
  const isSelecting = !getSelection().isCollapsed && element.contains(getSelection().anchorNode);
  if (event.target.closest(".stage") || !isSelecting) openCard(element.row);
}

function listen() {
  for (const id of CHOICES) $(id).oninput = () => setFilters({ [id]: $(id).value }, { isTyping: id === "search" });
  if (editing) {
    let timer; // a large output takes a moment for each search
    const search = $("search").oninput;
    $("search").oninput = () => (clearTimeout(timer), (timer = setTimeout(search, totals.count > 50000 ? 150 : 0)));
  }
  $("controls").onsubmit = (event) => event.preventDefault();
  $("clear").onclick = () => ($("search").focus({ preventScroll: true }), setFilters(Object.fromEntries(FILTERS.map((id) => [id, ""]))));
  $("sort").onclick = () => setFilters({});
  $("previous").onclick = $("lower-previous").onclick = () => turnPage(view.page - 1);
  $("next").onclick = $("lower-next").onclick = () => turnPage(view.page + 1);
  $("page").onchange = () => turnPage($("page").value);
  $("show-keys").onclick = () => $("keys").showModal();
  $("cards").onclick = onCardClick;
  $("row").onclick = ({ target }) => void (target.reads && selectLine(target.reads));
  $("previous-row").onclick = () => stepRow(-1);
  $("next-row").onclick = () => stepRow(1);
  $("zoom").onclick = toggleZoom;
  $("close").onclick = leaveRow;
  $("detail").onclose = () => $("detail").open || leaveRow();
  // A drag that starts in a text box and ends outside must not close the view.
  $("detail").onpointerdown = (down) => {
    $("detail").onclick = (up) => void (down.target === $("detail") && up.target === $("detail") && leaveRow());
  };
  addEventListener("keydown", onKey);
  addEventListener("popstate", onHistoryChange);
  let resting; // the place is noted once it rests, as Firefox takes a change of history during an unload for a navigation
  for (const event of ["scroll", "focusin"]) addEventListener(event, () => (clearTimeout(resting), (resting = setTimeout(() => writeAddress(), 100))));
}

function filterButton(element, values) {
  element.onclick = async () => {
    await setFilters({ label: "", truth: "", status: "", ...(isChosen(values) ? {} : values) });
    if ($("cards").getBoundingClientRect().top > innerHeight - 200) $("controls").scrollIntoView();
  };
  return set(element, { values, ariaPressed: isChosen(values) });
}

function showControls() {
  const rank = (status) => [...STATUSES, status].indexOf(status);
  const fill = (id, all, counts, compare = () => 0, isWorthwhile = counts.size > 0) => {
    const keys = [...new Set([...counts.keys(), view[id] || []].flat())].sort(compare);
    fillSelect($(id), [["", all], ...keys.map((key) => [key, `${key} (${number(counts.get(key) ?? 0)})`])], view[id]).hidden = !isWorthwhile;
  };
  fill("group", `Any ${about.groupColumn}`, countsOf("group"));
  fill("label", "Any label", countsOf("label"), byName);
  fill("truth", "Any truth", countsOf("truth"), byName);
  fill("status", "Any status", countsOf("status"), (a, b) => rank(a) - rank(b) || a.localeCompare(b));
  const named = [...countsOf("order").keys()].filter(Boolean).slice(0, 100).map((name) => [`least ${name}`, `Least confident in ${name}`]);
  const orders = [["least", "Least confident first"], ["most", "Most confident first"], ["input", "Input order"], ...named];
  fillSelect($("order"), orders, view.order).hidden = !hasConfidence();
  const compared = Object.keys(about.pairs).map((name) => [name, `${name} (${number(countsOf("differ").get(name) ?? 0)} differ)`]);
  fillSelect($("compare"), [["", "Compare two steps…"], ...compared], view.compare).hidden = !compared.length;
  if ($("search").shows !== view.search) set($("search"), { shows: view.search }, $("search").value !== view.search && { value: view.search });
  $("clear").hidden = FILTERS.every((id) => view[id] === "");
  for (const each of $("charts").querySelectorAll("button")) each.ariaPressed = isChosen(each.values);
  showSliders();
}

function showTotals() {
  const [statuses, right] = [countsOf("status"), countsOf("right")];
  const total = (name, value) => make("div", make("dt", name), make("dd", value));
  const others = ["worth a look", ...Object.values(STOPS), "reviewed", "file changed"].filter((status) => statuses.has(status));
  // The results of `search` and `duplicates` have no row for a file that failed.
  const first = about.groupColumn ? [] : [total("failed", number(statuses.get("failed") ?? 0))];
  const judged = [...countsOf("judged")].map(([name, count]) => total(keyOf({ name }, `right, of ${number(count)}`), percent((right.get(name) ?? 0) / count, 1)));
  $("totals").replaceChildren(total(totals.count === 1 ? "row" : "rows", number(totals.count)), ...first, ...others.map((status) => total(status, number(statuses.get(status)))), ...judged);
  const focused = document.activeElement?.values;
  const scrolled = [...$("charts").querySelectorAll(".scroll")].map((each) => each.scrollTop);
  $("charts").replaceChildren(...charts(filterButton));
  $("charts").querySelectorAll(".scroll").forEach((each, at) => (each.scrollTop = scrolled[at] ?? 0));
  if (focused) [...$("charts").querySelectorAll("button")].find(({ values }) => isSame(values, focused))?.focus({ preventScroll: true });
  $("overview").hidden = !$("charts").hasChildNodes();
  showControls();
}

function start() {
  const settings = about.settings ?? {};
  const models = new Set([settings, ...Object.values(settings.steps ?? {})].map(({ model }) => model));
  document.title = `${about.name} – ${document.title}`;
  $("name").textContent = about.name;
  $("run").textContent = [about.task, ...models, about.where && `where ${about.where}`].filter(Boolean).join(" · ");
  $("settings").append(pairs(Object.entries(settings).filter(([, value]) => value !== null).map(([key, value]) => [key, asText(value)])) || "");
  $("settings").hidden = !about.settings;
  set(view, defaults);
  if (boxSteps.length) $("clear").before(scoreSlider());
  for (const step of boxSteps) for (const label of step.labels) tinted(make("span"), label); // so that its colour never changes
  history.scrollRestoration = "manual"; // the cards are not there yet when a browser would scroll
  listName = Math.random();
  showTotals();
  showKeys();
  listen();
  editing?.start();
  readAddress();
}

start();
