// One row on screen. Strings only ever become text nodes or attribute values, never markup.

const MISSING = {
  not_found: "File not found",
  not_allowed: "Not read",
  fetch: "Could not be fetched",
  decode: "Could not be decoded",
  too_large: "Too large to show",
};

function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

const set = Object.assign;
const number = (value) => value.toLocaleString("en");
const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
const seconds = (time) => `${Number(time.toFixed(2))} s`;
const fileUrl = (row) => "file://" + row.source.split("/").map(encodeURIComponent).join("/");
const canReachFiles = location.protocol === "file:";

function bar(selector, name, share, value) {
  const fill = make("span");
  fill.style.width = percent(share, 1);
  return make(selector, set(make("span", name), { title: name }), make("span.track", fill), make("span", value));
}

function pairs(list) {
  return list?.length > 0 && make("dl.pairs", list.flatMap(([key, value]) => [make("dt", key), make("dd", value)]));
}

function boxElement([label, x1, y1, x2, y2, score], [width, height]) {
  const box = make("div.box", make("span", nameOf(label), score !== null && ` ${percent(score)}`));
  box.style.setProperty("--tone", `oklch(82% 0.17 ${(95 + label * 137.5) % 360})`);  // any hue is light enough for black text
  set(box.style, {
    left: percent(x1 / width, 2),
    top: percent(y1 / height, 2),
    width: percent((x2 - x1) / width, 2),
    height: percent((y2 - y1) / height, 2),
  });
  return box;
}

// `urls` are tried in turn: an original may have gone since the page was made.
function stage(row, time, urls) {
  const figure = make("figure.stage");
  const image = set(make("img"), { alt: "", loading: "lazy", decoding: "async" });
  const tryNext = () => (urls.length ? (image.src = urls.shift()) : figure.replaceChildren(make("p", absence(row))));
  image.onerror = tryNext;
  const boxes = row.boxes?.filter((box) => box[6] === null || time === null || Math.abs(box[6] - time) < 0.001);
  if (boxes?.length && row.size) {
    const frame = make("div.frame", image, boxes.map((box) => boxElement(box, row.size)).reverse());
    frame.style.setProperty("--aspect", row.size[0] / row.size[1]);
    figure.append(frame);
  } else figure.append(image);
  tryNext();
  if (row.video) {
    const span = row.span ? `${Number(row.span[0].toFixed(2))}–${seconds(row.span[1])}` : "video";
    figure.append(make("figcaption", `▶ ${span}`, row.boxes && time !== null && `, at ${seconds(time)}`));
  }
  return figure;
}

function absence(row) {
  if (!row.source) return "No image";
  return MISSING[typeof row.pictures === "string" ? row.pictures : row.kind] ?? "No thumbnail";
}

function stages(row, isLarge) {
  const original = row.original === "shown" && canReachFiles ? [fileUrl(row)] : [];
  if (!Array.isArray(row.pictures)) return [stage(row, null, row.pictures ? [] : original)];
  const pictures = isLarge ? [...row.pictures].sort((a, b) => a[0] - b[0]) : row.pictures.slice(0, 1);
  return pictures.map(([time, url]) => stage(row, time, isLarge ? [...original, url] : [url, ...original]));
}

function tags(row) {
  const counts = tally(row.boxes ?? NOTHING, (box) => [box[0]]);
  const label = (each) => {
    const tone = each === NO_LABEL ? ".plain" : !row.truth ? "" : row.truth.includes(each) ? ".good" : ".bad";
    return make(`span.tag${tone}`, nameOf(each), counts.get(each) > 1 && ` × ${counts.get(each)}`);
  };
  const all = [
    ...labelsOf(row).map(label),
    row.truth && !row.right && make("span.tag.plain", `truth: ${row.truth.map(nameOf).join(", ") || "none"}`),
    row.error && make("span.tag.bad", row.kind),
    row.stopped && make("span.tag.warn", STOPS[row.stopped]),
    !row.scores && !row.boxes && row.confidence !== undefined && make("span.tag.plain", `confidence ${percent(row.confidence)}`),
  ].filter(Boolean);
  return all.length > 0 && make("div.tags", all);
}

function body(row, most) {
  const score = ([label, share]) =>
    bar(labelsOf(row).includes(label) ? "div.bar.given" : "div.bar", nameOf(label), share, percent(share));
  const answers = [...(row.answers ?? NOTHING), ...(row.data ?? NOTHING)];
  return make(
    "div.body",
    set(make("h3", row.id), { title: row.id }),
    tags(row),
    row.caption && make("p.text", row.caption),
    pairs(answers.slice(0, most)),
    answers.length > most && make("p.note", `and ${answers.length - most} more`),
    row.scores && make("div", row.scores.slice(0, most).map(score)),
    row.error && make("p.text.error", row.error),
  );
}

function card(row) {
  return set(make("article.card", stages(row, false), body(row, 3)), { tabIndex: 0 });
}

function describeBox([label, x1, y1, x2, y2, score, time]) {
  const extras = [score !== null && percent(score), time !== null && `at ${seconds(time)}`].filter(Boolean);
  return [`${nameOf(label)}: (${x1}, ${y1}) to (${x2}, ${y2})`, ...extras].join(", ");
}

function detail(row) {
  const isThere = row.original && canReachFiles;
  const facts = [
    ["boxes", row.boxes?.map(describeBox).join("\n")],
    ["size", row.size?.join(" × ")],
    ["raw", row.raw],
    ...(row.cells ?? NOTHING),
    ["source", isThere ? set(make("a", row.source), { href: fileUrl(row), target: "_blank" }) : row.source],
  ];
  const text = body(row, Infinity);
  text.append(pairs(facts.filter(([, value]) => value)) || "");
  const media = make("div.media", stages(row, true));
  if (row.video && isThere && !row.error) {
    const src = fileUrl(row) + (row.span ? `#t=${row.span}` : "");
    const video = set(make("video"), { controls: true, preload: "metadata", hidden: true, src });
    video.onloadedmetadata = () => {  // a browser that cannot play it keeps the frames
      video.hidden = !video.videoWidth;
      if (video.videoWidth && !row.boxes) media.firstChild.hidden = true;
    };
    media.append(video);
  }
  return [media, text];
}
