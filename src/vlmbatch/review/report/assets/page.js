// The controls. Only one page of cards exists at a time, whatever the number of rows.

const PAGE_SIZE = 60;
const FILTERS = ["search", "label", "truth", "status"];
const $ = (id) => document.getElementById(id);
const shortcuts = new Map();  // each chart button's filters
let matches = [];
let page = 0;
let opened = 0;  // the place in `matches` of the row in the dialog

const isChosen = (values) => ["label", "truth", "status"].every((id) => $(id).value === String(values[id] ?? ""));

function filterButton(button, values) {
  shortcuts.set(button, values);
  button.onclick = () => setFilters(isChosen(values) ? {} : values);
  return button;
}

function setFilters(values) {
  for (const id of FILTERS) $(id).value = values[id] ?? "";
  refresh();
}

function refresh() {
  matches = select(Object.fromEntries([...FILTERS, "order"].map((id) => [id, $(id).value])));
  $("clear").hidden = FILTERS.every((id) => $(id).value === "");
  for (const [button, values] of shortcuts) button.setAttribute("aria-pressed", isChosen(values));
  showPage(0);
}

function showPage(wanted) {
  const pages = Math.max(1, Math.ceil(matches.length / PAGE_SIZE));
  page = Math.min(Math.max(Math.trunc(wanted) || 0, 0), pages - 1);
  const cards = matches.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE).map((row, offset) => {
    const open = () => showRow(page * PAGE_SIZE + offset);
    return set(card(row), {
      onclick: () => getSelection().isCollapsed && open(),
      onkeydown: (event) => event.key === "Enter" ? (event.preventDefault(), open()) : undefined,
    });
  });
  $("cards").replaceChildren(...(cards.length ? cards : [make("p", rows.length ? "No row matches." : "There are no rows.")]));
  const all = `${number(rows.length)} ${rows.length === 1 ? "row" : "rows"}`;
  $("count").textContent = matches.length < rows.length ? `${number(matches.length)} of ${all}` : all;
  $("pager").hidden = pages === 1;
  set($("page"), { value: page + 1, max: pages });
  $("pages").textContent = `/ ${number(pages)}`;
  $("previous").disabled = page === 0;
  $("next").disabled = page === pages - 1;
  scrollTo(0, Math.min(scrollY, $("cards").offsetTop - $("controls").offsetHeight));
}

function showRow(place) {
  if (!matches[place]) return;
  opened = place;
  if (Math.floor(place / PAGE_SIZE) !== page) showPage(place / PAGE_SIZE);
  $("row").replaceChildren(...detail(matches[place]));
  if (!$("detail").open) $("detail").showModal();
}

function fillSelect(id, all, counts, name, compare) {
  const option = (key) => new Option(`${name(key)} (${number(counts.get(key))})`, key);
  $(id).append(new Option(all, ""));
  for (const key of [...counts.keys()].sort(compare)) $(id).append(option(key));
  $(id).hidden = counts.size === 0;
}

function fillChart(id, parts) {
  $(id).append(...parts);
  $(id).hidden = false;
}

function showRun(statuses, judged) {
  const settings = about.settings ?? {};
  document.title = `${about.name} – vlmbatch report`;
  $("name").textContent = about.name;
  $("run").textContent = [about.task, settings.model].filter(Boolean).join(" · ");
  const total = (name, value) => $("totals").append(make("div", make("dt", name), make("dd", value)));
  total(rows.length === 1 ? "row" : "rows", number(rows.length));
  total("failed", number(statuses.get("failed") ?? 0));
  for (const stop of Object.values(STOPS)) if (statuses.has(stop)) total(stop, number(statuses.get(stop)));
  if (judged.length) total(`right, of ${number(judged.length)}`, percent((statuses.get("right") ?? 0) / judged.length, 1));
  const asText = ([key, value]) => [key, typeof value === "string" ? value : JSON.stringify(value)];
  $("settings").append(pairs(Object.entries(settings).filter(([, value]) => value !== null).map(asText)) || "");
  $("settings").hidden = !about.settings;
}

function listen() {
  for (const id of [...FILTERS, "order"]) $(id).oninput = refresh;
  $("clear").onclick = () => setFilters({});
  $("previous").onclick = () => showPage(page - 1);
  $("next").onclick = () => showPage(page + 1);
  $("page").onchange = () => showPage($("page").value - 1);
  $("close").onclick = () => $("detail").close();
  $("detail").onclick = (event) => void (event.target === $("detail") && $("detail").close());
  $("detail").onclose = () => $("detail").open || $("row").replaceChildren();  // stops a video
  addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || event.altKey || event.metaKey || event.target.matches("input, select, video")) return;
    if ($("detail").open) showRow(opened + step);
    else showPage(page + step);
  });
}

function start() {
  const statuses = tally(rows, statusesOf);
  const labels = tally(rows, labelsOf);
  const judged = rows.filter((row) => row.truth);
  const rank = (status) => ["succeeded", "right", "wrong", "cut off", "looped", "failed", status].indexOf(status);
  showRun(statuses, judged);
  fillSelect("label", "Any label", labels, nameOf, byName);
  fillSelect("truth", "Any truth", tally(judged, (row) => row.truth), nameOf, byName);
  fillSelect("status", "Any status", statuses, String, (a, b) => rank(a) - rank(b) || a.localeCompare(b));
  $("order").hidden = !rows.some((row) => row.confidence !== undefined);
  if (labels.size) fillChart("histogram", histogram(labels, filterButton));
  if (judged.length) fillChart("matrix", (about.multiLabel ? labelTable : confusionMatrix)(judged, filterButton));
  listen();
  refresh();
}

start();
