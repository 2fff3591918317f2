import os
import subprocess
import sys
from contextlib import closing, nullcontext
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps
from print_samples import LETTER, pdf, printed, shown

from vlmbatch import ocr
from vlmbatch.media import MediaLoader
from vlmbatch.media.decoded import Picture, Word
from vlmbatch.media.source import MediaSource
from vlmbatch.ocr.cores import strips_in
from vlmbatch.ocr.text_layer import TextLayer
from vlmbatch.options import MediaOptions
from vlmbatch.results.kinds import KINDS
from vlmbatch.rows import Media

TEXT = "\n".join(LETTER)
OWN = shown(LETTER[0]) + shown(LETTER[1], y=80)
SCAN = "q 192 0 0 66 10 54 cm /Scan Do Q\n"


def read(data):
    media = Media("image", data=data)
    with closing(MediaLoader(MediaOptions())) as loader:
        return ocr.read(MediaSource(media, None, lambda size: loader.load(media, size), loader, nullcontext))


def assert_boxes_hold_the_ink(reading, image):
    ink, boxed = np.asarray(image.convert("L")) < 128, np.zeros(image.size[::-1], bool)
    for line in reading.lines:
        boxed[int(line["y1"]) : int(line["y2"]) + 1, int(line["x1"]) : int(line["x2"]) + 1] = True
    assert (ink & boxed).sum() > 0.98 * ink.sum() and boxed.sum() < 10 * ink.sum()


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_turned_picture_reads_as_the_upright_one(degrees):
    reading = read(image := printed().rotate(-degrees, expand=True))
    assert (reading.text, reading.method, reading.quarters) == (TEXT, "ocr", degrees // 90)
    assert_boxes_hold_the_ink(reading, image)


def test_dark_mode():
    assert read(printed(ink="#ccc", ground="#202124")).text == TEXT


def test_an_item_keeps_its_price_on_a_skewed_receipt():
    items = [("Coffee beans", "12.40"), ("Whole milk", "1.85"), ("Grand total", "14.25")]
    lines = [
        (x, 15 + 26 * n, text)
        for n, item in enumerate(items)
        for x, text in zip((15, 290), item, strict=True)
    ]
    image = printed(lines, (370, 110)).rotate(8, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    assert read(image).text.splitlines() == [" ".join(item) for item in items]


def test_a_picture_without_print_has_no_text():
    photo = Image.open(Path(__file__).parents[2] / "sample_data" / "brick_wall.jpg").resize((200, 200))
    for image in (photo, Image.new("RGB", (1, 1)), Image.new("RGB", (900, 2), "white")):
        assert read(image).lines == []


@pytest.mark.long
def test_no_line_is_lost_or_doubled_where_the_tiles_of_a_long_picture_meet():
    lines = [f"Message number {n}" for n in range(100, 260)]
    text = read(printed(lines, (400, 32 * len(lines) + 40))).text
    assert text.replace(" ", "") == "\n".join(lines).replace(" ", "")


@pytest.mark.long
def test_small_print_in_a_large_picture():
    image = printed([(1500, 1900, LETTER[1])], (3000, 2000), font_size=22)
    image.paste(printed(LETTER[:1], (1200, 220), font_size=150), (100, 100))
    assert read(image).text == TEXT


@pytest.mark.parametrize("entries", ["", "/Rotate 90", "/Rotate 180 /CropBox [10 40 230 125]", "/Rotate 270"])
def test_a_pdfs_own_text_is_taken_and_placed_on_the_page_as_it_is_shown(entries):
    reading = read(data := pdf(OWN + "10 60 200 1 re f", entries=entries))
    assert (reading.text, reading.method) == (TEXT, "pdf")
    with closing(MediaLoader(MediaOptions())) as loader:
        assert_boxes_hold_the_ink(reading, loader.load(Media("image", data=pdf(OWN, entries=entries))).image)
        assert loader.load(Media("image", data=data)).image.size == (reading.width, reading.height)


@pytest.mark.parametrize("font", ["Shifted", "Private"])
def test_a_font_that_names_its_letters_falsely_is_read_from_the_page(font):
    reading = read(pdf(shown(LETTER[0]) + shown(LETTER[1], y=80, font=font)))
    assert (reading.text, reading.method) == (TEXT, "pdf+ocr")


def test_a_scan_with_a_stamp_has_both():
    reading = read(pdf(SCAN + shown("Scanned on Monday", y=20), picture=printed()))
    assert (reading.text, reading.method) == (f"{TEXT}\nScanned on Monday", "pdf+ocr")


@pytest.mark.parametrize(("first", "method"), [(LETTER[0], "pdf"), ("lnvo1ce 2O4l7", "ocr")])
def test_a_scanners_own_text_stands_only_if_it_is_good(first, method):
    with closing(MediaLoader(MediaOptions())) as loader:
        scan = loader.load(Media("image", data=pdf(OWN))).image
    hidden = shown(first, how="3 Tr") + shown(LETTER[1], y=80, how="3 Tr")
    reading = read(pdf(f"q 240 0 0 130 0 0 cm /Scan Do Q {hidden}", picture=scan))
    assert (reading.text, reading.method) == (TEXT, method)


def test_text_that_the_page_does_not_show_is_left_out():
    hidden = shown("White on white", y=50, how="1 g") + shown("Off the page", x=400)
    assert read(pdf(OWN + hidden + shown("Blacked out", y=20) + "15 14 100 20 re f")).text == TEXT


def test_raised_digits_stay_raised():
    page = shown("Up to 10") + shown("12", 66, 105, size=7) + shown("cells in 2024", 78)
    assert read(pdf(page)).text == "Up to 10¹² cells in 2024"


def test_a_form_that_draws_its_labels_first_is_read_row_by_row():
    rows = [("Name", "Café Zürich"), ("Total", "14.25")]
    page = "".join(
        shown(row[side], 20 + 120 * side, 100 - 20 * n) for side in (0, 1) for n, row in enumerate(rows)
    )
    assert read(pdf(page)).text == "Name Café Zürich\nTotal 14.25"


@pytest.mark.parametrize("turn", ["", "/Rotate 90"])
def test_a_forms_fields_are_taken_as_they_were_filled_in(turn):
    rows = [
        ("Code", 200, "/Tx /V (Il1-O0)"),
        ("Grade", 200, "/Tx /V (B)"),
        ("Member", 104, "/Btn /V /Yes /AS /Yes"),
        ("Retired", 104, "/Btn /V /Off /AS /Off"),
    ]
    page = "".join(shown(label, y=104 - 25 * n) for n, (label, _, _) in enumerate(rows))
    fields = " ".join(
        f"<< /Subtype /Widget /T ({label}) /Rect [90 {100 - 25 * n} {right} {114 - 25 * n}] /FT {more} >>"
        for n, (label, right, more) in enumerate(rows)
    )
    form = b"/Catalog /AcroForm << /Fields [] /DA (/Plain 12 Tf 0 g) /DR << /Font << /Plain 3 0 R >> >> >>"
    reading = read(pdf(page, entries=f"{turn} /Annots [{fields}]").replace(b"/Catalog", form))
    assert (reading.text, reading.method) == ("Code Il1-O0\nGrade B\nMember ☑\nRetired ☐", "pdf")


def test_it_needs_no_opencv_and_turns_telemetry_off_before_the_runtime_starts():
    program = """
import os, sys
class Watch:
    def find_spec(self, name, *_):
        assert name != "cv2" and (name != "onnxruntime" or os.environ["ORT_DISABLE_TELEMETRY"] == "1")
sys.meta_path.insert(0, Watch())
from PIL import Image
from vlmbatch import ocr
assert ocr.find_lines(Image.new("RGB", (9, 9))) == [] and "onnxruntime" in sys.modules
"""
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"ORT_DISABLE_TELEMETRY": "0"}, check=True
    )


