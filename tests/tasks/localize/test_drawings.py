import errno

import numpy as np
import pytest
from PIL import ExifTags, Image
from tasks.localize.doubles import RECTANGLE, Eye, box_of, photo, row_of, run

from vlmbatch.errors import UsageError
from vlmbatch.tasks.localize import Localize, drawing
from vlmbatch.tasks.localize.detections import Detection

IMAGE = photo((160, 90))


def native():
    return Eye("qwen3_vl", lambda box, _: str([round(1000 * edge) for edge in box or ()]))


def drawn(folder, row, phrases=("red",)):
    record = run(Localize(phrases, draw=folder), native(), row)
    assert (record["error"], len(record["boxes"])) == (None, 1)
    return sorted(folder.iterdir()) if folder.is_dir() else []


@pytest.mark.parametrize("size", [(300, 500), (1100, 1700)])
def test_the_box_is_drawn_on_the_upright_original(size, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo(size).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.jpg", exif=exif)
    (file,) = drawn(tmp_path / "new" / "folder", row_of(tmp_path / "turned.jpg"))
    with Image.open(file) as image:
        assert (image.size, dict(image.getexif())) == (size, {})
        left, top, right, bottom = box_of(image, "#ffd60a")
    assert (left, right, bottom) == pytest.approx(np.take(RECTANGLE, [0, 2, 3]), abs=0.01)
    assert top < RECTANGLE[1] - 0.01  # the label


@pytest.mark.parametrize("model", [Eye(), native()])
def test_a_heatmap_is_hot_on_the_thing_and_cold_where_it_is_absent(model, tmp_path):
    record = run(Localize(["red", "blue"], heatmaps=tmp_path), model, row_of(photo()))
    assert [box["label"] for box in record["boxes"]] == ["red"]
    green = {}
    for file in tmp_path.iterdir():
        with Image.open(file) as image:
            assert image.size == (640, 480)
            # What the overlay added to the photo's own share, on the thing and far from it.
            green[file.name.split(".")[1]] = image.getpixel((460, 110))[1], image.getpixel((150, 350))[1] - 58
    assert green["red"][0] > 35
    assert max(green["red"][1], *green["blue"]) < 15


def test_names_neither_collide_nor_escape(tmp_path):
    ids = [
        "a/b.jpg",
        "a_b.jpg",
        "a/b.png",
        "A/B.jpg",
        "../../up",
        "/abs",
        "..",
        "",
        "nul\0",
        "\udc80",
        "猫" * 300,
    ]
    ids += ["x" + "y" * 300, "z" + "y" * 300]
    folder = tmp_path / "deep" / "drawn"
    for id in ids:
        drawn(folder, row_of(IMAGE, id))
    drawn(folder, row_of(IMAGE, ids[0]), ["red thing"])
    drawn(folder, row_of(photo((90, 160)), ids[0]))
    run(Localize(["../" + "red 猫" * 200], heatmaps=folder), Eye(), row_of(IMAGE, "猫" * 300))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {file.parent for file in files} == {folder}
    assert len({file.name.casefold() for file in files}) == len(ids) + 3
    assert not any(file.name.startswith((".", "-")) for file in files)


def test_a_rerun_replaces_its_own_drawing(tmp_path):
    IMAGE.save(tmp_path / "a.png")
    (first,) = drawn(tmp_path / "drawn", row_of(tmp_path / "a.png", "a.png"))
    photo((90, 160)).save(tmp_path / "a.png")
    assert drawn(tmp_path / "drawn", row_of(tmp_path / "a.png", "a.png")) == [first]
    assert first.name.startswith("a_png.")
    with Image.open(first) as image:
        assert image.size == (90, 160)


@pytest.mark.parametrize("is_link", [False, True])
def test_another_file_of_that_name_is_left_alone(is_link, tmp_path, caplog):
    (file,) = drawn(tmp_path / "drawn", row_of(IMAGE))
    IMAGE.save(theirs := tmp_path / "theirs.jpg")
    before = theirs.read_bytes()
    file.unlink()
    file.symlink_to(theirs) if is_link else file.write_bytes(before)
    drawn(tmp_path / "drawn", row_of(IMAGE))
    assert file.read_bytes() == theirs.read_bytes() == before
    assert str(file) in caplog.text


def test_a_drawing_that_is_read_as_an_input_is_not_drawn_again(tmp_path):
    (file,) = drawn(tmp_path, row_of(IMAGE))
    assert drawn(tmp_path, row_of(file, file.name)) == [file]


def test_a_full_disk_costs_the_drawing_and_not_the_row(tmp_path, monkeypatch, caplog):
    def replacing(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(drawing, "replacing", replacing)
    assert drawn(tmp_path, row_of(IMAGE)) == []
    assert "No space left on device" in caplog.text


@pytest.mark.parametrize("name", ["file", "file/inside"])
def test_a_folder_that_cannot_be_made_is_refused_at_once(name, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="is not a folder"):
        Localize(["red"], heatmaps=tmp_path / name)


@pytest.mark.parametrize("phrase", ["red кошка", "red 猫 🐈", "red\n\0\u202e" + "x" * 500])
def test_any_label_can_be_drawn_even_on_a_tiny_image(phrase, tmp_path):
    assert len(drawn(tmp_path, row_of(Image.new("RGB", (2, 2), "red")), [phrase])) == 1


def test_letters_beyond_latin_are_drawn_as_themselves():
    if not drawing._installed():
        pytest.skip("no font is installed")
    images = [photo(), photo()]
    for image, phrase in zip(images, ["кошка", "пёсик"], strict=True):
        drawing.draw_heat(np.zeros((2, 2)), phrase, image)
    assert images[0].tobytes() != images[1].tobytes()


def test_labels_at_one_corner_do_not_cover_each_other():
    def lettering(*labels):
        image = Image.new("RGB", (400, 300), "white")
        drawing.draw_boxes([Detection(label, (0, 0, 0.9, 0.9)) for label in labels], list(labels), image)
        return (np.asarray(image).max(axis=2) < 100).sum()

    labels = ("bowl", "dining table", "oven")
    assert lettering(*labels) == pytest.approx(sum(map(lettering, labels)), rel=0.1)
