"""Writes an export's files. A log of what it wrote lets the next export tell them from hand work."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

from vlmbatch.errors import UsageError
from vlmbatch.files import replacing, sync
from vlmbatch.inputs.names import stamp_of
from vlmbatch.inputs.redaction import without_secrets
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.writing import is_disk_full, locked, scratch_path
from vlmbatch.rows import Record

log = logging.getLogger("vlmbatch")
LOG_NAME = ".vlmbatch-export"
FOLDER = "folder"  # in place of a digest


class ExportLog(contextlib.AbstractContextManager):
    """Writes files and logs them. By default the log is beside the results, not among the user's photos.

    The log has lines of JSON with a file's `path` and `digest`, and the last line about a file wins.
    Each change is logged as `pending` before it is made, so that a kill cannot leave one unlogged.
    Exports that share a log take turns.
    """

    def __init__(self, job: ExportJob, root: Path | None = None) -> None:
        self._job = job
        self._root = root or Path()
        results = job.results.path
        self._path = root / LOG_NAME if root else results.with_name(f".{results.name}.exports")
        self._is_relative = root is not None
        self._stack = contextlib.ExitStack()
        self._file: IO[bytes] | None = None
        self._is_writable = True
        self._needs_rewriting = False
        self._line_count = 0
        self._entries: dict[str, Record] = {}
        self._modes: dict[str, int] = {}  # of the files that were removed to be written again
        self._link_targets = functools.cache(_link_targets)

    def __enter__(self) -> Self:
        try:
            self._open()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        with self._stack:
            if error[0] is None:
                self._finish()

    def entry(self, path: str | Path) -> Record:
        return self._entries.get(self._key(path), {})

    def record(self, path: str | Path, /, **facts: object) -> None:
        entry = {"path": self._key(path)} | facts
        if entry == self.entry(path) or not self._is_writable:
            return
        self._apply(entry)
        try:
            if self._file is None:
                self._file = self._stack.enter_context(open(self._path, "ab", buffering=0))  # noqa: SIM115
                self._file.write(b"\n")  # the last export may have been killed within a line
            line = _line(entry)
            self._line_count += 1
            while line:  # a disk that fills takes part of it, and refuses the rest
                line = line[self._file.write(line) :]
        except OSError as error:
            if is_disk_full(error):
                raise OSError(error.errno, error.strerror, str(self._path)) from error
            self._is_writable = False
            log.warning(f"Cannot write {self._path} ({error.strerror}); the next export will update nothing.")

    def write(self, path: str | Path, content: bytes, **facts: object) -> None:
        """Writes a small file, unless that would replace hand work."""
        target, digest = self._target(path, facts), hashlib.sha256(content).hexdigest()
        if self._may_write(path, target, digest, facts):
            self._save(path, target, content, facts | {"digest": digest})

    def replace(self, path: str | Path, content: bytes, **facts: object) -> None:
        """Writes a file that has taken in the hand work of the one before. The caller holds its lock."""
        self._save(path, Path(os.path.realpath(self._root / path)), content, facts, is_merged=True)

    @contextlib.contextmanager
    def create(self, path: str | Path) -> Iterator[IO[bytes]]:
        """Opens a large file, which then takes the place of `path` unless that would replace hand work."""
        target = Path(os.path.realpath(self._root / path))
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._draft(target) as draft:
            with open(draft, "x+b") as file:
                self._keep_access(draft, path, target)
                yield file
            digest = digest_of(draft)
            is_useless = self._job.ids and not self._job.exported
            if not is_useless and self._may_write(path, target, digest, {}):
                self._commit(draft, path, target, {"digest": digest})

    def check(self, path: str | Path) -> None:
        """Refuses a file that the export needs to write, if it is not the export's own."""
        full = Path(os.path.normpath(self._root / path))
        if full.is_dir():
            raise UsageError(f"{full} is a folder, where a file is to be written.")
        if full.exists() and not full.is_file():
            raise UsageError(f"{full} is a device or a pipe, where a file is to be written.")
        if full.exists() and full.samefile(self._job.results.path):
            raise UsageError(f"{full} holds the results themselves; name another output with -o.")
        is_free = not full.exists() or _is_blank(Path(os.path.realpath(full)))
        if not (is_free or self._job.options.overwrite or self.entry(path)):
            raise UsageError(f"{full} exists; add --overwrite to replace it.")

    def _open(self) -> None:
        self._stack.enter_context(locked(self._path, f"Waiting for another export that uses {self._path}."))
        lines = self._path.read_bytes().splitlines() if self._path.is_file() else []
        for entry in filter(None, map(_parse_entry, lines)):
            public = _without_secrets(entry)
            self._needs_rewriting |= public != entry
            self._apply(public)
        for entry in [entry for entry in self._entries.values() if "pending" in entry]:
            self._settle(entry)
        self._line_count = len(lines)

    def _finish(self) -> None:
        has_many_old_lines = self._line_count > 1.5 * len(self._entries) + 100
        if (self._needs_rewriting or (self._file and has_many_old_lines)) and self._is_writable:
            with contextlib.suppress(OSError), replacing(self._path) as file:  # the old log holds as well
                file.writelines(map(_line, self._entries.values()))

    def _settle(self, entry: Record) -> None:
        """Finds out whether a change was made before a kill. Without a digest, only its writer can."""
        pending, full = entry["pending"], self._path.parent / entry["path"]
        if pending.get("removed"):
            was_made = not os.path.lexists(full)
        elif "digest" in pending:
            was_made = pending["digest"] in (digest_of(full), digest_of(Path(os.path.realpath(full))))
        else:
            return
        earlier = {name: value for name, value in entry.items() if name not in ("path", "pending")}
        self._apply({"path": entry["path"]} | (pending if was_made else earlier or {"removed": True}))
        self._needs_rewriting = True

    def _apply(self, entry: Record) -> None:
        if entry.get("removed"):
            self._entries.pop(entry["path"], None)
        else:
            self._entries[entry["path"]] = entry

    def _announce(self, path: str | Path, facts: Record) -> None:
        self.record(path, **self.entry(path) | {"pending": facts})

    def _target(self, path: str | Path, facts: Record) -> Path:
        """A text file that is a link stays one, if it leads to a file of its kind that is its alone."""
        full = self._root / path
        if "key" in facts or not full.is_symlink():  # an image's link leads to an original
            return full
        real, folder = Path(os.path.realpath(full)), Path(os.path.realpath(full.parent))
        is_shared = real.parent == folder or self._link_targets(folder)[real] > 1
        return real if real.suffix.lower() == full.suffix.lower() and not is_shared else full

    def _present(self, path: str | Path, target: Path) -> str:
        """Returns a file's digest. An image whose size and time are as logged is not read again."""
        entry = self.entry(path)
        if entry.get("stamp") and not target.is_symlink() and entry["stamp"] == stamp_of(str(target)):
            return entry["digest"]
        return digest_of(target)

    def _may_write(self, path: str | Path, target: Path, digest: str, facts: Record) -> bool:
        if not os.path.lexists(target):
            return True
        present, logged = self._present(path, target), self.entry(path).get("digest")
        if present == digest:
            self._job.unchanged += 1
            self.record(path, **facts | {"digest": digest} | _stamp(target, facts))
        elif self._job.options.overwrite or present == logged or _is_blank(target, facts.get("may_be_empty")):
            return True
        elif logged:
            self._job.keep(os.path.basename(path))
        else:
            self._job.keep(os.path.basename(path), "the file exists")
        return False

    @contextlib.contextmanager
    def _draft(self, target: Path, is_locked: bool = False) -> Iterator[Path]:
        """A draft is renamed into place, which leaves no half-written file to pass for hand work."""
        draft = scratch_path(target, "tmp")
        # Exports of other results may write beside the same photo. A folder's log keeps them out.
        with contextlib.nullcontext() if is_locked or self._is_relative else locked(target):
            try:
                draft.unlink(missing_ok=True)
                yield draft
            except OSError as error:
                if str(draft) in (str(error.filename), str(error.filename2)) or error.filename is None:
                    error.filename, error.filename2 = str(target), None
                raise
            finally:
                with contextlib.suppress(OSError):
                    draft.unlink()

    def _save(
        self, path: str | Path, target: Path, content: bytes, facts: Record, is_merged: bool = False
    ) -> None:
        with self._draft(target, is_locked=is_merged) as draft:
            with open(draft, "xb") as file:
                self._keep_access(draft, path, target)
                file.write(content)
                if is_merged and target.exists():  # slow, but the hand work in it is safe from a power cut
                    file.flush()
                    sync(file.fileno())
            self._commit(draft, path, target, facts)

    def _keep_access(self, draft: Path, path: str | Path, target: Path) -> None:
        """Gives a draft the mode and owner of the file that it replaces."""
        with contextlib.suppress(OSError):  # some disks have neither, and only root may give a file away
            if str(path) in self._modes:
                draft.chmod(self._modes[str(path)])
            elif target.is_file() and not target.is_symlink():
                shutil.copymode(target, draft)
                status = target.stat()
                os.chown(draft, status.st_uid, status.st_gid)

    def _commit(self, draft: Path, path: str | Path, target: Path, facts: Record) -> None:
        facts = facts | _stamp(draft, facts)
        self._announce(path, facts)
        os.replace(draft, target)
        self.record(path, **facts)
        self._job.written += 1

    def _key(self, path: str | Path) -> str:
        if self._is_relative:
            return str(path)
        return os.path.relpath(path, self._path.parent)  # so that photos and results can move together


