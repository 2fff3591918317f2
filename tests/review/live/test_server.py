"""Who is let in, which outputs open, and what is saved when, without a browser."""

import io
import os
import shutil
import socket
import threading
import time
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from PIL import Image
from review.samples import RED, box, photo, red_patch, row, save

from vlmbatch.errors import VlmbatchError
from vlmbatch.options.review import ReviewOptions
from vlmbatch.review.live import publishing, session
from vlmbatch.review.live.session import ReviewSession
from vlmbatch.store import open_results

FIXTURES = Path(__file__).parents[2] / "fixtures"
OUT = "out.jsonl"
ALL = {"list": "", "tags": [], "words": [], "order": "input", "differ": "", "start": 0, "count": 200}


class Opened(ReviewSession):
    """A session that has caught up whenever it is asked."""

    def __init__(self, path, **options):
        super().__init__(Path(path), ReviewOptions(**options))

    def cards(self, **asked):
        self._indexer._sweep_due = 0
        while self.work():
            pass
        return self.rows(ALL | {"list": time.monotonic()} | asked)["rows"]

    def ids(self, **asked):
        return [card["id"] for card in self.cards(**asked)]

    def set(self, card, **values):
        seen = {
            name: card.get("copy", {}).get(name, card["parts"][0].get("value"))
            for name in values.keys() - {"corrected"}
        }
        edit = {"key": card["key"], "picture": card["picture"], "values": values, "seen": seen}
        return self.edit({"edits": [edit]})["refused"].get(card["key"], {}).get("reason")


def test_only_the_page_itself_is_let_in(serve, tmp_path):
    secret = photo(tmp_path / "secret.jpg")
    (tmp_path / "notes.mp4").write_text("private")
    refused = row(secret, "refused", error="No.", error_kind="not_allowed")
    unread = row(tmp_path / "notes.mp4", error="Damaged.", error_kind="decode")
    address = serve([row(photo(tmp_path / "a.jpg", 6), caption="A cat"), refused, unread])
    root, token, _ = address.rsplit("/", 2)
    port = httpx.URL(root).port
    with httpx.Client(trust_env=False) as client:
        first, *others = client.post(f"{address}rows", json=ALL, headers={"origin": root}).json()["rows"]
        picture = first["pictures"][0][1]
        assert red_patch(Image.open(io.BytesIO(client.get(address + picture).content))) == RED
        assert client.get(address, headers={"host": f"localhost:{port}"}).status_code == 200
        edit = {
            "edits": [
                {"key": first["key"], "picture": "", "values": {"caption": "x"}, "seen": {"caption": "A cat"}}
            ]
        }
        strangers = [
            (f"{root}/{wrong}", {})
            for wrong in ("", f"{token[:-1]}/", f"{token}x/", "%C3%A9/", f"x/%2E%2E/{token}/")
        ]
        strangers += [
            (address, {"host": host})
            for host in (f"example.invalid:{port}", "127.0.0.1:1", f"localhost.invalid:{port}")
        ]
        strangers += [
            (address, {"origin": origin})
            for origin in ("http://example.invalid", "null", "http://127.0.0.1:1")
        ]
        for start, headers in strangers:
            answers = [client.get(start + path, headers=headers) for path in ("", picture)]
            answers += [
                client.post(start + path, headers=headers, json=body)
                for path, body in (("rows", ALL), ("edit", edit))
            ]
            assert {(answer.status_code, answer.content) for answer in answers} == {(403, b"")}, (
                start,
                headers,
            )
        names = [*(one["key"] for one in others), "0", "secret.jpg", str(secret), "..%2Fsecret.jpg", "9" * 40]
        for path in [
            f"video/{first['key']}",
            *(f"{kind}/{name}" for kind in ("picture", "video") for name in names),
        ]:
            assert client.get(address + path).status_code == 404, path
        invitation = serve.server.gate.invitation()
        assert token not in invitation
        assert [client.get(invitation, follow_redirects=True).status_code for _ in range(2)] == [200, 403]
    assert next(open_results(tmp_path / "r.jsonl").rows())["caption"] == "A cat"


