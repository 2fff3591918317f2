import json
import os

import pytest


def media(row):
    return [(item.kind, os.path.basename(item.location)) for item in row.media]


def test_images_videos_sounds_and_text_mix_in_one_manifest(read, write):
    rows = [
        {"image": "a.jpg"},
        {"images": ["b.jpg", "a.jpg"], "prompt": "Compare."},
        {"video": "c.gif"},
        {"path": "d.mp4"},
        {"audio": "e.wav", "image": "a.jpg"},
        {"Question": "Why?"},
        {"image": None, "text": "Hello"},
        {"id": "empty", "image": "", "prompt": " "},
    ]
    result = read(write("m.jsonl", "\n".join(map(json.dumps, rows))))
    assert [media(row) for row in result.rows] == [
        [("image", "a.jpg")],
        [("image", "b.jpg"), ("image", "a.jpg")],
        [("video", "c.gif")],
        [("video", "d.mp4")],
        [("image", "a.jpg"), ("audio", "e.wav")],
        [],
        [],
        [],
    ]
    assert result.ids == ["a.jpg", '["b.jpg", "a.jpg"]', "c.gif", "d.mp4", "a.jpg", "6", "7", "empty"]
    assert result.errors == [None] * 7 + ["manifest"]
    assert result.dataset.has_video and result.rows[5].cell("question") == "Why?"


@pytest.mark.parametrize(
    "cell",
    ["a.jpg;b.jpg", "a.jpg | b.jpg", '"a.jpg, b.jpg"', '"[""a.jpg"", ""b.jpg""]"', "\"['a.jpg', 'b.jpg']\""],
)
def test_a_list_of_images_in_a_csv_cell(read, write, cell):
    (row,) = read(write("m.csv", f"images,n\n{cell},1\n")).rows
    assert media(row) == [("image", "a.jpg"), ("image", "b.jpg")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("image_1,image_2\na.jpg,b.jpg", [("image", "a.jpg"), ("image", "b.jpg")]),
        ("image,video\na.jpg,clip-7", [("image", "a.jpg")]),
        ("url,video\nhttps://example.com/watch,a.mp4", [("video", "a.mp4")]),
        ("path,audio\na.jpg,b.wav", [("image", "a.jpg"), ("audio", "b.wav")]),
        ('images,n\n"https://example.com/w_1,h_2/a.jpg",1', [("image", "a.jpg")]),
        ("image\na.gif", [("image", "a.gif")]),
        ("image\na.webm", [("video", "a.webm")]),
        ("prompt\nWhat is 2, plus 2?", []),
    ],
)
def test_which_cells_are_media(read, write, text, expected):
    result = read(write("m.csv", text))
    assert media(result.rows[0]) == expected and result.errors == [None]
    assert result.dataset.has_video == any(kind == "video" for kind, _ in expected)


def test_a_named_column_is_the_media_beside_audio(read, write):
    (row,) = read(write("m.csv", "clip,audio\na.mp4,b.wav\n"), image_column="clip").rows
    assert media(row) == [("video", "a.mp4"), ("audio", "b.wav")]


def test_inline_data_is_never_copied(read, write):
    url = "data:image/png;base64,AAAA"
    cells = [url, url + "BBBB", ["a.jpg", url], {"bytes": "AAAA", "path": "a.png"}]
    manifest = write("m.jsonl", "\n".join(json.dumps({"image": cell}) for cell in cells))
    result = read(manifest)
    assert result.ids == ["1", "2", "3", "4"] and result.cells == [{}] * 4 and result.types == {}
    assert result.rows[0].source == str(manifest) and result.rows[0].media[0].location == url
    assert result.rows[3].media[0].data == b"\0\0\0"
    assert len({row.stamp for row in result.rows}) == 4


def test_a_row_of_several_files_changes_with_any_of_them(read, write):
    manifest = write("m.jsonl", '{"images": ["a.jpg", "b.jpg"]}')
    assert read(manifest).rows[0].stamp == ""
    write("a.jpg"), write("b.jpg")
    before = read(manifest).rows[0].stamp
    write("b.jpg", "longer")
    assert read(manifest).rows[0].stamp not in ("", before)
