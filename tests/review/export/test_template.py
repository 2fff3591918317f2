"""`--template`, for sidecars and XMP."""

from datetime import datetime
from xml.etree import ElementTree

import pytest
from review.samples import FAILED, box, export, files_in, job, photo, row, save

import vlmbatch
from vlmbatch.errors import UsageError

FULL = {
    "caption": "A dog, (asleep).",
    "place": "Lyon",
    "taken": "2019-07-04T12:30:00",
    "n": 3,
    "price": "9.5",
}


def filled(folder, template, **columns):
    results = save(folder / "r.jsonl", [row(photo(folder / "a.jpg"), **FULL | columns)])
    export(results, "sidecar", template=template)
    return (folder / "a.txt").read_text().removesuffix("\n")


@pytest.mark.parametrize(
    ("template", "both", "no_place", "no_date", "neither"),
    [
        ("{caption} ({place}, {taken:%Y})", "C. (Lyon, 2019)", "C. (2019)", "C. (Lyon)", "C."),
        ("{place}, {taken:%Y}: {caption}", "Lyon, 2019: C.", "2019: C.", "Lyon, C.", "C."),
        ("{caption} | {place} - {taken:%Y}", "C. | Lyon - 2019", "C. | 2019", "C. | Lyon", "C."),
        (
            "sks {place}, {caption} {taken:%Y}.",
            "sks Lyon, C. 2019.",
            "sks, C. 2019.",
            "sks Lyon, C.",
            "sks, C.",
        ),
        (
            "{caption} Taken in {place} in {taken:%B %Y}.",
            "C. Taken in Lyon in July 2019.",
            "C. Taken in July 2019.",
            "C. Taken in Lyon.",
            "C.",
        ),
        (
            "{caption} Place: {place}. ©{taken:%Y}",
            "C. Place: Lyon. ©2019",
            "C. ©2019",
            "C. Place: Lyon.",
            "C.",
        ),
        ("{caption}{? {place}, {taken:%Y} aufgenommen.}", "C. Lyon, 2019 aufgenommen.", "C.", "C.", "C."),
        ("{caption} {{{place}}}{? [{taken:%y}]}", "C. {Lyon} [19]", None, "C. {Lyon}", None),
    ],
)
def test_what_is_null_leaves_no_trace(tmp_path, template, both, no_place, no_date, neither):
    for text, nulls in (
        (both, []),
        (no_place, ["place"]),
        (no_date, ["taken"]),
        (neither, ["place", "taken"]),
    ):
        assert text is None or filled(tmp_path, template, caption="C.", **dict.fromkeys(nulls)) == text


def test_formats_suit_dates_and_numbers_also_in_text(tmp_path):
    template = "{taken:%-d %b} {shot:%H:%M} {price:.2f} {n:03} {n:.0%} {place:.2}"
    assert filled(tmp_path, template, shot="2020:01:02 08:15:00") == "4 Jul 08:15 9.50 003 300% Ly"


def test_a_cells_text_is_never_cleaned_or_read_as_a_template(tmp_path):
    caption = "A {place} () , ,\\1 in"
    assert filled(tmp_path, "{caption} ({place})", caption=caption, place=None) == caption


def test_fields_lists_and_answers_are_named_as_in_a_condition(tmp_path):
    answers = [{"question": "Is it 3.5: yes?", "answer": "No"}, {"question": "Why?", "answer": "So"}]
    more = {"data": {"a b": 1}, "boxes": [box("cat"), box("dog"), box("cat")], "answers": answers}
    template = '{Data.a b}; {boxes}; {answers."Is it 3.5: yes?"}; {answers.1}'
    assert filled(tmp_path, template, **more) == "1; cat, dog; No; So"


@pytest.mark.parametrize("format", ["sidecar", "xmp"])
@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("{captoin}", "no such column; it has id, source"),
        ("{caption.x}", "caption has no fields"),
        ("{place:%Y}", "'Lyon' is no date"),
        ("{n:%Y}", "3 is no date"),
        ("{place:.1f}", "'Lyon' is no number"),
        ("{empty:what}", "no format"),
        ("{caption", "a stray {"),
        ("{}", "a stray {"),
        ("{? {caption}", "no } closes"),
        (" ", "is empty"),
    ],
)
def test_a_wrong_template_is_refused_before_any_write(tmp_path, format, template, said):
    results = save(tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg"), **FULL, empty=None)])
    with pytest.raises(UsageError) as refusal:
        export(results, format, template=template)
    assert said in str(refusal.value) and files_in(tmp_path) == ["a.jpg", "r.jsonl"]


def test_a_job_gives_text_only_to_rows_with_a_sound_caption(tmp_path):
    good = {"alt": "A dog.", "alt_finish_reason": "stop", "alt_error": None, "kind": "dog", "kind_score": 0.9}
    good |= {"kind_error": None, "taken": datetime(2019, 7, 4), "day": "2019-07-04"}
    changes = {
        "a": {},
        "weak": {"kind_score": 0.1},
        "skipped": {"alt": None, "alt_finish_reason": None},
        "empty": {"alt": ""},
        "failed": {"alt": None, "alt_error": "It broke."} | FAILED,
        "cut": {"alt": "A dog on", "alt_finish_reason": "length"},
        "odd": {"day": "last summer"},
    }
    rows = [row(photo(tmp_path / f"{name}.jpg"), **good | own) for name, own in changes.items()]
    results = job(tmp_path / "r.parquet", rows, alt="caption", kind="classify")
    done = vlmbatch.export(results, "sidecar", template="{alt} ({kind}, {taken}, {day:%Y})", min_score=0.5)
    texts = {path.stem: path.read_text() for path in tmp_path.glob("*.txt")}
    assert texts == {
        "a": "A dog. (dog, 2019-07-04 00:00:00, 2019)\n",
        "weak": "A dog. (2019-07-04 00:00:00, 2019)\n",
    }
    assert (done.ok, done.count) == (False, 2) and "odd.jpg (in day, 'last summer' is no date" in done.summary

    for template, expected in (
        ("{alt} ({taken:%Y})", "A dog. (2019)"),
        ("{taken:%Y}: {alt}", "2019: A dog."),
    ):
        assert vlmbatch.export(results, "xmp", template=template, where="id = 'a.jpg'").ok
        packet = ElementTree.parse(*tmp_path.glob("*.xmp"))
        found = (packet.find(f".//{{*}}{name}//{{*}}li").text for name in ("description", "subject"))
        assert list(found) == [expected, "dog"]
