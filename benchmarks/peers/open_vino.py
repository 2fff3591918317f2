"""OpenVINO in int8, with a stream for each core. It runs in an environment of its own."""

import os

os.environ.update(CI="true", NNCF_CI="1", HF_HUB_DISABLE_TELEMETRY="1")  # each of these turns telemetry off

import functools
import queue
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import transformers
from PIL import Image
from transformers.models.idefics3.processing_idefics3 import get_image_prompt_string

from benchmarks.peers.typed import Masks, with_schema

_CLIP_COLOURS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_IMAGE_TOKENS = "<fake_token_around_image>", "<image>", "<global-img>"
_FILTERS = {"siglip": Image.Resampling.BILINEAR, "owlvit": Image.Resampling.BICUBIC}


def pixels_of(file: str, model_type: str, side: int) -> np.ndarray:
    image = Image.open(file).convert("RGB")
    image = image.resize((side, side), _FILTERS.get(model_type, Image.Resampling.LANCZOS))
    mean, deviation = np.float32(_CLIP_COLOURS if model_type == "owlvit" else (0.5, 0.5))
    return ((np.asarray(image, np.float32) / 255 - mean) / deviation).transpose(2, 0, 1)[None].copy()


class Streams:
    """A compiled model that several threads call at once, each with a request of its own."""

    def __init__(self, file: Path, cores: int, streams: int, **settings: str) -> None:
        config = {"INFERENCE_NUM_THREADS": cores, "NUM_STREAMS": streams, **settings}
        compiled, self._idle = ov.Core().compile_model(file, "CPU", config), queue.SimpleQueue()
        for _ in range(streams):
            self._idle.put(compiled.create_infer_request())

    @contextmanager
    def request(self) -> Iterator[Any]:
        request = self._idle.get()
        yield request
        self._idle.put(request)


class Writer:
    """Decodes greedily, in left-padded batches. A row leaves its batch when it ends."""

    def __init__(self, model: str, folder: Path, language: Streams) -> None:
        self._images = transformers.Idefics3ImageProcessor.from_pretrained(model)
        self._tokenizer, self._language = transformers.AutoTokenizer.from_pretrained(model), language
        self._table = np.load(folder / "embeddings.npy")

    def tiles(self, file: str) -> tuple[np.ndarray, tuple[int, int]]:
        """Gives a page's pixels, and the rows and columns of its tiles."""
        found = self._images([[Image.open(file).convert("RGB")]], return_row_col_info=True)
        return np.float32(found["pixel_values"][0]), (found["rows"][0][0], found["cols"][0][0])

    def prompt(self, features: np.ndarray, grid: tuple[int, int], text: str) -> np.ndarray:
        """Gives the embeddings of a prompt, from the features [tile, token, width] of its image."""
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        image = get_image_prompt_string(*grid, features.shape[1], *_IMAGE_TOKENS)
        text = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        tokens = np.array(self._tokenizer.backend_tokenizer.encode(text.replace("<image>", image)).ids)
        inputs = self._table[tokens]
        inputs[tokens == self._tokenizer.convert_tokens_to_ids("<image>")] = np.concatenate(features)
        return inputs

    def __call__(self, prompts: list[np.ndarray], max_tokens: int, schema: Any = None) -> list[str]:
        pads = max(map(len, prompts)) - np.array(list(map(len, prompts)))
        inputs = np.stack([np.pad(one, [(pad, 0), (0, 0)]) for one, pad in zip(prompts, pads, strict=True)])
        masks = Masks(self._tokenizer, schema, len(prompts)) if schema else None
        answers: list[list[int]] = [[] for _ in prompts]
        rows, going_on, length = np.arange(len(prompts)), np.arange(len(prompts)), 0
        with self._language.request() as request:
            request.reset_state()
            while len(rows) and len(answers[rows[0]]) < max_tokens:
                length += inputs.shape[1]
                positions = np.arange(length) - pads[rows, None]
                step = {
                    "inputs_embeds": inputs,
                    "position_ids": positions[:, -inputs.shape[1] :].clip(0),
                    "attention_mask": np.int64(positions >= 0),
                    "beam_idx": going_on.astype(np.int32),  # which rows of the cache are kept
                }
                logits = request.infer(step, share_outputs=True)[0][:, -1]
                if masks:
                    logits = np.where(masks.allowed(rows, logits.shape[1]), logits, -np.inf)
                    masks.accept(rows, logits.argmax(axis=1))
                chosen = logits.argmax(axis=1)
                going_on = np.flatnonzero(chosen != self._tokenizer.eos_token_id)
                rows, inputs = rows[going_on], self._table[chosen[going_on], None]
                for row, token in zip(rows, chosen[going_on], strict=True):
                    answers[row].append(int(token))
        return [self._tokenizer.decode(answer).strip() for answer in answers]


