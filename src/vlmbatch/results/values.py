"""Arrow values as JSON and back, without loss, and JSON that every parser accepts."""

import base64
import json
import re
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa

from vlmbatch.inputs.values import is_binary, is_list, is_text, without_surrogates
from vlmbatch.rows import Record

Convert = Callable[[Any], Any]
types = pa.types

_EPOCH = datetime(1970, 1, 1)
_SECOND = timedelta(seconds=1)
_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_LINE_BREAK = re.compile("[\x85\u2028\u2029]")  # legal in JSON, but some readers split lines at them
_strict_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def is_vector(kind: pa.DataType) -> bool:
    return types.is_fixed_size_list(kind) and types.is_float32(kind.value_type)


def json_line(record: Record) -> bytes:
    """One line of strict JSON in UTF-8, from values that are already in their JSON form."""
    try:
        text = _strict_json(record)
        line = text.encode()
    except ValueError:  # NaN, or a file name that is not UTF-8
        text = _strict_json(without_surrogates(record, finite=True))
        line = text.encode()
    if not text.isascii():
        line = _LINE_BREAK.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode()
    return line + b"\n"


def arrow_array(values: list[Any], kind: pa.DataType) -> pa.Array:
    if (plain := _plain_type(kind)) != kind:
        return arrow_array(values, plain).cast(kind)
    try:
        return pa.array(values, kind)
    except UnicodeEncodeError:
        return pa.array(without_surrogates(values), kind)
    except pa.ArrowTypeError:  # a task gives its times as text
        spelled = map_type(kind, lambda one: pa.string() if types.is_timestamp(one) else one)
        return pa.array(values, spelled).cast(kind)


def decoded_array(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Makes a column from values in the form that `encoder` gives, also under a narrower type."""
    if is_text(kind) or is_vector(kind):
        with suppress(pa.ArrowTypeError):  # most need no conversion
            return arrow_array(values, kind)
    convert = _for_type(kind, _decode_leaf)
    return arrow_array(values if convert is None else list(map(_nullable(convert), values)), kind)


def map_type(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Applies `change` to a type and to those nested in it, from the inside out."""
    if types.is_struct(kind):
        kind = pa.struct([field.with_type(map_type(field.type, change)) for field in kind])
    elif is_list(kind) and (item := map_type(kind.value_type, change)) != kind.value_type:
        kind = pa.list_(item, getattr(kind, "list_size", -1))
    return change(kind)


def _plain_type(kind: pa.DataType) -> pa.DataType:
    """Arrow builds an extension's values, such as tensors, only in the type that stores them."""
    return map_type(kind, lambda one: one if one == pa.uuid() else getattr(one, "storage_type", one))


def encoder(fields: Iterable[pa.Field]) -> Callable[[Record], Record]:
    """Turns a record of Python values that fit `fields` into its JSON form. NaN is left as it is."""
    return _for_record(fields, _encode_leaf)


def _for_record(fields: Iterable[pa.Field], leaf: Callable[[pa.DataType], Convert | None]) -> Convert:
    converters = [(field.name, each) for field in fields if (each := _for_type(field.type, leaf))]

    def convert(record: Record) -> Record:
        converted = dict(record)
        for name, each in converters:
            if (value := record.get(name)) is not None:
                converted[name] = each(value)
        return converted

    return convert


def _for_type(kind: pa.DataType, leaf: Callable[[pa.DataType], Convert | None]) -> Convert | None:
    """The conversion for values of one type that are not null; None where they need none."""
    if isinstance(kind, pa.BaseExtensionType) and not isinstance(kind, pa.UuidType):
        return _for_type(kind.storage_type, leaf)
    if types.is_dictionary(kind):
        return _for_type(kind.value_type, leaf)
    if types.is_struct(kind):
        return _for_record(kind, leaf)
    if types.is_map(kind):
        key, item = _nullable(_for_type(kind.key_type, leaf)), _nullable(_for_type(kind.item_type, leaf))
        return lambda pairs: [
            (key(k), item(v)) for k, v in (pairs.items() if isinstance(pairs, dict) else pairs)
        ]
    if is_list(kind):
        item = _nullable(_for_type(kind.value_type, leaf))
        return lambda items: items.tolist() if hasattr(items, "tolist") else [item(v) for v in items]
    return leaf(kind)


def _nullable(convert: Convert | None) -> Convert:
    return lambda value: value if value is None or convert is None else convert(value)


def _encode_leaf(kind: pa.DataType) -> Convert | None:
    if types.is_floating(kind):
        return float
    if types.is_integer(kind):
        return int
    if types.is_decimal(kind):
        return lambda value: format(Decimal(value), "f")
    if is_binary(kind):
        return lambda value: base64.b64encode(value).decode()
    if isinstance(kind, pa.UuidType):
        return lambda value: str(uuid.UUID(bytes=value) if isinstance(value, bytes) else value)
    if types.is_temporal(kind) and not types.is_interval(kind):
        return lambda value: (
            value if isinstance(value, str) else _format_time(pa.array([value], kind)[0].value, kind)
        )
    return None


def _decode_leaf(kind: pa.DataType) -> Convert | None:
    if is_text(kind):
        return lambda value: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if types.is_floating(kind):
        return float
    if types.is_decimal(kind):
        return Decimal
    if is_binary(kind):
        return base64.b64decode
    if isinstance(kind, pa.UuidType):
        return lambda value: uuid.UUID(value).bytes
    if types.is_temporal(kind) and not types.is_interval(kind):
        return lambda value: _parse_time(value, kind) if isinstance(value, str) else value
    return None


def _format_time(ticks: int, kind: pa.DataType) -> str | int:
    """ISO 8601, worked out from Arrow's own count because `datetime` drops nanoseconds."""
    try:
        if types.is_date(kind):
            days = ticks if types.is_date32(kind) else ticks // 86_400_000
            return (_EPOCH + timedelta(days)).date().isoformat()
        digits = _DIGITS[kind.unit]
        seconds, rest = divmod(abs(ticks) if types.is_duration(kind) else ticks, 10**digits)
        fraction = f".{rest:0{digits}}" if rest else ""
        if types.is_duration(kind):
            return f"{'-' if ticks < 0 else ''}PT{seconds}{fraction}S"
        moment = _EPOCH + seconds * _SECOND
    except OverflowError:  # outside the years 1 to 9999
        return ticks
    if types.is_time(kind):
        return moment.time().isoformat() + fraction
    return moment.isoformat() + fraction + ("Z" if kind.tz else "")


def _parse_time(text: str, kind: pa.DataType) -> date | int:
    if types.is_date(kind):
        return date.fromisoformat(text)
    digits = _DIGITS[kind.unit]
    whole, _, fraction = text.strip("-PTSZ").partition(".")
    rest = int(fraction.ljust(digits, "0") or 0)
    if types.is_duration(kind):
        return (int(whole) * 10**digits + rest) * (-1 if text.startswith("-") else 1)
    moment = datetime.fromisoformat(f"1970-01-01T{whole}" if types.is_time(kind) else whole)
    return (moment - _EPOCH) // _SECOND * 10**digits + rest
