"""The task: it fills a row's columns from its first file's name, metadata and pixels."""

import os
import statistics
from typing import Any
from urllib.parse import unquote, urlsplit

import pyarrow as pa

from vlmbatch.errors import RowError
from vlmbatch.inputs import names
from vlmbatch.inputs.redaction import without_secrets
from vlmbatch.media.decoded import Clip, Sound
from vlmbatch.media.metadata import Shot, read_shot, shot_of_image
from vlmbatch.media.source import MediaSource
from vlmbatch.options.tasks import InspectOptions
from vlmbatch.results.kinds import KINDS, Kind
from vlmbatch.rows import Record, Row
from vlmbatch.tasks.base import Sample, Task, Work
from vlmbatch.tasks.inspect import places, quality

_COLUMNS = pa.schema(
    {
        **dict.fromkeys(("name", "folder"), pa.string()),
        **dict.fromkeys(("bytes", "width", "height"), pa.int64()),
        "taken": pa.timestamp("us"),
        "camera": pa.string(),
        **dict.fromkeys(("latitude", "longitude"), pa.float64()),
        "place": pa.string(),
        **dict.fromkeys(("sharpness", "brightness", "duration"), pa.float64()),
    }
)


class Inspect(InspectOptions, Task[Any, None, None]):
    name = "inspect"

    @property
    def uses_model(self) -> bool:
        return False

    def kind(self, is_named: bool) -> Kind:
        return KINDS["facts"]

    def columns(self, model: None) -> list[pa.Field]:
        return list(_COLUMNS)

    def used_cells(self, row: Row) -> dict[str, Any]:
        """So a file that was renamed or moved does not keep its old name."""
        return _names_of(row)

    def work(self, sample: Sample[None, None], model: None) -> Work[None]:
        yield from ()
        record = sample.record
        record |= dict.fromkeys(_COLUMNS.names)
        if not sample.sources:
            raise RowError("manifest", "The row has no file to inspect.")
        record |= _names_of(sample.row)
        record["bytes"], shot = _stored(source := sample.sources[0])
        decoded = source.decode(quality.measured_size)
        record |= shot._asdict() | {"taken": shot.taken and shot.taken.isoformat()}
        if shot.latitude is not None and shot.longitude is not None:
            record["place"] = places.place_at(shot.latitude, shot.longitude)
        if isinstance(decoded, Sound):
            record["duration"] = len(decoded.samples) / decoded.rate
            return
        frames = decoded.frames if isinstance(decoded, Clip) else [decoded]
        measures = zip(*(quality.measure(frame.image) for frame in frames), strict=True)
        record["sharpness"], record["brightness"] = (round(statistics.median(one), 4) for one in measures)
        record["width"], record["height"] = frames[0].width, frames[0].height
        record["duration"] = decoded.duration if isinstance(decoded, Clip) and decoded.duration else None


def _stored(source: MediaSource) -> tuple[int | None, Shot]:
    """Gives the file's size and metadata. A PIL image or an array has no size."""
    if source.media.data is not None and not isinstance(source.media.data, bytes | bytearray | memoryview):
        return None, shot_of_image(source.media.data)
    with source.open() as file:
        return file.seek(0, os.SEEK_END), read_shot(file)


def _names_of(row: Row) -> Record:
    """Media that is stored in a manifest has neither a name nor a folder."""
    path = (row.media[0].location if row.media else None) or ""
    if names.is_data_url(path):
        return {}
    if names.is_url(path):
        path = unquote(urlsplit(without_secrets(path)).path)
    folder, name = os.path.split(names.shown(path))
    return {"name": name or None, "folder": os.path.basename(folder) or None}
