"""One of a row's media, for a task that reads more of it than the model's pixels."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import IO

from vlmbatch.media.decoded import Clip, MinSize, Picture, Sound
from vlmbatch.media.loader import MediaLoader
from vlmbatch.rows import Media


@dataclass(frozen=True, slots=True)
class MediaSource:
    """Use it before the task's first request, as a download is kept no longer. It raises only RowError."""

    media: Media
    page: int | None  # the part's, with --pages
    decode: Callable[[MinSize | None], Picture | Clip | Sound]  # gives the part's pixels; all for None
    loader: MediaLoader
    deadline: Callable[[], AbstractContextManager[None]]  # holds a block to --timeout
    is_crop: bool = False  # `decode` gives one box of the part

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self.deadline(), self.loader.reading(self.media) as file:
            yield file