@pytest.mark.long
def test_the_command_listens_on_loopback_and_opens_a_browser(desk):
    import psutil

    save(desk.folder / OUT, [row(None, "a", caption="x")])
    desk.write("browser", '#!/bin/sh\necho "$1" > opened.tmp && mv opened.tmp opened').chmod(0o755)
    process = desk.start("review", OUT, env={"BROWSER": str(desk.folder / "browser")})
    address = process.stdout.readline().decode().strip()
    listening = [one.laddr for one in psutil.Process(process.pid).net_connections() if one.status == "LISTEN"]
    assert listening == [("127.0.0.1", httpx.URL(address).port)]
    desk.wait_until(Path("opened").exists)
    assert (
        httpx.get(Path("opened").read_text().strip(), follow_redirects=True, trust_env=False).url == address
    )
    process.terminate()
    assert (process.wait(), process.stdout.read()) == (0, b"")


def test_what_cannot_be_served_is_named(desk):
    desk.photos(1)
    desk("caption", "photos", "-o", OUT)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "name another with --port" in desk("review", OUT, "--port", taken.getsockname()[1]).err
    assert "does not exist" in desk("review", "none.jsonl").err
    assert desk("review", OUT, "--where", "nope > 1").code == 2
    Path(OUT).write_text(Path(OUT).read_text().replace("photo 0", "By hand"))
    assert f"vlmbatch correct {OUT} {OUT}" in desk("review", OUT).err


OLD = [
    "format-1/out.parquet",
    "format-1-tasks/classify.jsonl",
    "format-2-tasks/merged.parquet",
    "format-2-tasks/job.parquet",
    "format-3/out.jsonl",
]
OTHER_OLD = {str(path.relative_to(FIXTURES)) for path in FIXTURES.glob("format-?-tasks/**/*.journal")}
OTHER_OLD = {name.removesuffix(".journal") for name in OTHER_OLD} - {*OLD}


@pytest.mark.parametrize(
    "name", [*OLD, *(pytest.param(name, marks=pytest.mark.long) for name in sorted(OTHER_OLD))]
)
def test_an_output_of_any_release_opens_whole_and_takes_an_edit(tmp_path, name):
    for file in (FIXTURES / name).parent.glob(f"{Path(name).name}*"):
        shutil.copy(file, tmp_path)
    path = tmp_path / Path(name).name
    ids, files = (
        [one["id"] for one in open_results(path).rows()],
        {one: one.read_bytes() for one in tmp_path.iterdir()},
    )
    with closing(Opened(path)) as opened:
        cards = opened.cards()
        assert [card["id"] for card in cards][: len(ids)] == ids
        assert "format-3" in name or files == {one: one.read_bytes() for one in tmp_path.iterdir()}
        step = opened.about()["steps"][0]
        at, card = next((at, one) for at, one in enumerate(cards) if "errorKind" not in one)
        if step["isEditable"] and step["kind"] != "boxes":
            assert (
                opened.set(card, **{step["column"]: card["parts"][0].get("value"), "corrected": True}) is None
            )
            assert list(open_results(path).rows())[at]["corrected"]


@pytest.fixture
def late(desk, monkeypatch):
    """An output that counts as too large to be written with each edit."""
    monkeypatch.setattr(publishing, "_BYTES_A_SECOND", 1e3)
    desk.photos(3)
    return desk


def test_every_reader_sees_an_edit_that_the_file_lacks(late, out):
    late("caption", "photos", "-o", out)
    with closing(Opened(out)) as opened:
        before = Path(out).read_bytes()
        assert opened.set(opened.cards()[1], caption="Mended.") is None
        assert (
            late("export", out, "--to", "sidecar").code == 0
            and Path("photos/01.txt").read_text() == "Mended.\n"
        )
        assert late("export", out, "--to", "csv", "-o", "sheet.csv", "--where", "corrected").code == 0
        assert late("report", out).code == 0 and "Mended." in Path("out.html").read_text()
        assert "corrections: 1" in late("status", out).out and Path(out).read_bytes() == before
        assert late("caption", out, "--where", "caption = 'Mended.'").ran == ["01.jpg"]
        assert opened.set(opened.cards()[2], caption="Also.") is None
    assert late.column(out, "caption") == ["photo 0", "Mended.", "Also."]
    Path("sheet.csv").write_text(Path("sheet.csv").read_text().replace("Mended.", "Again."))
    assert late("correct", out, "sheet.csv").code == 0 and late.column(out, "caption")[1] == "Again."


