"""XMP sidecars for photo managers. A caption and keywords are merged into whatever a sidecar holds."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from lxml import etree
from PIL import IptcImagePlugin

from vlmbatch.errors import RowError, UsageError, describe
from vlmbatch.files import replacing
from vlmbatch.inputs.names import RAW, extension
from vlmbatch.media.images import open_image
from vlmbatch.results.terminal import counted
from vlmbatch.review.export.destination import ExportLog
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.export.sidecar import SidecarNames
from vlmbatch.review.results import ResultStep, ValueReader
from vlmbatch.review.rows import ReviewRow, texts_of
from vlmbatch.rows import Record

_NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
}
_EMPTY = (
    f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{_NAMESPACES["rdf"]}">'
    '<rdf:Description rdf:about=""/></rdf:RDF></x:xmpmeta>'
).encode()
# Each keyword field's kind of list, and what separates the levels of a keyword in it.
_KEYWORD_FIELDS = {
    "lr:hierarchicalSubject": ("Bag", "|"),
    "digiKam:TagsList": ("Seq", "/"),
    "dc:subject": ("Bag", None),
}
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_IPTC_KEYWORDS, _IPTC_CAPTION = (2, 25), (2, 120)
_Keyword = tuple[str, ...]  # its levels, from the top


class _Packet:
    """An XMP document. All that is not a caption or a keyword is left as it is."""

    def __init__(self, content: bytes) -> None:
        self._is_new = not content.strip()
        try:
            parser = etree.XMLParser(resolve_entities=False, huge_tree=True)
            self._root = etree.fromstring(_EMPTY if self._is_new else content, parser)
        except etree.XMLSyntaxError as error:
            raise RowError("decode", f"its sidecar is not valid XML: {describe(error)}") from error
        if not (found := self._root.xpath("//rdf:RDF", namespaces=_NAMESPACES)):
            raise RowError("decode", "its sidecar is not XMP")
        self._rdf = found[0]

    def to_bytes(self) -> bytes:
        if self._is_new:
            etree.indent(self._root, " ")
        return etree.tostring(self._root.getroottree(), encoding="UTF-8", xml_declaration=True) + b"\n"

    def caption(self) -> str:
        items = self._items("dc:description")
        texts = [item.text for item in sorted(items, key=lambda item: item.get(_LANGUAGE) != "x-default")]
        return next((text.strip() for text in texts if text and text.strip()), "")

    def set_caption(self, text: str) -> None:
        old = self.caption()
        items = self._items("dc:description", create="Alt")
        if not any(item.get(_LANGUAGE, "x-default") == "x-default" for item in items):
            items.append(self._append("dc:description", "Alt", ""))
            items[-1].getparent().insert(0, items[-1])
        for item in items:  # the default repeats one of the languages, and the others are translations
            if item.get(_LANGUAGE, "x-default") == "x-default" or (item.text or "").strip() == old:
                item.text = text
                item.set(_LANGUAGE, item.get(_LANGUAGE, "x-default"))

    def keywords(self) -> list[_Keyword]:
        """Returns the keywords of all three fields. A flat one that is a level of another does not count."""
        found: dict[_Keyword, None] = {}
        for name, (_, separator) in _KEYWORD_FIELDS.items():
            known = {separator.join(each) for each in found} if separator else set().union(*found)
            for text in self._texts(name):
                if text not in known:
                    found[tuple(text.split(separator)) if separator else (text,)] = None
        return list(found)

    def change_keywords(
        self, added: list[_Keyword], removed: list[_Keyword], inherited: list[_Keyword]
    ) -> None:
        """Programs read only the first field that they find, so a new field gets the `inherited` ones too."""
        for name, (kind, separator) in _KEYWORD_FIELDS.items():
            spell = separator.join if separator else lambda keyword: keyword[-1]
            wanted = added if self._texts(name) else inherited + added
            gone = set(map(spell, removed)) - set(map(spell, inherited + added))
            for item in self._items(name, create=kind if wanted or gone else None):
                if item.text in gone:
                    item.getparent().remove(item)
            present = set(self._texts(name))
            for text in dict.fromkeys(map(spell, wanted)):
                if text not in present:
                    self._append(name, kind, text)

    def _texts(self, name: str) -> list[str]:
        return [item.text for item in self._items(name) if item.text and item.text.strip()]

    def _items(self, name: str, create: str | None = None) -> list[etree._Element]:
        """Returns a list's items. With `create`, a value that some program wrote bare becomes a list."""
        for bare in self._find(f"rdf:Description/@{name} | rdf:Description/{name}[not(*)]/text()"):
            if not create:
                item = etree.Element("li")
                item.text = str(bare)
                return [item]
            if bare.is_attribute:
                del bare.getparent().attrib[bare.attrname]
            else:
                bare.getparent().text = None
            if bare.strip():
                self._append(name, create, str(bare))
        return self._find(f"rdf:Description/{name}/*/rdf:li")

    def _append(self, name: str, kind: str, text: str) -> etree._Element:
        parent, path = self._rdf, ""
        for part in ("rdf:Description", name, f"rdf:{kind}"):
            path += "/*" if part == f"rdf:{kind}" else f"/{part}"
            found = self._find(f".{path}")
            parent = found[0] if found else _add_element(parent, part)
        item = _add_element(parent, "rdf:li")
        item.text = text
        if kind == "Alt":
            item.set(_LANGUAGE, "x-default")
        return item

    def _find(self, path: str) -> list[etree._Element]:
        return self._rdf.xpath(path, namespaces=_NAMESPACES)


