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

_CLIP_COLOURS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_FILTERS = {"siglip": Image.Resampling.BILINEAR, "owlvit": Image.Resampling.BICUBIC}


def pixels_of(file: str, model_type: str, side: int) -> np.ndarray:
    image = Image.open(file).convert("RGB")
    image = image.resize((side, side), _FILTERS.get(model_type, Image.Resampling.LANCZOS))
    mean, deviation = np.float32(_CLIP_COLOURS if model_type == "owlvit" else (0.5, 0.5))
    return ((np.asarray(image, np.float32) / 255 - mean) / deviation).transpose(2, 0, 1)[None].copy()


class Streams:
    """A compiled model that several threads call at once, each with a request of its own."""

    def __init__(self, file: Path, cores: int, **settings: str) -> None:
        config = {"INFERENCE_NUM_THREADS": cores, "NUM_STREAMS": cores, **settings}
        compiled, self._idle = ov.Core().compile_model(file, "CPU", config), queue.SimpleQueue()
        for _ in range(cores):
            self._idle.put(compiled.create_infer_request())

    @contextmanager
    def request(self) -> Iterator[Any]:
        request = self._idle.get()
        yield request
        self._idle.put(request)


class Captioner:
    """Decodes greedily. A row leaves its batch when it ends."""

    def __init__(self, model: str, folder: Path, cores: int) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self._table = np.load(folder / "embeddings.npy")
        self._language = Streams(folder / "language.xml", cores, KV_CACHE_PRECISION="f32")

    def __call__(self, features: np.ndarray, prompt: str, max_tokens: int) -> list[str]:
        tokens = self._tokens(prompt, features.shape[1])
        inputs = np.tile(self._table[tokens], (len(features), 1, 1))
        inputs[:, tokens == self._tokenizer.convert_tokens_to_ids("<image>")] = features
        answers: list[list[int]] = [[] for _ in features]
        unfinished, going_on, length = answers, np.arange(len(features)), 0
        with self._language.request() as request:
            request.reset_state()
            while unfinished and len(unfinished[0]) < max_tokens:
                positions = length + np.arange(inputs.shape[1])
                length += len(positions)
                step = {
                    "inputs_embeds": inputs,
                    "position_ids": np.tile(positions, (len(inputs), 1)),
                    "attention_mask": np.ones((len(inputs), length), np.int64),
                    "beam_idx": going_on.astype(np.int32),  # which rows of the cache are kept
                }
                chosen = request.infer(step, share_outputs=True)[0][:, -1].argmax(axis=1)
                going_on = np.flatnonzero(chosen != self._tokenizer.eos_token_id)
                unfinished, inputs = (
                    [unfinished[row] for row in going_on],
                    self._table[chosen[going_on], None],
                )
                for answer, token in zip(unfinished, chosen[going_on], strict=True):
                    answer.append(int(token))
        return [self._tokenizer.decode(answer).strip() for answer in answers]

    def _tokens(self, prompt: str, image_tokens: int) -> np.ndarray:
        fence = "<fake_token_around_image>"
        image = f"{fence}<global-img>{'<image>' * image_tokens}{fence}"
        text = f"<|im_start|>User:{image}{prompt}<end_of_utterance>\nAssistant:"
        return np.array(self._tokenizer.backend_tokenizer.encode(text).ids)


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
    model: str, layers: str, cores: int, calibration: list[str]
) -> Iterator[Callable[..., list[str]]]:
    folder = Path(sys.prefix, "converted", model.strip("/"))
    if not (folder / f"{layers}.xml").exists():
        command = [sys.executable, "-m", "benchmarks.peers.to_openvino", model, folder, layers, *calibration]
        subprocess.run(command, check=True)
    config, tower = transformers.AutoConfig.from_pretrained(model), Streams(folder / f"{layers}.xml", cores)
    kind = config.model_type
    captioner = None if kind in _FILTERS else Captioner(model, folder, cores)

    def see(file: str) -> tuple[np.ndarray, ...]:
        pixels = pixels_of(file, kind, config.vision_config.image_size)
        with tower.request() as request:
            return request.infer(pixels).to_tuple()

    def best_text(file: str, texts: list[str], vectors: np.ndarray) -> str:
        images, *detector = see(file)
        scores = _unit(images[0]) @ vectors.T
        if detector:
            scores = ((scores + detector[0][0]) * detector[1][0]).max(axis=0)
        return texts[scores.argmax()]

    def captions(files: list[str], prompts: list[str], max_tokens: int) -> list[str]:
        assert captioner
        features = np.concatenate([see(file)[0] for file in files])
        by_prompt = [captioner(features, prompt, max_tokens) for prompt in prompts]
        return [text for texts in zip(*by_prompt, strict=True) for text in texts]

    def answer(files: list[str], prompts: list[str], max_tokens: int = 0, batch: int = 1) -> list[str]:
        with ThreadPoolExecutor(cores) as pool:
            if not captioner:
                vectors = _text_vectors(model, kind, tuple(prompts))
                return list(pool.map(lambda file: best_text(file, prompts, vectors), files))
            size = min(batch, -(-len(files) // cores))
            batches = [files[first : first + size] for first in range(0, len(files), size)]
            return [
                text
                for some in pool.map(lambda some: captions(some, prompts, max_tokens), batches)
                for text in some
            ]

    # OpenVINO's bindings can deadlock if their first inference is on two threads at once.
    features = see(calibration[0])[0]
    if captioner:
        captioner(features, ".", 1)
    yield answer
