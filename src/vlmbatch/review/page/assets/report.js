// The rows of a report, which are all in the page. The review server answers the same questions from its index.

const editing = null;
const rows = readBlocks("rows");
for (const [number, pictures] of readBlocks("pictures")) rows[number].pictures = pictures;

const tagNumbers = new Map(totals.tags.map(([tag], number) => [JSON.stringify(tag), number]));
const numberOf = (tag) => tagNumbers.get(JSON.stringify(tag));
for (const row of about.groupColumn ? rows : NOTHING) row.groupSize = totals.tags[numberOf(["group", row.group])][1];

function searchText(row) {
  if (row.text === undefined) {
    const texts = [row.id, row.group, (row.source ?? row.url)?.split("/").pop()];
    for (const step of steps) {
      const { value, error, raw } = partOf(row, step);
      const own = step.kind === "boxes" ? value?.map(([label]) => label) : step.kind === "answers" ? value?.map(({ answer }) => answer) : value;
      texts.push(error, raw, ...(isObject(own) ? Object.values(own) : [own].flat()));
    }
    for (const [, text] of row.cells ?? NOTHING) texts.push(text);
    row.text = fold(texts.filter((text) => text !== undefined && text !== null).map(asText).join("\n"));
  }
  return row.text;
}

function confidenceBy(name) {
  if (!name) return (row) => row.confidence;
  const step = steps.find((each) => each.name === name || !each.name || name.startsWith(`${each.name}.`));
  const field = step?.name ? name.slice(step.name.length + 1) : name;
  return (row) => step && (field ? partOf(row, step).fields?.[field] : partOf(row, step).confidence);
}

const orders = new Map([["input", rows]]);

function ordered(order) {
  if (!orders.has(order)) {
    const confidenceOf = confidenceBy(order.split(" ").slice(1).join(" "));
    const sign = order === "most" ? -1 : 1;
    const scored = rows.filter((row) => confidenceOf(row) !== undefined);
    orders.set(order, [...new Set([...scored.sort((a, b) => sign * (confidenceOf(a) - confidenceOf(b))), ...rows])]);
  }
  return orders.get(order);
}

// Groups stay together, and one of copies comes whole.
function select({ tags, words, order, differ }) {
  const wanted = tags.map(numberOf);
  let found = ordered(order).filter((row) => wanted.every((tag) => row.tags.includes(tag)) && words.every((word) => searchText(row).includes(word)));
  if (areCopies) {
    const groups = new Set(found.map((row) => row.group));
    found = rows.filter((row) => groups.has(row.group));
  }
  const first = numberOf(["differ", differ]);
  if (differ) found = [...new Set([...found.filter((row) => row.tags.includes(first)), ...found])];
  return about.groupColumn ? [...Map.groupBy(found, (row) => row.group).values()].flat() : found;
}

let lastList = {};

async function fetchRows(asked) {
  if (lastList.name !== asked.list) lastList = { name: asked.list, rows: select(asked) };
  const row = asked.row && rows.find(({ key }) => key === asked.row);
  const all = lastList.rows;
  return { rows: all.slice(asked.start, asked.start + asked.count), row, place: row ? all.indexOf(row) : -1, count: all.length };
}
