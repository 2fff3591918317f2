import json
from concurrent.futures import Future

import echo_model
import pytest
from PIL import Image
from print_samples import LETTER, pdf, printed, shown

import vlmbatch
from vlmbatch.engine.requests import Completion, Text
from vlmbatch.engine.service import Service

TEXT = "\n".join(LETTER)
PAGE = shown(LETTER[0]) + shown(LETTER[1], y=80)
MARKDOWN = f"# {LETTER[0]}\n\n{LETTER[1]}"


@pytest.fixture
def scans(desk):
    (folder := desk.folder / "scans").mkdir()
    (folder / "a.pdf").write_bytes(pdf(PAGE, ""))
    printed().save(folder / "b.png")
    return folder


def test_a_folder_gives_a_row_for_each_page_and_picture_and_resumes(desk, scans):
    (scans / "c.pdf").write_bytes(b"%PDF-1.4 cut short")
    first = desk("ocr", scans, "-o", "out.parquet")
    rows = desk.rows("out.parquet")
    assert (first.code, first.loads) == (3, []) and "Model: PP-OCRv6" in first.err
    assert [(row["id"], row["page"], row["text"], row["method"], row["error_kind"]) for row in rows] == [
        ("a.pdf", 1, TEXT, "pdf", None),
        ("a.pdf", 2, "", "ocr", None),
        ("b.png", None, TEXT, "ocr", None),
        ("c.pdf", None, None, None, "decode"),
    ]
    assert [line["text"] for line in rows[2]["lines"]] == LETTER and rows[2]["width"] == 320

    desk.correct("out.parquet", {"id": "a.pdf", "page": 2, "text": "A faint note"})
    (scans / "a.pdf").rename(scans / "a2.pdf")
    assert desk("ocr", scans, "-o", "out.parquet", "--prune").ran == []
    assert desk.column("out.parquet", "text") == [TEXT, "A faint note", TEXT, None]
    assert "markdown was false" in desk("ocr", scans, "-o", "out.parquet", "--markdown").err


def test_a_sidecar_keeps_the_lines_and_every_page_that_has_any(desk):
    (desk.folder / "a.pdf").write_bytes(pdf(PAGE, "", PAGE))
    assert desk("ocr", "a.pdf", "-o", "out.jsonl").code == 0
    assert desk("export", "out.jsonl", "--to", "sidecar", "--extension", "md").code == 0
    assert (desk.folder / "a.md").read_text() == f"{TEXT}\n\n{TEXT}\n"


def test_a_manifests_text_column_is_kept(desk, scans):
    (scans / "a.pdf").write_bytes(pdf(PAGE))
    desk.write("list.csv", "file,text\nscans/a.pdf,mine\n")
    for arguments, expected in [
        (["ocr"], {"text": TEXT, "input_text": "mine"}),
        (["caption", "--prompt", "{text}"], {"text": "mine", "caption": "? mine"}),
    ]:
        row = json.loads(desk(*arguments, "list.csv").out)
        assert {name: row[name] for name in expected} == expected


@pytest.mark.parametrize("flag", ["--max-tokens=9", "--model=some/model", "--detail=high"])
def test_a_models_flags_need_markdown(desk, scans, flag):
    done = desk("ocr", scans, flag)
    assert done.code == 2 and "has no effect" in done.err


def test_a_step_brings_pages_to_a_new_job_and_leaves_an_output_without_them_as_it_is(desk, scans):
    (scans / "b.png").unlink()
    first = '[[step]]\nname = "said"\ntask = "caption"\n'
    more = '[[step]]\nname = "words"\ntask = "ocr"\n'
    more += '[[step]]\nname = "again"\ntask = "caption"\nprompt = "{words}"'
    assert desk("run", desk.write("job.toml", first), "scans/a.pdf", "-o", "old.jsonl").code == 0
    desk.write("job.toml", first + more)
    steps = ["scans/a.pdf words", "scans/a.pdf again"]
    assert desk("run", "job.toml", "scans/a.pdf", "-o", "old.jsonl").steps == steps
    assert desk.column("old.jsonl", "words") == [TEXT]
    assert desk("run", "job.toml", scans, "-o", "new.jsonl").code == 0
    assert [(row["page"], row["again"]) for row in desk.rows("new.jsonl")] == [(1, f"? {TEXT}"), (2, None)]


