"""The folder that an export fills. Nothing lands outside it, and no stranger's file in it is replaced."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

from vlmbatch.errors import UsageError
from vlmbatch.review.export.job import ExportOptions
from vlmbatch.review.export.names import folded
from vlmbatch.review.export.originals import path_of
from vlmbatch.store.reader import ResultFile

_LIST = ".vlmbatch-export"  # names what an export wrote, so that the next can remove just that


def default_folder(results: ResultFile, format: str) -> Path:
    return results.path.with_name(f"{results.path.stem}-{format}")


def check_replaceable(path: Path, results: ResultFile, overwrite: bool) -> None:
    if path.is_dir():
        raise UsageError(f"{path} is a folder, where a file is to be written.")
    if path.exists() and path.samefile(results.path):
        raise UsageError(f"{path} holds the results themselves; name another output with -o.")
    if os.path.lexists(path) and not overwrite:
        raise UsageError(f"{path} exists; add --overwrite to replace it.")


class Folder:
    def __init__(self, root: Path, results: ResultFile, options: ExportOptions, *fixed_names: str) -> None:
        self.root = root
        self._copy = options.copy
        self._claimed = {folded(name) for name in fixed_names}
        self._stems: set[str] = set()
        self._numbers: dict[str, Iterator[int]] = {}
        self._folders = {"": ""}  # from the path asked for to the one that was free
        if os.path.lexists(root) and not root.is_dir():
            raise UsageError(f"{root} is a file, and this format needs a folder.")
        if (root / _LIST).exists() and not options.overwrite:
            raise UsageError(f"{root} holds an earlier export; add --overwrite to replace it.")
        for name in fixed_names:
            check_replaceable(root / name, results, options.overwrite)
        self._remove_earlier(results)
        root.mkdir(parents=True, exist_ok=True)
        for name in (*fixed_names, _LIST):
            (root / name).unlink(missing_ok=True)
        self._list = open(root / _LIST, "xb", buffering=0)  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._list.close()

    def subfolder(self, wanted: str, key: str | None = None) -> str:
        """Make a folder. Different keys get different folders, whatever their names have in common."""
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
        self, parent: str, stem: str, ending: str, content: str | bytes, twin: str | None = None
    ) -> str:
        """Put a file, given by its path or its bytes, in a `subfolder`. Returns the path that it got."""
        original = content if isinstance(content, str) else None
        path = self._claim(os.path.join(parent, stem), ending, original, twin)
        if isinstance(content, bytes):
            with self.create(path) as file:
                file.write(content)
        elif not os.path.lexists(self.root / path):
            self._link(content, path)
        return path

    def create(self, path: str) -> IO[bytes]:
        if os.path.lexists(self.root / path):
            raise FileExistsError(0, f"{self.root / path} is in the way")
        self._record(path)
        return open(self.root / path, "xb")

    def _claim(self, stem: str, ending: str, original: str | None, twin: str | None) -> str:
        """A free path for `stem + ending`. No two claims share a stem, for trainers pair files by it.

        The path may be that of `original` itself. `twin` is the ending of a file that must be free beside it.
        """
        for path in self._variants(stem):
            full = self.root / (path + ending)
            if folded(path) in self._stems or folded(path + ending) in self._claimed:
                continue
            if twin and os.path.lexists(self.root / (path + twin)):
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
        listed = (_located(root / os.fsdecode(line)) for line in (root / _LIST).read_bytes().splitlines())
        paths = [path for path in listed if root in path.parents and path.name != ".."]
        earlier = set(paths)
        for row in results.rows(["source"]):
            if (source := path_of(row)) and {
                _located(Path(source)),
                Path(os.path.realpath(source)),
            } & earlier:
                raise UsageError(
                    f"The results are about files of the earlier export in {self.root}; name another -o."
                )
        for path in reversed(paths):
            if path.is_dir() and not path.is_symlink():
                with contextlib.suppress(OSError):  # it holds something that is not ours
                    path.rmdir()
            else:
                path.unlink(missing_ok=True)


def _located(path: Path) -> Path:
    """Where the entry itself is, even if it is a link."""
    return Path(os.path.realpath(path.parent), path.name)
