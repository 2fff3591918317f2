"""Finds the score above which labels are as precise as was asked, with 95% confidence."""

import bisect
import math
from typing import NamedTuple

import numpy as np

from vlmbatch.errors import option_name

RISK = 0.05


class Promise(NamedTuple):
    min_score: float  # infinite where nothing can be promised
    message: str


def rows_needed(precision: float, risk: float = RISK) -> int:
    """The fewest rows that show the precision, which they do only if all of them are right."""
    return math.ceil(math.log(risk) / math.log(precision))


def rows_to_learn_from(count: int, precision: float, has_words: bool) -> int:
    """Of `count` checked rows. Where words can do without examples, the check is served first."""
    spare = count - 3 * rows_needed(precision) // 2 if has_words else count
    return max(0 if has_words else 1, min(count // 3, spare))


def find_promise(
    scores: np.ndarray, is_right: np.ndarray, precision: float, learnt: int, has_words: bool
) -> Promise:
    """Tests ever more of the best-scored rows with an exact binomial test, until one test fails.

    Stopping at the first failure keeps the risk of all the tests at that of one. But a single early mistake
    would then end the search, so with many rows it starts at several places, which share the risk.
    """
    order = np.argsort(-scores, kind="stable")
    scores, mistakes, count = scores[order], np.cumsum(~is_right[order]), len(scores)
    starts = max(1, int(math.log2(max(1, count / rows_needed(precision)))))
    risk, kept = RISK / starts, 0
    # A threshold cannot separate equal scores.
    sizes = np.flatnonzero(np.diff(scores, append=-np.inf)) + 1
    passes = _chance_of_so_few(mistakes[sizes - 1], sizes, precision) <= risk
    for start in range(starts):
        is_tested = sizes >= rows_needed(precision, risk) * 2**start
        kept = int(sizes[is_tested][np.logical_and.accumulate(passes[is_tested])].max(initial=kept))
    if not kept:
        advice = _advice(mistakes, precision, learnt, has_words)
        return Promise(
            math.inf, f"Cannot promise {_percent(precision)} precision, so no row is labelled. {advice}"
        )
    return Promise(
        float(scores[kept - 1]),
        f"Rows with a score of at least {scores[kept - 1]:.6g} get a label; the rest are left for review. "
        f"With 95% confidence, at least {_percent(precision)} of those labels are right, assuming that the "
        f"checked rows are a random sample of the inputs. Of {count} checked rows that were not learnt from, "
        f"{kept} have such a score, and {kept - mistakes[kept - 1]} of those are right.",
    )


def _advice(mistakes: np.ndarray, precision: float, learnt: int, has_words: bool) -> str:
    """Estimates how many checked rows would do, if further ones are like these."""
    count, given, right = len(mistakes), len(mistakes) + learnt, len(mistakes) - mistakes.max(initial=0)

    def more_rows(wrong: np.ndarray, sizes: np.ndarray) -> int | None:
        def is_enough(more: int) -> bool:
            growth = (given + more - rows_to_learn_from(given + more, precision, has_words)) / sizes[-1]
            return bool((_chance_of_so_few(wrong * growth, sizes * growth, precision) <= RISK).any())

        most = 20 * max(given, rows_needed(precision)) - given
        more = bisect.bisect_left(range(most), True, lo=1, key=is_enough)
        return more if more < most else None

    found = f"On the checked rows that were not learnt from, {right} of {count} labels were right."
    if_all_right = more_rows(np.zeros(1), np.ones(1)) or 0
    # The first few rows are right by luck too often to say anything about more of them.
    more = more_rows(mistakes[count // 4 :], np.arange(1, count + 1)[count // 4 :]) if count else if_all_right
    if more:
        return f"{found} It needs at least {more} more checked rows, picked at random."
    more = max(given, if_all_right)
    return (
        f"{found} Lower {option_name('precision')}, or give at least {more} more checked rows to learn from."
    )


def _chance_of_so_few(mistakes: np.ndarray, size: np.ndarray, precision: float) -> np.ndarray:
    """The binomial distribution's, for labels that are only just as precise as was asked."""
    from scipy.special import betainc

    return np.where(mistakes < size, betainc(size - mistakes, mistakes + 1, precision), 1)


def _percent(share: float) -> str:
    return f"{100 * share:.6g}%"
