import io
import json
import os
import threading

import pytest

from vlmbatch.inputs import open_inputs
from vlmbatch.options import InputOptions


class Producer(io.BytesIO):
    """Has only what was sent so far. A read past that would have blocked."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def read1(self, _=-1):
        assert self.sent, "waited for bytes that the row does not need"
        return self.sent.pop(0)


@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("", "{}.jpg\n"),
        ("", "{}.jpg\r\n"),
        ("", "{}.jpg\0"),
        ("image\n", "{}.jpg\n"),
        ("Title\n\nn;image\n", '"1\n2";{}.jpg\n'),
        ("image,n\r", "{}.jpg,1\r"),
        ("", '{{"image": "{}.jpg"}}\n'),
        ("[", '{{"image": "{}.jpg"}}'),
        ("[\n", '"{}.jpg",\n'),
        ("", '{{\n  "image": "{}.jpg"\n}}\n'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_each_row_comes_as_soon_as_it_is_written(head, row, encoding):
    producer = Producer()
    producer.sent += [text.encode(encoding) for text in (head, row.format("a")) if text]
    if encoding != "utf-8":
        producer.sent.insert(0, b"\xff\xfe")
    with open_inputs(["-"], InputOptions(), producer) as dataset:
        assert dataset.streamed and dataset.count() is None
        rows = iter(dataset)
        assert next(rows).id == "a.jpg"
        producer.sent.append(row.format("b").encode(encoding))
        assert next(rows).id == "b.jpg"


def test_fields_that_do_not_fit_go_to_extra_and_still_count(read):
    late = {"n": "x", "o": {"a": 1, "b": 2}, "prompt": "Why?"}
    rows = [{"n": 1, "o": {"a": 1}, "maybe": None}, late | {"maybe": "yes"}, {"n": 2**70}]
    result = read("-", stdin="\n".join(json.dumps({"image": "a.jpg"} | row) for row in rows).encode())
    assert [row.extra and json.loads(row.extra) for row in result.rows] == [None, late, {"n": 2**70}]
    assert result.cells[1] == {"image": "a.jpg", "maybe": "yes"}
    assert result.rows[1].cell("Prompt") == "Why?"


def test_stdin_from_a_file_is_scanned_like_one(read, write, tmp_path):
    manifest = write("lists/m.jsonl", '{"image": "a.jpg"}\n{"image": "b.jpg", "n": 1}\n')
    with manifest.open("rb") as redirected:
        result = read(stdin=redirected)
    assert not result.dataset.streamed and result.dataset.schema.names == ["image", "n"]
    assert (result.rows[0].source, result.rows[0].scope) == (str(tmp_path / "a.jpg"), "-")


def test_a_fifo_and_process_substitution_as_inputs(read, write, tmp_path):
    os.mkfifo("fifo.csv")
    writer = threading.Thread(target=write, args=("fifo.csv", "image\na.jpg\n"))
    writer.start()
    reading, writing = os.pipe()
    os.write(writing, b"b.jpg\n")
    os.close(writing)
    result = read("fifo.csv", f"/dev/fd/{reading}")
    writer.join()
    os.close(reading)
    assert result.dataset.streamed
    assert [row.source for row in result.rows] == [str(tmp_path / "a.jpg"), str(tmp_path / "b.jpg")]
