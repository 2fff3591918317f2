"""Where an export writes. Nothing lands outside its folder, and no file that it did not write is replaced."""

import contextlib
import itertools
import os
import re
import shutil
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from vlmbatch.errors import UsageError
from vlmbatch.inputs.names import KINDS, extension, is_url, url_path
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.rows import path_of
from vlmbatch.store.reader import ResultFile

_LIST = ".vlmbatch-export"  # names what an export wrote, so that the next can remove just that
_UNSAFE = re.compile(r'[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff/\\:*?"<>|]')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)  # on Windows
_MAX_NAME_BYTES = 180  # leaves room for a time, a number and an extension
_MAX_DEPTH = 4  # keeps the whole path within macOS's 1,024 bytes


def safe_name(text: str) -> str:
    """Makes one visible path component that every common file system accepts."""
    name = _UNSAFE.sub("_", text).encode()[:_MAX_NAME_BYTES].decode(errors="ignore").strip(" .")
    return f"_{name}" if not name or _DEVICE.match(name) else name


def stem_of(id: str, flat: bool = False) -> str:
    """Makes a relative path with no media extension. A URL or an absolute path keeps only its last part."""
    id = str(id)  # a results file that was made by other means may hold numbers
    if is_url(id):
        id = url_path(id).rstrip("/").rpartition("/")[2]
    elif id.startswith("/"):
        id = id.rstrip("/").rpartition("/")[2]
    if extension(id) in KINDS:
        id = id.rpartition(".")[0]
    parts = [part for part in id.split("/") if part.strip(" .")][-_MAX_DEPTH:] or [""]
    return safe_name("_".join(parts)) if flat else "/".join(map(safe_name, parts))


def folded(name: str) -> str:
    """Makes names equal if they are the same file on macOS and Windows."""
    return unicodedata.normalize("NFC", name.casefold())


def check_replaceable(path: Path, job: ExportJob) -> None:
    if path.is_dir():
        raise UsageError(f"{path} is a folder, where a file is to be written.")
    if path.exists() and path.samefile(job.results.path):
        raise UsageError(f"{path} holds the results themselves; name another output with -o.")
    if os.path.lexists(path) and not job.options.overwrite:
        raise UsageError(f"{path} exists; add --overwrite to replace it.")


class ExportFolder(contextlib.AbstractContextManager):
    def __init__(self, root: Path, job: ExportJob, *fixed_names: str) -> None:
        self.root = root
        self._copy = job.options.copy
        self._claimed = {folded(name) for name in fixed_names}
        self._stems: set[str] = set()
        self._numbers: dict[str, Iterator[int]] = {}
        self._folders = {"": ""}  # from the path asked for to the one that was free
        if os.path.lexists(root) and not root.is_dir():
            raise UsageError(f"{root} is a file, and this format needs a folder.")
        if (root / _LIST).exists() and not job.options.overwrite:
            raise UsageError(f"{root} holds an earlier export; add --overwrite to replace it.")
        for name in fixed_names:
            check_replaceable(root / name, job)
        self._remove_earlier(job.results)
        root.mkdir(parents=True, exist_ok=True)
        for name in (*fixed_names, _LIST):
            (root / name).unlink(missing_ok=True)
        self._list = open(root / _LIST, "xb", buffering=0)  # noqa: SIM115

    def __exit__(self, *_: object) -> None:
        self._list.close()

    def subfolder(self, wanted: str, key: str | None = None) -> str:
        """Makes a folder. Different keys get different folders, whatever their names have in common."""
        key = wanted if key is None else f"\0{key}"
        if key not in self._folders:
            parent, _, name = wanted.rpartition("/")
            for path in self._variants(os.path.join(self.subfolder(parent), name)):
                full = self.root / path
                is_free = not full.is_symlink() and (full.is_dir() or not full.exists())
                if is_free and folded(path) not in self._claimed:
                    break
            if not full.exists():
                self._record(path)
                full.mkdir()
            self._claimed.add(folded(path))
            self._folders[key] = path
        return self._folders[key]

    def place(
        self, parent: str, stem: str, ending: str, content: str | bytes, companion: str | None = None
    ) -> str:
        """Puts a file, given by its path or its bytes, in a `subfolder`. Returns the path that it got."""
        original = content if isinstance(content, str) else None
        path = self._claim(os.path.join(parent, stem), ending, original, companion)
        if isinstance(content, bytes):
            self.write(path, content)
        elif not os.path.lexists(self.root / path):
            self._link(content, path)
        return path

    def write(self, path: str, content: bytes) -> None:
        with self.create(path) as file:
            file.write(content)

    def create(self, path: str) -> IO[bytes]:
        if os.path.lexists(self.root / path):
            raise FileExistsError(0, f"{self.root / path} is in the way")
        self._record(path)
        return open(self.root / path, "xb")

    def _claim(self, stem: str, ending: str, original: str | None, companion: str | None) -> str:
        """Finds a free path for `stem + ending`. No two files share a stem, since trainers pair files by it.

        The path may be that of `original` itself. `companion` is an ending that must be free too.
        """
        for path in self._variants(stem):
            full = self.root / (path + ending)
            if folded(path) in self._stems or folded(path + ending) in self._claimed:
                continue
            if companion and os.path.lexists(self.root / (path + companion)):
                continue
            if not os.path.lexists(full) or (original and full.exists() and full.samefile(original)):
                break
        self._stems.add(folded(path))
        self._claimed.add(folded(path + ending))
        return path + ending

    def _link(self, original: str, path: str) -> None:
        self._record(path)
        if not self._copy:
            with contextlib.suppress(OSError):  # exFAT and some network drives have no links
                (self.root / path).symlink_to(os.path.abspath(original))
                return
        shutil.copyfile(original, self.root / path)

    def _variants(self, path: str) -> Iterator[str]:
        yield path
        for number in self._numbers.setdefault(folded(path), itertools.count(2)):
            yield f"{path}-{number}"

    def _record(self, path: str) -> None:
        self._list.write(os.fsencode(path) + b"\n")

    def _remove_earlier(self, results: ResultFile) -> None:
        if not (self.root / _LIST).is_file():
            return
        root = Path(os.path.realpath(self.root))
        listed = (
            _resolve_parent(root / os.fsdecode(line)) for line in (root / _LIST).read_bytes().splitlines()
        )
        paths = [path for path in listed if root in path.parents and path.name != ".."]
        earlier = set(paths)
        for row in results.rows(["source"]):
            source = path_of(row)
            if source and {_resolve_parent(Path(source)), Path(os.path.realpath(source))} & earlier:
                raise UsageError(
                    f"The results are about files of the earlier export in {self.root}; name another -o."
                )
        for path in reversed(paths):
            if path.is_dir() and not path.is_symlink():
                with contextlib.suppress(OSError):  # it holds something that is not ours
                    path.rmdir()
            else:
                path.unlink(missing_ok=True)


def _resolve_parent(path: Path) -> Path:
    """Resolves a path's folders, but not the entry itself, which may be a link."""
    return Path(os.path.realpath(path.parent), path.name)
