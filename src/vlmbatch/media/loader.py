"""One entry point from a `Media` to its pixels or samples."""

import io

from vlmbatch.errors import RowError, describe
from vlmbatch.media.decoded import Clip, Needed, Picture, Sound, Span
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media


def is_remote(media: Media) -> bool:
    return "://" in (media.location or "") and not (media.location or "").startswith(("/", "file:"))


class MediaLoader:
    def __init__(self, options: MediaOptions, memory: int | None = None) -> None:
        self._options = options

    def load(
        self, media: Media, needed: Needed | None = None, span: Span | None = None
    ) -> Picture | Clip | Sound:
        from PIL import Image, ImageOps

        try:
            with Image.open(media.location or io.BytesIO(media.data)) as image:
                upright = ImageOps.exif_transpose(image).convert("RGB")
        except FileNotFoundError as error:
            raise RowError("not_found", f"{media.location} does not exist.") from error
        except Exception as error:
            raise RowError("decode", f"{media.location} cannot be decoded: {describe(error)}.") from error
        return Picture.of(upright, upright.size)

    def check(self, media: Media) -> None:
        self.load(media)

    def close(self) -> None:
        pass
