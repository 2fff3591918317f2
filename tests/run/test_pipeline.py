"""Rows through the real pipeline and engine, on a tiny model."""

import itertools
from contextlib import closing

import pytest

from vlmbatch import machine
from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.options import MediaOptions, ModelOptions
from vlmbatch.rows import Media, Row
from vlmbatch.run.session import Session
from vlmbatch.tasks.caption import Caption

BRIEF = {"max_tokens": 6}


def row(file, **cells):
    return Row(file.name, str(file), (Media("image", str(file)),), cells)


def run(session, rows, task=None, workers=None):
    outcomes = session.run(task or Caption(**BRIEF), rows, MediaOptions(workers))
    return [{"id": outcome.row.id, **outcome.records[0]} for outcome in outcomes]


@pytest.fixture(scope="module")
def alone(session, pictures):
    results = [run(session, [row(file)], workers=0)[0] for file in pictures]
    assert len({result["caption"] for result in results}) > 6, "or mixed-up rows would go unseen"
    return results


@pytest.mark.parametrize("workers", [0, 1, 5])
def test_rows_come_in_order_with_what_each_gets_alone(session, pictures, alone, workers):
    session.service.engine.encoder.forget()
    assert run(session, map(row, pictures * 3), workers=workers) == alone * 3


def test_broken_files_between_good_ones_change_nothing(session, pictures, alone, tmp_path):
    damage = {"half.png": pictures[0].read_bytes()[:99], "empty.jpg": b"", "page.jpg": b"<html>Gone</html>"}
    for name, content in damage.items():
        (tmp_path / name).write_bytes(content)
    broken = [tmp_path / name for name in [*damage, "absent.jpg"]]
    results = run(session, [row(file) for pair in zip(pictures, broken, strict=False) for file in pair])
    assert results[::2] == alone[:4]
    assert [result["error_kind"] for result in results[1::2]] == ["decode"] * 3 + ["not_found"]
    assert all(result["id"] in result["error"] for result in results[1::2])


def test_a_prompt_longer_than_the_context_fails_alone(session, pictures, alone):
    rows = list(map(row, pictures[:10]))
    rows[4].cells, rows[4].origin = {"prompt": "a b " * session.prompter.context}, "list.csv, line 6"
    results = run(session, rows)
    failed = results.pop(4)
    assert results == alone[:4] + alone[5:10]
    assert failed["error_kind"] == "too_large" and failed["error"].startswith("list.csv, line 6: ")
    assert str(session.prompter.context) in failed["error"]


def test_a_row_that_was_not_read_keeps_its_place(session, pictures, alone):
    results = run(
        session, [row(pictures[0]), Row("2", error=RowError("manifest", "Torn.")), row(pictures[1])]
    )
    assert results == [alone[0], {"id": "2", "error": "Torn.", "error_kind": "manifest"}, alone[1]]


def test_an_endless_input_is_read_only_a_window_ahead(session, pictures):
    taken = itertools.count()
    rows = (row(pictures[next(taken) % 12]) for _ in itertools.count())
    with closing(session.run(Caption(**BRIEF), rows, MediaOptions(2))) as outcomes:
        assert len(list(itertools.islice(outcomes, 40))) == 40
    assert next(taken) <= 40 + 4 * 4 + 2 * 2 + 1


def test_rows_read_before_the_input_breaks_are_not_lost(session, pictures):
    def rows():
        yield from map(row, pictures[:5])
        raise OSError("unplugged")

    done = []
    with pytest.raises(OSError, match="unplugged"):
        done.extend(session.run(Caption(**BRIEF), rows(), MediaOptions()))
    assert [outcome.row.id for outcome in done] == [file.name for file in pictures[:5]]


def test_a_copy_of_an_image_is_encoded_once(session, pictures, tmp_path):
    (tmp_path / "copy.png").write_bytes(pictures[0].read_bytes())
    encoder = session.service.engine.encoder
    encoder.forget()
    before = encoder.tiles
    run(session, map(row, [pictures[0], pictures[1], tmp_path / "copy.png"]))
    assert encoder.tiles - before == 2


def test_sampling_follows_the_seed_and_the_row_and_not_the_neighbours(session, pictures):
    def sampled(files, seed):
        task = Caption(max_tokens=6, temperature=1.5, top_p=0.95, seed=seed)
        return [result["caption"] for result in run(session, map(row, files), task)]

    first = sampled(pictures, 1)
    assert sampled(pictures[::-2], 1) == first[::-2]
    assert sampled(pictures, 2) != first


def test_in_the_default_precision_a_row_does_not_depend_on_its_neighbours(tiny_model, pictures):
    task = Caption(max_tokens=6, logprobs=True)
    with Session(ModelOptions(tiny_model)) as session:
        together = run(session, map(row, pictures), task)
        session.service.engine.encoder.forget()
        apart = [run(session, [row(file)], task)[0] for file in pictures]
    assert [one["caption"] for one in together] == [one["caption"] for one in apart]
    logprobs = [[token["logprob"] for one in way for token in one["logprobs"]] for way in (together, apart)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)


def test_a_flag_beats_the_prompt_column_which_beats_a_default(session, pictures):
    def prompt_tokens(task, **cells):
        return run(session, [row(pictures[0], **cells)], task)[0]["prompt_tokens"]

    own, flagged = {"Prompt": "a " * 40}, Caption("Hi", **BRIEF)
    from_column = prompt_tokens(None, **own)
    assert prompt_tokens(flagged, **own) == prompt_tokens(flagged) < from_column
    assert prompt_tokens(Caption("Hi", **BRIEF, columns_win=True), **own) == from_column
    assert prompt_tokens(None, Prompt=" ") == prompt_tokens(None) != from_column
    assert prompt_tokens(Caption("{words}", **BRIEF), words="a " * 40) == from_column


def test_a_memory_cap_below_the_model_is_one_sentence(tiny_model):
    with pytest.raises(VlmbatchError, match=r"needs at least [\d.]+ GB more memory"):
        Session(ModelOptions(tiny_model, max_memory=10**7))


def test_the_buffers_that_mlx_keeps_are_capped_by_the_memory_allowed(tiny_model):
    import mlx.core as mx

    with Session(ModelOptions(tiny_model, max_memory=machine.memory_in_use() + 10**9)):
        limit = mx.set_cache_limit(0)
    assert 0 < limit < 2 * 10**8
