"""Python objects as rows. A dict is read as a manifest's row is."""

import hashlib
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from vlmbatch.errors import RowError, VlmbatchError, describe, keyword_names
from vlmbatch.inputs.columns import ColumnRoles, check_columns, lift_nested, unique_names
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import absolute
from vlmbatch.inputs.table import ManifestSource
from vlmbatch.media import limits
from vlmbatch.options import InputOptions
from vlmbatch.rows import Media, Record, Row

_BYTES = (bytes, bytearray, memoryview)
_MOST_CARRIED_NUMBERS = 1024  # in an array of several axes: a list of boxes is carried, and a mask is not
_ORIENTATION = 0x0112  # the EXIF tag
_BARE = ColumnRoles(["path"], InputOptions())


class _Pixels(bytes):
    """Stands for an image or array while a row is read, as manifests know only bytes as inline media."""

    data: Any


def is_media(value: Any) -> bool:
    """Tell whether this is one image, video or sound, and not a collection of them."""
    if isinstance(value, (str, os.PathLike, Image.Image, *_BYTES)) or _is_file(value):
        return True
    return _is_array(value) and value.ndim in (2, 3)


def _is_file(value: Any) -> bool:
    return callable(getattr(value, "read", None)) and hasattr(value, "close")


def _is_array(value: Any) -> bool:
    """Tell whether this is numbers with a shape, from numpy, MLX, torch or the like."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OUS"
    return hasattr(value, "ndim") and hasattr(value, "__dlpack__")


def _as_numpy(array: Any) -> np.ndarray:
    mx = sys.modules.get("mlx.core")
    if mx and isinstance(array, mx.array) and array.dtype == mx.bfloat16:
        array = array.astype(mx.float32)
    return np.asarray(array).copy()


def _media_cell(value: Any, fingerprint: bool) -> Any:
    """Copy it, as a camera refills its buffer, and a generator closes its file, before a row's turn."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, _BYTES):
        return bytes(value)
    if _is_file(value):
        return bytes(memoryview(value.read()))
    if isinstance(value, Image.Image):
        limits.check_pixels(*value.size)
        return _stand_in(value.copy(), fingerprint)
    if _is_array(value) and value.ndim:
        array = _as_numpy(value)
        return (
            [_stand_in(one, fingerprint) for one in array]
            if array.ndim == 4
            else _stand_in(array, fingerprint)
        )
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return [_media_cell(one, fingerprint) for one in value]
    return _plain_cell(value)


def _stand_in(data: Image.Image | np.ndarray, fingerprint: bool) -> _Pixels:
    pixels = _Pixels(_content_hash(data) if fingerprint else b"pixels")
    pixels.data = data
    return pixels


def _content_hash(data: Image.Image | np.ndarray) -> bytes:
    """Hash everything that decides how the image looks."""
    if isinstance(data, Image.Image):
        colours = data.getpalette(None), data.info.get("transparency"), data.info.get("icc_profile")
        about: tuple[object, ...] = (data.mode, data.size, data.getexif().get(_ORIENTATION), colours)
    else:
        about = (data.dtype.str, data.shape)
    return repr(about).encode() + hashlib.sha256(data.tobytes()).digest()


def _plain_cell(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, list | tuple):
        return [_plain_cell(one) for one in value]
    if isinstance(value, np.datetime64):
        return value.astype("datetime64[us]").item()
    if isinstance(value, np.generic | np.ndarray) or _is_array(value):
        return _as_numpy(value).tolist()
    return value


def holds_pixels(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and holds_pixels(value[0])
    is_large = _is_array(value) and value.ndim >= 2 and math.prod(value.shape) > _MOST_CARRIED_NUMBERS
    return is_large or isinstance(value, Image.Image)


class RowMaker(ManifestSource):
    """Makes the row of each item. It runs on the caller's thread, to which MLX ties a lazy array."""

    def __init__(self, options: InputOptions, notes: list[str], fingerprint: bool) -> None:
        super().__init__(Manifest("inputs", "", absolute(os.fspath(options.root or ".")), options, notes))
        self._options = options
        self._fingerprint = fingerprint

    def row_of(self, item: Any, number: int) -> Row:
        place = f"row {number}"
        item = item.as_py() if isinstance(item, pa.Scalar) else item
        if isinstance(item, Mapping):
            record = dict(zip(unique_names(map(str, item)), item.values(), strict=True))
            record = lift_nested(record, self._options)
            if self.roles:  # a nested field of a table may be missing from a row
                record |= {column.name: None for column in self.roles.media if column.name not in record}
            return self._read(place, record, self.roles or self._roles_of_dict(record), number)
        if self.roles and isinstance(item, RowError):
            return self.error_row(place, item)
        if not (is_media(item) or (_is_array(item) and item.ndim)):
            hint = "; several images go in a dict, under 'images'" if isinstance(item, list | tuple) else ""
            cause = f"it is of type {type(item).__name__}, not a path, URL, bytes, image, array or dict{hint}"
            return self.error_row(place, RowError("unsupported", cause))
        if isinstance(item, str) and not item.strip():
            return self.error_row(place, RowError("not_found", "the path is empty"))
        row = self._read(place, {"path": item}, _BARE, number)
        row.cells = {}
        return row

    def _roles_of_dict(self, record: Record) -> ColumnRoles:
        roles = self.roles_of(record)
        if roles.media or self._options.image_column is not None:
            return roles
        pictured = [name for name, value in record.items() if holds_pixels(value)]
        if len(pictured) != 1:
            return roles
        return ColumnRoles(
            list(record), InputOptions(image_column=pictured[0], id_column=self._options.id_column)
        )

    def _read(self, place: str, record: Record, roles: ColumnRoles, number: int) -> Row:
        media = [column.name for column in roles.media]
        cells: Record = {}
        failure = None
        for name, value in record.items():
            try:
                if name in media:
                    cells[name] = _media_cell(value, self._fingerprint)
                elif not holds_pixels(value):
                    cells[name] = _plain_cell(value)
            except Exception as error:  # the caller's objects fail in ways of their own
                cells[name], failure = None, failure or _unreadable(value, error)
        failure = failure or self._missing_column(record, roles)
        row = self.row(place, dict.fromkeys(filter(None, [roles.id, *roles.text])) | cells, roles, number)
        row.media = tuple(
            Media(one.kind, data=one.data.data) if isinstance(one.data, _Pixels) else one for one in row.media
        )
        for name in media:
            if cells[name] is None:
                row.cells.pop(name, None)
        if failure:
            self.fail(row, failure)
        return row

    def _missing_column(self, record: Record, roles: ColumnRoles) -> RowError | None:
        if self.roles or roles is _BARE:
            return None
        try:
            with keyword_names():
                check_columns("the dict", record, self._options, roles)
        except VlmbatchError as error:
            return RowError("manifest", str(error).rstrip("."))
        if not roles.media and any(map(holds_pixels, record.values())):
            return RowError("manifest", "several keys hold images; name the one to use with image_column")
        return None


def _unreadable(value: Any, error: Exception) -> RowError:
    if isinstance(error, RowError):
        return error
    cause = f"its {type(value).__name__} cannot be read ({describe(error)})"
    return RowError("out_of_memory" if isinstance(error, MemoryError) else "decode", cause)