def test_the_file_is_written_in_a_pause_and_an_edit_cuts_that_short(late, monkeypatch):
    late("caption", "photos", "-o", OUT)
    with closing(Opened(OUT)) as opened:
        first, second, _ = opened.cards()
        publisher = opened._publisher
        pause = publisher._pause
        opened.set(first, caption="One.")
        publisher._due, publisher._pause = 0, lambda: (publisher._must_stop.wait(), pause())
        opened.work()
        assert publisher.is_writing and opened.set(second, caption="Two.") is None
        assert late.column(OUT, "caption")[0] == "photo 0"
        publisher._due, publisher._pause = 0, pause
        opened.work()
        late.wait_until(lambda: late.column(OUT, "caption") == ["One.", "Two.", "photo 2"])


def test_a_run_that_starts_while_the_file_is_written_waits(late):
    late("caption", "photos", "-o", OUT)
    with closing(Opened(OUT)) as opened:
        opened.set(opened.cards()[0], caption="One.")
        has_begun = threading.Event()
        opened._publisher._due, opened._publisher._pause = 0, lambda: (has_begun.set(), time.sleep(0.6))
        late.photos(4)
        opened.work()
        assert has_begun.wait(30) and not opened.state()["isRunning"]
        assert late("caption", "photos", "-o", OUT).ran == ["03.jpg"]
    assert late.column(OUT, "caption") == ["One.", "photo 1", "photo 2", "photo 3"]


def test_an_edit_is_refused_while_the_file_itself_is_edited(desk):
    desk.photos(2)
    desk("caption", "photos", "-o", OUT)
    with closing(Opened(OUT)) as opened:
        Path(OUT).write_text(Path(OUT).read_text().replace("photo 0", "By hand"))
        with pytest.raises(VlmbatchError, match="has been changed since"):
            opened.set(opened.cards()[1], caption="Mine")
        assert desk("correct", OUT, OUT).code == 0 and opened.set(opened.cards()[1], caption="Mine") is None
    assert desk.column(OUT, "caption") == ["By hand", "Mine"]


def test_the_index_follows_the_results_also_while_no_server_runs(desk, monkeypatch):
    monkeypatch.setattr(session, "_KEPT_FROM_BYTES", 0)
    monkeypatch.setenv("VLMBATCH_CACHE_HOME", str(desk.folder / "cache"))
    desk.photos(3)
    desk("caption", "photos", "-o", OUT)
    with closing(Opened(OUT)) as opened, closing(Opened(OUT)) as second:
        desk.write("photos/00a.jpg", "Straße")
        desk("caption", "photos", "-o", OUT)
        second.set(second.cards()[0], caption="CAFÉ")
        assert opened.ids() == ["00.jpg", "00a.jpg", "01.jpg", "02.jpg"]
        assert (opened.ids(words=["cafe"]), opened.ids(words=["strasse"])) == (["00.jpg"], ["00a.jpg"])
    os.unlink("photos/01.jpg")
    desk.write("photos/02.jpg", "decode")
    desk("caption", "photos", "-o", OUT, "--prune")
    desk.correct(OUT, {"id": "00.jpg", "corrected": False})
    (kept,) = Path("cache/review").iterdir()
    for _ in range(2):
        with closing(Opened(OUT)) as opened:
            assert (opened.ids(words=["photo 0"]), opened.ids(tags=[["status", "failed"]])) == (
                ["00.jpg"],
                ["02.jpg"],
            )
            assert dict(opened.about()["totals"]["tags"])["status", "succeeded"] == 2
        kept.write_bytes(b"damaged" * 1000)


def test_a_row_that_a_run_has_just_made_again_is_not_gone(desk):
    desk.photos(3)
    desk("caption", "photos", "-o", OUT)
    with closing(Opened(OUT)) as opened:
        first, second, _ = opened.cards()  # and from here on, the session gets no turn for its own work
        desk.write("photos/00.jpg", "new")
        desk("caption", "photos", "-o", OUT)
        assert "another picture" in opened.set(first, caption="Mine")
        desk.write("photos/01.jpg", "newer")
        desk("caption", "photos", "-o", OUT)
        assert opened.rows(ALL | {"row": second["key"]})["row"]["parts"][0]["value"] == "newer"
    assert desk.column(OUT, "caption") == ["new", "newer", "photo 2"]


