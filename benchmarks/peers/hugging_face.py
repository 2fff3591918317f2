"""The usual transformers script, with left-padded batches."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForImageTextToText,
    AutoModelForZeroShotObjectDetection,
    AutoProcessor,
    Idefics3Processor,
)

from benchmarks.peers.typed import Masks, with_schema
from vlmbatch import machine
from vlmbatch.media import MediaLoader
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media


def viewed(file: str) -> Image.Image:
    """With its colour profile applied, so that both sides see the same pixels."""
    return MediaLoader(MediaOptions()).load(Media("image", file)).image  # type: ignore[union-attr]


def classifier(
    model: str, device: str, dtype: str
) -> Callable[[list[Image.Image], tuple[str, ...]], list[int]]:
    processor = AutoProcessor.from_pretrained(model)
    network = AutoModel.from_pretrained(model, dtype=getattr(torch, dtype)).to(device).eval()

    @functools.cache
    def label_vectors(texts: tuple[str, ...]) -> torch.Tensor:
        tokens = processor(text=list(texts), padding="max_length", max_length=64, return_tensors="pt")
        return torch.nn.functional.normalize(network.get_text_features(**tokens.to(device)).pooler_output)

    def choose(images: list[Image.Image], texts: tuple[str, ...]) -> list[int]:
        pixels = processor(images=images, return_tensors="pt").to(device, network.dtype)
        return (
            (network.get_image_features(**pixels).pooler_output @ label_vectors(texts).T).argmax(1).tolist()
        )

    return choose


def detector(
    model: str, device: str, dtype: str
) -> Callable[[list[Image.Image], tuple[str, ...]], list[int]]:
    processor = AutoProcessor.from_pretrained(model)
    network = AutoModelForZeroShotObjectDetection.from_pretrained(model, dtype=getattr(torch, dtype))
    network = network.to(device).eval()

    def choose(images: list[Image.Image], texts: tuple[str, ...]) -> list[int]:
        inputs = processor(
            images=images,
            text=[list(texts)] * len(images),
            truncation=True,
            max_length=16,
            return_tensors="pt",
        )
        return network(**inputs.to(device, network.dtype)).logits.amax(1).argmax(1).tolist()

    return choose


def best_texts(
    choose: Callable[..., list[int]], files: list[str], prompts: list[str], batch: int, **_: int
) -> list[str]:
    """Gives each photo's best label, or the phrase of its best box."""
    texts, chosen = tuple(f"a photo of a {prompt}" for prompt in prompts), []
    with torch.inference_mode():
        for first in range(0, len(files), batch):
            chosen += choose([viewed(file) for file in files[first : first + batch]], texts)
    return [prompts[number] for number in chosen]


def held_to(masks: Masks) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    steps = itertools.count()

    def process(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        rows = range(len(tokens))
        if next(steps):
            masks.accept(rows, tokens[:, -1].tolist())
        allowed = torch.from_numpy(masks.allowed(rows, scores.shape[1])).to(scores.device)
        return scores.masked_fill(~allowed, -torch.inf)

    return process


@contextmanager
def contestant(model: str, dtype: str, detail: str = "low", task: str = "ask") -> Iterator[Any]:
    device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    torch.set_num_threads(machine.cores())
    if task in ("classify", "localize"):
        yield functools.partial(
            best_texts, (classifier if task == "classify" else detector)(model, device, dtype)
        )
        return
    # SmolVLM2's own processor treats pictures alike, but needs torchvision, for videos.
    kind = Idefics3Processor if AutoConfig.from_pretrained(model).model_type == "smolvlm" else AutoProcessor
    processor = kind.from_pretrained(model, do_image_splitting=detail == "high", padding_side="left")
    network = (
        AutoModelForImageTextToText.from_pretrained(model, dtype=getattr(torch, dtype)).to(device).eval()
    )

    def answer(
        files: list[str],
        prompts: list[str],
        max_tokens: int,
        batch: int,
        resize_once: bool = False,
        schema: Any = None,
    ) -> list[str]:
        """`resize_once` skips the processor's detour through a larger size, as vlmbatch's default does."""
        pairs, texts = [(file, with_schema(prompt, schema)) for file in files for prompt in prompts], []
        for first in range(0, len(pairs), batch):
            some = pairs[first : first + batch]
            images = {file: viewed(file) for file in dict(some)}
            if resize_once:
                tile = processor.image_processor.max_image_size["longest_edge"]
                images = {
                    file: image.resize((tile, tile), Image.Resampling.LANCZOS)
                    for file, image in images.items()
                }
            chats = [
                [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
                for _, text in some
            ]
            inputs = processor(
                text=processor.apply_chat_template(chats, add_generation_prompt=True),
                images=[[images[file]] for file, _ in some],
                padding=True,
                return_tensors="pt",
                do_resize=not resize_once,
            ).to(device, network.dtype)
            with torch.inference_mode():
                tokens = network.generate(
                    **inputs,
                    max_new_tokens=max_tokens,
                    do_sample=False,
                    use_cache=True,  # granite-docling's config turns it off
                    logits_processor=[held_to(Masks(processor.tokenizer, schema, len(some)))]
                    if schema
                    else None,
                )
            texts += processor.batch_decode(
                tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=task != "markdown"
            )
        return [text.strip() for text in texts]

    yield answer
