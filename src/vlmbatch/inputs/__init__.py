"""Folders, files, globs and manifests, as one stream of rows."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlmbatch.inputs.dataset import Dataset, open_inputs

__all__ = ["Dataset", "open_inputs"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `inputs.text` alone does not load pyarrow.
    if name not in __all__:
        raise AttributeError(name)
    from vlmbatch.inputs import dataset

    return getattr(dataset, name)
