"""The threads and the media loaders that feed a model. All runs on that model share them."""

import threading
import weakref
from typing import NamedTuple, Protocol

from vlmbatch import machine
from vlmbatch.errors import VlmbatchError
from vlmbatch.media import MediaLoader
from vlmbatch.media.limits import MemoryBudget
from vlmbatch.options import MediaOptions
from vlmbatch.run.workers import DOWNLOADS, WorkerPool


class Pools(NamedTuple):
    load: WorkerPool
    fetch: WorkerPool
    finish: WorkerPool  # has its own threads, as loaders wait while the engine has enough in hand
    later: WorkerPool  # starts the steps that waited for others, which the engine's own thread must never do


class _Abortable(Protocol):
    def abort(self, error: BaseException) -> None: ...


class Feeder:
    def __init__(self, decode_bytes: int | None) -> None:
        self._budget = MemoryBudget(decode_bytes)
        self._pools: dict[int | None, Pools] = {}
        self._loaders: dict[MediaOptions, MediaLoader] = {}
        self._users: weakref.WeakSet[_Abortable] = weakref.WeakSet()
        self._lock, self._is_closed = threading.Lock(), False

    def open(self, user: _Abortable, media: MediaOptions) -> tuple[MediaLoader, Pools]:
        """`user` is aborted when the feeder closes."""
        with self._lock:
            if self._is_closed:
                raise VlmbatchError("The model is closed.")
            if media not in self._loaders:
                self._loaders[media] = MediaLoader(media, self._budget)
            if media.workers not in self._pools:
                workers = min(32, max(2, machine.cores())) if media.workers is None else media.workers
                sizes = workers, workers and (media.workers or DOWNLOADS), workers, max(1, workers)
                self._pools[media.workers] = Pools(*map(WorkerPool, Pools._fields, sizes))
            self._users.add(user)
            return self._loaders[media], self._pools[media.workers]

    def pools(self) -> list[WorkerPool]:
        return [pool for pools in self._pools.values() for pool in pools]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for user in self._users:
                user.abort(VlmbatchError("The model is closed."))
            for loader in self._loaders.values():
                loader.close()
            for pool in self.pools():
                pool.close()
