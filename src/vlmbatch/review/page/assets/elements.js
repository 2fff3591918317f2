// Small builders. Strings only ever become text nodes or attribute values, never markup.

const $ = (id) => document.getElementById(id);
const set = Object.assign;
const number = (value) => value.toLocaleString("en");
const counted = (count, noun, plural = `${noun}s`) => `${number(count)} ${count === 1 ? noun : plural}`;
const clamp = (value, least, most) => Math.max(least, Math.min(value, most));
const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
const seconds = (time) => `${Number(time.toFixed(2))} s`;

function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

const button = (text, onclick, more) => set(make("button", text), { type: "button", onclick }, more);

// `choices` are values with their texts. A menu that keeps its values stays open while its counts change.
function fillSelect(select, choices, value = select.value) {
  const isSameMenu = select.length === choices.length && choices.every(([each], at) => select[at].value === each);
  if (!isSameMenu) select.replaceChildren(...choices.map(([each]) => new Option("", each)));
  for (const [at, [, text]] of choices.entries()) if (select[at].textContent !== text) select[at].textContent = text;
  select.value = value;
  return select;
}

function bar(selector, name, share, value) {
  const fill = make("span");
  fill.style.width = percent(Math.max(0, share), 1);
  return make(selector, set(make("span", name), { title: name }), make("span.track", fill), make("span", value));
}

function pairs(list) {
  return list.length > 0 && make("dl.pairs", list.map(([key, value]) => [make("dt", key), make("dd", value)]));
}

const hues = new Map();

// Gives the element its label's colour. Any hue is light enough for black text.
function tinted(element, label) {
  if (!hues.has(label)) hues.set(label, (95 + hues.size * 137.5) % 360);
  element.style.setProperty("--tint", `oklch(82% 0.17 ${hues.get(label)})`);
  return element;
}
