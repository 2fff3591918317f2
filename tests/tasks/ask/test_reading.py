"""Which pictures are read before they are asked about. The reader is the real one."""

import csv
import functools
import http.server
import re
import shlex
import shutil
import threading
from pathlib import Path

import pytest
from PIL import Image
from print_samples import pdf, printed, shown

from vlmbatch import ocr
from vlmbatch.media.decoded import Picture
from vlmbatch.rows import Media
from vlmbatch.tasks.ask import Ask, reading

ROOT = Path(__file__).parents[3]
LINES = ["Corner Market", "Date 21/03/2024", "Subtotal 11.00", "Total 12.50", "Cash 20.00"]


def holds_print(image):
    return ocr.holds_print(Picture.of(image.convert("RGB"), image.size))


def test_a_glance_finds_a_little_small_print_and_passes_over_photos():
    letter = printed([(60, 700 + 16 * n, line) for n, line in enumerate(LINES)], (620, 877), font_size=11)
    assert holds_print(letter) and holds_print(letter.rotate(90, expand=True))
    assert holds_print(printed(LINES, (320, 220), "white", "black"))
    photos = [Image.open(file) for file in (ROOT / "sample_data").glob("*.jpg")]
    blanks = [Image.new("RGB", size, "white") for size in ((1, 1), (3000, 2), (620, 877))]
    assert not any(map(holds_print, photos + blanks))


@pytest.fixture
def prompts(noise, run, monkeypatch):
    """Gives the text that the model was shown for each row."""
    seen, prompt = [], noise.prompter.prompt
    monkeypatch.setattr(
        noise.prompter, "prompt", lambda said, *rest: seen.append(said[-1]) or prompt(said, *rest)
    )

    def ask(row, *questions, **options):
        task = Ask(list(questions), max_tokens=2, **options)
        run(noise, task, [])
        seen.clear()
        reading.forget()
        (record,) = run(noise, task, [row])
        assert record["error"] is None
        return "\n".join(seen)

    return ask


def test_print_is_read_unless_that_is_turned_off(prompts, row):
    receipt = printed(LINES, (320, 220))
    assert "Text in the image:\n" + "\n".join(LINES) in prompts(row(receipt), "Why?")
    assert prompts(row(receipt), "Why?", ocr="never") == "Why?"
    assert "Text in image 2:\nCorner Market" in prompts(row("cat", receipt), "Why?")


def test_a_word_or_two_is_read_for_a_question_about_print(prompts, row):
    sign = printed(["Gate 14"], (200, 80))
    assert prompts(row(sign), "Why?") == "Why?"
    assert "Gate 14" in prompts(row(sign), "What does it say?")
    assert "Gate 14" in prompts(row(sign), "Why?", ocr="always")


def test_a_pdf_gives_its_own_text_beside_a_manifests(prompts, row, tmp_path):
    (tmp_path / "a.pdf").write_bytes(pdf(shown("Order 5521")))
    asked = prompts(row(Media("image", str(tmp_path / "a.pdf")), text="A note"), "{text}: why?")
    assert asked == "Text in the image:\nOrder 5521\n\nA note: why?"


@pytest.mark.real_model
@pytest.mark.long
def test_the_recipe_gives_a_sheet_of_dates_and_totals(command, tmp_path, monkeypatch, shared_data):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs")
    Path("scans").mkdir()
    for file in (shared_data / "receipts" / "images" / "059.jpg", ROOT / "sample_data" / "cat.jpg"):
        shutil.copy(file, "scans")
    Path("scans/shop.pdf").write_bytes(
        pdf("".join(shown(one, y=110 - 20 * n) for n, one in enumerate(LINES)))
    )
    recipe = (ROOT / "docs" / "ask.md").read_text().partition("### A sheet from a folder of scans")[2]
    lines = re.findall(r"^vlmbatch (.*)", recipe, re.MULTILINE)
    assert [command(*shlex.split(line))[0] for line in lines] == [0, 0, 0]
    with open("receipts.csv", encoding="utf-8-sig") as file:
        sheet = {row["id"]: (row["data.date"], row["data.total"]) for row in csv.DictReader(file)}
    assert sheet == {
        "059.jpg": ("2018-03-25", "7.6"),
        "cat.jpg": ("", ""),
        "shop.pdf": ("2024-03-21", "12.5"),
    }


def test_a_download_is_read_without_being_fetched_again(prompts, row, tmp_path):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    printed(LINES, (320, 220)).save(tmp_path / "a.png")
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        text = prompts(row(Media("image", f"http://127.0.0.1:{server.server_port}/a.png")), "Why?")
        server.shutdown()
    assert "Total 12.50" in text and asked == ["/a.png"]
