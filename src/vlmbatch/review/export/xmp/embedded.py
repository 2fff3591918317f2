"""What a photo says of itself in XMP, IPTC and EXIF. A photo manager prefers a sidecar to all of it."""

import contextlib
import io
import mmap
import re
from dataclasses import dataclass, field
from typing import IO, Any

from PIL import ExifTags, ImageFile, IptcImagePlugin, TiffImagePlugin

from vlmbatch.errors import RowError
from vlmbatch.media.images import boxes, head_of, open_image
from vlmbatch.review.export.xmp.captions import is_caption
from vlmbatch.review.export.xmp.packet import CAPTION, Packet, xml_text

_Tag = ExifTags.Base
_IPTC_KEYWORDS, _IPTC_CAPTION = 25, 120
# Each XMP field's kind of list, its dataset in IPTC's second record, and its EXIF tags.
_FIELDS: dict[str, tuple[str | None, int | None, tuple[int, ...]]] = {
    "dc:title": ("Alt", 5, (_Tag.XPTitle,)),
    "dc:creator": ("Seq", 80, (_Tag.Artist, _Tag.XPAuthor, _Tag.CameraOwnerName)),
    "dc:rights": ("Alt", 116, (_Tag.Copyright,)),
    "xmp:Rating": (None, None, (_Tag.Rating,)),
    "photoshop:Headline": (None, 105, ()),
    "photoshop:CaptionWriter": (None, 122, ()),
    "photoshop:Credit": (None, 110, ()),
    "photoshop:City": (None, 90, ()),
    "photoshop:State": (None, 95, ()),
    "photoshop:Country": (None, 101, ()),
}
_PNG_TEXTS = {"Description": _Tag.ImageDescription, "Author": _Tag.Artist, "Copyright": _Tag.Copyright}
_PACKET = re.compile(rb"<x:x[am]pmeta\b.*?</x:x[am]pmeta>", re.DOTALL)
_TIFF_LIKE = re.compile(rb"II(\*\0|RO|RS|U\0)|MM(\0\*|OR)")  # Olympus and Panasonic have their own marks
_PANASONIC_PREVIEW, _CANON_OWNER = 0x2E, 9  # tags
_PIXEL_BOXES = (b"mdat", b"jxlc", b"jxlp")


