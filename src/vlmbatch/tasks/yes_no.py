"""Scores questions of yes or no, less the model's lean.

Small models lean to yes, and the usual cure, "Answer yes or no.", makes some lean to no. So each model's lean
is measured once, on a few photos whose contents are known. A run's own rows play no part in it.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from vlmbatch import cache
from vlmbatch.errors import RowError
from vlmbatch.media.decoded import Picture
from vlmbatch.models.prompter import Message, PreparedMedia, Prompter
from vlmbatch.tasks.base import Work
from vlmbatch.tasks.lockstep import together
from vlmbatch.tasks.scoring import PRESENCE_QUESTION, YesOrNo, fill_phrase, spacing_after

YES_AND_NO = (("yes", "no"), ("true", "false"))  # labels and choices that are scored as such answers
_INSTRUCTION = " Answer yes or no."
_OWN_INSTRUCTION = re.compile(r"(?<=\?)[^?]{0,30}\byes or no\b[^?]{0,8}\Z", re.IGNORECASE)
_PLURAL = re.compile(r"(?:[^su]s|people|children|men)\Z")
# A denial that covers a whole clause, unlike that of "people not wearing hats" or "a no parking sign".
_DENIAL = re.compile(
    r"(?P<start>(?:(?:is|are) there |there (?:is|are) "
    r"|(?:(?:is|are|does|do) )?(?:it |this |the \w+ )?(?:(?:is|are|has|have|contains?|shows?) )?))"
    r"(?:no(?P<body>body| one)|no|not|without|free of) (?P<rest>(?:(?!\b(?:no|not|or|and|but)\b)[^,;])+)",
    re.IGNORECASE,
)
_LAST_QUESTION = re.compile(r"(?:\A|(?<=\n)|(?<=[.!:] ))[^\n.!:?]+(?=\?[^?]*\Z)")
# What each photo shows, and what it lacks; a lean is strongest for broad words. These are model-labelled.
_PROBES = {
    "astronaut": ("a flag,a helmet,people,stars", "a dog,a bottle,animals,trees"),
    "cat": ("a cat,a nose,whiskers,animals", "a bed,a vehicle,people,toys"),
    "coffee": ("a spoon,a table,drinks,cups", "a cake,an animal,flowers,books"),
    "photographer": ("a camera,a coat,buildings,men", "a bicycle,a bench,vehicles,children"),
    "rocket": ("a tower,a rocket,lights,structures", "a boat,a clock,birds,houses"),
}
# How many standard deviations lie between the log-odds of things that are there and of those that are not.
_APART = 1.2
_MARGIN = 0.1  # of the gap between their means
# A model that puts the probes further apart than this is surer than it is right. Its log-odds are then
# shrunk in proportion, but at most by half, as a better model has more cause to be sure.
_TRUSTED_GAP, _LEAST_SCALE = 4.7, 0.5


class Lean(NamedTuple):
    """The log-odds of yes at which a model is undecided."""

    endings: Sequence[str] = ("",)  # a question is asked with each, and the mean log-odds count
    of_questions: float = 0.0
    of_claims: float = 0.0
    can_judge: bool = False  # whether its answers tell what is there from what is not
    gap: float = 0.0  # between the mean log-odds of the two


class YesNoScorer:
    """Gives the log-odds of yes."""

    def __init__(self, model: Prompter, lean: Lean, system: str | None) -> None:
        self._model, self._lean, self._system, self.can_judge = model, lean, system, lean.can_judge
        self._answers: YesOrNo | None = None
        # Log-odds times this give a probability that is as often right as it says.
        self.scale = max(_TRUSTED_GAP / max(lean.gap, _TRUSTED_GAP), _LEAST_SCALE)

    def question(self, message: Message) -> Work[float]:
        """`message` ends in the question."""
        *parts, last = message
        text, is_denied = _OWN_INSTRUCTION.sub("", str(last)), False
        if asked := _LAST_QUESTION.search(text):
            affirmed, is_denied = _affirmed(asked[0])
            text = text[: asked.start()] + affirmed + text[asked.end() :]
        messages = [[*parts, text + ending] for ending in self._lean.endings]
        return self._check(messages, self._lean.of_questions, is_denied)

    def claim(self, context: Message, text: str) -> Work[float]:
        """Asks whether any phrase holds, such as a field's name or description."""
        *parts, last = context
        kinds = [part.kind for part in parts if isinstance(part, PreparedMedia)]
        subject = {"image": " to the image", "video": " to the video"}.get(kinds[0], "") if kinds else ""
        text, is_denied = _affirmed(text)
        question = f'{last}\nDoes this apply{subject}: "{text}"?{_INSTRUCTION}'.lstrip("\n")
        return self._check([[*parts, question]], self._lean.of_claims, is_denied)

    def _check(self, messages: Sequence[Message], lean: float, is_denied: bool) -> Work[float]:
        prompts = [self._model.prompt(message, self._system) for message in messages]
        if (answers := self._answers) is None:
            answers = self._answers = YesOrNo(self._model, [spacing_after(self._model, prompts[0])])
        odds = yield from together(map(answers.log_odds, prompts))
        lean = lean if prompts[0].visuals else 0.0  # it was measured on pictures
        return (-1 if is_denied else 1) * (sum(odds) / len(odds) - lean)


