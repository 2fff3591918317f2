// Adding, moving, resizing and relabelling boxes: by the pointer on the picture, or by the keyboard in their list.

const GRIP = { mouse: 7, touch: 18 }; // how near, in screen pixels, a press takes hold of an edge
const LEAST_DRAG = 4;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const boxEditors = new Map(); // of the open row, by step
const lastLabels = new Map(); // that a new box takes, by step

const tenths = (value) => Math.round(10 * value) / 10;

// Moves the `edges` of a box, or all four, and keeps it whole and inside the picture.
function shifted(box, edges, by, size) {
  const moved = { ...box };
  for (const [axis, [low, high]] of [["x1", "x2"], ["y1", "y2"]].entries()) {
    const isWhole = edges.includes(low) && edges.includes(high);
    const step = isWhole ? clamp(by[axis], Math.min(0, -box[low]), Math.max(0, size[axis] - box[high])) : by[axis];
    const ends = [low, high].map((edge) => (edges.includes(edge) && step ? clamp(tenths(box[edge] + step), 0, size[axis]) : box[edge]));
    if (Math.abs(ends[1] - ends[0]) >= 1) [moved[low], moved[high]] = ends.sort((a, b) => a - b);
  }
  return moved;
}

function boxEditor(row, step) {
  const { size } = partOf(row, step);
  const list = make("div.boxes.scroll");
  const labels = set(make("datalist", knownLabels(step).map((label) => new Option(label))), { id: `labels-${step.index}` });
  const boxes = () => drafts.get(step);
  const focusBox = (at, selector = ".grip") => {
    const { scrollTop } = $("row");
    (list.children[Math.min(at, boxes().length - 1)]?.querySelector(selector) ?? adder).focus();
    if (isDragging) $("row").scrollTop = scrollTop; // on a phone, the picture would slide from under the finger
  };

  const put = (at, box, delay) => {
    drafts.set(step, boxes().with(at, box));
    list.children[at].show(box);
    redrawBoxes($("row"));
    control.change(boxes(), delay);
  };
  const putAll = (all, delay) => {
    show(all);
    control.change(all, delay);
  };
  const remove = (isGone, at) => {
    control.endRun();
    putAll(boxes().filter((box, each) => !isGone(box, each)));
    control.endRun();
    focusBox(at);
  };
  const add = (corners, time, delay) => {
    const label = lastLabels.get(step) ?? knownLabels(step)[0] ?? "object";
    control.endRun();
    putAll([...boxes(), { label, ...corners, score: null, time }], delay);
    return boxes().length - 1;
  };
  const addInMiddle = () => {
    const [x1, y1, x2, y2] = [0.35, 0.35, 0.65, 0.65].map((share, at) => Math.round(share * size[at % 2]));
    const timeOf = (selector) => $("row").querySelector(selector)?.shows.time;
    const time = timeOf(".stage:focus .frame") ?? boxes()[chosenBox?.at]?.time ?? timeOf(".frame") ?? null;
    focusBox(add({ x1, y1, x2, y2 }, time));
  };

  const onKey = (event, at) => {
    if (event.ctrlKey || event.metaKey) return;
    const way = ARROWS[event.key];
    if (way) {
      const by = way.map((sign, axis) => sign * (event.altKey ? 1 : Math.max(1, Math.round(size[axis] / 100))));
      put(at, shifted(boxes()[at], event.shiftKey ? ["x2", "y2"] : EDGES, by, size), CHOOSING_MS);
    } else if (event.key === "Delete" || event.key === "Backspace") remove((_, each) => each === at, at);
    else if (event.key === "Enter" || event.key === "e") focusBox(at, "input"), document.activeElement.select();
    else return;
    event.preventDefault();
    event.stopPropagation();
  };

  const line = (_, at) => {
    const name = `box ${at + 1}`;
    const grip = button(at + 1, () => {}, { className: "grip", ariaLabel: `Move ${name}`, title: "Arrows move it, and with Shift resize it" });
    grip.onkeydown = (event) => onKey(event, at);
    const label = set(make("input"), { ariaLabel: `Label of ${name}` });
    label.setAttribute("list", labels.id);
    label.oninput = () => label.value.trim() && put(at, { ...boxes()[at], label: spelt(label.value) }, Infinity);
    label.onchange = () => {
      lastLabels.set(step, (label.value = boxes()[at].label));
      control.flush();
    };
    const edges = EDGES.map((edge, axis) => {
      const input = set(make("input"), { type: "number", min: 0, max: size[axis % 2], step: "any", ariaLabel: `${edge} of ${name}` });
      input.onchange = () => {
        const by = input.value === "" ? 0 : input.valueAsNumber - boxes()[at][edge];
        put(at, shifted(boxes()[at], [edge], [by, by], size), CHOOSING_MS);
      };
      return input;
    });
    const note = make("span.note");
    const drop = button("×", () => remove((_, each) => each === at, at), { ariaLabel: `Delete ${name}`, title: "Key: Delete" });
    const element = make("div.box-line", grip, label, note, drop, make("div.edges", edges));
    element.show = (box) => {
      if (label !== document.activeElement || spelt(label.value) !== box.label) label.value = box.label;
      for (const [axis, input] of edges.entries()) input.value = tenths(box[EDGES[axis]]);
      note.textContent = [box.score !== null && percent(box.score), box.time !== null && seconds(box.time)].filter(Boolean).join(" · ");
      tinted(element, box.label);
    };
    element.addEventListener("focusin", () => {
      chooseBox(step, at);
      if (!isDragging) $("row").querySelector(".media:is(.zoomed, :has(:nth-child(5 of .stage))) .box.chosen")?.scrollIntoView({ block: "nearest", inline: "nearest" });
    });
    return element;
  };
  const spelt = (text) => knownLabels(step).find((label) => fold(label) === fold(text.trim())) ?? text.trim();

  const isWeak = (box) => !isStrong(row, step, box);
  const showWeak = () => {
    for (const [at, box] of boxes().entries()) list.children[at].hidden = isWeak(box);
    const count = boxes().filter(isWeak).length;
    set(dropper, { hidden: !count, textContent: `Delete the ${number(count)} below it` });
  };
  const show = (all) => {
    const at = [...list.children].findIndex((each) => each.contains(document.activeElement));
    drafts.set(step, all ?? []);
    if (list.children.length !== boxes().length) {
      list.replaceChildren(...boxes().map(line));
      chooseBox();
      if (at >= 0) focusBox(at);
    }
    for (const [each, box] of boxes().entries()) list.children[each].show(box);
    showWeak();
    redrawBoxes($("row"));
  };

  const adder = button("+ Add a box", addInMiddle, { title: "Key: N" });
  const dropper = button("", () => remove(isWeak, 0));
  const hint = make("p.note", "Drag on the picture to draw a box, with Shift over another. Drag a box to move it, or its edge to resize it.");
  const editor = make("div.box-editor", scoreSlider(), make("div.choice", adder, dropper), list, labels, hint);
  const control = link(row, step, "boxes", editor, { show });
  editor.addEventListener("focusout", ({ relatedTarget }) => editor.contains(relatedTarget) || isDragging || chooseBox());
  boxEditors.set(step, { put, add, addInMiddle, focusBox, control });
  return [editor, slot(showWeak)];
}

