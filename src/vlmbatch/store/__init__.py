"""The journal that resume rests on, people's corrections, and the result file that is published from them."""

from vlmbatch.store.merge import merge_shards
from vlmbatch.store.reader import ResultFile, open_results, read_status

__all__ = ["ResultFile", "merge_shards", "open_results", "read_status"]
