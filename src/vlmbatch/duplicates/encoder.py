"""More pairs from a model's vectors, which also know a picture that is cropped deeply."""

from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

import cv2
import numpy as np
from usearch.index import Index

from vlmbatch.cache import CacheTable, Fields
from vlmbatch.duplicates.geometry import Placement, extent, grey_of, turned
from vlmbatch.duplicates.pairs import Fit, Pair, Pairs, ordered
from vlmbatch.duplicates.reading import Entry, FileReader, Unreadable
from vlmbatch.duplicates.threads import Threads
from vlmbatch.errors import RowError
from vlmbatch.media import Clip, Picture
from vlmbatch.rows import Media, Row
from vlmbatch.run.session import run_rows

if TYPE_CHECKING:
    from vlmbatch.run.pipeline import Pipeline

_SIDE = 640  # at which a picture is encoded, and its keypoints are found
_NEAREST, _LEAST_COSINE = 4, 0.75
_LEAST_MATCHES = 10
_RESIDUAL = 100.0  # so that they are compared after the pairs that thumbnails gave
_Keypoints = tuple[np.ndarray, np.ndarray]  # places as shares of the sides, and descriptors


class EncoderPairs:
    def __init__(
        self,
        pairs: Pairs,
        reader: FileReader,
        threads: Threads,
        kept: CacheTable,
        fail: Callable[[RowError], None],
    ) -> None:
        self._pairs, self._reader, self._threads, self._kept, self._fail = pairs, reader, threads, kept, fail
        self._keypoints = lru_cache(256)(self._find_keypoints)

    def propose(self, pipeline: "Pipeline") -> None:
        vectors = self._vectors(pipeline)
        if len(vectors) < 2:
            return
        numbers, matrix = np.array(list(vectors)), np.array(list(vectors.values()))
        index, threads = Index(ndim=matrix.shape[1], metric="cos", dtype="i8"), max(1, self._threads.count)
        index.add(numbers, matrix, threads=threads)
        found = index.search(matrix, _NEAREST + 1, threads=threads)
        near = {
            ordered(number, int(hit.key))
            for at, number in enumerate(vectors)
            for hit in cast(Any, found[at])
            if hit.distance <= 1 - _LEAST_COSINE and self._pairs.may_pair(number, hit.key)
        }
        entries, new = self._pairs.entries, sorted(near - self._pairs.fits.keys())
        for _, fit in self._threads.map(
            self._fit, new, lambda pair: any(entries[at].is_remote for at in pair)
        ):
            if isinstance(fit, RowError):
                self._fail(fit)
            elif fit:
                self._pairs.add([fit])

    def _vectors(self, pipeline: "Pipeline") -> dict[int, np.ndarray]:
        entries, model = self._pairs.entries, pipeline.resolved[""].model.settings()
        keys = [("vector", entry.key, model) for entry in entries]
        known = dict(enumerate(map(self._kept.read, keys)))

        def rows() -> Iterator[Row]:
            new = [number for number, kept in known.items() if kept is None]
            pictures = self._threads.map(
                lambda at: self._picture(entries[at]), new, lambda at: entries[at].is_remote
            )
            for number, picture in pictures:
                if isinstance(picture, RowError):
                    self._fail(picture)
                else:
                    yield Row(str(number), media=(Media("image", data=picture.image),))

        for outcome in run_rows(pipeline, rows()):
            number, record = int(outcome.row.id), outcome.records[0]
            if record["error"]:
                self._fail(
                    Unreadable(entries[number].files[0], RowError(record["error_kind"], record["error"]))
                )
            else:
                known[number] = kept = {"vector": np.asarray(record["embedding"], np.float16)}
                self._kept.write(keys[number], kept)
        return {number: kept["vector"] for number, kept in known.items() if kept}

    def _picture(self, entry: Entry) -> Picture:
        file, part = entry.files[0], entry.part
        loaded = self._reader.load(file, file.media[0], lambda *_: (_SIDE, _SIDE), part.span, part.page)
        return loaded.frames[len(loaded.frames) // 2] if isinstance(loaded, Clip) else loaded

    def _find_keypoints(self, number: int) -> tuple[_Keypoints, _Keypoints]:
        """Gives those of the picture, and of its mirror image. They are the same however it is turned."""
        picture = self._picture(self._pairs.entries[number])
        size = tuple(max(1, round(side * min(1, _SIDE / max(extent(picture))))) for side in extent(picture))
        grey, found = grey_of(picture, (size[0], size[1])), []
        for turn in (0, 1):
            points, descriptors = cv2.SIFT.create(500).detectAndCompute(turned(grey, turn), None)
            places = (np.array([point.pt for point in points]).reshape(-1, 2) + 0.25) / size
            places[:, 0] = 1 - places[:, 0] if turn else places[:, 0]
            found.append((places, descriptors))
        return found[0], found[1]

    def _fit(self, pair: Pair) -> Fit | None:
        def place() -> Fields:
            whole = self._keypoints(pair[0])[0]
            found = next(filter(None, (_placed(whole, part) for part in self._keypoints(pair[1]))), None)
            return {"placed": found and astuple(found)}

        key = "keypoints", [self._pairs.entries[number].key for number in pair]
        placed = self._kept.cached(key, place)["placed"]
        return placed and Fit(_RESIDUAL, *pair, Placement(placed[0], tuple(placed[1])))


def _placed(whole: _Keypoints, part: _Keypoints) -> Placement | None:
    if min(len(whole[0]), len(part[0])) < _LEAST_MATCHES:
        return None
    nearest = cv2.BFMatcher().knnMatch(part[1], whole[1], 2)
    matches = [
        (best.queryIdx, best.trainIdx) for best, second in nearest if best.distance < 0.75 * second.distance
    ]
    if len(matches) < _LEAST_MATCHES:
        return None
    own, others = np.transpose(matches)
    warp, inliers = cv2.estimateAffine2D(part[0][own], whole[0][others], ransacReprojThreshold=0.004)
    if warp is None or inliers.sum() < _LEAST_MATCHES:
        return None
    is_swapped = abs(warp[0, 1]) > abs(warp[0, 0])
    across, down = (warp[1, 0], warp[0, 1]) if is_swapped else (warp[0, 0], warp[1, 1])
    sides = np.abs([down, across] if is_swapped else [across, down])
    if sides.min() < 0.05:
        return None
    middle = warp @ [0.5, 0.5, 1]
    left, top, right, bottom = map(float, (*(middle - sides / 2), *(middle + sides / 2)))
    placement = Placement(int((across < 0) + 2 * (down < 0) + 4 * is_swapped), (left, top, right, bottom))
    return placement if min(placement.overhang(), placement.inverse().overhang()) < 0.03 else None
