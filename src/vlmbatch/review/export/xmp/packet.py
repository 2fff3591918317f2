"""An XMP document. All that is not a caption or a keyword is left as it is."""

import copy
import re
from collections.abc import Iterator, Sequence

from lxml import etree

from vlmbatch.errors import RowError, describe
from vlmbatch.review.export.xmp.captions import is_caption

Keyword = tuple[str, ...]  # its levels, from the top
CAPTION = "dc:description"
CAPTION_FIELDS = (CAPTION, "tiff:ImageDescription")  # Immich prefers the second, also from the photo's EXIF
_NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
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
# Look-alikes, as digiKam nests a keyword at a slash, darktable splits it at a comma, and neither has escapes.
_SLASH, _COMMA = "\u2215", "\u201a"
# What describes the file's own bytes, or edits that its pixels already show and that would be applied again.
_NOT_INHERITED = re.compile(
    r"\{http://(ns\.google\.com/photos/1\.0/(?!panorama)|ns\.adobe\.com/(hdr-gain-map|xmp/note)/|ns\.apple\.com/HDR)"
    r"|\{http://darktable\.sf\.net/\}(?!colorlabels)|.*\}(Orientation|Thumbnails|DocumentAncestors)$"
)
_CAMERA_RAW = "{http://ns.adobe.com/camera-raw-settings/"
_ABOUT = f"{{{_NAMESPACES['rdf']}}}about"
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Packet:
    def __init__(self, content: bytes, may_be_damaged: bool = False) -> None:
        self._is_new = not content.strip()
        try:
            parser = etree.XMLParser(resolve_entities=False, huge_tree=True, recover=may_be_damaged)
            self._root = etree.fromstring(_EMPTY if self._is_new else content, parser)
        except etree.XMLSyntaxError as error:
            raise RowError("decode", f"its sidecar is not valid XML: {describe(error)}") from error
        if self._root is None or not (found := self._root.xpath("//rdf:RDF", namespaces=_NAMESPACES)):
            raise RowError("decode", "its sidecar is not XMP")
        self._rdf = found[0]

    def to_bytes(self) -> bytes:
        if self._is_new:
            etree.indent(self._root, " ")
        return etree.tostring(self._root.getroottree(), encoding="UTF-8", xml_declaration=True) + b"\n"

    def has_only_caption_and_keywords(self) -> bool:
        return self._names() <= {_qualified(name) for name in (CAPTION, *_KEYWORD_FIELDS)}

    def inherit(self, photo: "Packet", is_raw: bool) -> None:
        """Takes over each property that only the photo has."""
        present = self._names()
        if self.keywords():
            present |= set(map(_qualified, _KEYWORD_FIELDS))
        about = next(iter(self._find("rdf:Description/@rdf:about")), "")
        for description in map(copy.deepcopy, photo._find("rdf:Description")):
            for name in list(_property_names(description)):
                if (
                    name in present
                    or _NOT_INHERITED.match(name)
                    or (name.startswith(_CAMERA_RAW) and not is_raw)
                ):
                    description.attrib.pop(name, None)
                    for element in description.findall(name):
                        description.remove(element)
            if any(_property_names(description)):
                description.set(_ABOUT, about)  # all descriptions of a packet must agree on it
                self._rdf.append(description)

    def text(self, name: str) -> str:
        """Returns a field's text in the default language."""
        texts = [
            item.text
            for item in sorted(self._items(name), key=lambda item: item.get(_LANGUAGE) != "x-default")
        ]
        return next((text.strip() for text in texts if text and text.strip()), "")

    def captions(self, camera: str) -> list[str]:
        """Returns the captions that no camera wrote. A comment stands in where there is none."""
        found = [text for text in map(self.text, CAPTION_FIELDS) if is_caption(text, camera)]
        return found or [text for text in [self.text("exif:UserComment")] if is_caption(text, camera)]

    def set_text(self, name: str, text: str) -> None:
        old = self.text(name)
        items = self._items(name, create="Alt")
        if not any(item.get(_LANGUAGE, "x-default") == "x-default" for item in items):
            items.append(self._append(name, "Alt", ""))
            items[-1].getparent().insert(0, items[-1])
        for item in items:  # the default repeats one of the languages, and the others are translations
            if item.get(_LANGUAGE, "x-default") == "x-default" or (item.text or "").strip() == old:
                item.text = text
                item.set(_LANGUAGE, item.get(_LANGUAGE, "x-default"))

    def add_missing(self, name: str, kind: str | None, texts: list[str]) -> None:
        if not texts or _qualified(name) in self._names():
            return
        if kind is None:
            _add_element(self._description(), name).text = texts[0]
        for text in texts[: 1 if kind == "Alt" else None] if kind else ():
            self._append(name, kind or "", text)

    def keywords(self) -> list[Keyword]:
        """Returns the keywords of all three fields. A flat one that is a level of another does not count."""
        found: dict[Keyword, None] = {}
        for name, (_, separator) in _KEYWORD_FIELDS.items():
            known = {separator.join(each) for each in found} if separator else set().union(*found)
            for text in self._texts(name):
                if _plain(text) not in known:
                    found[tuple(map(_plain, text.split(separator) if separator else [text]))] = None
        return list(found)

    def change_keywords(
        self,
        ours: Sequence[Keyword],
        removed: Sequence[Keyword],
        inherited: Sequence[Keyword],
        restored: Sequence[Keyword] = (),
    ) -> None:
        """Adds `ours`, and those of the user's that are to be `restored`.

        Programs read only the first field that they find, so a new field gets all `inherited` ones too.
        """
        for name, (kind, separator) in _KEYWORD_FIELDS.items():
            users = {each: _spelled(each, separator) for each in inherited}
            exported = [_spelled(each, separator, is_ours=True) for each in ours if each not in users]
            needed = [*restored, *ours] if self._texts(name) else inherited
            wanted = [users[each] for each in users if each in needed] + exported
            # Earlier releases wrote a slash or a comma as it was.
            gone = {separator.join(each) for each in (*removed, *ours)} if separator else set()
            gone |= {_spelled(each, separator, is_ours=True) for each in removed}
            gone -= {*exported, *users.values(), *(separator.join(each) for each in users if separator)}
            for item in self._items(name, create=kind if wanted or gone else None):
                if item.text in gone:
                    item.getparent().remove(item)
            present = set(self._texts(name))
            for text in dict.fromkeys(wanted):
                if text not in present:
                    self._append(name, kind, text)

    def _names(self) -> set[str]:
        return {
            name for description in self._find("rdf:Description") for name in _property_names(description)
        }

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
        found = self._find(f"rdf:Description/{name}")
        parent = found[0] if found else _add_element(self._description(), name)
        item = _add_element(
            parent.find("*") if parent.findall("*") else _add_element(parent, f"rdf:{kind}"), "rdf:li"
        )
        item.text = text
        if kind == "Alt":
            item.set(_LANGUAGE, "x-default")
        return item

    def _description(self) -> etree._Element:
        found = self._find("rdf:Description")
        return found[0] if found else _add_element(self._rdf, "rdf:Description")

    def _find(self, path: str) -> list[etree._Element]:
        return self._rdf.xpath(path, namespaces=_NAMESPACES)


