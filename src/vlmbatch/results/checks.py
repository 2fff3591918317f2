"""Holds the values that a person or a server gives to a step's labels or schema, and says what is wrong."""

import difflib
import json
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from vlmbatch.rows import Record, map_texts


def label_key(name: str) -> str:
    """Gives the form in which labels are compared."""
    return unicodedata.normalize("NFKC", " ".join(name.split())).casefold().replace("_", " ")


def matched(name: str, known: Collection[str], is_open: bool = False) -> str:
    """Gives the known label that is meant. Where there may be others, only a near miss is refused."""
    if name in known:
        return name
    keys = {label_key(one): one for one in known}
    if found := keys.get(label_key(name)):
        return found
    if not is_open or difflib.get_close_matches(label_key(name), keys, cutoff=0.85):
        likeliest = difflib.get_close_matches(label_key(name), keys, 10, 0)
        raise ValueError(
            f"cannot be {name!r}; the nearest choices are {', '.join(map(keys.__getitem__, likeliest))}"
        )
    return name


def validated(data: Any, schema: Record) -> Any:
    """Gives it with its choices as the schema spells them. Fields may be missing, and anything null."""
    import jsonschema

    validator = _validator(schema)

    def faults(value: Any) -> list[Any]:
        errors = (one for one in validator.iter_errors(value) if one.path or not isinstance(value, dict))
        causes = (jsonschema.exceptions.best_match([one]) for one in errors)
        return [one for one in causes if one.instance is not None]

    # A value that has no one type is stored as JSON text.
    if not (found := faults(data)) or not faults(map_texts(data, _decoded)):
        return data
    causes = (cause for one in found for cause in one.context or [one])
    enums = (one for one in causes if one.validator == "enum" and isinstance(one.instance, str))
    spelt = {one.instance: matched(one.instance, list(map(str, one.validator_value))) for one in enums}
    for fault in faults(data := map_texts(data, lambda text: spelt.get(text, text))):
        raise ValueError(f"does not fit the schema: {fault.message:.200}")
    return data


def misfit(data: Any, schema: Record) -> str | None:
    """Says where a model's answer departs from its schema, if it does. Nothing is excused."""
    import jsonschema

    validator = _validator(schema, format_checker=jsonschema.FormatChecker())
    fault = jsonschema.exceptions.best_match(validator.iter_errors(data))
    return fault and f"{fault.message:.200}" + (f", at {fault.json_path[2:]}" if fault.path else "")


def _validator(schema: Record, **how: Any) -> Any:
    import jsonschema
    from referencing import Registry

    # Drafts before 2020 write a tuple as a list in `items`. An empty registry fetches no reference.
    is_new = "prefixItems" in json.dumps(schema)
    draft = jsonschema.Draft202012Validator if is_new else jsonschema.Draft201909Validator
    return draft(schema, registry=Registry(), **how)


def _decoded(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text
