import base64
import datetime
import decimal
import functools
import http.server
import io
import itertools
import json
import sqlite3
import threading
import wave

import mlx.core as mx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image, ImageSequence

from vlmbatch import UsageError, VlmbatchError
from vlmbatch.api.inputs import Inputs
from vlmbatch.options import InputOptions
from vlmbatch.tasks.templates import named_cells


@pytest.fixture
def texts(model):
    def caption(inputs, *prompt, **options):
        return [one.error or one.caption for one in model.caption(inputs, *prompt, max_tokens=8, **options)]

    return caption


FORMS = {
    "str": lambda path, array: str(path),
    "Path": lambda path, array: path,
    "file URL": lambda path, array: path.as_uri(),
    "data URL": lambda path, array: "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode(),
    "bytes": lambda path, array: path.read_bytes(),
    "bytearray": lambda path, array: bytearray(path.read_bytes()),
    "file": lambda path, array: io.BytesIO(path.read_bytes()),
    "PIL": lambda path, array: Image.fromarray(array),
    "numpy": lambda path, array: array,
    "float CHW": lambda path, array: array.transpose(2, 0, 1) / 255,
    "lazy MLX": lambda path, array: mx.array(array[::-1].copy())[::-1],
    "bfloat16 MLX": lambda path, array: mx.array(array).astype(mx.bfloat16),
    "Hugging Face cell": lambda path, array: {"image": {"bytes": path.read_bytes(), "path": None}},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_an_image_gives_its_caption(form, texts, paths, pixels, captions):
    def make(number):
        return FORMS[form](paths[number], pixels[number])

    assert texts(make(0)) == captions[:1]
    assert texts(map(make, (1, 2))) == captions[1:3]
    if "cell" not in form:
        assert texts([{"Image": make(3)}, {"images": [make(4)]}]) == captions[3:5]


def test_collections_of_images(texts, paths, pixels, captions):
    names = list(map(str, paths))

    class Indexed:  # as a torch Dataset is
        __len__, __getitem__ = lambda self: 6, lambda self, index: paths[index]

    for inputs in [
        *(paths[0].parent, str(paths[0].parent / "*.png"), np.stack(pixels), mx.array(np.stack(pixels))),
        *(np.array(names), pd.Series(names), pl.Series(names), pa.chunked_array([names]), Indexed()),
    ]:
        assert texts(inputs) == captions, type(inputs)
    assert texts([]) == []


def test_urls_are_fetched_unless_forbidden(load, texts, paths, captions, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=paths[0].parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/1.png"
        assert texts(url) == texts([url]) == captions[1:2]
        with load(no_remote=True, allow_paths=paths[0].parent / "other") as confined:
            assert [one.error_kind for one in confined.caption([url, paths[0]])] == ["not_allowed"] * 2
        server.shutdown()


def test_ids_sources_and_columns(model, paths, pixels):
    rows = [
        "0.png",
        pixels[0],
        {"ID": 7, "file_name": "1.png", "label": "cat", "n": np.int8(3)},
        {"scan": pixels[0], "note": "x"},
        {"image": pixels[0], "mask": Image.new("1", (4, 4)), "depth": pixels[1], "boxes": np.eye(2)},
    ]
    results = list(model.caption(rows, max_tokens=1, root=paths[0].parent))
    assert [(one.index, one.id, one.source, one.columns, one.error) for one in results] == [
        (0, "0.png", str(paths[0]), {}, None),
        (1, "2", None, {}, None),
        (2, "7", str(paths[1]), {"file_name": "1.png", "label": "cat", "n": 3}, None),
        (3, "4", None, {"note": "x"}, None),
        (4, "5", None, {"boxes": [[1, 0], [0, 1]]}, None),
    ]
    assert list(rows[2]) == ["ID", "file_name", "label", "n"]


def test_a_wrong_item_is_that_rows_error(model, paths, pixels, captions):
    closed = Image.open(paths[0])
    closed.close()
    wrong = [
        (None, "unsupported", "NoneType"),
        (42, "unsupported", "int"),
        ([paths[0], paths[1]], "unsupported", "'images'"),
        ("", "not_found", "empty"),
        ("gone.png", "not_found", "gone.png"),
        (paths[0].parent, "unsupported", "a folder"),
        (b"junk", "decode", "Inline image"),
        (np.zeros(5), "unsupported", "shape"),
        (closed, "decode", "cannot be read"),
        (io.StringIO("text"), "decode", "StringIO"),
        ({}, "manifest", "no media column"),
        ({"image": 42, "prompt": "Hi"}, "manifest", "42"),
        ({"pic": "a.jpg", "prompt": "Hi"}, "manifest", "image_column='pic'"),
        ({"a": pixels[0], "b": pixels[1], "prompt": "Hi"}, "manifest", "image_column"),
    ]
    *failed, last = model.caption([*(item for item, _, _ in wrong), paths[0]], max_tokens=8)
    assert last.ok and last.caption == captions[0]
    for number, (result, (_, kind, words)) in enumerate(zip(failed, wrong, strict=True), 1):
        assert (result.ok, result.caption, result.error_kind) == (False, None, kind), result
        assert f"row {number}:" in result.error and words in result.error


def test_wrong_inputs_as_a_whole(model, texts, tmp_path):
    assert next(model.caption(tmp_path / "gone.jpg")).error_kind == "not_found"
    with pytest.raises(UsageError, match="not int"):
        model.caption(5)
    with pytest.raises(VlmbatchError, match="does not exist"):
        texts(tmp_path / "gone")
    with pytest.raises(VlmbatchError, match="image_column='pic'"):
        texts(pa.table({"pic": ["a.jpg"]}))


def test_items_are_copied_before_the_iterable_goes_on(texts, pixels, paths, captions, tmp_path):
    def camera():
        buffer = np.empty_like(pixels[0])
        for array in pixels:
            buffer[:] = array
            yield buffer

    def opened():
        for path in paths:
            with Image.open(path) as image:
                yield image

    first, *rest = map(Image.fromarray, pixels)
    first.save(tmp_path / "pages.tif", save_all=True, append_images=rest)
    with Image.open(tmp_path / "pages.tif") as pages:
        assert texts(ImageSequence.Iterator(pages)) == texts(camera()) == texts(opened()) == captions


def test_an_image_keeps_its_exif_orientation(texts, pixels, captions):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels[0])).save(file, "PNG", exif=exif)
    assert texts(Image.open(file)) == captions[:1]


