"""Results in memory, as `search` takes them."""

import os
from typing import Any

import pyarrow as pa

from vlmbatch.api.arrow import MODEL_KEY, encoder_of, table_of
from vlmbatch.api.inputs import is_pandas, is_table
from vlmbatch.api.records import Result
from vlmbatch.api.results import Results
from vlmbatch.search.given import GivenResult, ResultTable


def gathered(inputs: Any) -> Any:
    """Makes a table of results. A stream of batches becomes one too, as it can be read only once."""
    if isinstance(inputs, Results):
        return inputs.to_arrow()
    if isinstance(inputs, list | tuple) and inputs and all(isinstance(one, Result) for one in inputs):
        return table_of(inputs)
    if is_table(inputs) and _is_result(getattr(inputs, "schema", None)):
        is_polars = type(inputs).__module__.startswith("polars.")
        return inputs.to_arrow() if is_polars else pa.RecordBatchReader.from_stream(inputs).read_all()
    return inputs


def given_result(inputs: Any) -> GivenResult | None:
    """Gives None for inputs that are no result."""
    if isinstance(inputs, str | os.PathLike):
        return GivenResult.open(os.path.expanduser(inputs))
    if is_pandas(inputs, "DataFrame") and "error_kind" in inputs:
        frame = inputs.reset_index() if inputs.index.name == "id" and "id" not in inputs else inputs
        return GivenResult.of(ResultTable(pa.Table.from_pandas(frame), inputs.attrs.get(MODEL_KEY)))
    if not isinstance(inputs, pa.Table):
        return None
    return GivenResult.of(ResultTable(inputs, encoder_of(inputs)))


def _is_result(schema: Any) -> bool:
    names = getattr(schema, "names", ())
    return "error_kind" in (names() if callable(names) else names)