@dataclass(slots=True)
class _Description:
    """What all the rows about one file say."""

    row: ReviewRow
    captions: dict[str, None] = field(default_factory=dict)
    keywords: dict[_Keyword, None] = field(default_factory=dict)


def write(job: ExportJob) -> str:
    if job.options.output:
        raise UsageError("-o does not apply to --to xmp: photo managers look beside each original.")
    descriptions = _describe_files(job)
    # Lightroom, which is what short names are for, reads the sidecar of a RAW file and not of a JPEG.
    is_short = job.options.xmp_name == "short"
    names = SidecarNames(job, ".xmp", goes_first=(lambda path: extension(path) in RAW) if is_short else None)
    with ExportLog(job) as log:
        for description in descriptions:
            if target := names.beside(description.row):
                try:
                    _merge(job, log, description, target)
                    job.exported += 1
                except RowError as error:
                    job.fail(description.row, error)
                except OSError as error:
                    job.fail(description.row, f"{target}: {error.strerror}")
    return f"{counted(job.exported, 'XMP sidecar')} beside the originals"


def _describe_files(job: ExportJob) -> list[_Description]:
    caption, keywords = _choose_columns(job)
    steps = [step for step, _ in ([caption] if caption else []) + keywords]
    files: dict[object, _Description] = {}
    for row in job.rows(steps):
        if not job.has_succeeded(*(step.view(row) for step in steps)):
            continue
        text = ""
        if caption and (view := caption[0].view(row))["error"] is None and (caption[1](view) or not keywords):
            text = job.text_of(view, caption[1])
        words = [word for step, read in keywords for word in texts_of(read(step.view(row)))]
        small = row.with_columns({"id": row["id"], "source": row.get("source")})
        description = files.setdefault(row.path or len(files), _Description(small))
        description.captions.update({xml_text(text): None} if text else {})
        description.keywords.update((tuple(xml_text(word).strip().split("|")), None) for word in words)
    return list(files.values())


def _choose_columns(
    job: ExportJob,
) -> tuple[tuple[ResultStep, ValueReader] | None, list[tuple[ResultStep, ValueReader]]]:
    """Returns where the caption and the keywords come from."""
    results, options = job.results, job.options
    caption, keywords = options.column, list(job.columns)
    for step in results.steps:
        is_tags = step.kind == "caption" and step.settings.get("style") == "tags"
        is_chosen = not job.columns or any(results.find_column(name) == step.column for name in job.columns)
        if step.column == options.column or not is_chosen:
            continue
        if is_tags or step.kind in ("label", "labels", "boxes", "query"):
            keywords += [] if job.columns else [step.column]
        elif step.kind == "caption" and caption is None:
            caption = step.column
    keywords = [name for name in keywords if results.find_column(name) != caption or caption is None]
    if not (caption or keywords):
        raise UsageError(
            f"{results.path} has no captions or labels; name the caption with --column, "
            "or the keywords with --columns."
        )
    return results.select(caption, ()) if caption else None, [_keyword_column(job, name) for name in keywords]


