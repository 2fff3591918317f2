"""PP-OCRv6's networks in ONNX Runtime. The weights are in rapidocr's wheel, whose code is never imported."""

import functools
import importlib.util
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from vlmbatch import machine
from vlmbatch.errors import VlmbatchError, describe

NAME = "PP-OCRv6 small"
_THREAD_BYTES = 800_000_000  # twice what the detector takes for a tile
_loading = threading.Lock()
ItemT = TypeVar("ItemT")
ValueT = TypeVar("ValueT")


class OnnxNetwork:
    """It is loaded on first use. A run takes one core, and any number may go at once."""

    def __init__(self, file: str) -> None:
        self._file, self._session = file, None

    @property
    def session(self) -> Any:
        with _loading:
            self._session = self._session or _load(self._file)
        return self._session

    def __call__(self, image: Image.Image) -> np.ndarray:
        pixels = np.asarray(image).transpose(2, 0, 1)[None, ::-1].astype(np.float32, order="C")  # BGR
        pixels *= 2 / 255
        pixels -= 1
        return self.session.run(None, {"x": pixels})[0][0]


DETECTOR = OnnxNetwork("PP-OCRv6_det_small.onnx")
RECOGNISER = OnnxNetwork("PP-OCRv6_rec_small.onnx")
FLIP_CLASSIFIER = OnnxNetwork("ch_ppocr_mobile_v2.0_cls_mobile.onnx")


def on_all_cores(work: Callable[[ItemT], ValueT], items: Sequence[ItemT]) -> list[ValueT]:
    """All rows share these threads, so one page alone uses every core, and many do not crowd them."""
    with _loading:
        pool = _pool()
    return list(pool.map(work, items))


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, min(machine.cores(), machine.memory_limit() // _THREAD_BYTES)), "ocr")


def _load(file: str) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is on by default, and only this keeps all of it off
    try:
        import onnxruntime

        if not ((package := importlib.util.find_spec("rapidocr")) and package.origin):
            raise ImportError("rapidocr, which holds its weights, is not installed")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.enable_mem_pattern = False  # it is planned for each shape, and few come twice
        path = Path(package.origin).with_name("models") / file
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise VlmbatchError(f"{NAME} cannot be loaded ({describe(error)}); reinstall vlmbatch.") from error
