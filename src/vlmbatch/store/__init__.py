"""The journal that resume rests on, and the result file that is published from it."""

from vlmbatch.store.merge import merge_shards
from vlmbatch.store.reader import ResultFile, open_results, read_status
from vlmbatch.store.resume import Lookup, Output
from vlmbatch.store.settings import Settings
from vlmbatch.store.unchanged import Tally, find_unchanged, manifests_digest

__all__ = ["Lookup", "Output", "ResultFile", "Settings", "Tally", "find_unchanged", "manifests_digest"]
__all__ += ["merge_shards", "open_results", "read_status"]
