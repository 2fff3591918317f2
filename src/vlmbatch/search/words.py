"""Finds the rows of results whose text or caption holds some words. It needs no model and keeps no index."""

import logging
from collections.abc import Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vlmbatch import machine
from vlmbatch.errors import UsageError, option_name
from vlmbatch.options.search import SearchOptions
from vlmbatch.ordering import ordered_map
from vlmbatch.rows import Record
from vlmbatch.search.given import GivenResult, TextBatch
from vlmbatch.search.output import hits_table
from vlmbatch.search.patterns import OTHER_FORM, WordQuery

log = logging.getLogger("vlmbatch")

_APART = 0.95  # what several words keep of their score, unless they stand together in the query's order


def is_for_words(given: Sequence[GivenResult | None], options: SearchOptions, has_examples: bool) -> bool:
    """`given` has None for each input that is no result."""
    is_asked = options.by == "text"
    with_text = [one for one in given if one and one.text_columns(is_asked)]
    if is_asked and (has_examples or not with_text):
        cause = f"takes no {option_name('like')}" if has_examples else "needs a result of `ocr` or `caption`"
        raise UsageError(f"{option_name('by', 'text')} {cause}.")
    if options.by == "pictures" or not with_text or not options.queries:
        return False
    if has_examples or len(with_text) < len(given):
        other = f"with {option_name('like')}" if has_examples else "with inputs that have none"
        raise UsageError(
            f"{with_text[0].file.path} has text, which cannot be searched {other}; "
            f"search them apart, or add {option_name('by', 'pictures')}."
        )
    return True


def search_words(given: Sequence[GivenResult], options: SearchOptions) -> pa.Table:
    """Of rows that score the same, the earlier comes first."""
    queries, least = list(map(WordQuery, options.queries)), options.min_score

    def best_of(batch: TextBatch) -> list[list[tuple[float, int]]]:
        found = []
        for query in queries:
            rows, scores = _scores(batch.texts, query, needs_all=least is None)
            best = np.argsort(-scores, kind="stable")[: options.top_k]
            found.append([(scores[at], rows[at]) for at in best if scores[at] >= (least or 0)])
        return found

    batches = chain.from_iterable(one.texts(one.text_columns(options.by == "text")) for one in given)
    hits: list[list[Record]] = [[] for _ in queries]
    for batch, found in ordered_map(lambda one: (one, best_of(one)), batches, min(machine.cores(), 4)):
        for kept, new in zip(hits, found, strict=True):
            bar = kept[-1]["score"] if len(kept) == options.top_k else -1
            better = (batch.place(int(at)) | {"score": float(score)} for score, at in new if score > bar)
            kept += [hit for hit in better if hit.get("id") is not None]
            kept[:] = _distinct(sorted(kept, key=lambda hit: -hit["score"]))[: options.top_k]
    for text in (text for text, kept in zip(options.queries, hits, strict=True) if not kept):
        advice = f"{option_name('by', 'pictures')} searches the pictures themselves"
        log.info(f"No text {f'scores {least:g} for' if least else 'holds'} {text!r}; {advice}.")
    records = [
        hit | {"query": text} for text, kept in zip(options.queries, hits, strict=True) for hit in kept
    ]
    return hits_table(records, [name for one in given for name in one.places])


def _scores(texts: pa.Array, query: WordQuery, needs_all: bool) -> tuple[np.ndarray, np.ndarray]:
    """Gives some rows and their scores. With `needs_all`, they are those that hold each needed word."""
    rows = np.arange(len(texts))
    for word in (word for word in query.words if word.is_needed and needs_all):
        rows = _matching(texts, rows, word.any_tier)
    scores, weight = np.zeros(len(texts)), 0.0
    for word in query.words:
        left, own = rows, 1.0 if word.is_needed else 0.1
        for score, pattern in word.tiers:
            scores[found := _matching(texts, left, pattern)] += own * score
            left = np.setdiff1d(left, found, assume_unique=True)
        weight += own
    scores *= (_APART if query.phrase else 1) / weight
    if query.phrase:
        scores[_matching(texts, rows[scores[rows] > 0], query.phrase)] = 1
    if query.joined:
        found = _matching(texts, np.flatnonzero(scores < OTHER_FORM), query.joined)
        scores[found], rows = OTHER_FORM, np.union1d(rows, found)
    return rows, scores[rows].round(4)


def _matching(texts: pa.Array, rows: np.ndarray, pattern: str) -> np.ndarray:
    if not len(rows):
        return rows
    some = texts if len(rows) == len(texts) else texts.take(rows)
    try:
        return rows[pc.match_substring_regex(some, pattern).to_numpy(zero_copy_only=False)]
    except pa.ArrowInvalid as error:
        raise UsageError("The query has a word that is too long to search for.") from error


def _distinct(hits: list[Record]) -> list[Record]:
    """A picture that several results have is one hit."""
    first: dict[object, Record] = {}
    for hit in hits:
        first.setdefault(tuple(map(hit.get, ("id", "source", "page", "start"))), hit)
    return list(first.values())
