"""`inspect`: facts about files, with no model."""

import io
import json
import shutil
import subprocess
import sys
import tomllib
from datetime import datetime
from pathlib import Path

import av
import imagecodecs
import numpy as np
import pillow_heif
import pytest
from media.dng import dng
from PIL import ExifTags, Image, ImageEnhance, ImageFilter
from PIL.TiffImagePlugin import IFDRational
from spoiled import spoil

import vlmbatch
from vlmbatch.media.metadata import Shot, read_shot
from vlmbatch.tasks.inspect.places import place_at
from vlmbatch.tasks.inspect.quality import measure

SAMPLES = Path(__file__).parents[2] / "sample_data"
CAT = Image.open(SAMPLES / "cat.jpg").convert("RGB")
NOON = datetime(2019, 7, 14, 12, 30, 5)
IN_RIO = Shot(NOON, "NIKON D750", -22.95, -43.21)
RIO = {1: "S", 2: (22, 57, 0), 3: "W", 4: (43, 12, 36)}


def exif(gps=RIO, taken="2019:07:14 12:30:05", orientation=1, make="NIKON CORPORATION", model="NIKON D750"):
    tags = Image.Exif()
    tags.update({271: make, 272: model, 274: orientation, 306: "2024:01:02 03:04:05"})
    tags[ExifTags.IFD.Exif] = {36867: taken} if taken else {}
    tags[ExifTags.IFD.GPSInfo] = gps
    return tags.tobytes()


def saved(format="JPEG", image=CAT, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file


@pytest.fixture
def trip(desk):
    Path("photos/trip").mkdir(parents=True)
    CAT.save("photos/trip/rio.jpg", exif=exif(orientation=6))
    CAT.save("photos/plain.png")
    return desk


def test_each_fact_of_a_photo_and_null_for_what_it_lacks(trip, out):
    done = trip("inspect", "photos", "-o", out)
    assert (done.code, done.loads, "odel" in done.err) == (0, [], False)
    plain, rio = trip.rows(out)
    measured = {name: rio.pop(name) for name in ("sharpness", "brightness")}
    assert rio == {
        "id": "trip/rio.jpg",
        "source": str(Path("photos/trip/rio.jpg").absolute()),
        "name": "rio.jpg",
        "folder": "trip",
        "bytes": Path("photos/trip/rio.jpg").stat().st_size,
        "width": CAT.height,
        "height": CAT.width,
        "taken": NOON if out.endswith("parquet") else "2019-07-14T12:30:05",
        "camera": "NIKON D750",
        "latitude": -22.95,
        "longitude": -43.21,
        "place": "Rio de Janeiro, Brazil",
        **dict.fromkeys(["duration", "error", "error_kind"]),
    }
    assert measured == pytest.approx({name: plain[name] for name in measured}, abs=0.03)
    assert {plain[name] for name in ("taken", "camera", "latitude", "longitude", "place")} == {None}
    assert trip("inspect", "photos", "-o", out).ran == []


@pytest.mark.long
def test_it_imports_no_model_library(trip):
    code = "import sys, vlmbatch.cli.app as app; app.run(['inspect', 'photos']); print(*sys.modules)"
    *rows, modules = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert len(rows) == 2 and not {"mlx", "mlx_vlm", "transformers", "llvmlite"} & set(modules.split())


def test_a_file_that_is_renamed_or_moved_has_its_new_name(trip):
    trip("inspect", "photos", "-o", "out.jsonl")
    Path("photos/trip/rio.jpg").rename("photos/trip/beach.jpg")
    Path("photos").rename("album")
    trip("inspect", "album", "-o", "out.jsonl", "--prune")
    names = [(row["folder"], row["name"]) for row in trip.rows("out.jsonl")]
    assert names == [("album", "plain.png"), ("trip", "beach.jpg")]


def test_a_damaged_file_fails_alone_and_a_manifest_keeps_its_columns(trip):
    trip.write("photos/bad.jpg", "decode")
    trip.write("list.csv", "image,name\nphotos/bad.jpg,Bad\nphotos/plain.png,Tom\nphotos/gone.jpg,Gone\n")
    assert trip("inspect", "list.csv", "-o", "out.parquet").code == 3
    assert [(row["name"], row["input_name"], row["error_kind"]) for row in trip.rows("out.parquet")] == [
        ("bad.jpg", "Bad", "decode"),
        ("plain.png", "Tom", None),
        ("gone.jpg", "Gone", "not_found"),
    ]


def test_a_job_tests_and_names_the_facts_and_records_no_model_for_them(trip, out):
    job = '[[step]]\nname = "file"\ntask = "inspect"\n'
    trip.write("job.toml", job)
    assert "no model is used" in trip("run", "job.toml", "photos", "-m", "big").err
    trip("run", "job.toml", "photos", "-o", out)
    later = '[[step]]\ntask = "caption"\nprompt = "In {file_place}."\nwhen = "file_taken >= \'2019-07\'"\n'
    trip.write("job.toml", job + later)
    done = trip("run", "job.toml", "photos", "-o", out, "-m", "big")
    assert (done.code, done.steps) == (0, ["trip/rio.jpg caption"])
    assert trip.column(out, "caption") == [None, "? In Rio de Janeiro, Brazil."]
    assert trip.column(out, "file_name") == ["plain.png", "rio.jpg"] and "file" not in trip.rows(out)[0]
    assert str(trip.column(out, "file_taken")[1]).replace("T", " ") == str(NOON)
    trip.write("job.toml", job + 'detail = "high"')
    assert "uses no model" in trip("run", "job.toml", "photos").err


def test_no_other_task_gives_a_position(trip):
    for task in (["caption"], ["embed"], ["classify", "--labels", "a,b"]):
        trip(*task, "photos", "-o", f"{task[0]}.jsonl")
    assert trip("report", "caption.jsonl").code == 0
    written = b"".join(file.read_bytes() for file in Path().glob("*.*") if file.is_file())
    assert b"rio.jpg" in written and not any(word in written for word in (b"-22.95", b"Janeiro", b"NIKON"))


def test_python_takes_files_images_and_arrays(trip):
    inputs = ["photos/trip/rio.jpg", Image.open("photos/trip/rio.jpg"), np.asarray(CAT)]
    with vlmbatch.Model() as model:
        file, image, array = results = list(model.inspect(inputs))
        table = model.run([{"name": "file", "task": "inspect"}], inputs).to_arrow()
    assert (file.name, file.taken, file.place) == ("rio.jpg", NOON, "Rio de Janeiro, Brazil")
    assert (image.name, image.bytes, image.taken, array.taken, array.width) == (
        None,
        None,
        NOON,
        None,
        CAT.width,
    )
    assert (
        table["file_taken"].to_pylist()
        == vlmbatch.to_arrow(results)["taken"].to_pylist()
        == [NOON, NOON, None]
    )
    assert trip.events("load") == []


def test_each_page_and_segment_is_measured_by_itself(desk):
    soft = CAT.filter(ImageFilter.GaussianBlur(8))
    CAT.save("pages.pdf", save_all=True, append_images=[soft, CAT])
    with av.open("clip.mp4", "w", options={"movflags": "use_metadata_tags"}) as clip:
        tags = {"creationdate": "2019-07-14T12:30:05-0300", "location.ISO6709": "-22.9500-043.2100+012.000/"}
        tags |= {"make": "Apple", "model": "iPhone 8"}
        clip.metadata.update({f"com.apple.quicktime.{name}": value for name, value in tags.items()})
        stream = clip.add_stream("mpeg4", rate=1, width=320, height=240, bit_rate=4_000_000)
        for frame in [*(av.VideoFrame.from_image(one.resize((320, 240))) for one in (CAT, soft)), None]:
            clip.mux(stream.encode(frame))
    done = desk("inspect", "pages.pdf", "clip.mp4", "--pages", "--segment", 1)
    rows = list(map(json.loads, done.out.splitlines()))
    assert [(row["page"], row["start"], row["sharpness"] > 0.25) for row in rows] == [
        *((1, None, True), (2, None, False), (3, None, True)),
        *((None, 0, True), (None, 1, False)),
    ]
    facts = [rows[-1][name] for name in ("duration", "width", "taken", "camera", "place")]
    assert facts == [2, 320, NOON.isoformat(), "Apple iPhone 8", "Rio de Janeiro, Brazil"]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "JXL", "late PNG"])