def digest_of(path: Path) -> str:
    if path.is_symlink():
        return f"link {os.readlink(path)}"
    if not path.is_file():
        return FOLDER
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamp(path: Path, facts: Record) -> Record:
    return {"stamp": stamp_of(str(path))} if "key" in facts and not path.is_symlink() else {}


def _line(entry: Record) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _parse_entry(line: bytes) -> Record | None:
    if not line.startswith(b'{"'):  # version 0.1 logged bare paths
        return {"path": os.fsdecode(line)} if line else None
    try:
        return json.loads(line)
    except ValueError:
        return None


def _without_secrets(entry: Record) -> Record:
    """A folder is handed on with its log, in which earlier releases kept URLs whole."""
    names = (name for name in ("key", "id", "source") if "://" in (entry.get(name) or ""))
    return entry | {name: "\0".join(map(without_secrets, entry[name].split("\0"))) for name in names}


def _link_targets(folder: Path) -> Counter[Path]:
    return Counter(Path(os.path.realpath(each)) for each in folder.iterdir() if each.is_symlink())


def _is_blank(path: Path, may_be_empty: object = False) -> bool:
    """An empty caption is a placeholder. An empty YOLO label file says that the image shows nothing."""
    if may_be_empty or path.is_symlink() or not path.is_file() or path.stat().st_size > 64:
        return False
    return not path.read_bytes().strip(b" \t\r\n\0\xef\xbb\xbf\xff\xfe")
