"""What a picture looks like, as a short text that outlasts a change of its name or its metadata.

A look is `ORIGINAL@ASKED:DIGEST`: the picture's size, the least size that the decoder was asked for, and a
digest of the decoded pixels. A run gets it for nothing, from the pixels that the model needs anyway. It is
exact, as two pages that differ in one digit are two pictures.
"""

import hashlib
import re
from collections.abc import Sequence
from contextlib import closing

from vlmbatch.errors import RowError
from vlmbatch.media.decoded import Clip, Picture, Size, Sound
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media

_STILL = re.compile(r"\d+x\d+@(\d+)x(\d+):\w+")
_SIZE = (512, 512)  # for a picture that no run has given a look


def look_of(decoded: Sequence[tuple[Picture | Clip | Sound, Size | None]]) -> str:
    """Takes each of a row's media with the size that was asked for."""
    originals, asked, digests = [], [], []
    for media, size in decoded:
        frames = media.frames if isinstance(media, Clip) else [media]
        originals.append("" if isinstance(frames[0], Sound) else f"{frames[0].width}x{frames[0].height}")
        asked.append("x".join(map(str, size or ())) + (f"*{len(frames)}" if isinstance(media, Clip) else ""))
        digests += [frame.digest for frame in frames]
    digest = digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
    return f"{','.join(originals)}@{','.join(asked)}:{digest[:16]}" if decoded else ""


def look_alike(a: str, b: str) -> bool | None:
    """Returns None where one is missing, or they were decoded in different ways."""
    if not (a and b):
        return None
    (original, asked, digest), other = (re.split("[@:]", look) for look in (a, b))
    return digest == other[2] or (None if original == other[0] and asked != other[1] else False)


def look_now(path: str, page: int | None, like: str = "") -> str:
    """Decodes a local picture as it was for the look `like`. Returns "" where that cannot be done."""
    from vlmbatch.media.loader import MediaLoader

    if like and not _STILL.fullmatch(like):
        return ""
    size = (int(found[1]), int(found[2])) if (found := _STILL.fullmatch(like)) else _SIZE
    try:
        with closing(MediaLoader(MediaOptions(no_remote=True))) as loader:
            picture = loader.load(Media("image", path), lambda *_: size, page=page)
    except RowError:
        return ""
    return look_of([(picture, size)]) if isinstance(picture, Picture) else ""
