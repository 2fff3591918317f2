"""SubRip subtitles: a file for each video, with a cue for each run of segments that have the same text."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from vlmbatch.errors import UsageError
from vlmbatch.inputs.names import valid_text
from vlmbatch.results.terminal import counted
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.export.log import ExportLog
from vlmbatch.review.export.names import folded, stem_of
from vlmbatch.review.export.sidecar import SidecarNames, exporting
from vlmbatch.review.rows import ReviewRow

# SubRip has no escapes, so an invisible word joiner breaks up what a player would take for markup.
_MARKUP = re.compile(r"<(?=[/\w])|\\(?=[Nnh])|--(?=>)")
_BRACES = str.maketrans("{}", "｛｝")  # players hide whatever is between plain ones


@dataclass(order=True, slots=True)
class _Subtitle:
    start: int  # in milliseconds
    end: int
    text: str


def write(job: ExportJob) -> str:
    results, output = job.results, job.options.output
    if "end" not in results.schema.names:
        raise UsageError(f"{results.path} has no times; subtitles need the results of a run on videos.")
    selection = job.select("text", "answers", "labels", "label", "boxes", "group")
    videos: dict[tuple[str, str | None], ReviewRow] = {}
    subtitles = defaultdict(list)
    for row in job.succeeded(selection.step):
        if row["end"] is None:
            job.skip("the row is not about a video", row.name)
        elif text := job.text_of(row, selection):
            key = row["id"], row.get("source")
            videos.setdefault(key, row)
            subtitles[key].append(
                _Subtitle(round(1000 * (row.get("start") or 0)), round(1000 * row["end"]), text)
            )
    is_one_file = output is not None and output.suffix.lower() == ".srt"
    if is_one_file and len(videos) > 1:
        raise UsageError(
            f"{results.path} is about {len(videos):,} videos; name a folder with -o, not {output}."
        )
    names = SidecarNames(job, ".srt", goes_first=lambda path: True)
    taken: set[str] = set()
    with ExportLog(job) as log:
        for key, row in videos.items():
            if output is None:
                target = names.beside(row, len(subtitles[key]))
            else:
                target = output if is_one_file else _free_name(output / stem_of(row["id"]), taken)
                target.parent.mkdir(parents=True, exist_ok=True)
            if target:
                with exporting(job, row, target):
                    log.write(target, _srt(_joined(subtitles[key])))
    return f"{counted(job.exported, 'subtitle file')} {f'in {output}' if output else 'beside the videos'}"


def _free_name(stem: Path, taken: set[str]) -> Path:
    name, number = os.fspath(stem), 1
    while folded(name) in taken:
        number += 1
        name = f"{stem}-{number}"
    taken.add(folded(name))
    return Path(f"{name}.srt")


def _joined(subtitles: list[_Subtitle]) -> list[_Subtitle]:
    joined: list[_Subtitle] = []
    latest: dict[str, _Subtitle] = {}  # by text, since the hits of several queries overlap
    for subtitle in sorted(subtitles):
        before = latest.get(subtitle.text)
        if before and subtitle.start <= before.end + 1:
            before.end = max(before.end, subtitle.end)
        else:
            joined.append(subtitle)
            latest[subtitle.text] = subtitle
    return joined


def _srt(subtitles: list[_Subtitle]) -> bytes:
    cues = []
    for number, subtitle in enumerate(subtitles, 1):
        text = _MARKUP.sub("\\g<0>\u2060", subtitle.text).translate(_BRACES)
        cues.append(f"{number}\n{_timestamp(subtitle.start)} --> {_timestamp(subtitle.end)}\n{text}\n\n")
    return valid_text("".join(cues)).encode()


def _timestamp(milliseconds: int) -> str:
    seconds, rest = divmod(milliseconds, 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02},{rest:03}"
