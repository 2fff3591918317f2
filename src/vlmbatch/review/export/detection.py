"""What COCO and YOLO share: one entry an image with all its boxes, and a class for each phrase."""

import json
from collections.abc import Iterable
from pathlib import Path

from vlmbatch.errors import UsageError
from vlmbatch.review.export.class_map import compared, read_class_map
from vlmbatch.review.export.columns import early_stop, find_column, light_rows, texts_of
from vlmbatch.review.export.images import Placed, Shot, shots_of
from vlmbatch.review.export.inline import is_manifest
from vlmbatch.review.export.job import ExportOptions, Summary
from vlmbatch.store.reader import ResultFile
from vlmbatch.tasks.templates import cell_items

CLASS_MAP = "class-map.json"
Corners = tuple[float, float, float, float]


class Classes:
    """Numbered from 0 in order of first appearance. A phrase that has no class becomes one."""

    def __init__(self, known: Iterable[tuple[str, str]]) -> None:
        self.names: list[str] = []
        self._phrases: dict[str, tuple[str, int]] = {}
        self._numbers: dict[str, int] = {}
        for phrase, name in known:
            self._phrases[compared(phrase)] = phrase, self._number_of(name)

    def add(self, phrases: Iterable[str]) -> None:
        """In sorted order, so that ids do not depend on the order of the rows."""
        for phrase in sorted(phrases, key=lambda phrase: (compared(phrase), phrase)):
            if compared(phrase) not in self._phrases:
                self._phrases[compared(phrase)] = phrase, self._number_of(phrase.strip())

    def id_of(self, phrase: str) -> int:
        return self._phrases[compared(phrase)][1]

    def to_json(self) -> bytes:
        pairs = sorted(self._phrases.values(), key=lambda pair: pair[1])
        mapping = {phrase: self.names[number] for phrase, number in pairs}
        return json.dumps(mapping, ensure_ascii=False, indent=2).encode() + b"\n"

    def _number_of(self, name: str) -> int:
        number = self._numbers.setdefault(compared(name), len(self.names))
        if number == len(self.names):
            self.names.append(name)
        return number


def gather(
    results: ResultFile, root: Path, options: ExportOptions, summary: Summary
) -> tuple[list[Shot], Classes]:
    """Rows about one image are merged. If one of them failed, the image's boxes are not all known."""
    if "boxes" not in results.schema.names:
        raise UsageError(
            f"{results.path} has no boxes; this format takes the results of `vlmbatch localize`."
        )
    class_map = options.class_map or (root / CLASS_MAP if (root / CLASS_MAP).is_file() else None)
    classes = Classes(read_class_map(class_map) if class_map else ())
    asked = texts_of((results.settings or {}).get("queries"))
    phrases = {phrase for phrase in asked if "{" not in phrase}  # one with a `{column}` is a template
    query = find_column(results, "query") or find_column(results, "queries") or ""
    shots: dict[tuple[object, float | None], Shot] = {}
    failed = set()
    for number, row in enumerate(light_rows(results)):
        source = row.get("source")
        image = source if source and not is_manifest(source) else number
        phrases.update(texts_of(cell_items(row.get(query))), (box["label"] for box in row.get("boxes") or ()))
        if not list(summary.succeeded([row])):
            failed.add((image, row.get("start") or 0))
            continue
        if early_stop(row):
            summary.note("Boxes may be missing for", "the answer was cut off or looped", row["id"])
        kept = ("id", "source", "width", "height", "start", "end", "frame_times", "boxes")
        for shot in shots_of({name: row.get(name) for name in kept} | {"boxes": row.get("boxes") or []}):
            known = shots.setdefault((image, shot.time), shot)
            known.boxes += [box for box in shot.boxes if box not in known.boxes]
    classes.add(phrases)
    for key, shot in list(shots.items()):
        if (key[0], shot.row["start"] or 0) in failed:
            summary.skip("another row about the same image failed", shots.pop(key).row["id"])
    return list(shots.values()), classes


def boxes_of(
    image: Placed, classes: Classes, summary: Summary
) -> Iterable[tuple[int, Corners, float | None]]:
    """Class, corners and score. Boxes are cut to the image, and two phrases of one class give a box once."""
    found: dict[tuple[int, Corners], float | None] = {}
    for box in image.shot.boxes:
        x1, x2 = sorted(min(max(box[name], 0), image.width) for name in ("x1", "x2"))
        y1, y2 = sorted(min(max(box[name], 0), image.height) for name in ("y1", "y2"))
        if x1 < x2 and y1 < y2:
            found.setdefault((classes.id_of(box["label"]), (x1, y1, x2, y2)), box.get("score"))
        else:
            summary.note("Dropped", "the box has no area", image.shot.row["id"])
    return [(*key, score) for key, score in found.items()]