def test_metadata_is_read_from_each_format(format):
    small = CAT.resize((64, 48))
    if format == "HEIF":
        pillow_heif.from_pillow(small).save(file := io.BytesIO(), exif=exif())
    elif format == "JXL":
        file = io.BytesIO(imagecodecs.jpegxl_encode_jpeg(saved("JPEG", small, exif=exif()).getvalue()))
    elif format == "late PNG":  # with its metadata after the pixels
        data = saved("PNG", small, exif=exif()).getvalue()
        start, end = data.index(b"eXIf") - 4, data.index(b"IDAT") - 4
        file = io.BytesIO(data[:start] + data[end:-12] + data[start:end] + data[-12:])
    else:
        file = saved(format, small, exif=exif())
    assert read_shot(file) == IN_RIO


@pytest.mark.skipif(not shutil.which("exiftool"), reason="exiftool is not on the PATH")
def test_metadata_that_exiftool_writes_into_raw_and_tiff(tmp_path):
    (tmp_path / "a.dng").write_bytes(dng(CAT.resize((64, 48))))
    CAT.save(tmp_path / "a.tif")
    tags = ["-Make=NIKON CORPORATION", "-Model=NIKON D750", "-DateTimeOriginal=2019:07:14 12:30:05"]
    tags += ["-GPS:GPSLatitude*=-22.95", "-GPS:GPSLongitude*=-43.21"]
    subprocess.run(["exiftool", "-q", "-overwrite_original", *tags, tmp_path], check=True)
    raw, plain = ((tmp_path / name).read_bytes() for name in ("a.dng", "a.tif"))
    for data in (raw, plain, b"IIRO" + plain[4:]):  # the last has Olympus's signature
        assert read_shot(io.BytesIO(data)) == IN_RIO


