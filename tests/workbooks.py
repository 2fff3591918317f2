"""Workbooks as other programs write them."""

import re
import zipfile


def parts_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(path, change):
    """Passes each part's name and bytes through `change`."""
    parts = parts_of(path)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, change(name, data))


def make_strict(path):
    """Gives it the namespaces of Excel's "Strict Open XML Spreadsheet"."""
    usual = re.compile(rb"schemas\.openxmlformats\.org/(spreadsheetml|officeDocument|drawingml)/2006/")
    rewrite(path, lambda _, data: usual.sub(rb"purl.oclc.org/ooxml/\1/", data))
