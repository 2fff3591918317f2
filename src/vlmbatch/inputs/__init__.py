"""Folders, files, globs and manifests, as one stream of rows."""

from vlmbatch.inputs.dataset import Dataset, open_inputs

__all__ = ["Dataset", "open_inputs"]
