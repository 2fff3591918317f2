"""XMP sidecars for photo managers. A caption and keywords are merged into whatever a sidecar holds."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from vlmbatch.errors import UsageError
from vlmbatch.inputs.names import RAW, extension
from vlmbatch.results.terminal import counted
from vlmbatch.review.export.job import ExportedColumn, ExportJob
from vlmbatch.review.export.log import ExportLog
from vlmbatch.review.export.sidecar import SidecarNames, exporting
from vlmbatch.review.export.xmp.embedded import Embedded, read_embedded
from vlmbatch.review.export.xmp.packet import CAPTION_FIELDS, Keyword, Packet, keyword_of, xml_text
from vlmbatch.review.rows import ReviewRow, texts_of
from vlmbatch.review.writing import locked
from vlmbatch.rows import Record


@dataclass(slots=True)
class _Description:
    """What all the rows about one file say."""

    row: ReviewRow
    captions: dict[str, None] = field(default_factory=dict)
    keywords: dict[Keyword, None] = field(default_factory=dict)


def write(job: ExportJob) -> str:
    descriptions = _describe_files(job)
    # Lightroom, which is what short names are for, reads the sidecar of a RAW file and not of a JPEG.
    is_short = job.options.xmp_name == "short"
    names = SidecarNames(job, ".xmp", goes_first=(lambda path: extension(path) in RAW) if is_short else None)
    with ExportLog(job) as log:
        for description in descriptions:
            if not (target := names.beside(row := description.row)):
                continue
            if description.captions or description.keywords or log.entry(target):
                with exporting(job, row, target):
                    _update(job, log, description, target)
            else:
                job.skip("the file has no caption or keyword to write", row.name)
    return f"{counted(job.exported, 'XMP sidecar')} beside the originals"


def _describe_files(job: ExportJob) -> list[_Description]:
    caption, keywords = _choose_columns(job)
    steps = [step for step, _ in ([caption] if caption else []) + keywords]
    files: dict[object, _Description] = {}
    for row in job.rows(steps):
        views = [step.view(row) for step in steps]
        # A row that `when` now leaves out loses the keywords that it was given before.
        if not (all(view.is_skipped for view in views) or job.has_succeeded(*views)):
            continue
        text, view = "", views[0]
        if caption and view["error"] is None and not view.is_skipped and (caption.read(view) or not keywords):
            text = job.text_of(view, caption)
        words = [word for step, read in keywords for word in texts_of(read(step.view(row)))]
        small = row.with_columns({"id": row["id"], "source": row.get("source")})
        description = files.setdefault(row.path or len(files), _Description(small))
        description.captions.update({xml_text(text): None} if text else {})
        description.keywords.update((keyword, None) for keyword in map(keyword_of, words) if keyword)
    return list(files.values())


def _choose_columns(job: ExportJob) -> tuple[ExportedColumn | None, list[ExportedColumn]]:
    """Returns where the caption and the keywords come from."""
    results, options = job.results, job.options
    caption, keywords = options.column, list(job.columns)
    for step in results.steps:
        is_tags = step.main == "caption" and step.settings.get("style") == "tags"
        is_chosen = not job.columns or any(results.find_column(name) == step.column for name in job.columns)
        if step.column == options.column or not is_chosen:
            continue
        if (
            is_tags
            or step.kind.form == "boxes"
            or step.item.form in ("label", "labels")
            or step.main == "query"
        ):
            keywords += [] if job.columns else [step.column]
        elif step.main == "caption" and caption is None:
            caption = step.column
    if options.template is not None:
        return job.select(), [_keyword_column(job, name) for name in keywords]
    keywords = [name for name in keywords if results.find_column(name) != caption or caption is None]
    if not (caption or keywords):
        raise UsageError(
            f"{results.path} has no captions or labels; name the caption with --column, "
            "or the keywords with --columns."
        )
    chosen = ExportedColumn(*results.select(caption, ())) if caption else None
    return chosen, [_keyword_column(job, name) for name in keywords]


def _keyword_column(job: ExportJob, name: str) -> ExportedColumn:
    step, read = job.results.select(name, ())
    if step.settings.get("style") != "tags":
        return ExportedColumn(step, read)
    return ExportedColumn(step, lambda view: str(read(view) or "").rstrip(". ").split(","))


class _Merge:
    """A sidecar with the results in it. What differs from the log's record of them is the user's work."""

    def __init__(
        self,
        job: ExportJob,
        description: _Description,
        photo: Embedded,
        present: bytes | None,
        logged: Record,
    ) -> None:
        self._job, self._description, self._photo = job, description, photo
        self.kept: list[str] = []  # why some results are not in it
        path = description.row.path or ""
        self._packet = packet = _starting_point(path) if present is None else Packet(present)
        self.logged = _settled(logged, packet) if present is not None else {}
        before = packet.to_bytes()
        # Earlier releases wrote no more than that, which hid the rest of what the photo holds.
        self._is_bare = bool(self.logged) and packet.has_only_caption_and_keywords()
        if present is None or self._is_bare:
            packet.inherit(photo.packet, extension(path) in RAW)
        if present is None:
            before = packet.to_bytes()
        self.entry = {"caption": self._merge_caption(), "keywords": self._merge_keywords()}
        self.content = content if (content := packet.to_bytes()) != before else None

    def _merge_caption(self) -> str | None:
        """Returns the caption that is now the export's."""
        packet, caption = self._packet, " ".join(self._description.captions)
        ours = {caption, self.logged.get("caption")} - {"", None}
        shown = packet.captions(self._photo.camera)
        shown += [self._photo.caption] if not shown or self._is_bare else []
        own = next((text for text in shown if text and text not in ours), None)
        if caption and (own is None or self._job.options.overwrite):
            for name in CAPTION_FIELDS:
                packet.set_text(name, caption)
            return caption
        if caption and own:
            self.kept.append("the photo has a caption of its own")
            for name in CAPTION_FIELDS:  # or a program that reads another field would go on showing ours
                if packet.text(name) in ours:
                    packet.set_text(name, own)
        return next((text for text in shown if text in ours), self.logged.get("caption"))

    def _merge_keywords(self) -> list[list[str]]:
        """Returns the keywords that are now the export's. One that the user had given already is not."""
        existing, given = self._packet.keywords(), self._description.keywords
        exported = [tuple(keyword) for keyword in self.logged.get("keywords", ())]
        outdated = [keyword for keyword in exported if keyword not in given]
        # A search says nothing about the words of an earlier one that wrote to the same file.
        removed = [] if self._job.results.group_column == "query" else outdated
        deleted = [] if self._job.options.overwrite else [each for each in exported if each not in existing]
        added = [keyword for keyword in given if keyword not in deleted]
        users = [each for each in existing or self._photo.packet.keywords() if each not in exported]
        staying = [keyword for keyword in outdated if keyword in existing and keyword not in removed]
        if added or removed:
            self._packet.change_keywords(staying + added, removed, users)
        if set(deleted) & set(given):
            self.kept.append("a keyword was deleted by hand")
        return [list(each) for each in (*staying, *given) if each not in users]