def keyword_of(label: str) -> Keyword:
    """A label such as `animals|cat` is nested."""
    return tuple(filter(None, (level.strip() for level in _plain(xml_text(label)).split("|"))))


def xml_text(text: str) -> str:
    """Drops the characters that XML cannot hold."""
    return _NOT_XML.sub("", text)


def _spelled(keyword: Keyword, separator: str | None, is_ours: bool = False) -> str:
    """A comma in the user's own keyword stays, so that darktable goes on reading it as it did."""
    if separator == "/":
        return "/".join(level.replace("/", _SLASH) for level in keyword)
    if separator:
        return separator.join(keyword).replace(",", _COMMA if is_ours else ",")
    return keyword[-1]


def _plain(text: str) -> str:
    return text.replace(_SLASH, "/").replace(_COMMA, ",")


def _property_names(description: etree._Element) -> Iterator[str]:
    yield from (name for name in description.attrib if name.startswith("{") and name != _ABOUT)
    yield from (element.tag for element in description.iterchildren("*"))


def _qualified(name: str) -> str:
    prefix, local = name.split(":")
    return f"{{{_NAMESPACES[prefix]}}}{local}"


def _add_element(parent: etree._Element, name: str) -> etree._Element:
    prefix = name.partition(":")[0]
    return etree.SubElement(parent, _qualified(name), nsmap={prefix: _NAMESPACES[prefix]})
