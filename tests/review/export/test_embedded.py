"""A new XMP sidecar hides nothing that the photo holds."""

import io
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pillow_heif
import pytest
from media.dng import dng
from PIL import Image, PngImagePlugin
from review.samples import export, job, photo, row, save, video

from vlmbatch.review.export.xmp.captions import is_caption

RATED = ("-XMP:Rating=5", "-XMP:Label=Red", "-XMP:Title=Harbour", "-XMP:Creator=Åse", "-XMP:Subject=holiday")
CAMERA_TEXTS = [
    *("OLYMPUS DIGITAL CAMERA         ", "SONY DSC", "KODAK Digital Still Camera", "SAMSUNG CAMERA PICTURES"),
    *("MOULTRIE DIGITAL GAME CAMERA", "<KENOX S1050  / Samsung S1050>", " " * 31, "DCIM\\100GOPRO"),
    *(
        "DCIM\\101MEDIA\\DJI_0042.JPG",
        "DCIM/100MEDIA/DJI_0042.JPG",
        "IMG_2041",
        "beach.jpg",
        "default",
        "cof",
    ),
    *("oznorWO", "Exif_JPEG_420", "KONICA MINOLTA DIGITAL CAMERA", "Created with GIMP", "Screenshot"),
    *("Processed with VSCO with c1 preset", "filter: 0; module: a; touch: (-1.0, -1.0); sceneMode: 8"),
    *(
        "Maker:S,Date:2017-9-14,Ver:6,Lens:Kan03",
        "<Digimax S600 / Kenox S600>",
        '{"scene":"auto"}',
        "ACME X100",
    ),
]
CAPTIONS = [
    *("Acme", "Left: Ann, middle: Bo, right: Cy", "Ann: 3, Bo: 5, Cy: 7", "summer_holiday_2019_at_the_lake"),
    *("2019年の夏にiPhoneで撮った家族と湖のほとりの楽しい一日の写真です", "Made with adobe bricks"),
    *(
        "Our first day at the lake",
        "cat",
        "SUMMER 1998",
        "1998",
        "Mum/Dad",
        "My new camera",
        "東京の夜",
        "🎂",
    ),
    *(
        "Dad with his Olympus camera",
        "Made with love",
        "Note: ask Åse",
        "HAPPY PICTURE",
        "At 10:30, or 11:15",
    ),
    *("St. Ives", "Cam and Sony at the game", "Sam/Alex/Kim", "Left: Ann, right: Bo", "Created by Åse"),
]


def raw(path):
    path.write_bytes(dng(Image.new("RGB", (320, 200), "red")))
    return path


def heic(path):
    pillow_heif.from_pillow(Image.new("RGB", (64, 64), "red")).save(path)
    return path


def exported(paths, *labels):
    rows = [row(path, alt="Ours.", tags=list(labels or ["boat"])) for path in paths]
    results = job(paths[0].parent.parent / "r.parquet", rows, alt="caption", tags="classify")
    return export(results, "xmp")


@pytest.fixture
def darktable(tmp_path_factory):
    """Imports a folder, and gives what the library then knows of each photo."""
    if not shutil.which("darktable-cli"):
        pytest.skip("darktable-cli is not on the PATH")

    def run(folder):
        home = tmp_path_factory.mktemp("darktable")
        core = ["--configdir", home, "--cachedir", home, "--library", home / "library.db", "--disable-opencl"]
        output = [home / "out/$(ID).jpg", "--width", "16", "--height", "16"]
        command = ["darktable-cli", folder, *output, "--core", *core, "--conf", "write_sidecar_files=never"]
        subprocess.run(command, capture_output=True, check=True)
        with closing(sqlite3.connect(home / "library.db")) as library:
            library.execute("ATTACH ? AS data", [str(home / "data.db")])
            tags = "SELECT name FROM tagged_images JOIN data.tags ON tagid = id WHERE imgid = ?"
            return {
                name: {
                    "stars": flags & 7,
                    "colours": library.execute(
                        "SELECT color FROM color_labels WHERE imgid = ?", [id]
                    ).fetchall(),
                    "texts": {
                        text for (text,) in library.execute("SELECT value FROM meta_data WHERE id = ?", [id])
                    },
                    "tags": {
                        tag for (tag,) in library.execute(tags, [id]) if not tag.startswith("darktable|")
                    },
                }
                for id, name, flags in library.execute("SELECT id, filename, flags FROM images").fetchall()
            }

    return run


@pytest.mark.long
def test_darktable_keeps_stars_colour_title_creator_and_keywords(tmp_path, exiftool, darktable):
    folder = tmp_path / "photos"
    rated = [photo(folder / "a.jpg"), raw(folder / "b.dng"), heic(folder / "c.heic")]
    for path in rated:
        exiftool(path, *RATED)
    older = ["-EXIF:Rating=3", "-EXIF:Artist=Åse", "-IPTC:Keywords=holiday", "-EXIF:ImageDescription=Mine."]
    exiftool(raw(folder / "d.dng"), *older)
    exported([*rated, folder / "d.dng"], "in/out", "1,000 lakes")
    library = darktable(folder)
    tags = {"holiday", "in/out", "1\u201a000 lakes"}
    assert library.pop("d.dng") == {"stars": 3, "colours": [], "texts": {"Åse", "Mine."}, "tags": tags}
    whole = {"stars": 5, "colours": [(0,)], "texts": {"Harbour", "Åse", "Ours."}, "tags": tags}
    assert library == {path.name: whole for path in rated}


