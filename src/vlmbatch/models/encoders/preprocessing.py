"""What tasks see of these models: they turn images and texts into inputs, and features into scores."""

from __future__ import annotations

import bisect
import functools
import math
import threading
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from PIL import Image

from vlmbatch import cache
from vlmbatch.engine.requests import Visual
from vlmbatch.errors import VlmbatchError, describe
from vlmbatch.media.decoded import Clip, Picture, Size
from vlmbatch.models.encoders.files import EncoderFiles
from vlmbatch.models.prompter import PreparedMedia, Preprocessor
from vlmbatch.models.sameness import first_like_frames
from vlmbatch.options import Detail, ModelOptions

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

TILE_TOKENS = 1024  # the work of a tower is counted in tiles of so many tokens
# The first texts each get a trimmed tokenizer, until that has cost about as much as the whole one would.
_MOST_CHARACTERS, _CHARACTERS_FOR_A_TEXT = 30_000, 300
_SIGLIP_FITTING_LOGIT = -9  # chosen on SigLIP 2; it is this low as one pair in 32,768 matched in training
_CLIP_FITTING_COSINE = 0.23  # CLIP was trained only to rank, so this is a guess that is not measured


@dataclass(frozen=True)
class EncoderFamily:
    title: str
    has_run_on_real_weights: bool


