import codecs
import gzip
import json
import os
import subprocess
import sys

import pytest

from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.inputs import limits
from vlmbatch.inputs.columns import unique_names
from vlmbatch.inputs.text import CHUNK_BYTES, read_text

CLEAN = 'id,image,note\n007,a.jpg,café €5\n008,sub/b.jpg,"x, y"\n'
SAVED = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no last newline": CLEAN.strip().encode(),
    "semicolons": "id;image;note\n007;a.jpg;café €5\n008;sub/b.jpg;x, y\n".encode(),
    "tabs": "id\timage\tnote\n007\ta.jpg\tcafé €5\n008\tsub/b.jpg\tx, y\n".encode(),
    "sep line": "sep=^\nid^image^note\n007^a.jpg^café €5\n008^sub/b.jpg^x, y\n".encode(),
    "blank rows": ("\n,,\n" + CLEAN.replace("\n", "\n\n , ,\n")).encode(),
    "title": ("Shoot of May, final\nExported by hand\n\n" + CLEAN).encode(),
    "title like a header": ("Photos,,\n" + CLEAN).encode(),
    "title with a column's name": ("File,export.csv\n" + CLEAN).encode(),
    "padded": 'id, image, note\n007, a.jpg, café €5\n008, sub/b.jpg, "x, y" \n'.encode(),
    "spaces around names": CLEAN.replace("id,image,note", " ID ,image , note ").encode(),
    "joined files": CLEAN.replace("008", "\ufeffid,image,note\n008").encode(),
    "markdown fence": f"```csv\n{CLEAN}```\n".encode(),
    "comment": f"# exported in May\n{CLEAN}".encode(),
    "trailing delimiter": CLEAN.replace("5\n", "5,,\n").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, write, tmp_path, form):
    write("m.csv", SAVED[form])
    for result in (read("m.csv"), read("-", stdin=SAVED[form]), read("-", stdin=SAVED[form], chunk=1)):
        assert result.ids == ["007", "008"]
        assert result.cells == [{"image": "a.jpg", "note": "café €5"}, {"image": "sub/b.jpg", "note": "x, y"}]
        assert result.rows[1].source == str(tmp_path / "sub/b.jpg")


@pytest.mark.parametrize(
    "title",
    [
        "File,export.csv",
        "Photos,2024\nBy,Ann",
        "Kind,Image",
        "Source,https://example.com",
        "From holiday.jpg",
    ],
)
def test_a_title_may_look_like_a_header_or_a_row(read, write, title):
    result = read(write("m.csv", f"{title}\n\n{CLEAN}"))
    assert (result.ids, result.errors) == (["007", "008"], [None, None])


def test_a_cell_that_is_a_column_name_does_not_move_the_header(read, write):
    text = "id,image,kind\n1,no-extension,photo\n2,b.jpg,https://example.com\n"
    for result in (read(write("m.csv", text)), read("-", stdin=text.encode())):
        assert result.ids == ["1", "2"]


def test_guesses_are_noted_once(read, write):
    notes = read(write("m.csv", "Title\npath,url,é\na.jpg,,é\n".encode("cp1252"))).dataset.notes
    assert len(notes) == 3
    assert all(word in " ".join(notes) for word in ("Windows-1252", "line 2", "column path, not url"))


def test_csv_spectrum(read, shared_data):
    files = sorted((shared_data / "formats/csv-spectrum/csvs").glob("*.csv"))
    assert len(files) == 12
    for file in files:
        expected = json.loads((file.parent.parent / "json" / f"{file.stem}.json").read_text())
        if file.stem == "location_coordinates":  # upstream's answer has another phone number, and no list
            expected = [expected | {"Contact Phone Number": "2095257564"}]
        assert read(file, image_column=next(iter(expected[0]))).cells == expected, file.name


@pytest.mark.parametrize("bad", ['b.jpg,"open', '"b.jpg,x', "b.jpg,x,y", 'b.jpg,"x"y'])
@pytest.mark.parametrize("later", ["c.jpg,plain", 'c.jpg,"quoted"', 'c.jpg,"two\nlines"'])
def test_a_malformed_line_is_one_error_row(read, write, bad, later):
    text = f"image,note\na.jpg,x\n{bad}\n{later}\nd.jpg,x\n"
    for result in (read(write("m.csv", text)), read("-", stdin=text.encode())):
        assert result.ids == ["a.jpg", "line 3", "c.jpg", "d.jpg"]
        assert result.errors == [None, "manifest", None, None]
        assert ", line 3: " in str(result.rows[1].error)


@pytest.mark.parametrize("note", ['"Hello" she said', '"Hello', '12" record'])
def test_tab_separated_text_may_have_no_quoting(read, write, note):
    result = read(write("m.tsv", f"note\timage\n{note}\ta.jpg\nplain\tb.jpg\n"))
    assert result.cells == [{"note": note, "image": "a.jpg"}, {"note": "plain", "image": "b.jpg"}]