def test_a_video_gives_each_line_once_with_its_time(tmp_path):
    frames = [printed(lines, (320, 90)) for lines in (LETTER[:1], LETTER)]
    frames[0].save(tmp_path / "a.png", save_all=True, append_images=frames[1:], duration=1000)
    with vlmbatch.Model() as model:
        (result,) = model.ocr([{"video": tmp_path / "a.png"}], frames=2)
    assert result.text == TEXT and [line.time for line in result.lines] == result.frame_times


@pytest.fixture
def written(desk, monkeypatch):
    """Runs `--markdown` on a page, with a model that gives these answers in turn."""

    def run(*answers, page=PAGE, entries="", flags=()):
        left, goals, sizes = list(answers), [], []

        def submit(service, request):
            goals.append(request.branches[0].goal)
            future = Future()
            future.set_result(Completion([Text(*left.pop(0), 7)], prompt_tokens=[3]))
            return future

        def preprocess(model, picture, preprocess=echo_model.EchoPrompter.preprocess):
            sizes.append(picture.image.size)
            return preprocess(model, picture)

        monkeypatch.setattr(Service, "submit", submit)
        monkeypatch.setattr(echo_model.EchoPrompter, "preprocess", preprocess)
        (desk.folder / "a.pdf").write_bytes(pdf(page, entries=entries))
        done = desk("ocr", "a.pdf", "--markdown", *flags)
        assert (done.code, left, done.loads[0]["detail"]) == (0, [], "high"), done.err
        row = json.loads(done.out)
        assert row["output_tokens"] == 7 * len(answers) and all(wide > high for wide, high in sizes)
        assert [goal.temperature > 0 for goal in goals] == [False, True][: len(goals)]
        assert all(goal.known_text == TEXT and goal.drafter for goal in goals)
        return row["text"], row["method"], row["fallback"]

    return run


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([(MARKDOWN, "stop")], (MARKDOWN, "markdown", None)),
        ([("Invoice Invoice", "repetition"), (MARKDOWN, "stop")], (MARKDOWN, "markdown-retry", None)),
        ([("Invoice", "length"), ("Invoice Invoice", "repetition")], (TEXT, "pdf", "repetition")),
        ([("We regret to cancel your order.", "stop")], (TEXT, "pdf", "mismatch")),
        ([(f"{MARKDOWN}, or we will cancel your order.", "stop")], (TEXT, "pdf", "mismatch")),
        ([(MARKDOWN.replace("20417", "20411"), "stop")], (MARKDOWN, "markdown", None)),
    ],
)
def test_markdown_stands_only_if_it_is_whole_and_true(written, answers, expected):
    assert written(*answers) == expected


def test_the_model_sees_a_turned_page_upright_and_never_a_blank_one(written):
    assert written((MARKDOWN, "stop"), entries="/Rotate 90")[0] == MARKDOWN
    assert written(page="") == ("", "ocr", None)


def test_a_limit_that_the_page_cannot_fit_is_not_tried_twice(written):
    assert written(("Invoice", "length"), flags=["--max-tokens", 2]) == (TEXT, "pdf", "length")


@pytest.mark.long
@pytest.mark.real_model
def test_the_default_model_writes_a_table(shared_data):
    import pypdfium2

    with pypdfium2.PdfDocument(shared_data / "pages" / "multicolumn.pdf") as document:
        page = document[2].render(2).to_pil().transpose(Image.Transpose.ROTATE_90)
    with vlmbatch.Model() as model:
        (result,) = model.ocr(page, markdown=True)
    assert result.method == "markdown"
    assert "| Belgium | 11.5 | 30,689 | Brussels | Dutch, French, German |" in result.text.splitlines()
