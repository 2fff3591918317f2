"""`search` over the text and captions of a result."""

import json
import re
import shlex
import unicodedata
from pathlib import Path

import pyarrow as pa
import pytest
from cli import toys
from PIL import Image, ImageDraw, ImageFont
from review.samples import job, save

import vlmbatch
from vlmbatch.search import given


def read(id, text, **more):
    """As `ocr` writes it."""
    lines = [{"text": line, "score": 0.9} for line in (text or "").splitlines()]
    own = {"id": id, "source": f"/scans/{id}", **more, "text": text, "lines": lines}
    return own | {"error": None, "error_kind": None}


def scores(query, *texts, **options):
    table = pa.Table.from_pylist([read(str(number), text) for number, text in enumerate(texts)])
    hits = {hit.id: hit.score for hit in vlmbatch.Model().search(table, query, top_k=99, **options)}
    return [hits.get(str(number)) for number in range(len(texts))]


@pytest.mark.parametrize(
    ("query", "exact", "close", "others"),
    [
        (
            "20417",
            ["No. 20417.", "#20417\n"],
            ["INV20417", "2O417", "20,417", "020417"],
            ["204170", "120417", "20418"],
        ),
        ("12.50", ["Total 12.50 €"], ["12,50", "RM12.50"], ["1250", "112.50", "12.501", "12 50"]),
        (
            "INV-2024/0042",
            ["inv-2024/0042"],
            ["INV 2024-0042", "lNV-2O24/OO42"],
            ["INV-2024/0043", "INV-0042"],
        ),
        ("1234.56", ["1234.56"], ["1.234,56", "1\u202f234,56", "1\xa0234,56"], ["123456", "11,234.56"]),
        ("1 234,56", ["1 234,56"], ["1234,56"], ["123456"]),
        ("234.56", ["'234.56'"], ["RM234.56"], ["1,234.56", "1'234.56"]),
        ("250000", ["250000"], ["250.000", "250,000.00"], ["1.250.000", "250.000.000"]),
        ("50", ["50"], ["50.00", "No.050"], ["12.50", "1,050", "50,000"]),
        ("2024", ["2024"], ["15.03.2024", "2024.03.15"], []),
        ("5551234567", ["5551234567"], ["(555) 123-4567", "555.123.4567"], ["55512345.67"]),
        ("555-123-4567", ["555-123-4567"], ["5551234567"], []),
        ("4111111111111111", ["4111111111111111"], ["4111-1111-1111-1111"], []),
        ("น้ำ", ["ค่าน้ำประปา"], [], ["นา"]),
        ("㈱山田", ["㈱山田商店"], [], ["山田"]),
        ("DE89 3704 0044", ["DE89 3704\n0044"], ["DE8937040044"], ["DE89 3704 0045"]),
        ("café", ["CAFE", unicodedata.normalize("NFD", "Café!")], ["cafés", "cafe5"], ["cafeteria", "safe"]),
        ("STRASSE", ["Straße"], ["Hauptstraße"], ["Strand"]),
        ("ﬁnal Łódź", ["FINAL LODZ"], ["Lodz, the final"], ["final"]),
        ("москва", ["МОСКВА"], ["Москвы"], ["Минск"]),
        ("发票", ["增值税发票号码"], ["发 票"], ["发送"]),
        (
            "invoice",
            ["Invoice:"],
            ["lnvoice", "inv0ice", "invoce", "invoxce", "in-\nvoice", "TAXINVOICE"],
            ["voice", "involve"],
        ),
        ("modern", ["modern"], ["rnodern", "modem"], ["model"]),
        ("cat", ["a cat."], ["Cats"], ["location", "eat", "car", "category"]),
        ("horse", ["horse"], ["h0rse"], ["house"]),
        ("1055", ["1055"], ["1O55"], ["loss"]),
        ("a dog on the beach", ["A dog on the beach."], ["Two dogs at a beach."], ["A dog on the sofa."]),
        ("vitamin A", ["Vitamin A"], [], ["Vitamin C"]),
    ],
)
def test_exact_words_come_first_then_close_ones_and_no_others(query, exact, close, others):
    assert scores(query, *exact) == [1] * len(exact)
    assert all(0.6 < (score or 0) < 1 for score in scores(query, *close)) if close else True
    assert scores(query, *others, None) == [None] * (len(others) + 1)


@pytest.mark.parametrize(
    "query",
    [
        '"',
        "*",
        ".*",
        "a|b",
        "(",
        "\\",
        "%",
        "NOT x",
        "x OR y",
        "[z-a]",
        "') OR 1 --",
        "\\Q \\x{",
        "\0",
        "w" * 5000,
    ],
)
def test_a_query_is_never_syntax(query):
    assert scores(query, f"see {query} here", "a plain one") == [1, None]


def test_min_score_is_a_plain_threshold():
    texts = "red car", "red", "blue"
    assert scores("red car", *texts, min_score=0.4) == [1, 0.475, None]
    assert scores("red car", *texts, min_score=0) == [1, 0.475, 0]


