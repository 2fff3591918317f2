"""Records and media columns of Arrow data, whether it comes from Parquet or from a caller's table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from vlmbatch.errors import RowError, describe
from vlmbatch.inputs.columns import Layout
from vlmbatch.options import InputOptions
from vlmbatch.rows import Record

UNREADABLE = (pa.ArrowException, OSError, ValueError, OverflowError)


def records_of(batch: pa.RecordBatch, names: Sequence[str], constants: Record) -> Iterator[Record | RowError]:
    try:
        columns = [column.to_pylist() for column in batch.columns]
    except UNREADABLE as error:
        if batch.num_rows == 1:
            yield RowError("manifest", f"a cell cannot be read ({describe(error)})")
        else:
            for place in range(batch.num_rows):
                yield from records_of(batch.slice(place, 1), names, constants)
        return
    for cells in zip(*columns, strict=True):
        record = dict(zip(names, cells))  # noqa: B905
        yield constants | record if constants else record


def layout_of_types(types: dict[str, pa.DataType], options: InputOptions) -> Layout:
    not_media = [name for name, kind in types.items() if pa.types.is_primitive(kind) and kind != pa.null()]
    layout = Layout(list(types), options, not_media)
    typed = [name for name, kind in types.items() if holds_bytes(kind, bare=False)]
    if not layout.media and options.image_column is None and len(typed) == 1:
        return Layout(list(types), replace(options, image_column=typed[0]))
    return layout


def holds_bytes(kind: pa.DataType, bare: bool) -> bool:
    """Whether this is Hugging Face's `{bytes, path}` or, with `bare`, plain bytes; or a list of either."""
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0 and holds_bytes(kind.field("bytes").type, True)
    if hasattr(kind, "value_type"):
        return holds_bytes(kind.value_type, bare)
    tests = (
        pa.types.is_binary,
        pa.types.is_large_binary,
        pa.types.is_binary_view,
        pa.types.is_fixed_size_binary,
    )
    return bare and any(test(kind) for test in tests)
