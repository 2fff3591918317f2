"""The journal that resume rests on, and the result file that is published from it."""

from vlmbatch.store.merge import merge_shards
from vlmbatch.store.reader import ResultFile, open_results, read_status
from vlmbatch.store.resume import Lookup, Output
from vlmbatch.store.settings import Settings

__all__ = ["Lookup", "Output", "ResultFile", "Settings", "merge_shards", "open_results", "read_status"]