@pytest.mark.parametrize("head", ["image\n", "", '{"image": "z.jpg"}\n'])
def test_a_line_past_the_limit_is_one_error_row(read, write, monkeypatch, head):
    monkeypatch.setattr(limits, "LINE_BYTES", 100_000)
    result = read(write("m", f'{head}"a.jpg"\n{"x" * 300_000}\n"b.jpg"\n'))
    assert result.errors[-3:] == [None, "too_large", None] and result.ids[-1] == "b.jpg"


def test_a_cut_off_gzip_file_keeps_its_rows_and_says_so(read, write):
    data = gzip.compress(b"image\n" + b"".join(b"%d.jpg\n" % number for number in range(5000)))
    result = read(write("m.csv.gz", data[: len(data) // 2]))
    assert result.errors[-1] == "manifest"
    assert result.ids[:-1] == [f"{number}.jpg" for number in range(len(result.ids) - 1)] != []


def test_repeated_empty_and_missing_cells(read, write):
    result = read(write("m.csv", ",image,tag,tag,tag_2,\n0,a.jpg,x,y,z,\n1,b.jpg,\n"))
    assert result.cells == [
        {"column_1": "0", "image": "a.jpg", "tag": "x", "tag_3": "y", "tag_2": "z"},
        {"column_1": "1", "image": "b.jpg", "tag": "", "tag_3": None, "tag_2": None},
    ]


@pytest.mark.parametrize("name", ["Image", "File Name", "file_name", "IMAGE-PATH", "url", "img", "photo"])
def test_the_media_column_is_found_by_its_usual_names(read, write, name):
    assert read(write("m.csv", f"n,{name}\n1,a.jpg\n")).ids == ["a.jpg"]


def test_columns_can_be_named(read, write):
    result = read(
        write("m.csv", "id,SKU,image,Back Side\n1,s,a.jpg,b.jpg\n"), image_column="back_side", id_column="sku"
    )
    assert result.ids == ["s"] and result.rows[0].source.endswith("b.jpg") and result.cells[0]["id"] == "1"


@pytest.mark.parametrize(
    ("text", "options", "error", "message"),
    [
        ("sku,pic\n1,a.jpg\n", {}, VlmbatchError, "among sku, pic; name it with --image-column pic"),
        ("text,pic\nhi,a.jpg\n", {}, VlmbatchError, "--image-column pic"),
        ("pic\na.jpg\n", {}, VlmbatchError, "--image-column pic"),
        ("a,b\n1,2\n", {}, VlmbatchError, "no media column among a, b"),
        ("a.jpg,cat\nb.jpg,dog\n", {}, VlmbatchError, "no header"),
        ("image,n\na.jpg,1\n", {"image_column": "pic"}, UsageError, "no column 'pic'.*image, n"),
        ("image,n\na.jpg,1\n", {"id_column": "sku"}, UsageError, "no column 'sku'"),
        ("\x01\x02\x03\n", {}, VlmbatchError, "binary data"),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_cause(read, write, text, options, error, message):
    with pytest.raises(error, match=message):
        read(write("m.csv", text), **options)


def test_paths_start_at_the_manifest_or_the_root(read, write, tmp_path):
    manifest = write("lists/m.csv", "image\n../a.jpg\n./b.jpg\n/c.jpg\n")
    assert [row.source for row in read(manifest).rows] == [
        f"{tmp_path}/a.jpg",
        f"{tmp_path}/lists/b.jpg",
        "/c.jpg",
    ]
    assert read(manifest, root=tmp_path).rows[1].source == f"{tmp_path}/b.jpg"


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that keeps any name")
@pytest.mark.parametrize(
    ("cell", "file"),
    [
        ("sub\\a.jpg", "sub/a.jpg"),
        ("back\\slash.jpg", "back\\slash.jpg"),
        (" a.jpg ", "a.jpg"),
        (" a.jpg", " a.jpg"),
        ("caf\u00e9.jpg", "cafe\u0301.jpg"),
        ("e\u0301/\u00e9.jpg", "\u00e9/e\u0301.jpg"),
        ("caf\u00e9.jpg", "caf\udce9.jpg"),
        ("a,b.jpg", "a,b.jpg"),
        ("file://{folder}/a%20b.jpg", "a b.jpg"),
    ],
)
def test_a_path_is_found_however_it_is_spelled(read, write, tmp_path, cell, file):
    path = write(file)
    for manifest in ("m.csv", "m.txt"):
        text = "image\n" * (manifest == "m.csv") + cell.format(folder=tmp_path)
        (row,) = read(write(manifest, text)).rows
        assert row.media[0].location == str(path) and row.stamp


def test_accented_names_are_found_under_an_ascii_locale(write):
    write("café.jpg")
    write("m.csv", "image\ncafé.jpg\n")
    script = (
        "from vlmbatch.inputs import open_inputs; from vlmbatch.options import InputOptions;"
        "(row,) = open_inputs(['m.csv'], InputOptions()); open(row.media[0].location).close();"
        "assert row.id == 'caf\\xe9.jpg'"
    )
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | locale, check=True)


def test_lists_of_paths(read, write):
    text = '# holiday\nsub/a.jpg\r\n\r\n"b, c.jpg"\nhttps://example.com/x,y\ncafé.jpg\n'.encode("cp1252")
    result = read(write("list.txt", text))
    assert result.ids == ["sub/a.jpg", "b, c.jpg", "https://example.com/x,y", "café.jpg"]
    assert result.dataset.schema.names == []
    assert read("-", stdin=b"[2020] trip/a.jpg\n{b}.jpg\n").ids == ["[2020] trip/a.jpg", "{b}.jpg"]
    assert read("-", stdin=b"```text\na.jpg\n#1.jpg\n```").ids == ["a.jpg", "#1.jpg"]
    assert read("-", stdin=b"1,2.jpg\nimage\n").ids == ["1,2.jpg", "image"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_read_text(write, encoding):
    assert read_text(write("labels.txt", "café\r\ndog\rcat\n".encode(encoding))) == "café\ndog\ncat\n"


def test_read_text_names_the_file_it_cannot_read(write):
    for path in ("missing.txt", os.curdir, write("binary.txt", b"\x89PNG\0\0")):
        with pytest.raises(VlmbatchError, match=str(path)):
            read_text(path)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("offset", [-2, -1, 0, 200_000])
def test_the_first_accent_may_come_late_or_at_the_end_of_a_chunk(read, write, encoding, offset):
    head = "image,note\na.jpg,"
    data = f"{head}{'x' * (CHUNK_BYTES + offset - len(head) - 10)}\nb.jpg,café\n".encode(encoding)
    for result in (read(write("m.csv", data)), read("-", stdin=data)):
        assert result.cells[1]["note"] == "café"
        assert len(result.dataset.notes) == (encoding != "utf-8")
    assert read_text("m.csv").endswith("café\n")


def test_an_encoding_can_be_named(read, write):
    path = write("m.csv", "image,note\na.jpg,кошка\n".encode("cp1251"))
    assert "--encoding" in read(path).dataset.notes[0]
    named = read(path, encoding="cp1251")
    assert named.cells[0]["note"] == "кошка" and named.dataset.notes == []
    wrong = read(path, encoding="utf-8")
    assert wrong.cells[0]["note"].startswith("\\xea") and "not valid utf-8" in wrong.dataset.notes[0]
    assert read_text(path, "cp1251").endswith("кошка\n")
    with pytest.raises(VlmbatchError, match=r"m\.csv is not valid utf-8"):
        read_text(path, "utf-8")
    with pytest.raises(UsageError, match=r"--encoding .*klingon"):
        read(path, encoding="klingon")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that keeps any name")
def test_a_list_keeps_the_bytes_of_names_in_several_encodings(read, write):
    names = ["caf\udce9.jpg", "thé.jpg"]
    for name in names:
        write(name)
    assert read("-", stdin=os.fsencode("\n".join(names))).ids == ["caf\\xe9.jpg", "thé.jpg"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("note", ["café\0", "cafés\0", "café\x1a"])
def test_a_stray_control_byte_does_not_change_the_encoding(read, write, encoding, note):
    assert read(write("m.csv", f"image,note\na.jpg,{note}".encode(encoding))).cells[0]["note"] == note


@pytest.mark.parametrize(
    "text",
    [
        "id,text\n1,hello\n2,url\n3,https://example.com/a\n",
        "n;text\n1;image\n2;cat.jpg\n3;text\n",
        "text\nhello\ntext\nbye\n",
        "prompt\nurl\nhttps://example.com\nimage, photo\n",
        "text\nimage, photo\nhello\nbye\n",
        ",text\n0,url\n1,https://example.com\n2,x\n",
        "image\na.jpg\nimage\nb.jpg\n",
        "text\nhello\nid, text\nbye\n",
        "prompt,id,tag,\nurl,4,id,x\nhi,5,text,x\nho,6,photo,x\n",
        ",image\nhttps://example.com,a\nx,b\ntext,c\n",
        "word,text\nid,text\nkey,prompt\nfile,image\n",
        'image\na.jpg\n12" record, b.jpg\nc.jpg\n',
    ],
)
def test_a_row_that_looks_like_a_header_is_still_a_row(read, write, text):
    for result in (read(write("m.csv", text)), read("-", stdin=text.encode())):
        assert [row.origin.split()[-1] for row in result.rows] == ["2", "3", "4"]
        assert result.errors == [None] * 3


@pytest.mark.parametrize(
    "title", ["Text", "Question,What is it?,", "Prompt,Describe it\nBy,Ann", "Prompt,Describe it,May,2024"]
)
def test_a_title_may_look_like_the_header_of_text_rows(read, write, title):
    assert read(write("m.csv", f"{title}\n{CLEAN}")).ids == ["007", "008"]


def test_columns_have_a_limit_that_allows_for_a_spreadsheet_margin(read, write):
    with pytest.raises(VlmbatchError, match="16,385 columns, and the limit is 10,000"):
        read(write("m.csv", "image" + ",tag" * 16_384 + "\na.jpg\n"))
    assert read(write("m.csv", "image" + "," * 16_383 + "\na.jpg\n")).cells == [{"image": "a.jpg"}]
    assert unique_names(["tag"] * 10_000)[-1] == "tag_10000"