@functools.cache
def _text_vectors(model: str, model_type: str, texts: tuple[str, ...]) -> np.ndarray:
    """Encodes labels or phrases with transformers. The warm-up does it, so it is not timed."""
    import torch

    length = 64 if model_type == "siglip" else 16
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(
        [f"a photo of a {text}" for text in texts], padding="max_length", max_length=length, truncation=True
    )
    with torch.inference_mode():
        network = transformers.AutoModel.from_pretrained(model)
        return _unit(network.get_text_features(torch.tensor(tokens["input_ids"])).numpy())


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@contextmanager
def contestant(
    model: str,
    layers: str,
    cores: int,
    calibration: list[str],
    streams: int = 0,
    cache: str = "f32",
    precision: str = "f32",
    detail: str = "low",
    task: str = "ask",
) -> Iterator[Callable[..., list[str]]]:
    """`streams`, `cache` and `precision` are those of the language model."""
    folder = Path(sys.prefix, "converted", model.strip("/"))
    if not (folder / f"{layers}.xml").exists():
        command = [sys.executable, "-m", "benchmarks.peers.to_openvino", model, folder, layers, *calibration]
        subprocess.run(command, check=True)
    config, streams = transformers.AutoConfig.from_pretrained(model), streams or cores
    tower, kind, writer = Streams(folder / f"{layers}.xml", cores, cores), config.model_type, None
    if kind not in _FILTERS:
        settings = {"KV_CACHE_PRECISION": cache, "INFERENCE_PRECISION_HINT": precision}
        writer = Writer(model, folder, Streams(folder / "language.xml", cores, streams, **settings))

    def encode(pixels: np.ndarray) -> tuple[np.ndarray, ...]:
        with tower.request() as request:
            return request.infer(pixels).to_tuple()

    def see(file: str) -> tuple[np.ndarray, ...]:
        return encode(pixels_of(file, kind, config.vision_config.image_size))

    def best_text(file: str, texts: list[str], vectors: np.ndarray) -> str:
        images, *detector = see(file)
        scores = _unit(images[0]) @ vectors.T
        if detector:
            scores = ((scores + detector[0][0]) * detector[1][0]).max(axis=0)
        return texts[scores.argmax()]

    def prompts_of(file: str, texts: list[str]) -> list[np.ndarray]:
        assert writer
        if detail == "low":
            features, grid = see(file)[0], (0, 0)
        else:
            tiles, grid = writer.tiles(file)
            features = np.concatenate([encode(tile[None])[0] for tile in tiles])
        return [writer.prompt(features, grid, text) for text in texts]

    def answer(
        files: list[str], prompts: list[str], max_tokens: int = 0, batch: int = 1, schema: Any = None
    ) -> list[str]:
        with ThreadPoolExecutor(cores) as pool:
            if not writer:
                vectors = _text_vectors(model, kind, tuple(prompts))
                return list(pool.map(lambda file: best_text(file, prompts, vectors), files))
            texts = [with_schema(prompt, schema) for prompt in prompts]
            rows = [row for own in pool.map(lambda file: prompts_of(file, texts), files) for row in own]
            size = min(batch, -(-len(rows) // streams))
            batches = [rows[first : first + size] for first in range(0, len(rows), size)]
            return [
                text for own in pool.map(lambda own: writer(own, max_tokens, schema), batches) for text in own
            ]

    # OpenVINO's bindings can deadlock if their first inference is on two threads at once.
    features = see(calibration[0])[0]
    if writer:
        writer([writer.prompt(features, (0, 0), ".")], 1)
    yield answer
