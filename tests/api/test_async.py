import asyncio
import itertools
import threading

import mlx.core as mx
import pytest

from vlmbatch import UsageError, VlmbatchError


def run(main):
    return asyncio.run(asyncio.wait_for(main, 60))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def test_await_and_async_for(model, paths, pixels, captions):
    async def main():
        awaited = await model.caption(paths[0].parent, max_tokens=8)
        lazy = (mx.array(array) + 0 for array in pixels * 6)
        return awaited, [one async for one in model.caption(lazy, max_tokens=8)]

    awaited, iterated = run(main())
    assert [one.caption for one in awaited + iterated] == captions * 7


def test_concurrent_callers_share_batches(model, paths, captions, hold):
    gate = hold(model)

    async def main():
        callers = asyncio.gather(*(model.caption(path, max_tokens=8) for path in paths[:4]))
        await until(lambda: gate.rows == 4)  # the loop runs on while all four wait
        steps = gate.engine.tokens["steps"]
        gate.open()
        results = [one for [one] in await callers]
        return results, gate.engine.tokens["steps"] - steps

    results, steps = run(main())
    assert [one.caption for one in results] == captions[:4]
    assert steps < sum(one.output_tokens for one in results) / 2


def test_cancelling_one_caller_leaves_the_others(model, paths, captions, hold):
    gate = hold(model)

    async def main():
        kept = asyncio.ensure_future(model.caption(paths[0], max_tokens=8))
        await until(lambda: gate.rows == 1)
        endless = model.caption(itertools.cycle(paths), max_tokens=8)
        cancelled = asyncio.ensure_future(endless)
        await until(lambda: gate.rows >= 3)
        cancelled.cancel()
        await until(lambda: gate.rows == 1)
        gate.open()
        [result] = await kept
        assert cancelled.cancelled() and len(asyncio.all_tasks()) <= 2
        return result

    assert run(main()).caption == captions[0]


def test_a_timeout_cancels(model, paths, hold):
    gate = hold(model)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(model.caption(paths), 0.1))
    gate.assert_cancelled()


def test_an_async_input_may_wait_for_its_own_results(model, paths, captions):
    async def main():
        queue, seen, ended = asyncio.Queue(), [], asyncio.Event()

        async def inputs():
            try:
                while True:
                    yield await queue.get()
            finally:
                ended.set()

        queue.put_nowait(paths[0])
        async for result in model.caption(inputs(), max_tokens=8):
            seen.append(result.caption)
            if len(seen) == len(paths):
                break
            queue.put_nowait(paths[len(seen)])
        await ended.wait()
        return seen

    assert run(main()) == captions


def test_slow_preparation_and_inline_loading_stay_off_the_loop(load, paths, monkeypatch):
    from vlmbatch.media import MediaLoader
    from vlmbatch.run.session import Session

    threads = []
    for owner, name in ((Session, "load"), (MediaLoader, "load")):

        def spy(*arguments, real=getattr(owner, name)):  # noqa: B008
            threads.append(threading.current_thread())
            return real(*arguments)

        monkeypatch.setattr(owner, name, spy)
    with load(workers=0) as model:
        assert run(model.classify(paths[0], "a,b"))[0].ok
    assert len(threads) >= 2 and threading.current_thread() not in threads


def test_errors_reach_the_caller(load, model, paths, hold):
    async def broken():
        yield paths[0]
        raise KeyError("mine")

    async def main():
        with pytest.raises(VlmbatchError, match="does not exist"):
            await model.caption("no/such/folder")
        results = model.caption(broken(), max_tokens=1)
        assert (await anext(results)).ok
        with pytest.raises(UsageError, match="read with async for"):
            next(results)
        with pytest.raises(KeyError, match="mine"):
            await anext(results)
        with pytest.raises(UsageError, match="async iterable"):
            next(model.caption(broken()))

        other = load()
        gate, waiting = hold(other), asyncio.ensure_future(other.caption(itertools.cycle(paths)))
        await until(lambda: gate.rows)
        closing = asyncio.ensure_future(asyncio.to_thread(other.close))
        with pytest.raises(VlmbatchError, match="The model is closed"):
            await waiting
        gate.open()
        await closing

    run(main())


def test_results_are_not_cut_short_silently_by_the_end_of_their_loop(model, paths):
    results = model.embed(paths)
    assert run(anext(results)).ok
    with pytest.raises(UsageError, match="event loop"):
        run(results)
