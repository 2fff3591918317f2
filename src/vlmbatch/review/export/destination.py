"""Where an export writes. A log of what it wrote lets the next one tell its own files from hand work."""

import contextlib
import filecmp
import hashlib
import itertools
import json
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Self

from vlmbatch.errors import UsageError
from vlmbatch.files import draft_path, replacing
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.export.names import folded
from vlmbatch.review.rows import ReviewRow
from vlmbatch.rows import Record

log = logging.getLogger("vlmbatch")
_LOG = ".vlmbatch-export"
_FOLDER, _ORIGINAL = "folder", "original"  # in place of a digest; an original was in the folder already


class ExportLog(contextlib.AbstractContextManager):
    """Writes files and logs them. By default the log is beside the results, not among the user's photos.

    The log has a line of JSON for each write, with the file's `path` and `digest`. The last line wins.
    """

    def __init__(self, job: ExportJob, root: Path | None = None) -> None:
        self._job = job
        self._root = root or Path()
        self._path = root / _LOG if root else job.results.path.with_name(f".{job.results.path.name}.exports")
        self._is_relative = root is not None
        self._file: IO[str] | None = None
        self._is_writable = True
        lines = self._path.read_bytes().splitlines() if self._path.is_file() else []
        self._entries: dict[str, Record] = {}
        for entry in filter(None, map(_parse_entry, lines)):
            self._apply(entry)
        self._has_many_old_lines = len(lines) > 2 * len(self._entries) + 100

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()
        if self._file and self._has_many_old_lines:
            with replacing(self._path) as file:
                file.writelines(json.dumps(entry).encode() + b"\n" for entry in self._entries.values())

    def entry(self, path: str | Path) -> Record:
        return self._entries.get(self._key(path), {})

    def record(self, path: str | Path, **facts: object) -> None:
        entry = {"path": self._key(path)} | facts
        if entry == self.entry(path) or not self._is_writable:
            return
        self._apply(entry)
        try:
            if self._file is None:
                self._file = open(self._path, "a", buffering=1)  # noqa: SIM115
                self._file.write("\n")  # the last export may have been killed within a line
            self._file.write(json.dumps(entry) + "\n")
        except OSError as error:
            self._is_writable, self._file = False, None
            log.warning(f"Cannot write {self._path} ({error.strerror}); the next export will update nothing.")

    def write(self, path: str | Path, content: bytes, **facts: object) -> None:
        """Writes a small file, unless that would replace hand work."""
        if self._may_write(path, hashlib.sha256(content).hexdigest(), facts):
            with self._replacing(path, facts) as draft:
                draft.write_bytes(content)

    @contextlib.contextmanager
    def create(self, path: str | Path) -> Iterator[IO[bytes]]:
        """Opens a large file, which then takes the place of `path` unless that would replace hand work."""
        draft = draft_path(self._root / path)
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)
        try:
            with open(draft, "x+b") as file:
                yield file
            digest = _digest(draft)
            is_useless = self._job.ids and not self._job.exported
            if not is_useless and self._may_write(path, digest, {}):
                os.replace(draft, self._root / path)
                self._written(path, digest, {})
        finally:
            draft.unlink(missing_ok=True)

    def check(self, path: str | Path) -> None:
        """Refuses a file that the export needs to write, if it is not the export's own."""
        full = Path(os.path.normpath(self._root / path))
        if full.is_dir():
            raise UsageError(f"{full} is a folder, where a file is to be written.")
        if full.exists() and full.samefile(self._job.results.path):
            raise UsageError(f"{full} holds the results themselves; name another output with -o.")
        if os.path.lexists(full) and not (self._job.options.overwrite or self.entry(path) or _is_blank(full)):
            raise UsageError(f"{full} exists; add --overwrite to replace it.")

    def _apply(self, entry: Record) -> None:
        if entry.get("removed"):
            self._entries.pop(entry["path"], None)
        else:
            self._entries[entry["path"]] = entry

    def _may_write(self, path: str | Path, digest: str, facts: Record) -> bool:
        full = self._root / path
        if not os.path.lexists(full):
            return True
        present, logged = _digest(full), self.entry(path).get("digest")
        if present == digest:
            self._job.unchanged += 1
            self.record(path, digest=digest, **facts)
        elif self._job.options.overwrite or present == logged or _is_blank(full, facts.get("may_be_empty")):
            return True
        elif logged:
            self._job.keep(full.name)
        else:
            self._job.keep(full.name, "the file exists")
        return False

    @contextlib.contextmanager
    def _replacing(self, path: str | Path, facts: Record) -> Iterator[Path]:
        """A rename never writes through a link, and leaves no half-written file to pass for hand work."""
        draft = (self._root / path).with_name(f".vlmbatch-{os.getpid()}.tmp")
        try:
            yield draft
            digest = _digest(draft)
            os.replace(draft, self._root / path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        self._written(path, digest, facts)

    def _written(self, path: str | Path, digest: str, facts: Record) -> None:
        self._job.written += 1
        self.record(path, digest=digest, **facts)

    def _key(self, path: str | Path) -> str:
        if self._is_relative:
            return str(path)
        return os.path.relpath(path, self._path.parent)  # so that photos and results can move together


class ExportFolder(ExportLog):
    """A folder of images. Nothing lands outside it, and a row keeps the name that it was first given."""

    def __init__(self, job: ExportJob, root: Path, *fixed_names: str) -> None:
        if os.path.lexists(root) and not root.is_dir():
            raise UsageError(f"{root} is a file, and this format needs a folder.")
        super().__init__(job, root)
        self._origin = f"{job.format} of {job.results.path.name}"
        self._claimed = {folded(name) for name in fixed_names}
        self._stems: set[str] = set()
        self._numbers: dict[str, Iterator[int]] = {}
        self._folders = {"": ""}  # from the path asked for to the one that was free
        self._in_use: set[str | None] = set(fixed_names)
        self._sources = self._check_sources() if self._entries else set()
        for name in fixed_names:
            self.check(name)
        if job.options.overwrite:
            for path in sorted(self._entries, reverse=True):  # a folder comes after what it holds
                self._remove(path)
        images = (path for path, entry in self._entries.items() if "key" in entry)
        self._was_emptied = not any(os.path.lexists(root / path) for path in images)  # to start again
        self._earlier: dict[str, list[Record]] = defaultdict(list)
        for entry in self._entries.values():
            if "key" in entry:
                self._earlier[entry["key"]].append(entry)
                self._stems.add(folded(os.path.splitext(entry["path"])[0]))
        self._labels = {entry["label"]: path for path, entry in self._entries.items() if entry.get("label")}
        self._claimed.update(map(folded, self._labels.values()))
        root.mkdir(parents=True, exist_ok=True)

    def __exit__(self, *error: object) -> None:
        if error[0] is None and self._job.exported:
            self._remove_outdated()
        super().__exit__()

    def subfolder(self, wanted: str, label: str | None = None) -> str:
        """Makes a folder. Different labels get different folders, whatever their names have in common."""
        key = wanted if label is None else f"\0{label}"
        if key not in self._folders:
            parent, _, name = wanted.rpartition("/")
            earlier = [self._labels[label]] if label in self._labels else []
            for path in itertools.chain(earlier, self._variants(os.path.join(self.subfolder(parent), name))):
                full = self._root / path
                is_free = not full.is_symlink() and (full.is_dir() or not full.exists())
                if (
                    is_free
                    and self._is_inside(path)
                    and (path in earlier or folded(path) not in self._claimed)
                ):
                    break
            if not full.exists():
                full.mkdir()
                self.record(path, digest=_FOLDER, label=label)
            self._claimed.add(folded(path))
            self._folders[key] = path
        return self._folders[key]

    def place(
        self,
        row: ReviewRow,
        stem: str,
        ending: str,
        content: str | bytes,
        key: str,
        companion: Callable[[str], str] | None = None,
    ) -> str | None:
        """Puts a file, given by its path or its bytes, at `stem + ending` or a free name like it.

        `key` tells a row's files apart. `companion` names the text file that goes with an image.
        Returns the path that the file got, or None if the user has taken it out of the export.
        """
        key = f"{row['id']}\0{key}"
        self._job.exported += 1
        earlier = self._take_earlier(key, row.get("source"))
        if earlier and not (self._was_emptied or os.path.lexists(self._root / earlier["path"])):
            self._in_use.update((earlier["path"], earlier["companion"]))
            self._job.note("Left out", "it was moved or deleted by hand (--overwrite restores it)", row["id"])
            return None
        if earlier and (self._has_hand_work(earlier) or _is_like(earlier["path"], stem + ending)):
            path = earlier["path"]
        else:
            path = self._claim(stem, ending, content, companion)
        facts = {"key": key, "id": str(row["id"]), "source": row.get("source"), "origin": self._origin}
        facts["companion"] = companion and companion(path)
        self._in_use.update((path, facts["companion"]))
        if isinstance(content, bytes):
            self.write(path, content, **facts)
        else:
            self._link(content, path, facts)
        return path

    def _take_earlier(self, key: str, source: str | None) -> Record | None:
        """Two rows may share an id. If the source differs, it must be that the file has moved."""
        entries = self._earlier.get(key, [])
        same = (entry for entry in entries if entry["source"] == source)
        moved = (entry for entry in entries if entry["source"] not in self._sources)
        if entry := next(itertools.chain(same, moved), None):
            entries.remove(entry)
        return entry if entry and self._is_inside(entry["path"]) else None

    def _claim(
        self, stem: str, ending: str, content: str | bytes, companion: Callable[[str], str] | None
    ) -> str:
        """Finds a free path. No two files share a stem, since trainers pair files by it."""
        for name in self._variants(stem):
            path = name + ending
            if folded(name) in self._stems or folded(path) in self._claimed:
                continue
            is_there = _holds(self._root / path, content, may_be_copy=bool(self.entry(path)))
            if companion and os.path.lexists(self._root / companion(path)):
                if is_there and self.entry(companion(path)):
                    break
            elif is_there or not os.path.lexists(self._root / path):
                break
        self._stems.add(folded(name))
        self._claimed.add(folded(path))
        return path

    def _link(self, original: str, path: str, facts: Record) -> None:
        full, entry = self._root / path, self.entry(path)
        if (not entry or entry.get("digest") == _ORIGINAL) and full.exists() and full.samefile(original):
            self.record(path, digest=_ORIGINAL, **facts)
            return
        is_copy = self._job.options.copy or (full.is_file() and not full.is_symlink())
        digest = _digest(Path(os.path.realpath(original))) if is_copy else f"link {os.path.abspath(original)}"
        if self._may_write(path, digest, facts):
            with self._replacing(path, facts) as draft:
                if not is_copy:
                    with contextlib.suppress(OSError):  # exFAT and some network drives have no links
                        draft.symlink_to(os.path.abspath(original))
                if not draft.is_symlink():
                    shutil.copyfile(original, draft)

    def _variants(self, path: str) -> Iterator[str]:
        yield path
        for number in self._numbers.setdefault(folded(path), itertools.count(2)):
            yield f"{path}-{number}"

    def _has_hand_work(self, entry: Record) -> bool:
        """Tells whether an image or its companion differs from what the export wrote."""
        paths = [path for path in (entry["path"], entry["companion"]) if path]
        logged = ((self._root / path, self.entry(path).get("digest")) for path in paths)
        return any(
            digest != _ORIGINAL and os.path.lexists(full) and _digest(full) != digest
            for full, digest in logged
        )

    def _remove_outdated(self) -> None:
        """Removes a row's files that it no longer gives, as when its label was corrected."""
        job = self._job
        for path, entry in list(self._entries.items()):
            is_ours = entry.get("origin") == self._origin and entry["id"] in job.ids
            if not is_ours or path in self._in_use or entry["id"] in job.failed_ids:
                continue
            if self._has_hand_work(entry):
                job.keep(path)
            elif os.path.lexists(self._root / path):
                for each in filter(None, (path, entry["companion"], os.path.dirname(path))):
                    if each not in self._folders.values():
                        self._remove(each)
                job.note("Removed", "the results no longer give the file", path)

    def _remove(self, path: str) -> None:
        full, entry = self._root / path, self._entries.get(path)
        if entry is None or not self._is_inside(path):
            return
        if full.is_dir() and not full.is_symlink():
            if any(full.iterdir()):
                return
            full.rmdir()
        elif entry.get("digest") not in (_ORIGINAL, _FOLDER):
            full.unlink(missing_ok=True)
        self.record(path, removed=True)

    def _is_inside(self, path: str) -> bool:
        located = _resolve_parent(self._root / path)
        return Path(os.path.realpath(self._root)) in located.parents and located.name != ".."

    def _check_sources(self) -> set[str]:
        """Returns the rows' sources. None may be a file that this export could replace or remove."""
        ours = (path for path, entry in self._entries.items() if entry.get("digest") != _ORIGINAL)
        written = {_resolve_parent(self._root / path) for path in ours}
        sources = set()
        for row in self._job.results.rows(["source"]):
            sources.add(row.get("source", ""))
            if row.path and {_resolve_parent(Path(row.path)), Path(os.path.realpath(row.path))} & written:
                raise UsageError(
                    f"The results are about files of the earlier export in {self._root}; name another -o."
                )
        return sources


def _parse_entry(line: bytes) -> Record | None:
    if not line.startswith(b'{"path"'):  # version 0.1 logged bare paths
        return {"path": os.fsdecode(line)} if line else None
    try:
        return json.loads(line)
    except ValueError:
        return None


def _digest(path: Path) -> str:
    if path.is_symlink():
        return f"link {os.readlink(path)}"
    if not path.is_file():
        return _FOLDER
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _holds(path: Path, content: str | bytes, may_be_copy: bool) -> bool:
    """Tells whether the file has the given bytes, or is the given original."""
    if not path.is_file():
        return False
    if isinstance(content, bytes):
        return may_be_copy and path.read_bytes() == content
    return path.samefile(content) or (may_be_copy and filecmp.cmp(path, content, shallow=False))


def _is_like(path: str, wanted: str) -> bool:
    return os.path.dirname(path) == os.path.dirname(wanted) and Path(path).suffix == Path(wanted).suffix


def _is_blank(path: Path, may_be_empty: object = False) -> bool:
    """An empty caption is a placeholder. An empty YOLO label file says that the image shows nothing."""
    if may_be_empty or path.is_symlink() or not path.is_file() or path.stat().st_size > 64:
        return False
    return not path.read_bytes().strip(b" \t\r\n\0\xef\xbb\xbf\xff\xfe")


def _resolve_parent(path: Path) -> Path:
    """Resolves a path's folders, but not the entry itself, which may be a link."""
    return Path(os.path.realpath(path.parent), path.name)
