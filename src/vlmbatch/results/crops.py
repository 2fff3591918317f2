"""The result of a step that ran on each box of an earlier one: each of its task's columns is a list.

A record also names its boxes, under `crops`. So an item stays with its box when a person changes the others.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from vlmbatch.results.kinds import Kind
from vlmbatch.rows import Record

EACH = "each_"  # before the task's own name for a column, so that nothing takes the list for one value
CORNERS = ("x1", "y1", "x2", "y2")
_NUDGED = 0.5  # the IoU down to which a box that was moved keeps a person's correction


class CropsKind(Kind, is_listed=False):
    """`item` is the kind of each box's result."""

    def __init__(self, item: Kind) -> None:
        self.item = item
        details = tuple(EACH + name for name in (*item.details, "embedding") if name != item.main)
        vars(self).update(main=EACH + item.main, details=details, is_named=True, is_prefixed=item.is_prefixed)
        vars(self).update(form="vector" if item.form == "vector" else "data", sure_from=item.sure_from)

    @property
    def name(self) -> str:
        return EACH + self.item.name

    @property
    def settable(self) -> tuple[str, ...]:
        return (self.main,) if self.item.settable else ()

    @property
    def is_about_pixels(self) -> bool:
        """Tells whether its task measures a crop or finds places in it, and so must see just the box."""
        return "width" in self.item.details

    def items(self, record: Record) -> list[Record]:
        """Gives an ordinary record for each box. It is empty where the box has no result."""
        lists = {name: record[name] for name in (self.main, *self.details) if record.get(name)}
        items: list[Record] = [{} for _ in max([record.get("crops") or (), *lists.values()], key=len)]
        for name, values in lists.items():
            for item, value in zip(items, values, strict=False):
                item[name.removeprefix(EACH)] = value
        return [item if any(value is not None for value in item.values()) else {} for item in items]

    def joined(self, items: Sequence[Record], boxes: list[Any]) -> Record:
        """Makes one record of the `items` of these `boxes`."""
        found = [name for item in items for name in item if EACH + name in self.details]
        names = [self.item.main, *found] if items else [one.removeprefix(EACH) for one in self.details]
        lists = {EACH + name: [item.get(name) for item in items] for name in dict.fromkeys(names)}
        return {self.main: [], **lists, "crops": boxes}

    def aligned(self, record: Record, boxes: list[Record]) -> Record:
        """Gives the record with an item for each of the boxes that the row has now."""
        items, places = self.items(record), _matches(boxes, record["crops"], 1)
        blank = {name: [None] * len(boxes) for name in record if name.startswith(EACH)}
        return record | blank | self.joined([{} if at is None else items[at] for at in places], boxes)

    def completed(self, record: Record) -> Record:
        items = [item and self.item.completed(item) for item in self.items(record)]
        return record | self.joined(items, record["crops"]) if "crops" in record else record

    def lines(self, record: Record) -> Iterator[str]:
        for number, item in enumerate(items := self.items(record), 1):
            lines = self.item.lines(item) if self.item.main in item else ["skipped"]
            yield from (f"box {number}: {line}" for line in lines)
        if not items:
            yield "no boxes"

    def confidence(self, record: Record) -> float | None:
        found = (self.item.confidence(item) for item in self.items(record))
        return min((one for one in found if one is not None), default=None)

    def is_doubtful(self, record: Record) -> bool:
        return any(item and self.item.is_doubtful(item) for item in self.items(record))

    def checked(self, value: Record, record: Record, settings: Record) -> Record:
        models, main = iter(self.items(record)), self.item.main
        pairs = ((one, next(models, {})) for one in value[self.main] or ())
        return {
            self.main: [one and self.item.checked({main: one}, model, settings)[main] for one, model in pairs]
        }

    def added(self, earlier: Record, value: Record, record: Record) -> Record:
        return value

    def corrected(self, record: Record, value: Record) -> Record:
        """A correction that does not name its boxes yet is about those of `record`."""
        boxes, items, given = record["crops"], self.items(record), value[self.main] or []
        places = _matches(boxes, value["crops"], _NUDGED) if "crops" in value else range(len(given))
        for number, at in zip(range(len(items)), places, strict=False):
            if at is not None and (given[at] is not None or items[number]):
                items[number] = self.item.corrected(items[number], {self.item.main: given[at]})
        return record | self.joined(items, boxes)

    def question(self, settings: Record) -> Any:
        return self.item.question(settings), settings.get("crops")

    def fits(self, value: Record, settings: Record) -> bool:
        given = (one for one in value[self.main] or () if one is not None)
        return all(self.item.fits({self.item.main: one}, settings) for one in given)


def boxes_in(record: Record) -> list[Record] | None:
    """Gives the boxes of a `localize` step. One that ran on crops gives those of each crop in turn."""
    if (nested := record.get(EACH + "boxes")) is not None:
        return [box for boxes in nested for box in boxes or ()]
    return record.get("boxes")


def places_of(boxes: list[Record] | None) -> list[Record]:
    """Leaves out all that does not decide a crop's pixels."""
    return [{name: float(box[name]) for name in CORNERS} | {"time": box.get("time")} for box in boxes or ()]


def share_a_box(correction: Record | None, record: Record | None) -> bool:
    boxes, corrected = (record or {}).get("crops") or [], (correction or {}).get("crops") or []
    return any(at is not None for at in _matches(boxes, corrected, _NUDGED))


def overlap(one: Record, other: Record) -> float:
    """Gives the IoU of two boxes."""
    width = min(one["x2"], other["x2"]) - max(one["x1"], other["x1"])
    height = min(one["y2"], other["y2"]) - max(one["y1"], other["y1"])
    if width <= 0 or height <= 0:
        return 0.0
    both = sum((box["x2"] - box["x1"]) * (box["y2"] - box["y1"]) for box in (one, other))
    return width * height / (both - width * height)


def _matches(boxes: list[Record], known: list[Record | None], least: float) -> list[int | None]:
    """Gives each box's place among the `known` ones: that of an equal one, or else of the nearest left."""
    if boxes == known:
        return list(range(len(boxes)))
    free = {at: box for at, box in enumerate(known) if box}
    places: list[int | None] = []
    for box in boxes:
        places.append(at := next((at for at, other in free.items() if other == box), None))
        free.pop(-1 if at is None else at, None)
    for number, box in enumerate(boxes if least < 1 else ()):
        near = [(overlap(box, other), at) for at, other in free.items() if other["time"] == box["time"]]
        if places[number] is None and near and max(near)[0] >= least:
            places[number] = at = max(near)[1]
            del free[at]
    return places
