"""The columns of a run, which grow as its models are loaded and when a pipe brings its first video."""

import pyarrow as pa

from vlmbatch.options import ModelOptions
from vlmbatch.results.schema import VIDEO_FIELDS
from vlmbatch.results.steps import CORRECTION_FIELDS, PLACE
from vlmbatch.rows import Part
from vlmbatch.run.executors import Resolved
from vlmbatch.run.plan import Plan
from vlmbatch.store.store import Store


class RunColumns:
    """`fields` are the published ones, in a new list whenever they change. It also tells `store`."""

    def __init__(self, plan: Plan, store: Store | None) -> None:
        self._plan, self._store, self._own = plan, store, dict[str, list[pa.Field]]()
        self.resolved: dict[str, Resolved] = {}
        self._has_video, self._has_pages = False, plan.job.input.pages
        for step in plan.job.steps:
            if not (store and store.settings.steps[step.name].is_resolved):
                self._declare(step.name, step.task.fields(None))
        self._declare_place()

    def update(self, resolved: dict[str, Resolved], parts: list[Part], has_video: bool = False) -> None:
        if not self._has_video and (has_video or any("frame_times" in part.place for part in parts)):
            self._has_video = True
            self._declare_place()
        if resolved is not self.resolved:
            for name in resolved.keys() - self.resolved.keys():
                self._declare(name, resolved[name].fields, resolved[name].model)
            self.resolved = resolved

    def expect_pages(self) -> None:
        """The rows of a result bring their pages with them."""
        if not self._has_pages:
            self._has_pages = True
            self._declare_place()

    def _declare_place(self) -> None:
        pages = [pa.field("page", pa.int64())] if self._has_pages else []
        self._declare(
            PLACE, [*pages, *(VIDEO_FIELDS if self._has_video or self._plan.job.media.segment else ())]
        )

    def _declare(self, step: str, fields: list[pa.Field], model: ModelOptions | None = None) -> None:
        self._own[step], own, corrected = fields, self._own, []
        if store := self._store:
            with store.lock:
                known = store.settings.steps.get(step)
                store.declare(
                    step, fields, known.resolved(model) if known and model and not known.is_resolved else None
                )
                own, corrected = (
                    store.notes.own_fields(),
                    CORRECTION_FIELDS if store.corrections_at_start else [],
                )
        self.fields = [*self._plan.columns.fields(own), *corrected]
