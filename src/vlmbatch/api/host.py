"""A session and its pipelines. Calls with the same settings share one, threads and connections included."""

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit hook must be registered before ours, to run after)
import pickle
import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass

from vlmbatch.errors import VlmbatchError
from vlmbatch.options import MediaOptions
from vlmbatch.pipeline import Pipeline
from vlmbatch.session import Session
from vlmbatch.tasks.base import Task

_KEPT_PIPELINES = 8


@dataclass(eq=False)
class Lease:
    """Its pipeline is closed once neither the host nor a call holds it."""

    pipeline: Pipeline


class Host:
    def __init__(self, session: Session) -> None:
        self._session: Session | None = session
        self._recent: OrderedDict[bytes, Lease] = OrderedDict()
        self._open: set[Pipeline] = set()
        self._lock = threading.RLock()
        _HOSTS.add(self)

    @property
    def is_closed(self) -> bool:
        return self._session is None

    def require_open(self) -> Session:
        if (session := self._session) is None:
            raise VlmbatchError("The model is closed.")
        return session

    def lease(self, task: Task, media: MediaOptions) -> Lease:
        """May block: a new task can have work to do before its first row."""
        key = pickle.dumps((task, media))
        lease = self._recent.get(key) or self._new_lease(task, media)
        with self._lock:
            lease = self._recent.setdefault(key, lease)
            self._recent.move_to_end(key)
            if len(self._recent) > _KEPT_PIPELINES:
                self._recent.popitem(last=False)
        if self.is_closed:  # meanwhile
            self.close()
        return lease

    def close(self) -> None:
        session, self._session = self._session, None
        for pipeline in list(self._open):
            _retire(pipeline, self._open)
        with self._lock:
            self._recent.clear()
        if session:
            session.close()

    def abandon(self) -> None:
        """The collector may call this on one of the model's own threads, which cannot wait for the others."""
        if threading.current_thread() is threading.main_thread():
            self.close()
        elif not self.is_closed:
            threading.Thread(target=self.close, name="close", daemon=True).start()

    def _new_lease(self, task: Task, media: MediaOptions) -> Lease:
        lease = Lease(self.require_open().pipeline(task, media))
        self._open.add(lease.pipeline)
        weakref.finalize(lease, _retire, lease.pipeline, self._open)
        return lease


def _retire(pipeline: Pipeline, open_ones: set[Pipeline]) -> None:
    open_ones.discard(pipeline)
    pipeline.close()


def _close_all() -> None:
    for host in list(_HOSTS):
        host.close()


_HOSTS: weakref.WeakSet[Host] = weakref.WeakSet()
# Python lets thread pools finish their queues before it runs `atexit`, which for us can take minutes.
getattr(threading, "_register_atexit", atexit.register)(_close_all)
