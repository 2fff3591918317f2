// Small builders. Strings only ever become text nodes or attribute values, never markup.

const $ = (id) => document.getElementById(id);
const set = Object.assign;
const number = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
const seconds = (time) => `${Number(time.toFixed(2))} s`;

function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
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