def test_hits_have_the_usual_columns_and_load_no_model(desk, out, monkeypatch):
    monkeypatch.setattr(given, "_ROWS_AT_ONCE", 2)
    texts = [None, "lnvoice 7", 'say "hi", {', "Invoice 7", "invoice", "Invoice 7"]
    save(Path(out), [read("a.pdf", text, page=page) for page, text in enumerate(texts, 1)])
    done = desk(
        "search", out, out, "-q", "invoice 7", "-q", "hi", "-q", "absent", "--top-k", 2, "-o", "hits.jsonl"
    )
    assert (done.code, done.loads, "No text holds 'absent'" in done.err) == (0, [], True)
    hit = {"query": "invoice 7", "id": "a.pdf", "source": "/scans/a.pdf", "score": 1.0}
    assert desk.rows("hits.jsonl") == [hit | {"page": 4}, hit | {"page": 6}, hit | {"query": "hi", "page": 3}]
    assert "no effect on a search of text" in desk("search", out, "-q", "x", "--dtype", "int8").err


@pytest.mark.parametrize("form", [{"sort_keys": True}, {"separators": (",", ":")}, {"ensure_ascii": False}])
def test_jsonl_from_other_programs_is_read_whole(desk, form):
    rows = [read("a", "old\nline") | {"text": "Corrigé"}, read("b", "x"), read("c", "corrigé")]
    text = "\r\n\r\n".join(json.dumps(row, **form) for row in rows)
    done = desk("search", desk.write("r.jsonl", text[:-30]), "-q", "corrige", "-q", "old")
    assert [json.loads(line)["id"] for line in done.out.splitlines()] == [
        "a"
    ] and "line 5 is cut off" in done.err


def test_it_reads_the_texts_of_a_job_and_nothing_else(desk):
    row = {"id": "a", "source": None, "kind": "owl", "alt": "A sign.", "words": "Stop", "error": None}
    job(
        Path("r.parquet"),
        [row | {"error_kind": None, "text": "mine"}],
        kind="classify",
        alt="caption",
        words={"task": "ocr", "result": "text"},
    )
    found = desk("search", "r.parquet", "-q", "stop sign", "-q", "owl", "-q", "mine").out
    assert [json.loads(line)["query"] for line in found.splitlines()] == ["stop sign"]
    assert '"mine"' in desk("search", "r.parquet", "-q", "mine", "--by", "text").out


def test_captions_corrections_pipes_and_pictures(desk, monkeypatch):
    toys.install(monkeypatch)
    desk.write("photos/a.jpg", "cat")
    desk.write("photos/b.jpg", "dog")
    desk.write("m.csv", "image,text\nphotos/a.jpg,dog\nphotos/b.jpg,cat\n")
    desk("caption", "m.csv", "-o", "c.jsonl")
    desk.correct("c.jsonl", {"id": "photos/a.jpg", "caption": "Tom"})
    desk("embed", "c.jsonl", "-o", "v.parquet")

    def found(*arguments, piped=None):
        with open(piped or "/dev/null") as stdin:
            monkeypatch.setattr("sys.stdin", stdin)
            done = desk("search", *arguments)
        assert done.code == 0, done.err
        return [json.loads(line)["id"][-5] for line in done.out.splitlines()]

    assert (found("c.jsonl", "-q", "tom"), found("c.jsonl", "-q", "cat")) == (["a"], [])
    assert found("-q", "tom", piped="c.jsonl") == found("-", "-q", "cat", piped="m.csv") == ["a"]
    for pictures in (["c.jsonl", "--by", "pictures"], ["m.csv"], ["v.parquet"]):
        assert found(*pictures, "-q", "cat") == ["a"]
    assert found("c.jsonl", "--like", "photos/b.jpg") == ["b"]
    assert desk("search", "c.jsonl", "photos", "-q", "cat").code == 2
    assert desk("search", "photos", "-q", "cat", "--by", "text").code == 2


@pytest.mark.real_model
def test_the_recipe_finds_a_screenshot(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = {
        "wifi": "WiFi password: tulip-88",
        "order": "Order 40217 has shipped",
        "other": "Order 40218 is late",
    }
    Path("screenshots").mkdir()
    for name, text in shown.items():
        image = Image.new("RGB", (400, 120), "#202124")
        ImageDraw.Draw(image).text((20, 45), text, "white", ImageFont.load_default(24))
        image.save(f"screenshots/{name}.png")
    section = (
        (Path(__file__).parents[2] / "docs" / "search.md").read_text().split("## Finding a screenshot")[1]
    )
    for line in re.findall(r"^vlmbatch (.*)", section.split("\n## ")[0], re.MULTILINE):
        assert command(*shlex.split(line, comments=True))[0] == 0
    found = sorted(str(path.relative_to("found")) for path in Path("found").glob("*/*.png"))
    assert found == ["order 40217/order.png", "wifi password/wifi.png"]