// What a press at a point of the picture takes hold of: the edges of a box, all four of one, or nothing.
function heldAt(frame, event) {
  const bounds = frame.getBoundingClientRect();
  const { size } = frame.shows;
  const scale = [size[0] / bounds.width, size[1] / bounds.height];
  const point = [clamp((event.clientX - bounds.left) * scale[0], 0, size[0]), clamp((event.clientY - bounds.top) * scale[1], 0, size[1])];
  const reach = (GRIP[event.pointerType] ?? GRIP.mouse) * scale[0];
  const area = ({ box }) => (box.x2 - box.x1) * (box.y2 - box.y1);
  const near = boxesOn(frame.shows).flatMap((found) => {
    const { box, step, at } = found;
    const outside = Math.max(box.x1 - point[0], point[0] - box.x2, box.y1 - point[1], point[1] - box.y2);
    if (outside > reach || !boxEditors.has(step) || event.shiftKey) return [];
    // A small box keeps a middle, by which it is moved.
    const inner = [Math.min(reach, (box.x2 - box.x1) / 4), Math.min(reach, (box.y2 - box.y1) / 4)];
    const edges = EDGES.filter((edge, side) => (side < 2 ? 1 : -1) * (point[side % 2] - box[edge]) < inner[side % 2]);
    const isChosen = chosenBox?.step === step && chosenBox.at === at;
    return [{ ...found, edges: edges.length ? edges : EDGES, rank: isChosen && edges.length ? 0 : area(found) }];
  });
  return { point, ...near.sort((a, b) => a.rank - b.rank)[0] };
}

const CURSORS = { x1: "ew", x2: "ew", y1: "ns", y2: "ns", "x1,y1": "nwse", "x2,y2": "nwse", "y1,x2": "nesw", "x1,y2": "nesw" };
let isDragging = false;

function onFrameMove(event) {
  const frame = event.target.closest(".frame");
  if (!frame || isDragging || !boxEditors.size) return;
  const { edges } = heldAt(frame, event);
  frame.style.cursor = !edges ? "crosshair" : CURSORS[edges] ? `${CURSORS[edges]}-resize` : "move";
}

function onFramePress(press) {
  const frame = press.target.closest(".frame");
  const layer = frame?.shows.layer.filter((step) => boxEditors.has(step));
  const isTouch = press.pointerType === "touch";
  if (!layer?.length || press.button || isDragging || (isTouch && isZoomed)) return; // a finger pans what is zoomed
  press.preventDefault();
  let { point: start, step = layer.find((each) => each === chosenBox?.step) ?? layer[0], at, box, edges } = heldAt(frame, press);
  const { put, add, focusBox, control } = boxEditors.get(step);
  const { size, time } = frame.shows;
  let hasMoved = false;
  control.endRun();
  isDragging = true;
  if (box) focusBox(at);
  frame.setPointerCapture(press.pointerId);
  frame.onpointermove = (event) => {
    hasMoved ||= Math.hypot(event.clientX - press.clientX, event.clientY - press.clientY) >= (isTouch ? GRIP.touch : LEAST_DRAG);
    if (!hasMoved) return;
    const { point } = heldAt(frame, event);
    if (box) return put(at, shifted(box, edges, [point[0] - start[0], point[1] - start[1]], size), Infinity);
    const [x1, x2, y1, y2] = [0, 1].flatMap((axis) => [start[axis], point[axis]].map(tenths).sort((a, b) => a - b));
    if (x2 - x1 < 1 || y2 - y1 < 1) return;
    if (at === undefined) chooseBox(step, (at = add({ x1, y1, x2, y2 }, time, Infinity)));
    else put(at, { ...drafts.get(step)[at], x1, y1, x2, y2 }, Infinity);
  };
  frame.onlostpointercapture = () => {
    control.endRun();
    if (at === undefined) $("detail").focus(), chooseBox();
    else focusBox(at);
    [isDragging, frame.onpointermove] = [false, null];
  };
}
