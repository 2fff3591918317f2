"""A step with `crops` on one part: what it asks of each box, and the result that it makes of theirs."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from vlmbatch.errors import TRANSIENT_ERRORS
from vlmbatch.media.crops import pixel_edges
from vlmbatch.media.decoded import Size
from vlmbatch.results.crops import CORNERS, CropsKind, places_of
from vlmbatch.results.values import encoder
from vlmbatch.rows import Record, Row
from vlmbatch.run.parts import CropMedia


class Crop(NamedTuple):
    box: Record
    row: Row | None  # as the step sees it for this box; None where it is skipped
    otherwise: Record  # the result that it has then


class CropResults:
    """Takes the boxes' records from any thread, and calls `keep` with the step's when it has them all."""

    def __init__(
        self, kind: CropsKind, crops: Sequence[Crop], fields: list[pa.Field], keep: Callable[[Record], None]
    ) -> None:
        self._kind, self._crops, self._keep, self._lock = kind, crops, keep, threading.Lock()
        self._encode = encoder(fields)
        self._items = {number: crop.otherwise for number, crop in enumerate(crops) if crop.row is None}

    def add(self, number: int, media: CropMedia, record: Record) -> None:
        record = self._encode(_in_the_whole(record, media.box, media.whole) if media.whole else record)
        with self._lock:
            self._items[number] = record
            if len(self._items) < len(self._crops):
                return
        items = [self._items[number] for number in range(len(self._crops))]
        self._keep(self._kind.joined(items, places_of([crop.box for crop in self._crops])) | _status(items))


def _in_the_whole(record: Record, box: Record, whole: Size) -> Record:
    """Boxes and lines of text that were found in a crop are given in the original's pixels."""
    left, top, *_ = pixel_edges(box, whole) or (0, 0)

    def moved(found: Record) -> Record:
        corners = {
            name: round(found[name] + by, 2) for name, by in zip(CORNERS, (left, top) * 2, strict=True)
        }
        return found | corners | ({} if box.get("time") is None else {"time": box["time"]})

    lists: dict[str, Any] = {
        name: list(map(moved, record[name])) for name in ("boxes", "lines") if record.get(name) is not None
    }
    return record | lists | (dict(zip(("width", "height"), whole, strict=True)) if lists else {})


def _status(items: list[Record]) -> Record:
    failed = [(number, item) for number, item in enumerate(items, 1) if item.get("error_kind")]
    if not failed:
        return {}
    number, item = max(failed, key=lambda pair: pair[1]["error_kind"] in TRANSIENT_ERRORS)
    return {"error": f"Box {number}: {item['error']}", "error_kind": item["error_kind"]}
