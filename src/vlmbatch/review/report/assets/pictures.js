// A row's picture, with its boxes, or its video.

const MISSING = {
  not_found: "File not found",
  not_allowed: "Not read",
  fetch: "Could not be fetched",
  decode: "Could not be decoded",
  too_large: "Too large to show",
};
const MAX_BOXES = { card: 30, large: 500 };
const MAX_BOX_LABELS = 40;
const canReachFiles = location.protocol === "file:";
const boxSteps = steps.filter((step) => step.kind === "boxes");
const fileUrl = (row) => "file://" + (row.movedTo ?? row.source).split("/").map(encodeURIComponent).join("/");
const boxId = (box) => JSON.stringify(Object.values(box));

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
    const clamp = (left) => Math.max(bounds.left, Math.min(left, bounds.right - size.width));
    const tops = [0, 1, 2, 3].flatMap((line) => [
      rect.top - (line + 1) * size.height,
      ...(rect.height >= (line + 2) * size.height ? [rect.top + line * size.height] : []),
      rect.bottom + line * size.height,
    ]);
    const places = tops
      .flatMap((top) => [rect.left, rect.right - size.width].map((left) => [clamp(left), top]))
      .map(([left, top]) => new DOMRect(left + 0.1, top + 0.1, size.width - 0.2, size.height - 0.2));
    const isFree = (place) =>
      place.top >= bounds.top && place.bottom <= bounds.bottom && !taken.some((other) => overlaps(place, other));
    const free = rank < MAX_BOX_LABELS && places.find(isFree);
    const place = free || new DOMRect(clamp(rect.left), Math.max(bounds.top, rect.top - size.height));
    label.classList.toggle("crowded", !free);
    set(label.style, { left: `${place.left - rect.left}px`, top: `${place.top - rect.top}px` });
    if (free) taken.push(free);
  }
}

const frames = new ResizeObserver((entries) => {
  for (const { target } of entries) target.isConnected ? arrangeLabels(target) : frames.unobserve(target);
});

function boxElement(box, [width, height], depth) {
  const element = make("div.box", make("span", box.label, box.score !== null && ` ${percent(box.score)}`));
  element.dataset.box = boxId(box);
  element.style.setProperty("--depth", depth);
  set(element.style, {
    left: percent(box.x1 / width, 2),
    top: percent(box.y1 / height, 2),
    width: percent((box.x2 - box.x1) / width, 2),
    height: percent((box.y2 - box.y1) / height, 2),
  });
  return tinted(element, box.label);
}

// Boxes on the same spot are drawn as rings, one around the other.
function boxFrame(image, boxes, size) {
  const isClose = (a, b) => ["x1", "y1", "x2", "y2"].every((edge, at) => Math.abs(a[edge] - b[edge]) < size[at % 2] / 200);
  const depthOf = (box, rank) => boxes.slice(0, rank).filter((other) => isClose(box, other)).length;
  const frame = make("div.frame", image, boxes.map((box, rank) => boxElement(box, size, depthOf(box, rank))).reverse());
  frame.style.setProperty("--aspect", size[0] / size[1]);
  frames.observe(frame);
  return frame;
}

function absence(row) {
  if (!row.source && !row.url) return "No image";
  return MISSING[typeof row.pictures === "string" ? row.pictures : row.errorKind] ?? "No thumbnail";
}

function whereInFile(row, time) {
  if (row.page) return `page ${row.page}`;
  if (!row.video) return "";
  const span = row.end === undefined ? "video" : `${Number((row.start ?? 0).toFixed(2))}–${seconds(row.end)}`;
  return `▶ ${span}${boxSteps.length && time !== null ? `, at ${seconds(time)}` : ""}`;
}

// `urls` are tried in turn: an original may have gone, or been replaced, since the page was made.
function stage(row, time, urls, maxBoxes) {
  const figure = make("figure.stage");
  const image = set(make("img"), { alt: "", loading: "lazy", decoding: "async" });
  const tryNext = (note) => (urls.length ? (image.src = urls.shift()) : figure.replaceChildren(make("p", note)));
  const size = boxSteps.map((step) => partOf(row, step).size).find(Boolean);
  const boxes = (row.changed || !size ? NOTHING : boxSteps)
    .flatMap((step) => valueOf(row, step) ?? NOTHING)
    .filter((box) => box.time === null || time === null || Math.abs(box.time - time) < 0.001)
    .sort((a, b) => b.score - a.score);
  image.onerror = () => tryNext(absence(row));
  image.onload = () => {
    const isOriginal = row.original === "shown" && image.getAttribute("src") === fileUrl(row);
    const hasOtherSize = boxes.length && isOriginal && !isSame(size, [image.naturalWidth, image.naturalHeight]);
    if (hasOtherSize) tryNext("The file changed after the run");
  };
  const note = whereInFile(row, time);
  figure.append(boxes.length ? boxFrame(image, boxes.slice(0, maxBoxes), size) : image);
  tryNext(absence(row));
  if (note) figure.append(make("figcaption", note));
  return figure;
}

function stages(row, isLarge) {
  const original = row.original === "shown" && canReachFiles ? [fileUrl(row)] : [];
  const maxBoxes = isLarge ? MAX_BOXES.large : MAX_BOXES.card;
  if (!Array.isArray(row.pictures)) return [stage(row, null, row.pictures ? [] : original, maxBoxes)];
  const pictures = isLarge ? [...row.pictures].sort((a, b) => a[0] - b[0]) : row.pictures.slice(0, 1);
  return pictures.map(([time, url]) => stage(row, time, isLarge ? [...original, url] : [url, ...original], maxBoxes));
}

function largeMedia(row) {
  const media = make("div.media", stages(row, true));
  if (row.video && row.original && canReachFiles && row.errorKind !== "decode") {
    const src = fileUrl(row) + (row.end === undefined ? "" : `#t=${row.start ?? 0},${row.end}`);
    const video = set(make("video"), { controls: true, preload: "metadata", hidden: true, src });
    video.onloadedmetadata = () => {
      video.hidden = !video.videoWidth; // a browser that cannot play it keeps the frames
      if (video.videoWidth && !boxSteps.length) media.firstChild.hidden = true;
    };
    media.append(video);
  }
  return media;
}
