"""Every flag of `export` and `report` changes what happens, or is refused."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from review.samples import SIZE, box, export, files_in, job, photo, row, save, scored, video

from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.review.export import ExportOptions
from vlmbatch.review.report import ReportOptions, write_report
from vlmbatch.store.reader import open_results

FORMATS = [
    *((format, False) for format in ("sidecar", "xmp", "srt", "csv")),
    *(
        (format, True)
        for format in ("sidecar", "srt", "imagefolder", "coco", "yolo", "label-studio", "folders")
    ),
    *((format, True) for format in ("csv", "xlsx")),
]
# Where a flag has a default, that is its value here, as it could pass for a flag that was not given.
VALUES = {
    "overwrite": True,
    "copy": True,
    "no_remote": True,
    "column": "other",
    "columns": "kind",
    "min_score": 0.5,
    "where": "id > '2.jpg' AND start IS NOT 0",
    "template": "{alt} ({kind})",
    "prefix": "a ",
    "suffix": " z",
    "extension": "txt",
    "include_unfinished": True,
    "class_map": "map.txt",
    "encoding": "cp1252",
    "val_fraction": 0.2,
    "seed": 0,
    "xmp_name": "long",
    "workbook": "absent.xlsx",
    "moved_to": "moved",
}
# What a format does anyway, and a value that it must then tell from that.
DEFAULTS = {("sidecar", "extension"): "tags", ("xmp", "xmp_name"): "short"}
DEFAULTS |= {("yolo", "val_fraction"): 0.6, ("yolo", "seed"): 1}


@pytest.fixture
def outcome(tmp_path, monkeypatch, site, capsys):
    """Runs something in a fresh folder, and gives all that it wrote, or None if it was refused."""
    served, url, _ = site
    photo(served / "far.jpg")
    sources = [*(photo(tmp_path / f"first/in/{n}.jpg") for n in range(5)), video(tmp_path / "first/in/v.mp4")]
    shutil.copytree(tmp_path / "first/in", tmp_path / "first/moved")
    for name, text in {"map.txt": "dog\ncat\n", "in/0.txt": "mine"}.items():
        (tmp_path / "first" / name).write_text(text)
    (tmp_path / "first/moved/1.jpg").write_bytes(photo(tmp_path / "turned.jpg", 3).read_bytes())
    rows = []
    for n, source in enumerate(
        [*(tmp_path / "desk/in" / path.name for path in sources), f"{url}/far.jpg"] * 2
    ):
        is_video, score = str(source).endswith("mp4"), 0.3 if n % 3 == 2 else 0.9
        columns = {"start": n // 7 * 2.0, "end": n // 7 * 2.0 + 2} if is_video else {}
        columns |= {"alt": f"Photo {n}", "alt_logprobs": [{"logprob": -2.0 if score < 0.5 else -0.1}]}
        columns |= {"kind": "cat", "kind_score": score, "kind_scores": scored(cat=score), "truth": "cat"}
        for step, label in (("where", "cat"), ("other", "dog")):
            columns |= {
                step: [box(label, score=score)],
                **{f"{step}_{name}": size for name, size in SIZE.items()},
            }
        cut = {"alt_finish_reason": "length", "where_finish_reason": "length"} if n in (3, 12) else {}
        rows += [row(source, str(source).rpartition("/")[2], **columns, **cut)] if n < 7 or is_video else []
    job(
        tmp_path / "first/r.parquet", rows, alt="caption", kind="classify", where="localize", other="localize"
    )

    def run(call):
        shutil.rmtree(desk := tmp_path / "desk", ignore_errors=True)
        monkeypatch.chdir(shutil.copytree(tmp_path / "first", desk))
        try:
            call(desk / "r.parquet")
        except VlmbatchError:
            return None
        files = {name: ((desk / name).is_symlink(), (desk / name).read_bytes()) for name in files_in(desk)}
        return files, capsys.readouterr().out

    return run


def test_the_table_of_values_has_every_flag():
    assert {field.name for field in ExportOptions.declared()} == {"output", *VALUES}


@pytest.mark.parametrize(("format", "has_output"), FORMATS)
def test_no_flag_of_export_is_ignored(outcome, format, has_output):
    output = {"csv": "o.csv", "xlsx": "o.xlsx"}.get(format, "out") if has_output else None

    def exporting(**options):
        return outcome(lambda results: export(results, format, output, **options))

    def after_an_edit(**options):
        def edit_and_repeat(results):
            before = set(files_in(results.parent))
            export(results, format, output)
            for name in set(files_in(results.parent)) - before:
                file = results.parent / name
                text = b"mine" if format != "xmp" else file.read_bytes().replace(b"Photo", b"Mine")
                if not name.endswith("class-map.json"):
                    file.unlink(), file.write_bytes(text)
            export(results, format, output, **options)

        return outcome(edit_and_repeat)

    plain, ignored = exporting(), []
    assert plain is not None and after_an_edit(overwrite=True) != after_an_edit()
    for name, value in VALUES.items():
        if name != "overwrite" and exporting(**{name: DEFAULTS.get((format, name), value)}) == plain:
            ignored.append(name)
    always_copies = has_output and format in ("sidecar", "imagefolder", "coco", "yolo")
    assert ignored == (["copy"] if always_copies else [])


def test_no_flag_of_report_is_ignored(outcome):
    def reporting(**options):
        page = ReportOptions(**{"thumbnails": 3} | options)
        return outcome(
            lambda results: write_report(open_results(results), results.with_suffix(".html"), page)
        )

    values = {
        "truth_column": "truth",
        "thumbnails": 1,
        "where": "id > '1'",
        "all_thumbnails": True,
        "no_remote": True,
        "moved_to": "moved",
    }
    assert {field.name for field in ReportOptions.declared()} == values.keys()
    plain = reporting()
    assert [name for name, value in values.items() if reporting(**{name: value}) in (plain, None)] == []


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("sidecar", {"min_score": 0.5}, "no scores for alt"),
        ("coco", {"class_map": "map.txt"}, "captions"),
        ("label-studio", {"columns": "kind_score"}, "--columns takes"),
        ("imagefolder", {"columns": " ,"}, "names no column"),
        ("yolo", {"val_fraction": 0, "seed": 1}, "--seed"),
        ("folders", {"val_fraction": 1}, "below 1"),
    ],
)
def test_a_flag_that_these_results_give_no_meaning_is_refused_before_any_write(
    tmp_path, format, options, message
):
    rows = [row(photo(tmp_path / "a.jpg"), alt="A mug.", kind="mug", kind_score=0.9)]
    results = job(tmp_path / "r.parquet", rows, alt="caption", kind="classify")
    with pytest.raises(UsageError, match=message):
        export(results, format, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["hits.jsonl", "hits.parquet"])
@pytest.mark.parametrize("format", ["xmp", "srt", "folders", "sidecar"])
def test_a_search_without_hits_says_so_and_writes_nothing(desk, format, name):
    if name.endswith("jsonl"):
        desk.write(name, "")
    else:
        pq.write_table(pa.schema(dict.fromkeys(("query", "id", "source"), pa.string())).empty_table(), name)
    done = desk("export", name, "--to", format)
    assert done.code == 0 and "has no rows, as when a search finds nothing" in done.err
    assert sorted(path.name for path in desk.folder.iterdir()) == ["echo.log", name]


def test_overwrite_clears_the_folders_of_a_search_that_now_has_no_hits(tmp_path):
    hit = {"query": "cake", "id": "a.jpg", "source": str(photo(tmp_path / "a.jpg")), "score": 0.1}
    export(save(tmp_path / "hits.jsonl", [hit]), "folders")
    export(save(tmp_path / "hits.jsonl", []), "folders", overwrite=True)
    assert files_in(tmp_path / "hits-folders") == []
