"""Toy encoders beside the toy model of `echo_model`. They match a toy photo's words to a text's."""

import re
import zlib
from contextlib import contextmanager
from dataclasses import replace

import echo_model
import numpy as np

from vlmbatch.engine.requests import Visual
from vlmbatch.models.encoders import Detector, DualEncoder
from vlmbatch.models.prompter import PreparedMedia


class WordEncoder:
    model_type, vision_width = "words", 512

    def __init__(self):
        pass

    def min_size(self, width, height, detail=None):
        return width, height

    def preprocess_picture(self, picture, detail):
        spelled = echo_model.spell(np.asarray(picture.image)[0, :, 0].tolist())
        return PreparedMedia("image", (self.text(spelled),))

    def text(self, text):
        words = set(re.findall(r"\w+", text.lower())) - {"a", "an", "photo", "of"}
        counts = np.bincount([zlib.crc32(word.encode()) % 512 for word in words], minlength=512)
        return Visual(text, 0, 1.0, {"vector": np.float32(counts / np.linalg.norm(counts))})

    def kept_vectors(self, texts, vectors=None):
        return None

    keep_vectors = kept_vectors

    def reads_whole(self, text):
        return True


class WordDualEncoder(WordEncoder, DualEncoder):
    logit_scale, logit_bias = 30, -15
    _is_exact = True  # its frames are words, and have no pixels to compare


class WordDetector(WordEncoder, Detector):
    def boxes(self, features, size):
        return np.array([[0, 0, 0.5, 1]])

    def scores(self, features, phrase):
        return np.array([features["classes"] @ phrase])


def install(monkeypatch):
    """Gives each task the toy of its default model's kind."""

    @contextmanager
    def load(options, borrowed=None, load=echo_model.load):
        with load(resolve(options)) as model:
            if encoder := {"dual_encoder": WordDualEncoder, "detector": WordDetector}.get(
                model.options.model
            ):
                model.prompter = encoder()
                model.engine.runner.encode = lambda visuals: [
                    dict.fromkeys(["pooled", *Detector.features], one.pixels["vector"]) for one in visuals
                ]
            yield model

    def resolve(options, resolve=echo_model.resolve):
        return resolve(replace(options, model=options.model or options.purpose))

    monkeypatch.setattr(echo_model, "load", load)
    monkeypatch.setattr(echo_model, "resolve", resolve)
