"""The usual transformers script, with left-padded batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from vlmbatch import machine
from vlmbatch.media import MediaLoader
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media


def viewed(file: str) -> Image.Image:
    """With its colour profile applied, so that both sides see the same pixels."""
    return MediaLoader(MediaOptions()).load(Media("image", file)).image  # type: ignore[union-attr]


@contextmanager
def contestant(model: str, dtype: str, split: bool = False) -> Iterator[Any]:
    device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    torch.set_num_threads(machine.cores())
    processor = AutoProcessor.from_pretrained(model, do_image_splitting=split, padding_side="left")
    network = (
        AutoModelForImageTextToText.from_pretrained(model, dtype=getattr(torch, dtype)).to(device).eval()
    )

    def answer(
        files: list[str], prompts: list[str], max_tokens: int, batch: int, resize_once: bool = False
    ) -> list[str]:
        """`resize_once` skips the processor's detour through a larger size, as vlmbatch's default does."""
        pairs, texts = [(file, prompt) for file in files for prompt in prompts], []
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
                tokens = network.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
            texts += processor.batch_decode(
                tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
            )
        return [text.strip() for text in texts]

    yield answer
