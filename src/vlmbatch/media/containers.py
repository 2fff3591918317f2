"""Open a video or sound file with FFmpeg, which gets to read that one file and nothing else."""

import os
from typing import IO, Any

import av
from av.container import InputContainer

from vlmbatch.media import limits
from vlmbatch.media.images import unknown_format

# No playlist or script formats (hls, dash, concat, sdp, image2), which name other files and URLs.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,dv,ivf,h264,hevc,m4v,yuv4mpegpipe,"
    "wav,w64,mp3,flac,aac,aiff,caf,au,amr,ac3,eac3,wv,ape"
)
# PyAV 18, the last for Python 3.11, must be told to accept tags that are not UTF-8. 19 has no such argument.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


def open_container(file: IO[bytes], wanted: str) -> InputContainer:
    file.seek(0)
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    try:
        return av.open(file, "r", container_options=options, **_LENIENT_TAGS)
    except MemoryError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        raise unknown_format(file, wanted) from error


def require_whole(file: IO[bytes], stream: av.stream.Stream) -> None:
    """Refuse a file that is shorter than its header says; FFmpeg would just find that it ends early."""
    position = file.tell()
    file.seek(0)
    head = file.read(256)
    size = file.seek(0, os.SEEK_END)
    file.seek(position)
    expected = _declared_size(head)
    if "mov" in stream.container.format.name and len(stream.index_entries):
        last = stream.index_entries[len(stream.index_entries) - 1]
        expected = last.pos + last.size
    limits.check_whole(size, expected)


def _declared_size(head: bytes) -> int:
    """Read the size in a Matroska or AVI header. It is 0 where none is given, as in a live recording."""
    if head.startswith(b"RIFF") and head[8:12] == b"AVI ":
        size = int.from_bytes(head[4:8], "little")
        return 0 if size == 2**32 - 1 else size
    _, found, rest = head.partition(_MATROSKA_SEGMENT)
    if not (head.startswith(b"\x1a\x45\xdf\xa3") and found and rest):
        return 0
    length = 9 - rest[0].bit_length()  # an EBML number begins with its own length, in unary
    unknown = 2 ** (7 * length) - 1
    size = int.from_bytes(rest[:length]) & unknown
    return 0 if size == unknown else size
