"""Lists of paths and URLs."""

import os
from collections.abc import Iterator

from vlmbatch.errors import RowError
from vlmbatch.inputs.columns import ColumnRoles
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import looks_like_media
from vlmbatch.inputs.table import ManifestSource, PlacedRecord
from vlmbatch.inputs.text import FENCE, split_lines
from vlmbatch.options import InputOptions


class PathListSource(ManifestSource):
    """One path or URL on each line. With `nul`, they are NUL-separated, and taken to the letter."""

    def __init__(self, manifest: Manifest, nul: bool) -> None:
        super().__init__(manifest)
        self._nul = nul
        self.roles = ColumnRoles(["path"], InputOptions())
        self.dropped = ["path"]
        if self.streamed:
            self.streamed = self.has_video = any(self.records())
        else:
            for _ in self.scan():
                pass

    def records(self) -> Iterator[PlacedRecord]:
        for number, text in split_lines(self.manifest.decoder.decode(self.manifest.chunks()), self._nul):
            place = f"item {number}" if self._nul else f"line {number}"
            if isinstance(text, RowError):
                yield place, text
            elif (path := text.removesuffix("\0") if self._nul else self._cleaned(text)).strip():
                yield place, {"path": path}

    def _cleaned(self, text: str) -> str:
        path = text.rstrip("\r\n")
        if path.isascii() and path[:1] not in '#"`' and path[-1:] not in ",;":
            return path
        # `find` prints the bytes of each name, which need not share an encoding.
        as_bytes = (
            path.encode("cp1252", "surrogateescape") if self.manifest.decoder.encoding == "cp1252" else b""
        )
        for name in filter(None, (as_bytes.decode("utf-8", "surrogateescape"), path)):
            if os.path.lexists(os.path.join(self.manifest.root, name)):
                return name
        if path.startswith("# ") or (path.startswith(("#", FENCE)) and not looks_like_media(path)):
            return ""
        path = path.rstrip(",;")
        return path[1:-1] if path.startswith('"') and path.endswith('"') else path
