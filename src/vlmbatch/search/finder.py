"""`search`, as both fronts use it."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from vlmbatch.errors import UsageError, VlmbatchError, option_name
from vlmbatch.inputs.names import extension, is_url, kind_of
from vlmbatch.inputs.redaction import without_secrets
from vlmbatch.models.encoders import DualEncoder
from vlmbatch.options import ModelOptions
from vlmbatch.options.search import SearchOptions
from vlmbatch.rows import Media, Record, Row
from vlmbatch.run.job import Job, Step
from vlmbatch.run.plan import Plan
from vlmbatch.run.session import Session, Sessions, run_rows
from vlmbatch.search.fit import HitTest
from vlmbatch.search.given import GivenResult
from vlmbatch.search.neighbours import Accepts, best_matches
from vlmbatch.search.output import hits_table
from vlmbatch.search.vectors import Vectors, given_vectors, kept_vectors

log = logging.getLogger("vlmbatch")


@dataclass(frozen=True)
class Finder:
    """`job` is the `embed` job of the collection, and `embed` runs it with an output."""

    job: Job
    sessions: Sessions
    embed: Callable[[Job], object]

    def search(
        self, options: SearchOptions, examples: list[Row], results: list[GivenResult | None]
    ) -> pa.Table:
        """`examples` are the rows of `options.like`. `results` has None for each input that is none."""
        texts = [Row(text, cells={"text": text}) for text in options.queries]
        if not texts and not examples:
            raise UsageError(
                f"Say what to search for: give some words, or an image as {option_name('like')}."
            )
        given = given_vectors(results)
        session = self.sessions.get(model := self._model(given, bool(examples)))
        if texts and not isinstance(session.prompter, DualEncoder):
            advice = "search the media itself" if given else f"leave out {option_name('model')}"
            raise UsageError(
                f"Words need a dual encoder such as SigLIP, and {session.options.model} is none; {advice}."
            )
        rows = [*texts, *examples]
        names = [*options.queries, *(without_secrets(row.id) for row in examples)]
        queries = np.array(list(map(_query_vector, names, self._embedded(rows, model))), np.float32)
        accepts = _acceptance(session, options, queries)
        with self._vectors(given, session) as vectors:
            hits = best_matches(vectors.batches(), queries, options.top_k, accepts)
        records = []
        for name, table in zip(names, hits, strict=True):
            records += [hit | {"query": name} for hit in table.to_pylist()]
            if not len(table) and table.column_names:
                least = options.min_score
                found = f"Nothing scores {least:g} for" if least else "Nothing fits"
                log.info(f"{found} {name!r}; a {option_name('min_score')} of 0 gives the nearest rows.")
        return hits_table(records, vectors.places)

    def _model(self, given: Vectors | None, has_examples: bool) -> ModelOptions:
        asked = replace(self.job.model, purpose="dual_encoder")
        if given is None:
            return asked
        path, recorded = given.results.path, given.results.settings
        why = f"on {path}, whose vectors are already made"
        self.job.input.refuse_unused(*(one.name for one in self.job.input.declared()), why=why)
        self.job.media.refuse_unused("segment", *(() if has_examples else ("frames", "fps")), why=why)
        if recorded is None:
            if asked.model is None:
                advice = f"name it with {option_name('model')} if it was another"
                log.warning(f"{path} does not say which model made it, so the default is assumed; {advice}.")
            return asked
        recorded = recorded.get("steps", {}).get("embedding", recorded)
        for name in asked.given(*asked.settings()):
            if (made := recorded.get(name)) != asked.settings()[name] and name != "detail":
                raise UsageError(f"{path} was made with the {name} {made}, so a query must be too.")
        if recorded.get("pool", "vision") != "vision":
            raise UsageError(f"{path} holds a language model's states, which no query compares with.")
        return asked.pinned(recorded)

    def _embedded(self, rows: list[Row], model: ModelOptions) -> Iterator[Record]:
        # An example is one query, even if it is a video or has pages.
        job = Job((Step(self.job.steps[0].task, model),), replace(self.job.media, segment=None), model=model)
        return (one.records[0] for one in run_rows(self.sessions.pipeline(Plan(job)), rows))

    def _vectors(self, given: Vectors | None, session: Session) -> AbstractContextManager[Vectors]:
        if given:
            return nullcontext(given)
        model = self.job.model.pinned(session.options.settings())
        return kept_vectors(
            replace(self.job, steps=(Step(self.job.steps[0].task, model),), model=model), self.embed
        )


def _query_vector(name: str, record: Record) -> list[float]:
    if record["error"]:
        raise VlmbatchError(f"Cannot search for {name:.200}. {record['error']}")
    return list(record["embedding"])


def _acceptance(session: Session, options: SearchOptions, queries: np.ndarray) -> Accepts:
    least, model = options.min_score, session.prompter
    if least is None and isinstance(model, DualEncoder):
        fit = HitTest(model, queries[len(options.queries) :])
        session.result(fit.prepare(list(options.queries)), "The search")
        return lambda batch, _: fit.margins(batch.vectors, batch.is_mean) > 0
    if least is None:
        advice = f"cut them with {option_name('min_score')}, or use a dual encoder"
        log.warning(
            f"{session.options.model} cannot tell what fits, so these are the nearest rows; {advice}."
        )
    return lambda _, cosines: cosines >= (least or -1)


def example_rows(names: Iterable[str]) -> list[Row]:
    places = ((name, name if is_url(name) else os.path.abspath(os.path.expanduser(name))) for name in names)
    return [Row(name, place, (Media(kind_of(extension(name), "image"), place),)) for name, place in places]
