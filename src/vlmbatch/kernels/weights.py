"""Weight matrices in the form that the matmul kernel reads.

A matrix is kept as 32-bit words, each holding one or more neighbouring inputs of one output, and
laid out as [panel, word, output]. So half-precision and quantised checkpoints stay their own size.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from string import ascii_lowercase
from typing import Any

import numpy as np

from vlmbatch.kernels.buffers import aligned

_VALUES_IN_A_PART = 1 << 18


@dataclass(frozen=True)
class Weights:
    """A matrix with a row of words for each output.

    Quantised forms add, for each group of inputs, a scale and an offset: [output, group, 2].
    """

    form: str
    words: np.ndarray
    inputs: int
    group: int = 0
    scales: np.ndarray | None = None
    factors: np.ndarray | None = None  # one for each output, which multiplies its sum

    @classmethod
    def of(cls, form: str, values: np.ndarray) -> "Weights":
        """Packs floats, or the 16-bit patterns of bfloat16."""
        padded = _pad(values, inputs_per_word(form))
        return cls(form, np.ascontiguousarray(padded).view(np.uint32), values.shape[1])

    @classmethod
    def affine(
        cls, words: np.ndarray, bits: int, group: int, scales: np.ndarray, biases: np.ndarray
    ) -> "Weights":
        """Reads MLX's quantised form: a stream of codes, with weight = code * scale + bias."""
        if 32 % bits:
            stream = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")
            codes = np.packbits(stream.reshape(len(words), -1, bits), axis=2, bitorder="little")
            words, bits = codes[..., 0].copy().view(np.uint32), 8
        return cls(f"q{bits}", words, scales.shape[1] * group, group, np.stack([scales, biases], axis=2))

    @classmethod
    def rounded(cls, codes: np.ndarray, inputs: int, scales: np.ndarray) -> "Weights":
        """Takes int8 or int16 codes [output, block, input], with the scales that their arithmetic reads."""
        words = codes.reshape(len(codes), -1).view(np.uint32)
        return cls(codes.dtype.name, words, inputs, codes.shape[2], scales)

    def floats(self) -> np.ndarray:
        if self.form == "bfloat16":
            values = (self.words.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        elif self.scales is None:
            values = self.words.view(self.form).astype(np.float32)
        else:
            bits = 32 // inputs_per_word(self.form)
            codes = (self.words[..., None] >> np.arange(0, 32, bits, dtype=np.uint32)) & (2**bits - 1)
            grouped = codes.reshape(len(codes), -1, self.group).astype(np.float32)
            values = (grouped * self.scales[..., :1] + self.scales[..., 1:]).reshape(len(codes), -1)
        return values[:, : self.inputs]

    def as_bfloat16(self) -> "Weights":
        if self.form == "bfloat16":
            return self
        bits = np.ascontiguousarray(self.floats()).view(np.uint32)
        return Weights.of("bfloat16", ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16))

    def parts(self) -> Iterator["Weights"]:
        """Yields a few outputs at a time, as a whole vocabulary in floats would set a run's peak memory."""
        count = max(1, _VALUES_IN_A_PART // self.inputs)
        for first in range(0, len(self.words), count):
            scales = None if self.scales is None else self.scales[first : first + count]
            yield replace(self, words=self.words[first : first + count], scales=scales)

    def blocks(self, size: int) -> np.ndarray:
        """Returns floats [output, block, input], padded with zeros."""
        return _pad(self.floats(), size).reshape(len(self.words), -1, size)

    def panels(self, order: np.ndarray, width: int, block: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Lays out the words and scales of outputs `order` in panels, padded to whole blocks of inputs."""
        words = _panels(_pad(self.words, block // inputs_per_word(self.form)), order, width)
        if self.scales is None:
            return words, None
        scales = _pad(self.scales, max(1, block // self.group))
        return words, _panels(scales.reshape(len(scales), -1), order, width)


def inputs_per_word(form: str) -> int:
    """A form's name ends in its bits: float32, bfloat16, float16, int16, int8, q8, q4 or q2."""
    return 32 // int(form.lstrip(ascii_lowercase))


@dataclass(frozen=True)
class PackedWeights:
    """A matrix that is rounded for one arithmetic, and laid out in panels for one processor."""

    arithmetic: str
    form: str
    group: int
    inputs: int
    outputs: int
    words: np.ndarray
    scales: np.ndarray | None
    factors: np.ndarray


def stacked(parts: list[Weights]) -> Weights:
    """Joins the outputs of several matrices."""
    if len(parts) == 1:
        return parts[0]
    if len({(part.form, part.group) for part in parts}) > 1:
        parts = [Weights.of("float32", part.floats()) for part in parts]
    names = [name for name in ("words", "scales", "factors") if getattr(parts[0], name) is not None]
    joined: Any = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    return replace(parts[0], **joined)


def _pad(array: np.ndarray, multiple: int) -> np.ndarray:
    missing = -array.shape[1] % multiple
    return np.pad(array, [(0, missing * (n == 1)) for n in range(array.ndim)]) if missing else array


def _panels(rows: np.ndarray, order: np.ndarray, width: int) -> np.ndarray:
    out = aligned(len(order) * rows[0].nbytes).view(rows.dtype).reshape(-1, rows.shape[1], width)
    for panel, outputs in zip(out, order.reshape(-1, width), strict=True):
        panel[...] = rows[outputs].T
    return out