def presence_question(thing: str, is_plural: bool | None = None) -> str:
    """By default, a name is plural if it looks so."""
    if is_plural is None:
        is_plural = bool(_PLURAL.search(thing))
    return f"Are there any {thing} in the image?" if is_plural else fill_phrase(PRESENCE_QUESTION, thing)


def probability(log_odds: float) -> float:
    return float(np.exp(-np.logaddexp(0, -log_odds)))


def yes_no_scorer(model: Prompter, system: str | None) -> Work[YesNoScorer]:
    key = "lean", model.identity, cache.source_digest(Path(__file__))
    if model.caption_prompts or not model.can_score:  # it knows only fixed tasks, or only writes
        lean = Lean()
    elif model.identity and (known := cache.read("checks", key)):
        lean = Lean(**known)._replace(endings=tuple(known["endings"]))
    else:
        try:
            lean = yield from _measure(model)
        except RowError as error:
            if error.kind not in ("unsupported", "too_large"):
                raise
            lean = Lean()
        if model.identity:
            cache.write("checks", key, lean._asdict())
    return YesNoScorer(model, lean, system)


def _affirmed(clause: str) -> tuple[str, bool]:
    """Small models pass over a denial, so they are asked the opposite. It says whether there was one."""
    if not (found := _DENIAL.fullmatch(clause)):
        return clause, False
    return found["start"] + "somebody " * bool(found["body"]) + found["rest"], True


class _Answers(NamedTuple):
    """The log-odds of yes for the things that are there, and for as many that are not."""

    present: np.ndarray
    absent: np.ndarray

    @property
    def mistakes(self) -> int:
        return int((self.present <= 0).sum() + (self.absent > 0).sum())

    @property
    def middle(self) -> float:
        return float(np.mean(self))

    @property
    def gap(self) -> float:
        return float(self.present.mean() - self.absent.mean())

    @property
    def distance(self) -> float:
        return self.gap / float(np.sqrt((self.present.var() + self.absent.var()) / 2 + 1e-6))


def _measure(model: Prompter) -> Work[Lean]:
    photos = []
    for name in _PROBES:
        with Image.open(Path(__file__).with_name("probes") / f"{name}.jpg") as image:
            photos.append(model.preprocess(Picture.of(image.convert("RGB"), image.size), "low"))

    def probe(ending: str, as_claims: bool = False) -> Work[_Answers]:
        scorer, odds = YesNoScorer(model, Lean((ending,)), None), []
        for photo, lists in zip(photos, _PROBES.values(), strict=True):
            checks = [
                scorer.claim([photo, ""], f"has {thing}")
                if as_claims
                else scorer.question([photo, presence_question(thing)])
                for thing in ",".join(lists).split(",")
            ]
            odds.append((yield from together(checks)))
        return _Answers(*np.hsplit(np.array(odds), 2))

    plain = yield from probe("")
    endings: tuple[str, ...] = ("",)
    answers, lean = plain, 0.0
    if plain.mistakes > 1:
        # With the instruction, a lean depends far less on how the question is worded.
        endings, answers = (_INSTRUCTION,), (yield from probe(_INSTRUCTION))
        lean = answers.middle - _MARGIN * answers.gap  # most photos show their things less plainly than these
        if answers.middle < -_MARGIN * abs(answers.gap):  # it now leans to no, so the two leans cancel
            endings, answers = ("", _INSTRUCTION), _Answers(*np.mean([plain, answers], axis=0))
            lean = answers.middle
    if not answers.distance >= _APART:
        return Lean()
    claims = yield from probe("", as_claims=True)
    of_claims = np.sign(claims.middle) * max(abs(claims.middle) - _MARGIN / 2 * claims.gap, 0)
    leans = plain.mistakes > 1 or claims.mistakes > 1
    return Lean(endings, lean, float(of_claims) if leans else 0.0, can_judge=True, gap=answers.gap)