def test_the_iterable_is_read_on_the_callers_thread(texts, paths, captions):
    database = sqlite3.connect(":memory:")  # which refuses every other thread
    database.execute("create table photos (path)")
    database.executemany("insert into photos values (?)", [(str(path),) for path in paths])
    assert texts(path for (path,) in database.execute("select path from photos")) == captions
    database.close()


def test_an_endless_iterable_is_read_lazily(model, paths, captions):
    taken = itertools.count()
    results = model.caption((paths[n % 6] for n in taken), max_tokens=8)
    assert next(taken) == 0
    assert [one.caption for one in itertools.islice(results, 12)] == (captions * 3)[1:13]
    assert next(taken) < 50


def test_rows_before_a_broken_iterable_are_not_lost(model, paths, captions):
    def broken():
        yield from paths[:3]
        raise KeyError("mine")

    seen = []
    with pytest.raises(KeyError, match="mine"):
        seen.extend(one.caption for one in model.caption(broken(), max_tokens=8))
    assert seen == captions[:3]


def test_one_prompt_for_all_or_for_each(texts, paths, captions):
    alone = [texts(paths[0], "Red?")[0], texts(paths[1], "Why not?")[0], captions[2]]
    assert alone[0] != captions[0]
    prompts = ["Red?", "Why not?", None]
    for each in (prompts, iter(prompts), pd.Series(prompts), pa.array(prompts)):
        assert texts(paths[:3], each) == alone
    rows = [{"image": path, "Prompt": prompt} for path, prompt in zip(paths, prompts, strict=False)]
    assert texts(rows) == alone
    assert texts(rows[1], "Red?") == texts(rows[1], ["Red?"]) == texts(paths[1], "Red?")
    assert texts({"image": paths[0], "colour": "Red"}, "{colour}?") == alone[:1]
    assert texts(paths[:2], itertools.repeat("Red?"))[0] == alone[0]


def test_prompts_of_another_number_are_refused(model, texts, paths):
    with pytest.raises(UsageError, match="6 inputs, but prompt has 2"):
        model.caption(paths, ["a", "b"])
    with pytest.raises(UsageError, match="6 inputs, but prompt has 2"):
        next(model.caption(paths[0].parent, ["a", "b"]))
    with pytest.raises(UsageError, match="more inputs than the 2 values of prompt"):
        texts(iter(paths), ["a", "b"])
    with pytest.raises(UsageError, match="1 inputs, but prompt has 2"):
        texts(iter(paths[:1]), ["a", "b"])


TYPED = {
    "day": pa.array([datetime.date(2020, 1, 2), None]),
    "price": pa.array([decimal.Decimal("1.50"), None]),
    "small": pa.array([1, 2], pa.int8()),
    "tags": pa.array([["a"], []]),
}


def test_tables_keep_the_types_of_their_columns(model, paths, captions):
    images = [{"bytes": path.read_bytes(), "path": path.name} for path in paths[:2]]
    table = pa.table({"id": ["a", "b"], "scan": images, **TYPED})
    in_pandas = table.to_pandas(types_mapper=pd.ArrowDtype)
    frames = (pl.from_arrow(table), in_pandas, table.to_pandas())
    for inputs in (table, table.to_batches()[0], table.to_reader(1), *frames):
        got = model.caption(inputs, max_tokens=8).to_arrow()
        assert got.column_names[-5:] == ["error_kind", *TYPED]
        assert got.select(["id", "caption"]).to_pydict() == {"id": ["a", "b"], "caption": captions[:2]}
        assert got.select(list(TYPED)).to_pydict() == pa.table(TYPED).to_pydict()
        assert got["small"].type == pa.int8()


