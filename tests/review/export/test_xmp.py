import json

import pytest
from review.samples import export, files_in, job, photo, row, save

DARKTABLE = """<?xml version="1.0" encoding="UTF-8"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="XMP Core 4.4.0-Exiv2">
 <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
  <rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:darktable="http://darktable.sf.net/"
    xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:lr="http://ns.adobe.com/lightroom/1.0/"
    xmp:Rating="4" darktable:history_end="1" xmp:Nickname="two&#xA;lines">
   <darktable:history><rdf:Seq>
     <rdf:li darktable:num="0" darktable:operation="exposure" darktable:params="0000803f"/>
   </rdf:Seq></darktable:history>
   <dc:subject><rdf:Bag><rdf:li>places</rdf:li><rdf:li>Oslo</rdf:li><rdf:li>cat</rdf:li></rdf:Bag></dc:subject>
   <lr:hierarchicalSubject><rdf:Bag><rdf:li>places|Oslo</rdf:li><rdf:li>cat</rdf:li></rdf:Bag></lr:hierarchicalSubject>
  </rdf:Description>
 </rdf:RDF>
</x:xmpmeta>
"""
FIELDS = ("Subject", "HierarchicalSubject", "TagsList")


def described(tmp_path, caption, tags, name="a.jpg"):
    path = tmp_path / name if (tmp_path / name).exists() else photo(tmp_path / name)
    return job(tmp_path / "r.parquet", [row(path, alt=caption, tags=tags)], alt="caption", tags="classify")


def test_exiftool_reads_the_caption_and_keywords_and_the_original_is_untouched(tmp_path, exiftool):
    results = described(tmp_path, 'A <b>café</b> & "猫"\x07', ["cat", "animals|dog"])
    before = (tmp_path / "a.jpg").read_bytes()
    assert "Wrote 1 XMP sidecar" in export(results, "xmp")
    tags = exiftool(tmp_path / "a.jpg.xmp")
    assert tags["Description"] == 'A <b>café</b> & "猫"' and "Warning" not in tags
    assert [tags[name] for name in FIELDS] == [["cat", "dog"], ["cat", "animals|dog"], ["cat", "animals/dog"]]
    assert (tmp_path / "a.jpg").read_bytes() == before


def test_a_darktable_sidecar_keeps_its_history_and_tags(tmp_path, exiftool):
    sidecar = tmp_path / "a.jpg.xmp"
    sidecar.write_text(DARKTABLE)
    before = exiftool(sidecar)
    export(described(tmp_path, "First.", ["cat", "sofa"]), "xmp")
    export(described(tmp_path, "Second.", ["dog"]), "xmp", overwrite=True)
    assert exiftool(sidecar) == before | {
        "Description": "Second.",
        "ImageDescription": "Second.",
        "Subject": ["places", "Oslo", "cat", "dog"],
        "HierarchicalSubject": ["places|Oslo", "cat", "dog"],
        "TagsList": ["places/Oslo", "cat", "dog"],
    }
    assert before["History"][0]["Operation"] == "exposure"


def test_what_was_changed_in_the_photo_manager_stays(tmp_path, exiftool):
    sidecar = tmp_path / "a.jpg.xmp"
    export(described(tmp_path, "Old.", ["cat", "sofa"]), "xmp")
    exiftool(sidecar, "-Description=Mine.", *(f"-{name}-=sofa" for name in FIELDS))
    results = described(tmp_path, "New.", ["cat", "sofa", "lamp"])
    for _ in range(2):
        assert "Kept 1 because the photo has a caption of its own" in export(results, "xmp")
    tags = exiftool(sidecar)
    assert tags["Description"] == tags["ImageDescription"] == "Mine." and tags["TagsList"] == ["cat", "lamp"]


@pytest.mark.parametrize(
    "fields", [("XMP:Description", "XMP:Subject"), ("Caption-Abstract", "IPTC:Keywords")]
)
def test_a_new_sidecar_hides_nothing_that_is_inside_the_photo(tmp_path, exiftool, fields):
    exiftool(photo(tmp_path / "a.jpg"), f"-{fields[0]}=Mine.", f"-{fields[1]}=Ada")
    export(described(tmp_path, "New.", ["cat"]), "xmp")
    tags = exiftool(tmp_path / "a.jpg.xmp")
    assert tags["Description"] == "Mine." and tags["TagsList"] == ["Ada", "cat"]


def test_a_caption_that_is_an_attribute_is_kept_or_replaced(tmp_path, exiftool):
    sidecar = tmp_path / "a.jpg.xmp"
    sidecar.write_text(DARKTABLE.replace('xmp:Rating="4"', 'dc:description="Mine."'))
    assert "Kept 1" in export(described(tmp_path, "New.", ["cat"]), "xmp")
    export(tmp_path / "r.parquet", "xmp", overwrite=True)
    assert exiftool(sidecar)["Description"] == "New." and "Mine." not in sidecar.read_text()