def test_a_raw_file_without_a_date_of_its_own_has_its_previews():
    jpeg = saved(exif=exif()).getvalue()
    assert read_shot(io.BytesIO(dng(CAT, jpeg[:2] + jpeg[20:]))) == IN_RIO  # a camera writes no JFIF header


@pytest.mark.parametrize(
    ("tags", "changes"),
    [
        ({"gps": {1: "N", 2: (0, 0, 0), 3: "E", 4: (0, 0, 0)}}, {"latitude": None, "longitude": None}),
        ({"gps": RIO | {9: "V"}}, {"latitude": None, "longitude": None}),
        ({"gps": RIO | {2: (IFDRational(0, 0),) * 3}}, {"latitude": None, "longitude": None}),
        ({"gps": RIO | {2: (122, 0, 0)}}, {"latitude": None, "longitude": None}),
        ({"gps": {1: "S", 2: (22, 57, 0)}}, {"latitude": None, "longitude": None}),
        ({"gps": RIO | {2: (22, 57, IFDRational(0, 0))}}, {}),
        ({"taken": "2019-07-14T12:30:05+02:00\0\0"}, {}),
        ({"taken": None}, {"taken": datetime(2024, 1, 2, 3, 4, 5)}),
        ({"taken": "0000:00:00 00:00:00", "make": "", "model": " "}, {"taken": None, "camera": None}),
        ({"make": "Apple\0\0", "model": "iPhone 8  "}, {"camera": "Apple iPhone 8"}),
    ],
)
def test_metadata_as_devices_really_write_it(tags, changes):
    assert read_shot(saved(exif=exif(**tags))) == IN_RIO._replace(**changes)


def test_a_date_in_xmp_alone_and_damaged_exif():
    xmp = b'<rdf:Description photoshop:DateCreated="2019-07-14T12:30:05.25"/>'
    assert read_shot(saved(xmp=xmp)) == Shot(NOON)
    assert read_shot(saved(exif=b"Exif\0\0nonsense")) == Shot()


@pytest.mark.parametrize(
    ("latitude", "longitude", "place"),
    [
        (48.8584, 2.2945, "Paris, France"),  # the Eiffel Tower, and not its quarter
        (40.7580, -73.9855, "New York City, United States"),
        (
            40.7250,
            -74.0600,
            "Jersey City, United States",
        ),  # within New York's reach, but in another state
        (-33.8568, 151.2153, "Sydney, Australia"),
        (46.0207, 7.7491, "Zermatt, Switzerland"),
        (1.29, 103.85, "Singapore"),
        (30, -40, None),
        (23, 20, None),
        (-90, 180, None),
    ],
)
def test_places(latitude, longitude, place):
    assert place_at(latitude, longitude) == place


@pytest.mark.parametrize("name", ["astronaut", "coffee", "rocket", "photographer"])
def test_sharpness_follows_blur_and_neither_size_nor_brightness_nor_the_ground(name):
    photo = Image.open(SAMPLES / f"{name}.jpg").convert("RGB")
    soft, (width, height) = photo.filter(ImageFilter.GaussianBlur(photo.width / 80)), photo.size

    def forms(image):
        sizes = (image.resize((round(width * by), round(height * by))) for by in (0.6, 3))
        return [measure(one)[0] for one in (image, *sizes, ImageEnhance.Brightness(image).enhance(0.2))]

    sharp = forms(photo)
    assert max(sharp) - min(sharp) < 0.06 and max(forms(soft)) < 0.2
    mask = Image.new("L", photo.size)
    mask.paste(255, (width // 3, height // 3, width * 2 // 3, height * 2 // 3))
    for ground in (soft, Image.new("RGB", photo.size, "white")):
        assert measure(Image.composite(photo, ground, mask.filter(ImageFilter.GaussianBlur(8))))[0] > 0.3


def test_the_cleaning_recipes_limits_drop_the_spoiled_photos_and_few_others(desk, shared_data):
    spoiled = spoil(shutil.copytree(shared_data / "classes/images", Path("photos")).iterdir())
    steps = tomllib.loads((SAMPLES.parent / "configs/clean-dataset.toml").read_text())["step"]
    desk("inspect", "photos", "-o", "facts.jsonl")
    limits = steps[1]["when"].removeprefix("keep AND ").replace("file_", "")
    listed = desk("export", "facts.jsonl", "--to", "csv", "--columns", "id", "--where", f"NOT ({limits})").out
    dropped, names = set(listed.split()[1:]), {file.name for file in spoiled}
    assert len(names) == 15 and dropped >= names and len(dropped - names) <= 3


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (2, 2), (300, 200), (70_000, 2)])
def test_a_plain_picture_has_its_grey_as_brightness_and_no_sharpness(size):
    assert measure(Image.new("RGB", size, (51, 51, 51))) == pytest.approx((0, 0.2), abs=1e-3)
