"""A tqdm bar, which notebooks get unasked."""

import sys
import warnings
from collections.abc import Callable
from typing import Any


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return "marimo" in sys.modules or (ipython is not None and hasattr(ipython.get_ipython(), "kernel"))


class Progress:
    def __init__(self, name: str, wanted: bool | None, count: Callable[[], int | None]) -> None:
        self._bar: Any = None
        self._failed = 0
        if not (in_notebook() if wanted is None else wanted):
            return
        total = count()
        if wanted or total != 1:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "IProgress not found")  # it then draws a text bar
                from tqdm.auto import tqdm
            self._bar = tqdm(desc=name, total=total, unit="row")

    def advance(self, ok: bool) -> None:
        if self._bar is not None:
            if not ok:
                self._failed += 1
                self._bar.set_postfix(failed=self._failed, refresh=False)
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