def _keyword_column(job: ExportJob, name: str) -> tuple[ResultStep, ValueReader]:
    step, read = job.results.select(name, ())
    if step.settings.get("style") != "tags":
        return step, read
    return step, lambda view: str(read(view) or "").rstrip(". ").split(",")


def _merge(job: ExportJob, log: ExportLog, description: _Description, target: Path) -> None:
    """The log holds what was exported before. Whatever differs from that is the user's work."""
    row, overwrite = description.row, job.options.overwrite
    packet = _Packet(_starting_point(row, target))
    before = packet.to_bytes()
    embedded_caption, embedded_keywords = _read_embedded(row)
    logged = log.entry(target) if target.exists() else {}
    entry: Record = {"caption": logged.get("caption")}
    caption, present = " ".join(description.captions), packet.caption() or embedded_caption
    if caption and (overwrite or present in ("", caption, entry["caption"])):
        packet.set_caption(caption)
        entry["caption"] = caption
    elif caption:
        job.keep(row["id"], "the photo has a caption of its own")
    exported = [tuple(keyword) for keyword in logged.get("keywords", ())]
    existing = packet.keywords()
    removed = [keyword for keyword in exported if keyword not in description.keywords]
    deleted_by_hand = [] if overwrite else [keyword for keyword in exported if keyword not in existing]
    added = [keyword for keyword in description.keywords if keyword not in deleted_by_hand]
    inherited = [keyword for keyword in existing or embedded_keywords if keyword not in removed]
    if added or removed:
        packet.change_keywords(added, removed, inherited)
    if set(deleted_by_hand) & set(description.keywords):
        job.keep(row["id"], "a keyword was deleted by hand")
    # A keyword that the user had given already is never removed later.
    entry["keywords"] = [
        list(each) for each in description.keywords if each in exported or each not in inherited
    ]
    if (content := packet.to_bytes()) == before:
        job.unchanged += target.exists()
        log.record(target, **entry)
    elif target.exists():
        with replacing(target) as file:  # slow but safe from a power cut, as it holds the user's work
            file.write(content)
        job.written += 1
        log.record(target, **entry)
    else:
        log.write(target, content, **entry)


def _starting_point(row: ReviewRow, target: Path) -> bytes:
    """A new `IMG.jpg.xmp` would hide an `IMG.xmp`, so it starts as a copy of that."""
    short = Path(os.path.splitext(row.path or "")[0] + ".xmp")
    return next((path.read_bytes() for path in (target, short) if path.exists()), b"")


def _read_embedded(row: ReviewRow) -> tuple[str, list[_Keyword]]:
    """Reads the caption and keywords inside the original, which a sidecar's would hide."""
    try:
        with open(row.path or "", "rb") as file:
            image = open_image(file)
            xmp = image and image.info.get("xmp")
            iptc = (image and IptcImagePlugin.getiptcinfo(image)) or {}
        packet = _Packet(xmp.encode() if isinstance(xmp, str) else (xmp or b"").rstrip(b"\0"))
    except Exception:  # Pillow raises exceptions of every type for damaged files
        return "", []
    caption = packet.caption() or " ".join(_iptc_texts(iptc.get(_IPTC_CAPTION))).strip()
    return caption, packet.keywords() or [(word,) for word in _iptc_texts(iptc.get(_IPTC_KEYWORDS))]


def xml_text(text: str) -> str:
    """Drops the characters that XML cannot hold."""
    return _NOT_XML.sub("", text)


def _iptc_texts(field: bytes | list[bytes] | None) -> list[str]:
    values = [field] if isinstance(field, bytes) else field or []
    return [xml_text(value.decode(errors="replace")) for value in values]


def _add_element(parent: etree._Element, name: str) -> etree._Element:
    prefix, local = name.split(":")
    return etree.SubElement(
        parent, etree.QName(_NAMESPACES[prefix], local), nsmap={prefix: _NAMESPACES[prefix]}
    )
