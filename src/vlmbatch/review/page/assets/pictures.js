// A row's picture, with its boxes and lines of text, or its video.

const MISSING = {
  not_found: "File not found",
  not_allowed: "Not read",
  fetch: "Could not be fetched",
  decode: "Could not be decoded",
  too_large: "Too large to show",
};
const MAX_BOXES = { card: 30, large: 500 };
const MAX_LINES = { card: 150, large: 3000 };
const MAX_BOX_LABELS = 40;
const canReachFiles = location.protocol === "file:";
const fileUrl = (row) => "file://" + (row.movedTo ?? row.source).split("/").map(encodeURIComponent).join("/");
const drafts = new Map(); // a step's boxes in the large view, while they are being edited
let chosenBox; // in the large view: its `step`, and its place `at` in that step's list

const overlaps = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;

// Puts each label in the free place nearest to its box, inside the picture and clear of small boxes.
function arrangeLabels(frame) {
  const bounds = frame.getBoundingClientRect();
  const boxes = [...frame.querySelectorAll(".box")].reverse().map((element) => {
    const label = element.firstChild;
    return { label, rect: element.getBoundingClientRect(), size: label.getBoundingClientRect() };
  });
  const taken = boxes.filter(({ rect, size }) => rect.height < 3 * size.height).map(({ rect }) => rect);
  for (const [rank, { label, rect, size }] of boxes.entries()) {
    const inside = (left) => clamp(left, bounds.left, bounds.right - size.width);
    const tops = [0, 1, 2, 3].flatMap((line) => [
      rect.top - (line + 1) * size.height,
      ...(rect.height >= (line + 2) * size.height ? [rect.top + line * size.height] : []),
      rect.bottom + line * size.height,
    ]);
    const places = tops
      .flatMap((top) => [rect.left, rect.right - size.width].map((left) => [inside(left), top]))
      .map(([left, top]) => new DOMRect(left + 0.1, top + 0.1, size.width - 0.2, size.height - 0.2));
    const isFree = (place) =>
      place.top >= bounds.top && place.bottom <= bounds.bottom && !taken.some((other) => overlaps(place, other));
    const free = rank < MAX_BOX_LABELS && places.find(isFree);
    const place = free || new DOMRect(inside(rect.left), Math.max(bounds.top, rect.top - size.height));
    label.classList.toggle("crowded", !free);
    set(label.style, { left: `${place.left - rect.left}px`, top: `${place.top - rect.top}px` });
    if (free) taken.push(free);
  }
}

const frames = new ResizeObserver((entries) => {
  for (const { target } of entries) target.isConnected ? arrangeLabels(target) : frames.unobserve(target);
});

function placed(element, { x1, y1, x2, y2 }, [width, height]) {
  const [left, top] = [percent(x1 / width, 3), percent(y1 / height, 3)];
  set(element.style, { left, top, width: percent((x2 - x1) / width, 3), height: percent((y2 - y1) / height, 3) });
  return element;
}

const isAt = (item, time) => item.time === null || time === null || Math.abs(item.time - time) < 0.001;

// The boxes on a frame, the best first.
function boxesOn({ row, time, layer, isLarge }) {
  const all = layer.flatMap((step) => {
    const boxes = (isLarge && drafts.get(step)) || boxesOf(row, step);
    return boxes.map((box, at) => ({ box, step, at }));
  });
  const shown = all.filter(({ box, step }) => isAt(box, time) && isStrong(row, step, box));
  return shown.sort((a, b) => (b.box.score ?? 2) - (a.box.score ?? 2)).slice(0, MAX_BOXES[isLarge ? "large" : "card"]);
}

// Boxes on the same spot are drawn as rings, one around the other.
function drawBoxes(frame) {
  const { row, size, isLarge } = frame.shows;
  const all = boxesOn(frame.shows);
  const isClose = (a, b) => EDGES.every((edge, at) => Math.abs(a[edge] - b[edge]) < size[at % 2] / 200);
  const elements = all.map(({ box, step, at }, rank) => {
    const found = cropSteps.filter((each) => each.crops === step.name && each.item === "label");
    const isSaved = !drafts.has(step) || !isLarge || drafts.get(step).length === boxesOf(row, step).length;
    const names = [box.label, ...found.map((each) => isSaved && valueOf(row, each)?.[at])].filter(Boolean).join(": ");
    const element = make("div.box", make("span", names, box.score !== null && ` ${percent(box.score)}`));
    element.style.setProperty("--depth", all.slice(0, rank).filter((other) => isClose(box, other.box)).length);
    element.classList.toggle("chosen", isLarge && chosenBox?.step === step && chosenBox.at === at);
    return tinted(placed(element, box, size), box.label);
  });
  for (const old of frame.querySelectorAll(".box")) old.remove();
  frame.append(...elements.reverse());
  if (frame.isConnected) arrangeLabels(frame);
}