def test_a_dataframe_of_objects_keeps_its_index(model, pixels, captions):
    frame = pd.DataFrame({"scan": [Image.fromarray(pixels[0]), None, pixels[2]], "n": [1.5, None, 3]})
    frame.index = [30, 10, 20]
    got = model.caption(frame, max_tokens=8).to_pandas()
    assert list(got.index) == [30, 10, 20] and "scan" not in got
    assert got.caption[[30, 20]].tolist() == [captions[0], captions[2]]
    assert got.error_kind[10] == "manifest" and got.n[20] == 3


def test_a_named_index_is_a_column(model, paths):
    frame = pd.DataFrame({"id": ["x", "y"], "path": paths[:2]}).set_index("id")
    got = model.caption(frame, max_tokens=1).to_pandas()
    assert got.id.tolist() == list(got.index) == ["x", "y"]
    assert got.path.tolist() == list(map(str, paths[:2]))


def test_a_manifest_and_its_rows_as_dicts_agree(model, paths, tmp_path):
    rows = [
        {"key": "a", "pic": str(paths[0]), "mixed": 1, "label": {"x": 1}},
        {"key": "b", "pic": "/no/such.png", "mixed": [2], "late": 0.5},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"image_column": "pic", "id_column": "key", "max_tokens": 2}
    from_file, from_dicts = (
        model.caption(one, **options).to_arrow() for one in (tmp_path / "rows.jsonl", rows)
    )
    assert from_file.schema == from_dicts.schema
    assert from_file.drop_columns("error").to_pylist() == from_dicts.drop_columns("error").to_pylist()
    assert [one.columns["mixed"] for one in model.caption(tmp_path / "rows.jsonl", **options)] == [1, [2]]


def test_videos_images_and_text_mix(model, clip, paths, pixels):
    rows = [clip, {"video": clip.read_bytes()}, {"images": (paths[0], pixels[1])}, {"prompt": "Hello"}]
    results = list(model.caption(rows, frames=2, max_tokens=4))
    assert [one.error for one in results] == [None] * 4
    assert [len(one.frame_times or ()) for one in results] == [2, 2, 0, 0]
    assert results[0].caption == results[1].caption
    assert results[2].prompt_tokens > next(model.caption(paths[0], max_tokens=1)).prompt_tokens + 16
    assert len(next(model.caption(clip.parent, media="video", fps=1, max_tokens=1)).frame_times) == 3


def test_a_model_that_cannot_hear_fails_only_the_sound(model, paths, captions):
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    heard, seen = model.caption([{"audio": sound.getvalue()}, paths[0]], max_tokens=8)
    assert (heard.error_kind, seen.caption) == ("unsupported", captions[0])


def test_segments_give_several_results_for_an_input(model, clip, paths):
    results = model.caption([clip, paths[0]], segment=2, frames=1, max_tokens=1)
    assert [(one.index, one.start, one.end) for one in results] == [(0, 0, 2), (0, 2, 3), (1, None, None)]


def test_an_image_in_memory_is_stamped_by_its_content():
    def stamp(item):
        return Inputs([item], InputOptions(), fingerprint=True).row_of(item, 0).stamp

    def palette(colour):
        image = Image.new("P", (2, 2))
        image.putpalette(colour)
        return image

    def makers():
        yield from (Image.new("RGB", size, fill) for size in ((2, 3), (3, 2)) for fill in ("red", "blue"))
        yield from (Image.new(mode, (2, 2)) for mode in ("RGBA", "CMYK"))
        yield from (palette(colour) for colour in ([255, 0, 0], [0, 0, 255]))
        yield from (np.full(shape, fill, np.uint8) for shape in ((2, 3, 3), (3, 2, 3)) for fill in (0, 1))
        yield from (b"one", io.BytesIO(b"two"), {"images": [Image.new("L", (1, 1))] * 2})

    stamps = [stamp(item) for item in makers()]
    assert len(set(stamps)) == len(stamps) and stamps == [stamp(item) for item in makers()]


@pytest.mark.parametrize("container", [list, iter, pa.Table.from_pylist])
def test_nested_and_missing_keys_are_read_as_in_a_manifest(container):
    items = [{"data": {"image": b"one"}, "title": "Dusk"}, {"data": {"image": b"two"}}]
    inputs = Inputs(container(items), InputOptions(image_column="data.image"))
    inputs.open()
    rows = [inputs.row_of(item, index) for index, item in enumerate(inputs.items)]
    assert [row.media[0].data for row in rows] == [b"one", b"two"] and items[0]["data"] == {"image": b"one"}
    assert [named_cells("{title}", row) for row in rows] == [{"title": "Dusk"}, {"title": None}]
