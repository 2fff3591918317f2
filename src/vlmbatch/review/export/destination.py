"""The folder that an export fills with images, as copies or as links."""

import contextlib
import filecmp
import itertools
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from vlmbatch.errors import UsageError
from vlmbatch.files import file_id, path_below
from vlmbatch.inputs.names import KINDS, extension, stamp_of
from vlmbatch.review.export.copies import copy_original
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.export.log import FOLDER, ExportLog, digest_of
from vlmbatch.review.export.names import folded, safe_name
from vlmbatch.review.rows import ReviewRow
from vlmbatch.rows import Record

_ORIGINAL = "original"  # in place of a digest, for a file that was in the folder already
_SPLIT_NAMES = ("train", "val", "valid", "validation", "test")  # of a training set that is made part by part


class ExportFolder(ExportLog):
    """A folder of images. No image lands outside it, and a row keeps the name that it was first given.

    A training set holds copies: trainers repair and resize images in place, which a link would pass on.
    """

    def __init__(self, job: ExportJob, root: Path, *fixed_names: str) -> None:
        if os.path.lexists(root) and not root.is_dir():
            raise UsageError(f"{root} is a file, and this format needs a folder.")
        super().__init__(job, root)
        self._fixed_names = fixed_names
        self._makes_copies = job.options.copy or job.is_for_training or root.name.lower() in _SPLIT_NAMES
        self._origin = f"{job.format} of {job.results.path.name}"
        self._claimed = {folded(name) for name in fixed_names}
        self._stems: set[str] = set()
        self._numbers: dict[str, Iterator[int]] = {}
        self._folders = {"": ""}  # from the path asked for to the one that was free
        self._in_use: set[str | None] = set(fixed_names)
        self._earlier: dict[str, list[Record]] = defaultdict(list)

    def _open(self) -> None:
        for name in () if self._root.exists() else self._fixed_names:  # before there is a folder to leave
            self.check(name)
        self._root.mkdir(parents=True, exist_ok=True)
        super()._open()
        self._sources = self._check_sources() if self._entries else set()
        for name in self._fixed_names:
            self.check(name)
        links = {
            each["digest"] for each in self._entries.values() if each.get("digest", "").startswith("link ")
        }
        if self._job.options.overwrite:
            for path in sorted(self._entries.keys() - self._in_use, reverse=True):  # a folder comes last
                self._remove(path)
        if self._makes_copies and (links or any(len(entry) == 1 for entry in self._entries.values())):
            self._replace_links(links)
        images = (path for path, entry in self._entries.items() if "key" in entry)
        self._was_emptied = not any(os.path.lexists(self._root / path) for path in images)  # to start again
        for entry in self._entries.values():
            if "key" in entry:
                self._earlier[entry["key"]].append(entry)
                self._stems.add(folded(os.path.splitext(entry["path"])[0]))
        self._labels = {entry["label"]: path for path, entry in self._entries.items() if entry.get("label")}
        self._claimed.update(map(folded, self._labels.values()))

    def _finish(self) -> None:
        if self._job.exported:
            self._remove_outdated()
        super()._finish()

    def make_folders(self, *names: str) -> None:
        """Makes the folders that a format needs under just these names."""
        for name in names:
            if self.subfolder(name) != name:
                raise UsageError(f"{self._root / name} is taken by a file or a link; name another -o.")

    def retire(self, *names: str) -> None:
        """Removes the lists of rows that an export with another split wrote, unless they were edited."""
        for name in names if self._job.exported else ():
            full = Path(os.path.normpath(self._root / name))
            if not (logged := self.entry(name).get("digest")) or not full.is_file():
                continue
            if self._job.options.overwrite or digest_of(full) == logged:
                full.unlink()
                self.record(name, removed=True)
                self._job.note("Removed", "the export no longer has such a file", str(full))
            else:
                self._job.keep(full.name)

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
                self.record(path, digest=FOLDER, label=label)
            self._claimed.add(folded(path))
            self._folders[key] = path
        return self._folders[key]

    def label_folders(self, parts: Sequence[str], label: str, name: str | None = None) -> list[str]:
        """Makes a label's folder in each part of a split, as trainers number the classes by their folders."""
        wanted = (os.path.join(part, safe_name(name or label)) for part in parts)
        return [
            self.subfolder(path, f"{part}\0{label}" if part else label)
            for part, path in zip(parts, wanted, strict=True)
        ]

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
            self._job.note("Left out", "it was moved or deleted by hand (--overwrite restores it)", row.name)
            return None
        if earlier and (_is_like(earlier["path"], stem + ending) or self._has_hand_work(earlier)):
            path = earlier["path"]
        else:
            path = self._claim(stem, ending, content, companion)
        facts = {"key": key, "id": str(row["id"]), "source": row.get("source"), "origin": self._origin}
        facts["companion"] = companion and companion(path)
        self._in_use.update((path, facts["companion"]))
        if isinstance(content, bytes):
            self.write(path, content, **facts)
        else:
            self._put(content, path, facts)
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

    def _put(self, original: str, path: str, facts: Record) -> None:
        """Links to an original, or copies it."""
        full, entry = self._root / path, self.entry(path)
        leads_there = full.exists() and full.samefile(original)
        is_itself = leads_there and (
            not full.is_symlink() or os.path.samestat(full.lstat(), os.lstat(original))
        )
        is_users = not entry or entry.get("digest") == _ORIGINAL
        if is_users and (is_itself or (leads_there and not self._makes_copies)):
            self.record(path, digest=_ORIGINAL, **facts)
            return
        digest = f"link {os.path.abspath(original)}"
        if is_copy := self._makes_copies or (full.is_file() and not full.is_symlink()):
            facts = facts | {"copied": stamp_of(original)}
            if all(entry.get(name) == facts[name] for name in ("source", "copied")):
                digest = entry["digest"]
            elif os.path.lexists(full):
                digest = digest_of(Path(os.path.realpath(original)))
        if (is_copy and leads_there and not is_itself) or self._may_write(path, full, digest, facts):
            with self._draft(full) as draft:
                if not is_copy:
                    with contextlib.suppress(OSError):  # exFAT and some network drives have no links
                        draft.symlink_to(os.path.abspath(original))
                if not draft.is_symlink():
                    copy_original(original, draft)
                    self._keep_access(draft, path, full)
                self._commit(draft, path, full, facts | {"digest": digest_of(draft)})

    def _replace_links(self, logged: set[str]) -> None:
        """Turns an earlier export's links into copies, also those that were moved or have lost their row."""
        for folder, _, names in os.walk(self._root):
            for full in (Path(folder, name) for name in names):
                if not (full.is_symlink() and full.is_file()):
                    continue
                path, link = os.path.relpath(full, self._root), digest_of(full)
                facts = self.entry(path)
                is_in_old_log = len(facts) == 1 and extension(path) in KINDS
                if not (link in logged or is_in_old_log):
                    continue
                with self._draft(full) as draft:
                    copy_original(full, draft)
                    if is_in_old_log or facts.get("digest") == link:
                        self._commit(draft, path, full, facts | {"digest": digest_of(draft)})
                    else:  # it was put here by hand, and stays the user's
                        os.replace(draft, full)
                self._job.note("Copied", "a program could write to the original through its link", path)

    def _variants(self, path: str) -> Iterator[str]:
        yield path
        for number in self._numbers.setdefault(folded(path), itertools.count(2)):
            yield f"{path}-{number}"

    def _has_hand_work(self, entry: Record) -> bool:
        """Tells whether an image or its companion differs from what the export wrote."""
        paths = [path for path in (entry["path"], entry["companion"]) if path]
        logged = ((path, self.entry(path).get("digest")) for path in paths)
        return any(
            digest != _ORIGINAL
            and os.path.lexists(self._root / path)
            and self._present(path, self._root / path) != digest
            for path, digest in logged
        )

    def _remove_outdated(self) -> None:
        """Removes a row's files that it no longer gives, as when its label was corrected."""
        job = self._job
        ids = (
            {str(row["id"]) for row in job.results.rows(["id"], every=True)} if job.results.where else job.ids
        )
        for path, entry in list(self._entries.items()):
            is_ours = entry.get("origin") == self._origin and entry["id"] in ids
            if not is_ours or path in self._in_use or entry["id"] in job.failed_ids:
                continue
            if self._has_hand_work(entry):
                job.keep(path)
            elif os.path.lexists(self._root / path):
                for each in filter(None, (entry["companion"], path)):
                    self._remove(each)
                cause = f"the results{' and --where' * bool(job.results.where)} no longer give the file"
                job.note("Removed", cause if entry["id"] in job.ids else "--where leaves its row out", path)
        folders = {path for path, entry in self._entries.items() if entry.get("digest") == FOLDER}
        for path in sorted(folders - set(self._folders.values()), reverse=True):  # those that are now empty
            self._remove(path)

    def _remove(self, path: str) -> None:
        full, entry = self._root / path, self._entries.get(path)
        if entry is None or not self._is_inside(path):
            return
        if full.is_dir() and not full.is_symlink():
            if any(full.iterdir()):
                return
            full.rmdir()
        elif entry.get("digest") not in (_ORIGINAL, FOLDER) and os.path.lexists(full):
            if not full.is_symlink():
                self._modes[path] = stat.S_IMODE(full.stat().st_mode)
            self._announce(path, {"removed": True})
            full.unlink()
        self.record(path, removed=True)

    def _is_inside(self, path: str) -> bool:
        full = self._root / path
        return full.name != ".." and path_below(os.path.realpath(full.parent), self._root) is not None

    def _check_sources(self) -> set[str]:
        """Returns the rows' sources. None may be a file that this export could replace or remove."""
        ours = (path for path, entry in self._entries.items() if entry.get("digest") != _ORIGINAL)
        written = {_entry_id(self._root / path) for path in ours}
        sources = set()
        for row in self._job.results.rows(["source"], every=True):
            sources.add(row.get("source", ""))
            if (
                row.path
                and {_entry_id(Path(row.path)), _entry_id(Path(os.path.realpath(row.path)))} & written
            ):
                raise UsageError(
                    f"The results are about files of the earlier export in {self._root}; name another -o."
                )
        return sources


def _holds(path: Path, content: str | bytes, may_be_copy: bool) -> bool:
    """Tells whether the file has the given bytes, or is the given original."""
    if not path.is_file():
        return False
    if isinstance(content, bytes):
        return may_be_copy and path.read_bytes() == content
    return path.samefile(content) or (may_be_copy and filecmp.cmp(path, content, shallow=False))


def _is_like(path: str, wanted: str) -> bool:
    return os.path.dirname(path) == os.path.dirname(wanted) and Path(path).suffix == Path(wanted).suffix


def _entry_id(path: Path) -> object:
    """Knows a folder's entry under any name, and tells a link from the file that it leads to."""
    return file_id(path.parent), folded(path.name)
