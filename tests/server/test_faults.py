"""A server that is busy, restarts, hangs or lies costs no row, and mixes up none."""

import random
import signal
import threading
import time

import pytest
from server.stand_in import NAME, error, long, photos

import vlmbatch
from vlmbatch.server import client


def captions(desk):
    return desk.column("out.jsonl", "caption")


def impatient(monkeypatch):
    monkeypatch.setattr(client, "PATIENCE", dict.fromkeys(client.PATIENCE, 0.1))


def test_replies_out_of_order_reach_their_own_rows(remote, server):
    expected, rng = photos(40), random.Random(0)
    server.script = lambda asked: time.sleep(0.05 if asked.number == 0 else rng.random() / 100)
    assert [row["caption"] for row in remote("caption", "photos").rows] == expected
    assert len(server.rows) == 40 and server.most_at_once > 2


def test_a_restart_halfway_costs_no_row(remote, server, desk):
    expected, loading = photos(30), []

    def script(asked):
        if asked.number == 15 and server.tries(15) == 1:
            loading.extend([error(503, "Loading model"), error(500), error(502)])
            return server.restart(0.1)

    server.script, server.every = script, lambda asked: loading and asked.is_probe and loading.pop()
    assert remote("caption", "photos", "-o", "out.jsonl").code == 0
    assert captions(desk) == expected and not loading


@pytest.mark.parametrize(
    "fault", ["stop", *long(error(500), error(503), "drop", error(401), error(404))], ids=str
)
def test_a_server_that_stays_down_leaves_its_rows_to_do(remote, server, desk, stand_ins, monkeypatch, fault):
    expected = photos(30)
    impatient(monkeypatch)
    server.every = lambda asked: (
        len(server.seen) > 12 and (server.stop() or "drop" if fault == "stop" else fault)
    )
    stopped = remote("caption", "photos", "-o", "out.jsonl")
    assert stopped.code == 1 and f"Error: The server {server.url}" in stopped.err
    done = captions(desk)
    assert 0 < len(done) <= 10 and set(done) < set(expected)
    moved = stand_ins()
    assert desk("caption", "photos", "-o", "out.jsonl", "--server", moved.url, "-m", NAME).code == 0
    assert captions(desk) == expected and len(moved.rows) == 30 - len(done)


@pytest.mark.parametrize("state", ["refuses", 503, 429])
def test_a_server_that_is_still_loading_is_waited_for(remote, server, state):
    expected = photos(2)
    if state == "refuses":
        server.stop()
        threading.Timer(0.15, server.start).start()
    else:
        server.every = lambda asked: len(server.seen) < 4 and error(state, "Loading model")
    assert [row["caption"] for row in remote("caption", "photos").rows] == expected


def test_no_server_stops_the_run_before_any_row(remote, server, monkeypatch):
    photos(2)
    impatient(monkeypatch)
    server.stop()
    stopped = remote("caption", "photos")
    assert (stopped.code, stopped.rows) == (1, []) and "cannot be reached (Connection refused)" in stopped.err


def test_retry_after_holds_back_every_request(remote, server):
    expected = photos(8)
    server.script = lambda asked: len(server.rows) == 3 and error(429, Retry_After=0.2)
    assert [row["caption"] for row in remote("caption", "photos", "--batch-size", 1).rows] == expected
    assert server.rows[3].time - server.rows[2].time >= 0.2 and server.most_at_once == 1


def test_a_wait_of_hours_stops_the_run_at_once(remote, server):
    photos(2)
    server.script = lambda asked: error(429, "Daily quota", Retry_After=7200)
    stopped = remote("caption", "photos")
    assert (stopped.code, stopped.rows) == (1, []) and "a wait of 7200 s" in stopped.err


@pytest.mark.parametrize("status", [429, *long(503)])
def test_overload_lowers_the_requests_at_once(remote, server, status):
    expected = photos(60)
    server.script = lambda asked: error(status) if server.at_once > 2 else time.sleep(0.004)
    assert [row["caption"] for row in remote("caption", "photos").rows] == expected
    assert len(server.rows) < 85


def test_a_400_fails_its_own_row(remote, server, desk):
    expected = photos(8)
    server.script = lambda asked: asked.number == 3 and error(400, "Bad image")
    assert remote("caption", "photos", "-o", "out.jsonl").code == 3
    assert captions(desk) == [*expected[:3], None, *expected[4:]] and server.tries(3) == 1
    assert desk.rows("out.jsonl")[3]["error"] == "The server answers 400 (Bad image)."


