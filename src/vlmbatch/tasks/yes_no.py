"""Scores questions of yes or no, less the model's lean.

Small models lean to yes, and the usual cure, "Answer yes or no.", makes some lean to no. So each model's lean
is measured once, on a few photos whose contents are known. A run's own rows play no part in it.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Branch, Request
from vlmbatch.errors import RowError
from vlmbatch.kernels import cache
from vlmbatch.media.decoded import Picture
from vlmbatch.models.prompter import Message, PreparedMedia, Prompter
from vlmbatch.tasks.base import Steps
from vlmbatch.tasks.scoring import PRESENCE_QUESTION, TokenLogprobs, YesOrNo, fill_phrase, spacing_after

YES_AND_NO = (("yes", "no"), ("true", "false"))  # labels and choices that are scored as such answers
_INSTRUCTION = " Answer yes or no."
_PLURAL = re.compile(r"(?:[^su]s|people|children|men)\Z")
# A denial that covers a whole clause, unlike that of "people not wearing hats" or "a no parking sign".
_DENIAL = re.compile(
    r"(?P<start>(?:(?:is|are) there |there (?:is|are) "
    r"|(?:(?:is|are|does|do) )?(?:it |this |the \w+ )?(?:(?:is|are|has|have|contains?|shows?) )?))"
    r"(?:no(?P<body>body| one)|no|not|without|free of) (?P<rest>(?:(?!\b(?:no|not|or|and|but)\b)[^,;])+)",
    re.IGNORECASE,
)
_LAST_QUESTION = re.compile(r"(?:\A|(?<=\n)|(?<=[.!:] ))[^\n.!:?]+(?=\?[^?]*\Z)")
# What each photo shows, and what it lacks. These are model-labelled.
_PROBES = {
    "astronaut": (("a flag", "a helmet", "people"), ("a dog", "a bottle", "animals")),
    "cat": (("a cat", "whiskers", "animals"), ("a bed", "a bird", "people")),
    "coffee": (("a spoon", "a table", "drinks"), ("a cake", "a laptop", "flowers")),
    "photographer": (("a camera", "a coat", "buildings"), ("a bicycle", "a bench", "vehicles")),
    "rocket": (("a tower", "a rocket", "lights"), ("a boat", "a clock", "birds")),
}
_IS_PRESENT = np.array([one is own[0] for own in _PROBES.values() for one in own for _ in one])
# How many standard deviations lie between the log-odds of things that are there and of those that are not.
_WELL_APART, _APART = 1.8, 1.2


@dataclass(frozen=True)
class Lean:
    """The log-odds of yes at which a model is undecided."""

    instruction: str = ""  # follows each question
    of_questions: float = 0.0
    of_claims: float = 0.0
    can_judge: bool = False  # whether its answers tell what is there from what is not


class Check(NamedTuple):
    """A question of yes or no, ready to run."""

    branch: Branch[TokenLogprobs]
    log_odds: Callable[[TokenLogprobs], float]  # of yes, from the branch's result


class YesNoScorer:
    def __init__(self, model: Prompter, lean: Lean, system: str | None) -> None:
        self._model, self._lean, self._system, self.can_judge = model, lean, system, lean.can_judge
        self._answers: YesOrNo | None = None

    def question(self, message: Message) -> Check:
        """`message` ends in the question."""
        *parts, last = message
        text, is_denied = str(last), False
        if asked := _LAST_QUESTION.search(text):
            affirmed, is_denied = _affirmed(asked[0])
            text = text[: asked.start()] + affirmed + text[asked.end() :]
        text += "" if "yes or no" in text.lower() else self._lean.instruction
        return self._check([*parts, text], self._lean.of_questions, is_denied)

    def claim(self, context: Message, text: str) -> Check:
        """Asks whether any phrase holds, such as a field's name or description."""
        *parts, last = context
        kinds = [part.kind for part in parts if isinstance(part, PreparedMedia)]
        subject = {"image": " to the image", "video": " to the video"}.get(kinds[0], "") if kinds else ""
        text, is_denied = _affirmed(text)
        question = f'{last}\nDoes this apply{subject}: "{text}"?{_INSTRUCTION}'.lstrip("\n")
        return self._check([*parts, question], self._lean.of_claims, is_denied)

    def _check(self, message: Message, lean: float, is_denied: bool) -> Check:
        prompt = self._model.prompt(message, self._system)
        answers = self._answers = self._answers or YesOrNo(self._model, [spacing_after(self._model, prompt)])
        lean = lean if prompt.visuals else 0.0  # it was measured on pictures
        sign = -1 if is_denied else 1
        return Check(
            answers.branch(prompt), lambda result: sign * (float(answers.log_odds([result])[0]) - lean)
        )