def in_any_script(text):
    if not (font := next(Path("/usr/share/fonts").rglob("DejaVuSans.ttf"), None)):
        pytest.skip("there is no font with Greek and Cyrillic letters")
    image = Image.new("RGB", (480, 70), "white")
    ImageDraw.Draw(image).text((10, 8), text, "black", ImageFont.truetype(font, 20), spacing=10)
    return image


@pytest.mark.parametrize(
    ("text", "is_doubtful"),
    [
        ("Καλημέρα", True),
        ("ΣΥΝΟΛΟ 45,20", True),
        ("Tổng cộng 250.000 đồng. Cảm ơn quý khách", True),
        ("Größere Änderungen, proszę zapłacić", False),
        ("The angle θ is 50% of the other", False),
    ],
)
def test_a_row_that_lost_letters_is_doubtful(text, is_doubtful):
    reading = read(in_any_script(text))
    assert (reading.text != text) == KINDS["text"].is_doubtful({"lines": reading.lines}) == is_doubtful


@pytest.mark.parametrize(("text", "is_invisible"), [("Tổng cộng tiền hàng", True), ("ΜΗΝΑΣ", False)])
def test_a_pdfs_text_is_not_judged_by_letters_that_the_recogniser_lacks(text, is_invisible):
    image = in_any_script(text)
    word = Word(text, 10 + 27j, ImageOps.invert(image).getbbox()[2] + 27j, 20, 1, True, is_invisible)
    assert [one.text for one in TextLayer([word], Picture.of(image, image.size)).strips] == [text]


