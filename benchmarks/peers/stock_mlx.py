"""mlx-vlm as it comes: one image at a time, or its own batch generation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx_vlm


@contextmanager
def contestant(model: str, dtype: str) -> Iterator[Any]:
    network, processor = mlx_vlm.load(model, trust_remote_code=False)
    network.set_dtype(getattr(mx, dtype))
    mx.eval(network.parameters())
    processor.image_processor.do_image_splitting = False

    def answer(files: list[str], prompts: list[str], max_tokens: int, batch: int) -> list[str]:
        pairs, texts = [(file, prompt) for file in files for prompt in prompts], []
        for first in range(0, len(pairs), batch):
            images, asked = map(list, zip(*pairs[first : first + batch], strict=True))
            if batch == 1:
                chat = mlx_vlm.apply_chat_template(processor, network.config, asked[0], num_images=1)
                texts.append(
                    mlx_vlm.generate(
                        network, processor, chat, images, max_tokens=max_tokens, temperature=0.0
                    ).text
                )
            else:
                settings = {"max_tokens": max_tokens, "group_by_shape": False}
                texts += mlx_vlm.batch_generate(
                    network, processor, images=images, prompts=asked, **settings
                ).texts
        return [text.strip() for text in texts]

    yield answer