@pytest.mark.long
def test_a_400_for_every_row_stops_the_run_and_leaves_them_to_do(remote, server, desk):
    expected = photos(20)
    server.script = lambda asked: error(400, "Unsupported schema")
    stopped = remote("caption", "photos", "-o", "out.jsonl")
    assert stopped.code == 1 and "Unsupported schema" in stopped.err
    server.script = lambda asked: None
    assert remote("caption", "photos", "-o", "out.jsonl").code == 0 and captions(desk) == expected


FAILURES = {
    "500": lambda asked: error(500),
    "error inside a 200": lambda asked: {"error": "The model crashed."},
    "abort": lambda asked: asked.reply("Half a", "abort"),
    "error": lambda asked: asked.reply("Half a", "error"),
    "a web page": lambda asked: (200, b"<html>Sign in</html>", {}),
    "no choices": lambda asked: {"choices": []},
    "content of another type": lambda asked: {"choices": [{"message": {"content": 7}}]},
    "dropped": lambda asked: "drop",
}


@pytest.mark.parametrize("name", [*list(FAILURES)[:3], *long(*list(FAILURES)[3:])])
def test_a_failure_is_tried_again_and_counts_only_if_it_lasts(remote, server, name):
    expected = photos(4)
    server.script = lambda asked: (
        (asked.number == 2 or (asked.number == 1 and server.tries(1) == 1)) and FAILURES[name](asked)
    )
    rows = remote("caption", "photos").rows
    assert [row["caption"] for row in rows] == [*expected[:2], None, expected[3]]
    assert rows[2]["error_kind"] == ("fetch" if name == "dropped" else "model")


@pytest.mark.long
def test_a_row_that_crashes_the_server_fails_alone(remote, server):
    expected = photos(10)
    server.script = lambda asked: server.restart(0) if asked.number == 1 else time.sleep(0.02)
    assert [row["caption"] for row in remote("caption", "photos").rows] == [expected[0], None, *expected[2:]]


def endless(chunk, pause):
    def reply(asked, server):
        asked.handler.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
        while not server.ended.wait(pause):
            asked.handler.wfile.write(chunk)

    return reply


@pytest.mark.parametrize(
    "hang",
    [endless(b" ", 0.01), *long(lambda asked, server: server.ended.wait(), endless(b" " * 2**16, 0))],
    ids=["dripping", "silent", "flooding"],
)
def test_a_reply_that_never_ends_is_given_up_and_the_next_run_tries_it(
    remote, server, desk, monkeypatch, hang
):
    expected = photos(4)
    monkeypatch.setattr("vlmbatch.server.connection._MOST_BYTES", 2**20)
    server.script = lambda asked: asked.number == 2 and hang(asked, server)
    assert remote("caption", "photos", "-o", "out.jsonl", "--server-timeout", 0.25).code == 3
    assert captions(desk) == [*expected[:2], None, expected[3]]
    server.script = lambda asked: None
    assert remote("caption", "photos", "-o", "out.jsonl").code == 0 and captions(desk) == expected


def test_a_hang_is_known_without_a_flag_and_costs_no_row(remote, server, monkeypatch):
    expected = photos(4)
    monkeypatch.setattr(client, "LEAST_SECONDS", 0.2)
    server.script = lambda asked: asked.number == 2 and server.tries(2) == 1 and server.ended.wait()
    assert [row["caption"] for row in remote("caption", "photos", "--max-tokens", 4).rows] == expected


def test_another_model_after_a_restart_stops_the_run(remote, server, desk):
    expected = photos(6)
    server.script = lambda asked: asked.number >= 3 and asked.reply("Other.", model="small.gguf")
    stopped = remote("caption", "photos", "-o", "out.jsonl", "--batch-size", 1, "--workers", 0)
    assert stopped.code == 1 and "now runs small.gguf" in stopped.err and captions(desk) == expected[:3]


def test_a_model_in_python_goes_on_when_its_server_is_back(desk, server, monkeypatch):
    expected = photos(2)
    with vlmbatch.Model(NAME, server=server.url) as model:
        impatient(monkeypatch)
        server.stop()
        with pytest.raises(vlmbatch.VlmbatchError, match="cannot be reached"):
            list(model.caption("photos"))
        server.start()
        assert [result.caption for result in model.caption("photos")] == expected
    assert "server" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.long
def test_ctrl_c_does_not_wait_for_a_hanging_server(desk, server):
    expected = photos(6)
    server.script = lambda asked: asked.number == 5 and server.ended.wait()
    process = desk.start("caption", "photos", "-o", "out.jsonl", "--server", server.url, "-m", NAME)
    desk.wait_until(lambda: len(server.rows) == 6 and server.at_once == 1)
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    assert process.wait(5) == 130 and captions(desk) == expected[:5]
