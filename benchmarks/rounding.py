"""How far int8 moves the vision features, and the chances of each next token, from those of float32.

Float32 writes a detailed caption of each photo, or each page's markup. Then int8 is given the same
tokens, with its own features and with those of float32, so that the language model's share shows.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import drafts
from benchmarks.common import CAPTION_MODEL, DATA, photos, print_table
from benchmarks.long_output import pages
from benchmarks.peers.hugging_face import viewed
from vlmbatch.engine.generation import log_normalisers
from vlmbatch.engine.requests import Branch, Features, Generate, Prompt, Request
from vlmbatch.engine.runner import Chunk
from vlmbatch.media.decoded import Picture
from vlmbatch.models.documents import DOCTAGS
from vlmbatch.options import ModelOptions
from vlmbatch.run.session import Session
from vlmbatch.tasks.styles import STYLES

_TOKENS = 256


@dataclass
class Answer:
    prompt: Prompt
    pixels: list[Any]
    features: list[Features]
    tokens: list[int]
    logprobs: np.ndarray  # [token, vocabulary]


def logprobs_of(session: Session, prompt: Prompt, tokens: list[int]) -> np.ndarray:
    """Gives the answer's tokens to the model as one draft, which is rounded as generated tokens are."""
    runner, length = session.service.engine.runner, len(prompt.tokens)
    context = runner.fork(None)
    first = runner.forward([Chunk(context, prompt, 0, length, prompt.tokens, 1, None)], None)
    draft = Chunk(context, prompt, length, len(tokens), None, len(tokens), None)
    logits = runner.logits(np.concatenate([first, runner.forward([draft], np.array(tokens))]))
    runner.release(context)
    return logits - log_normalisers(np, logits)[:, None]


def exact_answers(model: str, detail: Any, files: list[str], text: str) -> list[Answer]:
    with Session(ModelOptions(model, dtype="float32", detail=detail)) as session:
        prompter: Any = session.prompter
        pictures = [Picture.of(image, image.size) for image in map(viewed, files)]
        prompts = [prompter.prompt([prompter.preprocess(picture), text]) for picture in pictures]
        pixels = [[visual.pixels for visual in prompt.visuals] for prompt in prompts]
        requests = [Request([Branch(prompt, Generate(_TOKENS))], prompt.visuals) for prompt in prompts]
        written = [one.result().results[0].tokens for one in list(map(session.service.submit, requests))]
        return [
            Answer(prompt, own, [one.features or {} for one in prompt.visuals], tokens, logprobs)
            for prompt, own, tokens in zip(prompts, pixels, written, strict=True)
            for logprobs in [logprobs_of(session, prompt, tokens)]
        ]


def compared(session: Session, answers: list[Answer], own_features: bool) -> list[str]:
    errors, divergences, agreements = [], [], []
    for answer in answers:
        for visual, pixels, exact in zip(answer.prompt.visuals, answer.pixels, answer.features, strict=True):
            visual.pixels = pixels
            visual.features = session.service.engine.runner.encode([visual])[0] if own_features else exact
            errors.append(
                np.linalg.norm(visual.features["tokens"] - exact["tokens"]) / np.linalg.norm(exact["tokens"])
            )
        found = logprobs_of(session, answer.prompt, answer.tokens)
        divergences += (np.exp(answer.logprobs) * (answer.logprobs - found)).sum(axis=1).tolist()
        agreements += (found.argmax(axis=1) == answer.logprobs.argmax(axis=1)).tolist()
    same = f"{np.mean(agreements):.1%} of {len(agreements)}"
    return [f"{np.mean(errors):.2%}", f"{np.mean(divergences):.5f}", same]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--photos", type=int, default=16)
    parser.add_argument("--pages", type=int, default=4)
    asked, lines = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        caption = STYLES["detailed"].prompt.format("this image")
        cases = [
            (CAPTION_MODEL, "low", photos(DATA / "coco" / "images", asked.photos), caption),
            (drafts.MODEL, "high", list(pages(Path(folder)))[2:][: asked.pages], DOCTAGS.prompt),
        ]
        for model, detail, files, text in cases:
            answers = exact_answers(model, detail, files, text)
            with Session(ModelOptions(model, dtype="int8", detail=detail)) as session:
                for part, own_features in (("All", True), ("The language model", False)):
                    lines.append([model, part, *compared(session, answers, own_features)])
    print_table(["Model", "In int8", "The features' error", "KL divergence", "The same best token"], lines)


if __name__ == "__main__":
    main()