def test_a_short_name_goes_to_the_raw_file_of_a_pair(tmp_path):
    (tmp_path / "a.NEF").write_bytes(b"raw")
    rows = [
        row(photo(tmp_path / "a.jpg"), caption="Of the JPEG."),
        row(tmp_path / "a.NEF", caption="Of the RAW."),
    ]
    export(save(tmp_path / "r.jsonl", rows), "xmp", xmp_name="short")
    assert files_in(tmp_path) == ["a.NEF", "a.jpg", "a.xmp", "r.jsonl"]
    assert "Of the RAW." in (tmp_path / "a.xmp").read_text()


@pytest.mark.parametrize("content", [DARKTABLE[:400], "<notes/>"])
def test_a_sidecar_that_cannot_be_read_is_left_alone(tmp_path, content):
    (tmp_path / "a.jpg.xmp").write_text(content)
    assert "Could not export 1" in export(described(tmp_path, "New.", ["cat"]), "xmp", overwrite=True)
    assert (tmp_path / "a.jpg.xmp").read_text() == content


def test_captions_in_the_tags_style_are_keywords_and_columns_can_be_named(tmp_path):
    rows = [row(photo(tmp_path / "a.jpg"), caption="red, blue patch.", place="Oslo", title="Mine")]
    results = save(tmp_path / "r.parquet", rows, {"task": "caption", "style": "tags"})
    export(results, "xmp")
    text = (tmp_path / "a.jpg.xmp").read_text()
    assert "<rdf:li>blue patch</rdf:li>" in text and "dc:description" not in text
    export(results, "xmp", column="title", columns="place")
    text = (tmp_path / "a.jpg.xmp").read_text()
    assert "<rdf:li>Oslo</rdf:li>" in text and '"x-default">Mine<' in text


def test_takes_a_table_that_was_joined_by_other_means(tmp_path):
    joined = {"id": "a", "source": str(photo(tmp_path / "a.jpg")), "caption": "A cat.", "labels": ["pet"]}
    export(save(tmp_path / "r.jsonl", [joined]), "xmp")
    text = (tmp_path / "a.jpg.xmp").read_text()
    assert "<rdf:li>pet</rdf:li>" in text and '"x-default">A cat.<' in text


def test_a_slash_nests_no_keyword_and_a_repeat_mends_one_that_did(tmp_path, exiftool):
    sidecar = tmp_path / "a.jpg.xmp"
    results = described(tmp_path, "New.", ["indoor/outdoor"])
    export(results, "xmp")
    whole = exiftool(sidecar)
    assert [whole[name] for name in FIELDS] == [["indoor/outdoor"]] * 2 + [["indoor\u2215outdoor"]]
    sidecar.write_text(sidecar.read_text().replace("\u2215", "/"))
    export(results, "xmp")
    assert exiftool(sidecar) == whole and export(results, "xmp").startswith("The export is up to date")
    export(described(tmp_path, "New.", ["cat"]), "xmp")
    assert [exiftool(sidecar)[name] for name in FIELDS] == [["cat"]] * 3


def test_a_repeat_mends_the_sidecar_of_an_earlier_release(tmp_path, exiftool):
    exiftool(photo(tmp_path / "a.jpg"), "-XMP:Rating=5", "-EXIF:ImageDescription=Mine.")
    sidecar = tmp_path / "a.jpg.xmp"
    exiftool(sidecar, "-XMP-dc:Description=Old.", *(f"-{name}=cat" for name in FIELDS))
    logged = {"path": "a.jpg.xmp", "digest": "0" * 64, "caption": "Old.", "keywords": [["cat"]]}
    (tmp_path / ".r.parquet.exports").write_text(json.dumps(logged) + "\n")
    export(described(tmp_path, "Old.", ["dog"]), "xmp")
    tags = exiftool(sidecar)
    assert (tags["Rating"], tags["Description"], tags["TagsList"]) == (5, "Mine.", ["dog"])


def test_a_later_search_takes_no_keyword_of_an_earlier_one_away(tmp_path, exiftool):
    hit = {"id": "a.jpg", "source": str(photo(tmp_path / "a.jpg")), "score": 0.5}
    for query in ("dog", "beach"):
        export(save(tmp_path / "hits.jsonl", [hit | {"query": query}]), "xmp")
    assert exiftool(tmp_path / "a.jpg.xmp")["Subject"] == ["dog", "beach"]


def test_the_jpeg_of_a_pair_does_not_take_the_raw_files_sidecar(tmp_path, exiftool):
    exiftool(photo(tmp_path / "a.jpg"), "-XMP:Rating=5")
    exiftool(tmp_path / "a.xmp", "-XMP:Rating=2", "-SidecarForExtension=NEF")
    export(described(tmp_path, "New.", []), "xmp")
    assert exiftool(tmp_path / "a.jpg.xmp")["Rating"] == 5
