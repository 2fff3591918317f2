"""Models that are scripted but look at the pixels, and a driver that stands in for the engine."""

import functools
import re

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from vlmbatch.engine.requests import Attend, Completion, Prompt, Score, Text, Visual
from vlmbatch.errors import RowError
from vlmbatch.media import MediaLoader
from vlmbatch.models.prompter import PreparedMedia, Prompter
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media, Row
from vlmbatch.tasks.base import Sample
from vlmbatch.tasks.localize.pointing import scene

GRID, POINTING_HEADS = 8, range(20, 28)
RECTANGLE = (0.55, 0.1, 0.9, 0.35)  # off centre, so that swapped axes show


def photo(size=(640, 480), **things):
    """Grey, with a rectangle for each colour, or a list of them. Edges are shares of the sides."""
    image = Image.new("RGB", size, (128, 128, 128))
    for colour, boxes in (things or {"red": RECTANGLE}).items():
        for box in np.reshape(boxes, (-1, 4)):
            ImageDraw.Draw(image).rectangle(list(box * (size * 2) - (0, 0, 1, 1)), colour)
    return image


def row_of(image, id="photo", kind="image", **cells):
    if isinstance(image, Image.Image):
        return Row(id, None, (Media(kind, None, image),), cells)
    return Row(id, str(image), (Media(kind, str(image)),), cells)


def corners(box):
    return [box[name] for name in ("x1", "y1", "x2", "y2")]


def shares(record, index=0):
    return np.divide(corners(record["boxes"][index]), [record["width"], record["height"]] * 2)


def mask_of(pixels, colour):
    return np.abs(np.asarray(pixels, int) - ImageColor.getrgb(colour)).sum(axis=-1) < 150


def box_of(pixels, colour="red"):
    """As shares of the sides. None if the colour is not there."""
    rows, columns = np.nonzero(mask_of(pixels, colour))
    height, width = np.shape(pixels)[:2]
    if len(rows):
        return (
            columns.min() / width,
            rows.min() / height,
            (columns.max() + 1) / width,
            (rows.max() + 1) / height,
        )
    return None


class Bytes:
    def continuation(self, before, text):
        return tuple(text.encode())

    def decode(self, tokens, keep_special=False):
        return bytes(tokens).decode()


class Eye(Prompter):
    """It finds things by their colour. `write(box, seen_size)` gives its text, which may be a `Text`."""

    vocabulary, context, vision_width, language_width = Bytes(), 10**4, 3, None

    def __init__(self, model_type="unknown", write=None, fit="stretch", gives_attention=True):
        self.model_type, self.gives_attention, self._write, self._fit = (
            model_type,
            gives_attention,
            write,
            fit,
        )
        self.asked, self.requests = [], 0

    def min_size(self, width, height, detail=None):
        if self._fit == "cap":  # as Qwen does: fewer pixels, and sides of whole tokens
            scale = min(1, (200_000 / (width * height)) ** 0.5)
            return tuple(max(28, int(side * scale // 28 * 28)) for side in (width, height))
        return 320, 320

    def preprocess(self, media, detail=None, patches=False):
        image, size = media.image, self.min_size(media.width, media.height)
        side = {"pad": max, "crop": min}.get(self._fit)
        content = (0, 0, 1, 1)
        if side:
            edge = side(image.size)
            left, top = ((edge - own) // 2 for own in image.size)
            content = tuple(np.divide((left, top, left + image.width, top + image.height), edge))
            image = image.crop((-left, -top, edge - left, edge - top))
        pixels = {"image": image.resize(size), "digest": media.digest}
        return PreparedMedia(
            "image", (Visual(media.digest, GRID**2, 1, pixels, (GRID, GRID), patches),), "", size, content
        )

    def prompt(self, message, system=None, answer="", markup=""):
        shown, text = message
        self.asked.append(markup.replace("{}", text) if markup else text)
        tokens = np.array([0] * GRID**2 + list(f"{self.asked[-1]} {answer}".encode()))
        return Prompt(tokens, shown.visuals, (np.arange(GRID**2),))

    def complete(self, request):
        self.requests += 1
        (visual,) = request.visuals
        cells = np.asarray(visual.pixels["image"].resize((32, 32), Image.Resampling.BOX), np.float32)
        known = {"pooled": cells.mean(axis=(0, 1)), **({"patches": cells} if visual.keeps_patches else {})}
        results = [self._answer(branch, visual.pixels) for branch in request.branches]
        return Completion(results, [{name: known[name] for name in request.features}])

    def _answer(self, branch, pixels):
        words = re.findall(r"[a-z]+", bytes(branch.prompt.tokens.tolist()).decode())
        image, colour = (
            pixels["image"],
            next((word for word in words if word in ImageColor.colormap), "magenta"),
        )
        mask = mask_of(image, colour)
        if isinstance(branch.goal, Score):
            odds = 1 + 12 * mask.mean() if mask.any() else -4
            return [np.array([odds * (b"es" in bytes(answer)) - 20]) for answer in branch.goal.answers]
        if isinstance(branch.goal, Attend):
            assert self.gives_attention
            for name, box in _scenes().get(pixels["digest"], {}).items():
                mask = mask_of(photo(image.size, red=box), "red") if name in words else mask
            attention = np.random.default_rng(0).random((40, len(branch.prompt.tokens))) ** 8
            looks = np.asarray(Image.fromarray(np.float32(mask)).resize((GRID, GRID), Image.Resampling.BOX))
            attention[POINTING_HEADS, : GRID**2] = looks.ravel() + 1e-3
            return attention.reshape(5, 8, -1)
        assert branch.goal.keep_special
        text = self._write(box_of(image, colour), image.size)
        return text if isinstance(text, Text) else Text(text, "stop", 1, ["A"], [-1.0])


@functools.cache
def _scenes():
    return {picture.digest: places for picture, places in map(scene, range(8))}


def finish(steps, complete):
    try:
        request = next(steps)
        while True:
            request = steps.send(complete(request))
    except StopIteration as end:
        return end.value


def run(task, model, row, complete=None, **media):
    """The row's record. It has only columns that the task declared."""
    complete = complete or model.complete
    names = {field.name for field in task.fields(model)}
    sample, loader = (
        Sample(row, [], finish(task.prepare(model), complete)),
        MediaLoader(MediaOptions(**media)),
    )
    try:
        needed = functools.partial(task.min_size, model)
        sample.media = [task.preprocess(model, loader.load(one, needed, None)) for one in row.media]
        finish(task.work(sample, model), complete)
        status = {"error": None, "error_kind": None}
    except RowError as error:
        status = {"error": error.message, "error_kind": error.kind}
    finally:
        loader.close()
    assert sample.record.keys() <= names
    return sample.record | status