const redrawBoxes = (within) => within.querySelectorAll(".frame").forEach(drawBoxes);

function chooseBox(step, at) {
  if (chosenBox?.step === step && chosenBox?.at === at) return;
  chosenBox = step && { step, at };
  redrawBoxes($("row"));
}

function lineElements({ row, time, size, isLarge }) {
  return steps.flatMap((step) => {
    const { lines = NOTHING } = partOf(row, step);
    return lines.slice(0, size ? MAX_LINES[isLarge ? "large" : "card"] : 0).flatMap(([text, x1, y1, x2, y2, score, at], rank) => {
      if (!isAt({ time: at ?? null }, time)) return [];
      const element = placed(make(score !== null && score < 0.8 ? "div.line.warn" : "div.line"), { x1, y1, x2, y2 }, size);
      if (isLarge) set(element, { title: score === null ? text : `${text} (${percent(score)})`, reads: { step, text, rank } });
      return [element];
    });
  });
}

function absence(row) {
  if (!row.source && !row.url) return "No image";
  return MISSING[typeof row.pictures === "string" ? row.pictures : row.errorKind] ?? (editing ? "Could not be shown" : "No thumbnail");
}

function whereInFile(row, time) {
  if (row.page) return `page ${row.page}`;
  if (!row.video) return "";
  const span = row.end === undefined ? "video" : `${Number((row.start ?? 0).toFixed(2))}–${seconds(row.end)}`;
  return `▶ ${span}${boxSteps.length && time !== null ? `, at ${seconds(time)}` : ""}`;
}

// `layer` has the steps whose boxes it shows.
function stage(row, time, url, layer, isLarge) {
  const figure = make("figure.stage");
  const say = (note) => figure.replaceChildren(make("p", note));
  if (!url) return say(absence(row)), figure;
  const image = set(make("img"), { alt: "", loading: "lazy", decoding: "async", draggable: false, src: url });
  const size = [...layer, ...steps].map((step) => partOf(row, step).size).find(Boolean);
  const shows = { row, time, layer, size, isLarge };
  const lines = lineElements(shows);
  // A report cannot tell whether a file has been replaced since it was written, unless its size has changed.
  const isFile = url.startsWith("file:");
  image.onerror = () => say(isFile ? MISSING.not_found : absence(row));
  image.onload = () => {
    if (isFile && size && !isSame(size, [image.naturalWidth, image.naturalHeight])) say("The file changed after the run");
  };
  if (size && !row.changed && (layer.length || lines.length)) {
    const frame = set(make("div.frame", image, lines), { shows });
    frame.style.setProperty("--aspect", size[0] / size[1]);
    drawBoxes(frame);
    frames.observe(frame);
    figure.append(frame);
  } else figure.append(image);
  const notes = [layer.length === 1 && layer !== boxSteps && layer[0].name, whereInFile(row, time), isFile && "the file as it is now"];
  if (notes.some(Boolean)) figure.append(make("figcaption", notes.filter(Boolean).join(" · ")));
  return figure;
}

// `size` is `card`, `large` or `full`. Only the last takes a report's picture from the file, if it has a thumbnail.
function stages(row, size) {
  const original = row.original === "shown" && canReachFiles && fileUrl(row);
  const isLarge = size !== "card";
  const all = Array.isArray(row.pictures) ? row.pictures : [[null, !row.pictures && original]];
  const pictures = isLarge ? all.toSorted((a, b) => a[0] - b[0]) : all.slice(0, 1);
  const sized = (url) => (editing ? url && `${url}&size=${size}` : (size === "full" && original) || url);
  const layers = comparedSteps()?.every((step) => step.kind === "boxes") ? comparedSteps().map((step) => [step]) : [boxSteps];
  return pictures.flatMap(([time, url]) => layers.map((layer) => stage(row, time, sized(url), layer, isLarge)));
}

function largeMedia(row, isZoomed) {
  const media = make("div.media", stages(row, isZoomed ? "full" : "large"));
  media.classList.toggle("zoomed", isZoomed);
  // So that the arrow keys scroll it, and a new box goes to the frame that has the focus.
  if (isZoomed || media.childElementCount > 1) for (const each of media.children) each.tabIndex = 0;
  const file = row.player ?? (row.video && row.original && canReachFiles && row.errorKind !== "decode" && fileUrl(row));
  if (file) {
    const src = file + (row.end === undefined ? "" : `#t=${row.start ?? 0},${row.end}`);
    const video = set(make("video"), { controls: true, preload: "metadata", hidden: true, src });
    video.onloadedmetadata = () => {
      video.hidden = !video.videoWidth; // a browser that cannot play it keeps the frames
      if (video.videoWidth && !media.querySelector(".frame")) media.firstChild.hidden = true;
    };
    media.append(video);
  }
  return media;
}