def test_print_in_a_script_that_the_recogniser_lacks_is_marked_and_scores_low():
    reading = read(in_any_script("Счёт на оплату номер 4471\nПросим оплатить в течение недели"))
    assert "4471" in reading.text and "\ufffd" in reading.text
    assert max(line["score"] for line in reading.lines) < 0.6


@pytest.mark.long
def test_a_few_tiny_lines_on_a_large_screen():
    lines = ["Error 4071 while saving the report", *LETTER]
    screen = printed(
        [(20, 20 + 15 * n, line) for n, line in enumerate(lines)], (3840, 2160), "#9df", "#222", 13
    )
    assert read(screen).text.replace(" ", "") == "\n".join(lines).replace(" ", "")


def test_lines_that_the_detector_joined_across_a_gutter_are_parted():
    text = "some running text in a column"
    right = 20 + round(ImageFont.load_default(14).getlength(text))
    image = printed(
        [(x, 10 + 20 * n, text) for x in (20, right + 14) for n in range(5)], (460, 120), font_size=14
    )
    marked = np.zeros((120, 460), np.float32)
    for top in range(16, 100, 20):
        marked[top : top + 6, 22 : right - 2] = marked[top : top + 6, right + 16 : 2 * right - 8] = 1
    marked[56:62, 22 : 2 * right - 8] = 1
    lengths = [one.length for one in strips_in(marked, image)]
    assert len(lengths) == 10 and max(lengths) < right


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "marks"),
    [
        ("openstax_caculus_pg_273", [f"{number}. " for number in range(150, 160)]),
        ("mathfuncs", ["Euler", "Pythagorean", "Fundamental Theorem", "Maxwell"]),
        ("mathfuncs_colswitch", ["Euler", "Pythagorean", "Fundamental Theorem", "Maxwell"]),
    ],
)
def test_real_pages_come_in_order_as_pdfs_and_as_pictures(shared_data, name, marks):
    data = (shared_data / "pages" / f"{name}.pdf").read_bytes()
    with closing(MediaLoader(MediaOptions())) as loader:
        picture = loader.load(Media("image", data=data)).image
    for text in (read(data).text, read(picture).text):
        places = [text.index(mark.strip()) for mark in marks]
        assert places == sorted(places)