def presence_question(thing: str, is_plural: bool | None = None) -> str:
    """By default, a name is plural if it looks so."""
    if is_plural is None:
        is_plural = bool(_PLURAL.search(thing))
    return f"Are there any {thing} in the image?" if is_plural else fill_phrase(PRESENCE_QUESTION, thing)


def probability(log_odds: float) -> float:
    return float(np.exp(-np.logaddexp(0, -log_odds)))


def yes_no_scorer(model: Prompter, system: str | None) -> Steps[YesNoScorer]:
    key = "lean", model.identity, cache.source_digest(Path(__file__))
    if model.caption_prompts:  # it knows only fixed tasks
        lean = Lean()
    elif model.identity and (known := cache.read("checks", key)):
        lean = Lean(**known)
    else:
        try:
            lean = yield from _measure(model)
        except RowError as error:
            if error.kind not in ("unsupported", "too_large"):
                raise
            lean = Lean()
        if model.identity:
            cache.write("checks", key, asdict(lean))
    return YesNoScorer(model, lean, system)


def _affirmed(clause: str) -> tuple[str, bool]:
    """Small models pass over a denial, so they are asked the opposite. It says whether there was one."""
    if not (found := _DENIAL.fullmatch(clause)):
        return clause, False
    return found["start"] + "somebody " * bool(found["body"]) + found["rest"], True


def _measure(model: Prompter) -> Steps[Lean]:
    photos = []
    for name in _PROBES:
        with Image.open(Path(__file__).with_name("probes") / f"{name}.jpg") as image:
            photos.append(model.preprocess(Picture.of(image.convert("RGB"), image.size), "low"))
    scorer = YesNoScorer(model, Lean(), None)

    def questions(instruction: str) -> Callable[[PreparedMedia, str], Check]:
        return lambda photo, thing: scorer.question([photo, presence_question(thing) + instruction])

    # With the instruction, a lean depends far less on how the question is worded.
    found = {_INSTRUCTION: (yield from _probe(photos, questions(_INSTRUCTION)))}
    if _distance(found[_INSTRUCTION]) < _WELL_APART:
        found[""] = yield from _probe(photos, questions(""))
    instruction = max(found, key=lambda one: _distance(found[one]))
    if not _distance(found[instruction]) >= _APART:
        return Lean()
    claims = yield from _probe(photos, lambda photo, thing: scorer.claim([photo, ""], f"has {thing}"))
    return Lean(instruction, _lean(found[instruction]), _lean(claims), can_judge=True)


def _probe(
    photos: Sequence[PreparedMedia], check: Callable[[PreparedMedia, str], Check]
) -> Steps[np.ndarray]:
    odds = []
    for photo, (present, absent) in zip(photos, _PROBES.values(), strict=True):
        checks = [check(photo, thing) for thing in (*present, *absent)]
        completion = yield Request([one.branch for one in checks], photo.visuals)
        odds += [one.log_odds(result) for one, result in zip(checks, completion.results, strict=True)]
    return np.array(odds)


def _distance(odds: np.ndarray) -> float:
    present, absent = odds[_IS_PRESENT], odds[~_IS_PRESENT]
    return float((present.mean() - absent.mean()) / np.sqrt((present.var() + absent.var()) / 2 + 1e-6))


def _lean(odds: np.ndarray) -> float:
    """A model that the correction would not make right more often has no lean."""
    middle = float(odds.mean())
    corrected, as_it_is = (np.count_nonzero((odds > cut) == _IS_PRESENT) for cut in (middle, 0))
    return middle if corrected > as_it_is else 0.0