@dataclass(slots=True)
class _Blocks:
    xmp: bytes | str = b""
    iptc: dict[tuple[int, int], Any] = field(default_factory=dict)
    exif: dict[int, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Embedded:
    packet: Packet  # all of it, as XMP
    camera: str  # its make and model

    @property
    def caption(self) -> str:
        return next(iter(self.packet.captions(self.camera)), "")


def read_embedded(path: str) -> Embedded:
    blocks = _Blocks()
    # Pillow raises exceptions of every type for damaged files. What was read before that is kept.
    with open(path, "rb") as file, contextlib.suppress(Exception):
        _read(file, blocks)
    try:
        xmp = blocks.xmp.encode() if isinstance(blocks.xmp, str) else blocks.xmp
        packet = Packet(xmp.strip(b"\0"), may_be_damaged=True)
    except RowError:
        packet = Packet(b"")

    def texts(dataset: int | None, *tags: int) -> list[str]:
        """Returns the values of the first of these fields that has any."""
        values = blocks.iptc.get((2, dataset or -1)) or []
        fields = [[_decoded(each or b"") for each in ([values] if isinstance(values, bytes) else values)]]
        fields += [[_exif_text(tag, blocks.exif.get(tag))] for tag in tags]
        cleaned = ([text for each in found if (text := xml_text(each).strip())] for found in fields)
        return next(filter(None, cleaned), [])

    camera = " ".join(texts(None, _Tag.Make) + texts(None, _Tag.Model))
    for name, (kind, dataset, tags) in _FIELDS.items():
        packet.add_missing(name, kind, texts(dataset, *tags))
    comments = (_Tag.ImageDescription, _Tag.UserComment, _Tag.XPComment)
    captions = [
        *packet.captions(camera),
        *texts(_IPTC_CAPTION),
        *(t for c in comments for t in texts(None, c)),
    ]
    if caption := next((text for text in captions if is_caption(text, camera)), ""):
        packet.set_text(CAPTION, caption)
    words = texts(_IPTC_KEYWORDS) + [
        word for text in texts(None, _Tag.XPKeywords) for word in text.split(";")
    ]
    present = packet.keywords()
    levels = set().union(*present)
    if missing := [(word,) for word in map(str.strip, words) if word and word not in levels]:
        packet.change_keywords([], [], present + missing, missing)
    return Embedded(packet, camera)


def _read(file: IO[bytes], blocks: _Blocks) -> None:
    head = head_of(file)
    if head.startswith(b"FUJIFILM"):  # its preview holds the metadata
        file.seek(int.from_bytes(head[84:88]))
        _read(io.BytesIO(file.read(int.from_bytes(head[88:92]))), blocks)
    elif _TIFF_LIKE.match(head):
        _read_tiff(file, blocks)
    elif not (image := _picture(file)):
        if head[4:8] in (b"ftyp", b"moov", b"wide", b"mdat", b"JXL "):
            _read_boxes(file, blocks)
    else:
        blocks.xmp = image.info.get("xmp") or (
            _search(file, 0, None) if image.format in ("PNG", "GIF", "PSD") else b""
        )
        if image.format == "PNG":
            blocks.exif |= {
                tag: image.info[key].encode() for key, tag in _PNG_TEXTS.items() if key in image.info
            }
        with contextlib.suppress(Exception):
            blocks.iptc = IptcImagePlugin.getiptcinfo(image) or {}
        if exif := image.info.get("exif"):
            _read_tiff(io.BytesIO(exif.removeprefix(b"Exif\0\0")), blocks)


def _picture(file: IO[bytes]) -> ImageFile.ImageFile | None:
    try:
        return open_image(file)
    except RowError:
        return None


def _read_tiff(file: IO[bytes], blocks: _Blocks) -> None:
    """Reads the tags of a TIFF, or of one of the many RAW formats that are built like it."""
    head = head_of(file, 8)
    header = head[:2] + (b"*\0" if head[:2] == b"II" else b"\0*") + head[4:]

    def tags_at(offset: int | None) -> dict[int, Any]:
        tags = TiffImagePlugin.ImageFileDirectory_v2(header)
        file.seek(tags.next if offset is None else offset)
        tags.load(file)
        for tag in (_Tag.XMLPacket, _Tag.IPTCNAA):  # which writers give any type
            tags.tagtype[tag] = 7
        return {tag: value[0] if isinstance(value, tuple) and value else value for tag, value in tags.items()}

    tags = tags_at(None)
    if head[2:4] == b"U\0" and _PANASONIC_PREVIEW in tags:
        _read(io.BytesIO(tags[_PANASONIC_PREVIEW]), blocks)
    blocks.exif |= tags
    blocks.xmp = blocks.xmp or tags.get(_Tag.XMLPacket, b"")
    blocks.iptc = blocks.iptc or _iptc(tags.get(_Tag.IPTCNAA, b""))
    if ExifTags.IFD.Exif in tags:
        blocks.exif |= tags_at(tags[ExifTags.IFD.Exif])
    notes = blocks.exif.get(_Tag.MakerNote) if tags.get(_Tag.Make) == "Canon" else None
    if (
        notes and (offset := head_of(file, 1 << 18).find(notes)) > 0
    ):  # darktable shows the owner as the creator
        blocks.exif[_Tag.CameraOwnerName] = tags_at(offset).get(_CANON_OWNER)


def _iptc(data: bytes) -> dict[tuple[int, int], list[bytes]]:
    """Pillow reads these datasets only from an image that it has opened."""
    found: dict[tuple[int, int], list[bytes]] = {}
    while len(data) >= 5 and data[0] == 0x1C:
        end = 5 + int.from_bytes(data[3:5])
        found.setdefault((data[1], data[2]), []).append(data[5:end])
        data = data[end:]
    return found


def _read_boxes(file: IO[bytes], blocks: _Blocks) -> None:
    """Reads Canon's CR3, JPEG XL, MP4 and QuickTime files."""
    for name, start, end in list(boxes(file)):
        file.seek(start)
        if name in (b"brob", b"Exif"):
            content = file.read(end - start)
            if name == b"brob":
                import imagecodecs

                name, content = content[:4], bytes(imagecodecs.brotli_decode(content[4:]))
            if name == b"Exif":
                _read_tiff(io.BytesIO(content[4 + int.from_bytes(content[:4]) :]), blocks)
            blocks.xmp = content if name == b"xml " else blocks.xmp
        elif name not in _PIXEL_BOXES:
            if name == b"moov" and (tags := file.read(1 << 16).partition(b"CMT1")[2]):
                _read_tiff(io.BytesIO(tags), blocks)
            blocks.xmp = _search(file, start, end) or blocks.xmp


def _search(file: IO[bytes], start: int, end: int | None) -> bytes:
    """XMP is made to be found in a file whose layout is not known."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        found = _PACKET.search(data, start, len(data) if end is None else end)
        return found[0] if found else b""


def _exif_text(tag: int, value: object) -> str:
    if isinstance(value, str):  # Pillow takes its bytes for Latin-1
        return _decoded(value.encode("latin-1", "replace").partition(b"\0")[0])
    if not isinstance(value, bytes):
        return str(value) if isinstance(value, int) else ""
    if _Tag.XPTitle <= tag <= _Tag.XPSubject:
        return value.decode("utf-16-le", "replace")
    if tag == _Tag.UserComment:
        charset, value = value[:8], value[8:]
        if charset == b"UNICODE\0":
            is_big_endian = value[::2].count(0) > value[1::2].count(0)
            return value.decode("utf-16-be" if is_big_endian else "utf-16-le", "replace")
        if charset != b"ASCII\0\0\0":  # cameras keep their own data there
            return ""
    return _decoded(value.partition(b"\0")[0])


def _decoded(value: bytes) -> str:
    """These fields seldom name their encoding. The Metadata Working Group's rule is to try UTF-8 first."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("cp1252", "replace")