class TwoTowers(Preprocessor):
    """An image tower and a text tower. The engine gives each input's vector as its "pooled" feature."""

    families: ClassVar[dict[str, EncoderFamily]]  # by the model_type of config.json
    vision_width: int

    def __init__(self, files: EncoderFiles, options: ModelOptions) -> None:
        from vlmbatch.models import devices

        self.model_type, self._files, self._name = files.model_type, files, options.model
        self._edge, self._is_exact = files.vision.image_size, options.dtype == "float32"
        self._filter = Image.Resampling(files.image_processor.get("resample", Image.Resampling.BICUBIC))
        self._tokenizer_lock, device = threading.Lock(), options.device
        self._characters = 0  # of all texts so far
        arithmetic = devices.arithmetic(options.dtype, device)
        self._identity = files.identity, arithmetic, devices.pick(device), devices.is_tuned(device)

    def min_size(self, width: int, height: int, detail: Detail | None = None) -> Size:
        """Under float32 an image is decoded whole, so that its pixels are the ones that transformers uses."""
        return (width, height) if self._is_exact else self._resized_size(width, height)

    def preprocess_picture(self, picture: Picture, detail: Detail) -> PreparedMedia:
        pixels = self._pixels(picture)
        rows, columns = (side // self._files.vision.patch_size for side in pixels.shape[:2])
        visual = Visual(picture.digest, 0, rows * columns / TILE_TOKENS, {"image": pixels}, (rows, columns))
        return PreparedMedia("image", (visual,))

    def text(self, text: str) -> Visual:
        """Makes an input of the text tower, from a text that it reads whole."""
        return _text_input(self._encode(text))

    def text_parts(self, text: str) -> list[tuple[Visual, int]]:
        """Splits a text of any length into inputs, and gives each with its number of tokens."""
        first = self._encode(text)
        return [(_text_input(part), sum(part.attention_mask)) for part in (first, *first.overflowing)]

    def kept_vectors(self, texts: list[str]) -> np.ndarray | None:
        """Gives the vectors of a list of texts, if an earlier run has kept them."""
        return (cache.read("weights", (self._identity, texts)) or {}).get("vectors")

    def keep_vectors(self, texts: list[str], vectors: np.ndarray) -> None:
        if np.isfinite(vectors).all():
            cache.write("weights", (self._identity, texts), {"vectors": vectors})

    def reads_whole(self, text: str) -> bool:
        is_short = 2 * len(text.encode(errors="replace")) < self._files.text.max_position_embeddings
        return is_short or not self._encode(text).overflowing

    def _encode(self, text: str) -> Encoding:
        """The models were trained on lower case, and do much worse on capitals."""
        text = " ".join(text.encode(errors="replace").decode().lower().split())
        with self._tokenizer_lock:
            self._characters += len(text) + _CHARACTERS_FOR_A_TEXT
            is_little = self._characters < _MOST_CHARACTERS and self._files.has_large_tokenizer
            tokenizer = self._load_tokenizer(text) if is_little else self._tokenizer
        return tokenizer.encode(text)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return self._load_tokenizer(None)

    def _load_tokenizer(self, text: str | None) -> Tokenizer:
        try:
            return self._files.tokenizer(text)
        except Exception as error:  # the library raises no narrower type
            cause = describe(error)
            raise VlmbatchError(f"Could not load the tokenizer of model {self._name}: {cause}.") from error

    def _resized_size(self, width: int, height: int) -> Size:
        return self._edge, self._edge

    def _pixels(self, picture: Picture) -> np.ndarray:
        size = self._resized_size(picture.width, picture.height)
        return np.asarray(picture.image.resize(size, self._filter))


class DualEncoder(TwoTowers):
    """Embeds images and texts in one space, as vectors of length 1."""

    kind = "a dual encoder"
    families: ClassVar = {
        "siglip": EncoderFamily("SigLIP, SigLIP 2", True),
        "siglip2": EncoderFamily("SigLIP 2 NaFlex", False),
        "clip": EncoderFamily("CLIP", False),
    }

    def __init__(self, files: EncoderFiles, options: ModelOptions) -> None:
        super().__init__(files, options)
        projection = "text_model.head" if files.is_siglip else "text_projection"
        self.vision_width = files.shape(f"{projection}.weight")[0]
        self.logit_scale = math.exp(files.rows("logit_scale")[0])
        self.logit_bias = float(files.rows("logit_bias")[0]) if files.is_siglip else None
        size = files.image_processor.get("size", {})
        self._short_side = size.get("shortest_edge") if isinstance(size, dict) else size

    def preprocess_clip(self, clip: Clip) -> PreparedMedia:
        """While a scene is still, its first frame stands for the others. Under float32, none does."""
        prepared = super().preprocess_clip(clip)
        if self._is_exact:
            return prepared
        firsts = first_like_frames([(visual.pixels or {})["image"] for visual in prepared.visuals])
        return replace(prepared, visuals=tuple(replace(prepared.visuals[first]) for first in firsts))

    def match_logits(self, cosines: np.ndarray) -> np.ndarray:
        """Gives the logits of pairs of an image and a text, shifted to be 0 where a text just fits."""
        if self.logit_bias is None:
            return self.logit_scale * (cosines - _CLIP_FITTING_COSINE)
        return self.logit_scale * cosines + self.logit_bias - _SIGLIP_FITTING_LOGIT

    def _resized_size(self, width: int, height: int) -> Size:
        if self.model_type == "siglip2":
            most_patches = self._files.image_processor.get("max_num_patches", 256)
            return _largest_grid(width, height, self._files.vision.patch_size, most_patches)
        if self.model_type == "clip" and self._short_side:
            short = min(width, height)
            return int(self._short_side * width / short), int(self._short_side * height / short)
        return self._edge, self._edge

    def _pixels(self, picture: Picture) -> np.ndarray:
        if self.model_type != "clip":
            return super()._pixels(picture)
        # CLIP sees the central square. A very long image is cut first, or resizing it would fill memory.
        image = picture.image
        image = _centre(image, min(image.width, 8 * image.height), min(image.height, 8 * image.width))
        resized = image.resize(self._resized_size(*image.size), self._filter)
        return np.asarray(_centre(resized, self._edge, self._edge))


class Detector(TwoTowers):
    """Predicts a box at each patch of an image, and scores it against the vector of a phrase."""

    kind = "a detector"
    families: ClassVar = {"owlvit": EncoderFamily("OWL-ViT", True), "owlv2": EncoderFamily("OWLv2", False)}
    features = ("boxes", "classes")  # what the engine must hand back for `boxes` and `scores`

    def __init__(self, files: EncoderFiles, options: ModelOptions) -> None:
        super().__init__(files, options)
        self.vision_width, self._pads = files.vision.hidden_size, self.model_type == "owlv2"

    def boxes(self, features: dict[str, np.ndarray], size: Size) -> np.ndarray:
        """Gives each patch's left, top, right and bottom, as shares of an original of that size."""
        centres, sides = np.split(features["boxes"].astype(np.float64), 2, axis=1)
        corners = np.hstack([centres - sides / 2, centres + sides / 2])
        return corners * max(size) / (size * 2) if self._pads else corners

    def scores(self, features: dict[str, np.ndarray], phrase: np.ndarray) -> np.ndarray:
        """Gives the probability that each patch's box holds the thing whose vector is `phrase`."""
        classes = features["classes"]
        logits = np.einsum("pd,d->p", classes[:, :-1], phrase) + classes[:, -1]
        return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))

    def _resized_size(self, width: int, height: int) -> Size:
        return _scaled((width, height), self._edge) if self._pads else (self._edge, self._edge)

    def _pixels(self, picture: Picture) -> np.ndarray:
        if not self._pads:
            return super()._pixels(picture)
        from scipy import ndimage

        # OWLv2 was trained on images padded to a square, and resized as scikit-image does it.
        image = picture.image
        if max(image.size) > 2 * self._edge:
            image = image.resize(_scaled(image.size, 2 * self._edge), Image.Resampling.BOX)
        side = max(image.size)
        square = np.asarray(image.crop((0, 0, side, side)), np.float32)
        blur = max(0, (side / self._edge - 1) / 2)
        square = ndimage.gaussian_filter(square, (blur, blur, 0), mode="mirror")
        zoom = self._edge / side
        return ndimage.zoom(square, (zoom, zoom, 1), order=1, mode="mirror", grid_mode=True)


CLASSES = {model_type: one for one in (DualEncoder, Detector) for model_type in one.families}


def _text_input(encoding: Encoding) -> Visual:
    tokens = np.array(encoding.ids)
    return Visual(f"text {tokens.tobytes().hex()}", 0, len(tokens) / TILE_TOKENS, {"text": tokens})


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def _scaled(size: Size, longest: int) -> Size:
    width, height = (max(1, round(side * longest / max(size))) for side in size)
    return width, height


def _largest_grid(width: int, height: int, patch: int, most_patches: int) -> Size:
    """The largest size of whole patches that has about the image's shape."""
    # The grid only changes at scales where a side comes to a whole number of patches.
    counts = range(1, most_patches + 1)
    grids = sorted(
        {(count, -(-count * height // width)) for count in counts}
        | {(-(-count * width // height), count) for count in counts}
    )
    columns, rows = grids[bisect.bisect(grids, most_patches, key=math.prod) - 1]
    return columns * patch, rows * patch