def test_a_row_that_no_longer_meets_the_condition_stays_until_the_next_start(desk):
    desk.photos(3)
    desk("caption", "photos", "-o", OUT)
    for expected in (["01.jpg", "02.jpg"], ["02.jpg"]):
        with closing(Opened(OUT, where="caption > 'photo 0'")) as opened:
            assert opened.set(opened.cards()[0], caption="A cat") is None and opened.ids() == expected


def test_hits_open_in_their_groups_and_take_no_edit(tmp_path):
    hits = [{"query": query, "id": id, "source": None, "score": 0.5} for query, id in ("xa", "ya", "xb")]
    with closing(Opened(save(tmp_path / OUT, hits))) as opened:
        cards = opened.cards()
        assert [(card["group"], card["id"]) for card in cards] == [("x", "a"), ("x", "b"), ("y", "a")]
        assert not opened.about()["steps"][0]["isEditable"] and opened.set(cards[0], query="z")


def test_a_file_that_changed_or_went_cannot_be_the_keeper(tmp_path):
    names = ["best", "changed", "gone", "fine"]
    copies = [
        {"id": name, "source": str(photo(tmp_path / f"{name}.jpg")), "group": 1, "score": 1.0}
        for name in names
    ]
    path = save(tmp_path / OUT, [one | {"keep": one["id"] == "best"} for one in copies])
    for name, seconds in {"best.jpg": 1, "fine.jpg": 1, OUT: 2, "changed.jpg": 3}.items():
        os.utime(tmp_path / name, (seconds, seconds))
    (tmp_path / "gone.jpg").unlink()
    with closing(Opened(path)) as opened:
        best, changed, gone, fine = opened.cards()
        assert opened.set(fine, keep=True) is None
        assert "changed after the run" in opened.set(changed, keep=True)
        assert "no longer there" in opened.set(gone, keep=True)
        edit = {"key": best["key"], "picture": "", "values": {"keep": True}, "seen": {"keep": False}}
        assert opened.edit({"edits": [edit | {"keeper": best["key"]}]})["refused"][best["key"]]["isConflict"]
    assert [one["id"] for one in open_results(path).rows() if one["keep"]] == ["fine"]


def test_saved_stdout_takes_no_edit_while_it_grows(tmp_path):
    path = save(tmp_path / OUT, [row(None, "a", caption="x")])
    with closing(Opened(path)) as opened:
        with open(path, "a") as file:
            file.write(path.read_text().replace('"a"', '"b"'))
        with pytest.raises(VlmbatchError, match="still growing"):
            opened.set(opened.cards()[1], caption="y")


def test_the_first_box_of_a_file_without_a_schema_is_a_box(tmp_path):
    path = save(tmp_path / OUT, [row(None, "a", boxes=[], corrected="the manifest's own")])
    with closing(Opened(path)) as opened:
        assert opened.set(opened.cards()[0], boxes=[box("cat", (1.5, 2, 3, 4))]) is None
        assert opened.cards()[0]["cells"] == [["input_corrected", "the manifest's own"]]
    assert next(open_results(path).rows())["boxes"] == [box("cat", (1.5, 2, 3, 4))]


def test_a_link_in_a_text_outlasts_an_edit_and_the_rows_own_stays_secret(tmp_path):
    link, signed = "https://shop.example/pay?token=12345", "https://host.example/a.jpg?sig=hidden"
    path = save(tmp_path / OUT, [row(None, signed, caption=f"Pay at {link} t0day.")])
    with closing(Opened(path)) as opened:
        (card,) = opened.cards()
        assert "hidden" not in str(card)
        assert opened.set(card, caption=card["parts"][0]["value"].replace("t0day", "today")) is None
    assert next(open_results(path).rows())["caption"] == f"Pay at {link} today."


def test_a_segment_is_edited_alone_and_only_from_what_it_holds(desk):
    desk.write("clip.mp4", "a film")
    desk("caption", "clip.mp4", "--segment", 1, "-o", OUT)
    with closing(Opened(OUT)) as opened:
        assert opened.set(seen := opened.cards()[2], caption="The third.") is None
        assert "has changed since it was looked at" in opened.set(seen, caption="From a stale card.")
        assert [card["start"] for card in opened.cards(words=["third"])] == [2]
    assert [text == "The third." for text in desk.column(OUT, "caption")] == [False, False, True, False]