def test_every_kind_of_file_hands_its_metadata_on(tmp_path, exiftool):
    folder = tmp_path / "photos"
    paths = [photo(folder / f"a.{ending}") for ending in ("png", "tif", "webp", "avif", "gif", "jpg")]
    paths += [video(folder / "a.mp4"), video(folder / "a.mov"), raw(folder / "a.dng")]
    exiftool(folder, *RATED)
    jpeg, tiff = paths[5].read_bytes(), paths[-1].read_bytes()
    xmp = Image.open(io.BytesIO(jpeg)).info["xmp"]
    boxes = [(b"ftyp", b"crx \0\0\0\1"), (b"uuid", bytes(16) + xmp), (b"mdat", b"pixels")]
    layouts = {
        "a.orf": tiff[:2] + b"RO" + tiff[4:],
        "a.raf": b"FUJIFILM".ljust(84) + (92).to_bytes(4) + len(jpeg).to_bytes(4) + jpeg,
        "a.cr3": b"".join((8 + len(content)).to_bytes(4) + name + content for name, content in boxes),
    }
    for name, content in layouts.items():
        paths.append(folder / name)
        paths[-1].write_bytes(content)
    exported(paths)
    wanted = {
        "Rating": 5,
        "Label": "Red",
        "Title": "Harbour",
        "Creator": ["Åse"],
        "Subject": ["holiday", "boat"],
    }
    for path in paths:
        tags = exiftool(f"{path}.xmp")
        assert {name: tags.get(name) for name in wanted} == wanted and "Warning" not in tags, path.name


def test_edits_that_the_pixels_already_show_are_not_handed_on(tmp_path, exiftool):
    paths = [photo(tmp_path / "photos/a.jpg"), raw(tmp_path / "photos/b.dng")]
    exiftool(
        tmp_path / "photos",
        "-XMP-crs:Exposure2012=1",
        "-XMP-GCamera:MicroVideo=1",
        "-XMP-exif:GPSLatitude=59.9",
    )
    history = (
        b'<rdf:Description xmlns:darktable="http://darktable.sf.net/" darktable:history_end="3"/></rdf:RDF>'
    )
    with Image.open(paths[0]) as image:
        image.save(paths[0], xmp=image.info["xmp"].replace(b"</rdf:RDF>", history))
    exported(paths)
    of_jpeg, of_raw = (exiftool(f"{path}.xmp") for path in paths)
    assert "GPSLatitude" in of_jpeg and not {"Exposure2012", "MicroVideo", "History_end"} & of_jpeg.keys()
    assert of_raw["Exposure2012"] == 1


@pytest.mark.parametrize(
    "field", ["EXIF:ImageDescription", "EXIF:UserComment", "XPComment", "XMP:Description"]
)
def test_a_persons_caption_stays_and_a_cameras_gives_way(tmp_path, exiftool, field):
    own, stamped = photo(tmp_path / "photos/own.jpg"), photo(tmp_path / "photos/stamped.jpg")
    exiftool(own, f"-{field}=Åse’s first day at the lake")
    exiftool(stamped, f"-{field}=OLYMPUS DIGITAL CAMERA    ")
    assert "Kept 1 because the photo has a caption of its own" in exported([own, stamped])
    tags = exiftool(f"{own}.xmp")
    assert tags["Description"] == "Åse’s first day at the lake" and "ImageDescription" not in tags
    tags = exiftool(f"{stamped}.xmp")
    assert tags["Description"] == tags["ImageDescription"] == "Ours."


def test_a_caption_that_was_replaced_on_request_stays_replaced(tmp_path, exiftool):
    exiftool(path := photo(tmp_path / "photos/a.jpg"), "-EXIF:ImageDescription=Mine.")
    exported([path])
    export(tmp_path / "r.parquet", "xmp", overwrite=True)
    assert exported([path]).startswith("The export is up to date")
    assert exiftool(f"{path}.xmp")["Description"] == "Ours."


def test_a_cameras_text_is_told_from_a_persons():
    assert [text for text in CAMERA_TEXTS if is_caption(text, "Acme X100")] == []
    assert [text for text in CAPTIONS if not is_caption(text, "Acme X100")] == []


def test_a_canons_owner_is_the_creator(tmp_path, shared_data, exiftool):
    (tmp_path / "photos").mkdir()
    path = shutil.copyfile(shared_data / "formats/pillow/flower.jpg", tmp_path / "photos/a.jpg")
    exiftool(path, "-Canon:OwnerName=Ann")
    exported([path])
    assert exiftool(f"{path}.xmp")["Creator"] == ["Ann"]


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("xmp", [b"\xff\xfe<", b"<a/>", b"<x:xmpmeta xmlns:x='adobe:ns:meta/'><rdf:RDF"])
def test_damaged_metadata_stops_no_sidecar(tmp_path, xmp):
    path = photo(tmp_path / "photos/a.jpg")
    Image.open(path).save(path, xmp=xmp, exif=b"Exif\0\0II*\0\xff\xff\0\0")
    assert exported([path]).startswith("Wrote 1 XMP sidecar")


def test_a_pngs_own_description_and_author_stay(tmp_path):
    texts = PngImagePlugin.PngInfo()
    texts.add_text("Description", "祖母の家")
    texts.add_text("Author", "Åse")
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png", pnginfo=texts)
    results = save(tmp_path / "r.jsonl", [row(tmp_path / "a.png", caption="Ours.", label="house")])
    assert "has a caption of its own" in export(results, "xmp")
    sidecar = (tmp_path / "a.png.xmp").read_text()
    assert all(text in sidecar for text in ("祖母の家", "Åse", "house")) and "Ours." not in sidecar