def _settled(logged: Record, packet: Packet) -> Record:
    """Finds how much of a killed export's change is in a sidecar that may have been saved again since."""
    if (pending := logged.get("pending")) is None:
        return logged
    before, after = ([tuple(each) for each in one.get("keywords", ())] for one in (logged, pending))
    holds = {*packet.keywords(), *(set(before) & set(after))}
    has_caption = pending["caption"] in map(packet.text, CAPTION_FIELDS)
    return {
        "caption": (pending if has_caption else logged).get("caption"),
        "keywords": [list(each) for each in dict.fromkeys(before + after) if each in holds],
    }


def _update(job: ExportJob, log: ExportLog, description: _Description, target: Path) -> None:
    photo, present = read_embedded(description.row.path or ""), _content(target)
    merge = _Merge(job, description, photo, present, log.entry(target))
    if merge.content is not None:
        with locked(Path(os.path.realpath(target))):
            if (latest := _content(target)) != present:  # an export of other results came first
                merge = _Merge(job, description, photo, latest, log.entry(target))
            if merge.content is not None:
                if "pending" in log.entry(target):  # or the next change would take its place in the log
                    log.record(target, **merge.logged)
                log.replace(target, merge.content, **merge.entry)
    if merge.content is None and target.exists():
        job.unchanged += 1
        log.record(target, **merge.entry)
    for reason in merge.kept:
        job.keep(description.row["id"], reason)


def _content(sidecar: Path) -> bytes | None:
    """Returns None for a sidecar that is not there, or is empty."""
    content = sidecar.read_bytes() if sidecar.exists() else b""
    return content if content.strip() else None


def _starting_point(path: str) -> Packet:
    """A new `IMG.jpg.xmp` would hide an `IMG.xmp`, so it starts as a copy of that, if it is not a twin's."""
    packet = Packet(_content(Path(os.path.splitext(path)[0] + ".xmp")) or b"")
    return (
        packet
        if packet.text("photoshop:SidecarForExtension").lower() in ("", extension(path))
        else Packet(b"")
    )
