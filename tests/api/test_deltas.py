import asyncio
import itertools
from collections import defaultdict

import pytest

from vlmbatch import Result, UsageError
from vlmbatch.api.call import _StreamedText


def joined(deltas):
    """The results, and each answer's text by plain concatenation."""
    texts = defaultdict(str)
    for delta in deltas:
        assert delta.offset == len(texts[delta.index, delta.part])
        texts[delta.index, delta.part] += delta.text
    return [delta.result for delta in deltas if delta.result], texts


def test_deltas_add_up_to_each_caption(model, paths, captions):
    async def collect():
        return await model.caption([*paths, None], max_tokens=8).deltas()

    for deltas in (list(model.caption([*paths, None], max_tokens=8).deltas()), asyncio.run(collect())):
        (*results, failed), texts = joined(deltas)
        assert [one.caption for one in results] == [texts[n, 0] for n in range(6)] == captions
        assert len(deltas) > 3 * len(paths) and not failed.ok
        assert all(delta.result for delta in {delta.index: delta for delta in deltas}.values())


def test_each_question_has_its_own_text(model, paths):
    results, texts = joined(list(model.ask(paths[:2], ["Red?", "How many?"], max_tokens=8).deltas()))
    assert texts == {(r.index, part): one.answer for r in results for part, one in enumerate(r.answers)}


def test_stop_strings_and_tidied_tags_are_never_taken_back(model, paths, captions):
    for options in ({"stop": captions[0][2:4]}, {"style": "tags"}):
        results, texts = joined(list(model.caption(paths, max_tokens=8, **options).deltas()))
        assert [texts[one.index, 0] for one in results] == [one.caption for one in results] != captions


def test_stretches_of_a_video_do_not_mix(model, clip):
    deltas = model.caption(clip, segment=1, frames=1, max_tokens=8).deltas()
    for _ in range(3):
        text = ""
        while not (delta := next(deltas)).result:
            text += delta.text
        assert text == delta.result.caption


def test_text_comes_before_the_row_ends_and_dropping_cancels(model, paths, hold):
    gate = hold(model)
    gate.allow(6)
    results = model.caption(paths[0], max_tokens=100)
    deltas = results.deltas()
    with pytest.raises(UsageError, match="deltas"):
        next(results)
    del results
    assert next(deltas).text and gate.rows == 1
    del deltas
    gate.assert_cancelled()


def test_deltas_add_up_after_the_engine_starts_over(load, paths, captions, monkeypatch):
    with load() as model:
        runner = next(iter(model._sessions.loaded.values())).service.engine.runner
        forward, calls = runner.forward, itertools.count()

        def failing(*arguments):
            if next(calls) == 5:
                raise MemoryError
            return forward(*arguments)

        monkeypatch.setattr(runner, "forward", failing)
        _, texts = joined(list(model.caption(paths, max_tokens=8).deltas()))
    assert next(calls) > 6 and [texts[n, 0] for n in range(6)] == captions


@pytest.mark.parametrize(
    ("heard", "final", "sent"),
    [
        (["a", "a cat", "a", "a cat", "a cat sat"], "a cat sat", [(0, "a"), (1, " cat"), (5, " sat")]),
        (["a cat", "a", "a cow"], "a cow", [(0, "a cat"), (3, "ow")]),
        (["a cat sat", "a", "a cat"], "a cat", [(0, "a cat sat"), (5, "")]),
    ],
)
def test_text_that_is_written_again_differently_is_taken_back(heard, final, sent):
    deltas = []
    transcript = _StreamedText(0, "a", deltas.append)
    for text in heard:
        transcript.update(0, text)
    transcript.finish(Result(index=0, id="a", caption=final))
    assert [(delta.offset, delta.text) for delta in deltas] == [*sent, (len(final), "")]
