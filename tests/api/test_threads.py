import gc
import itertools
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import vlmbatch
from vlmbatch import VlmbatchError
from vlmbatch.media import MediaLoader


def texts(results):
    return [one.caption for one in results]


def test_threads_share_a_model(model, paths, captions):
    def work(shift):
        return texts(model.caption((paths[shift:] + paths[:shift]) * 3, max_tokens=8))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [(captions[n:] + captions[:n]) * 3 for n in range(4)]


def test_threads_share_one_iterator(model, paths, captions):
    results = model.caption(paths * 4, max_tokens=8)
    with ThreadPoolExecutor(3) as pool:
        got = sorted((one.index, one.caption) for part in pool.map(list, [results] * 3) for one in part)
    assert got == list(enumerate(captions * 4))


def test_iterators_interleave_and_nest(model, paths, captions):
    stalled = model.caption(itertools.cycle(paths), max_tokens=8)
    next(stalled)
    pairs = zip(model.caption(paths, max_tokens=8), model.caption(paths[::-1], max_tokens=8), strict=True)
    assert [texts(pair) for pair in pairs] == [[captions[n], captions[-1 - n]] for n in range(6)]
    chained = model.caption((one.source for one in model.embed(paths)), max_tokens=8)
    assert texts(chained) == captions
    assert next(stalled).caption == captions[1]


def test_a_call_outlives_the_pipelines_that_are_kept(model, paths, captions, soon):
    early = model.caption(itertools.cycle(paths), max_tokens=8)
    next(early)
    before = threading.active_count()
    for number in range(40):
        assert next(model.caption(paths[0], f"Prompt {number}", max_tokens=1)).ok
    soon(lambda: threading.active_count() <= before + 8 * 4)
    assert texts(itertools.islice(early, 36)) == (captions * 7)[1:37]


def test_calls_with_the_same_settings_start_no_threads(load, paths):
    with load(workers=1) as model:
        list(model.embed(paths))
        before = set(threading.enumerate())
        for path in paths:
            with model.embed([path] * 30) as results:
                next(results)
                assert set(threading.enumerate()) <= before


def test_no_workers(load, paths, captions):
    with load(workers=0, batch_size=1) as model:
        assert texts(model.caption(paths, max_tokens=8)) == captions


def test_closing_results_from_another_thread_cancels_their_rows(model, paths, captions, hold):
    gate, results = hold(model), model.caption(itertools.cycle(paths), max_tokens=8)
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(list, results)
        gate.wait_for(3)
        results.close()
        assert reader.result() == []
    gate.assert_cancelled()
    assert texts(model.caption(paths, max_tokens=8)) == captions


@pytest.mark.parametrize("how", ["with", "drop"])
def test_leaving_results_cancels_their_rows(how, model, paths, hold):
    """The first row is a file that fails to open only once others are in the engine."""
    gate, open_file = hold(model), MediaLoader.open

    def slow(loader, media):
        if media.location.endswith("gone.png"):
            gate.wait_for(3)
        return open_file(loader, media)

    with mock.patch.object(MediaLoader, "open", slow):
        results = model.caption(["gone.png", *paths])
        assert not next(results).ok and gate.rows >= 3
    if how == "with":
        with results:
            pass
    else:
        del results
    gate.assert_cancelled()


def test_ctrl_c_cancels_the_call_and_leaves_the_model(model, paths, captions, hold):
    gate = hold(model)
    main = threading.main_thread().ident
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    results = model.caption([None, None, *paths], max_tokens=8)
    threading.Thread(target=lambda: (gate.wait_for(4), signal.pthread_kill(main, signal.SIGINT))).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            results.to_arrow()
    finally:
        signal.signal(signal.SIGINT, previous)
    gate.assert_cancelled()
    with pytest.warns(UserWarning, match="only its first"):
        assert results.to_arrow().num_rows <= 2
    assert texts(model.caption(paths, max_tokens=8)) == captions


def test_closing_the_model_ends_its_calls_with_an_error(load, paths, hold):
    model = load()
    gate, unread = hold(model), model.caption(paths)
    with ThreadPoolExecutor(2) as pool:
        reader = pool.submit(list, model.caption(itertools.cycle(paths)))
        gate.wait_for(3)
        closing = pool.submit(model.close)
        with pytest.raises(VlmbatchError, match="The model is closed"):
            reader.result()
        gate.open()
        closing.result()
    for use in (lambda: next(unread), lambda: model.embed(paths)):
        with pytest.raises(VlmbatchError, match="The model is closed"):
            use()
    model.close()


def test_a_model_lives_as_long_as_its_calls_and_no_longer(load, paths, captions, soon):
    before = set(threading.enumerate())
    model = load()
    engine = weakref.ref(next(iter(model._sessions.loaded.values())).service.engine)
    results = model.caption(paths, max_tokens=8)
    del model
    gc.collect()
    assert texts(results) == captions
    soon(lambda: set(threading.enumerate()) <= before)
    soon(lambda: (gc.collect(), engine())[1] is None)


UNFINISHED = """
import itertools, sys, time, vlmbatch
sys.modules["torch"] = None  # as in a user's install; transformers would spend seconds importing it
model = vlmbatch.Model(sys.argv[1], dtype="float32", device="cpu", batch_size=1, workers=2)
results = model.caption(itertools.repeat(sys.argv[2]), max_tokens=8)
assert next(results).ok
engine = next(iter(model._sessions.loaded.values())).service.engine
step = engine.step
engine.step = lambda: (time.sleep(0.1), print("step", flush=True), step())
time.sleep(0.2)
sys.kept = list(sys.modules.values())  # so that Python empties our modules before it drops `results`
"""


def test_python_exits_without_finishing_a_run(checkpoint, paths):
    command = [sys.executable, "-c", UNFINISHED, checkpoint, paths[0]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("step") < 16


def test_a_model_from_mlx_vlm_is_borrowed_unharmed(checkpoint, paths, captions):
    import mlx_vlm

    theirs, processor = mlx_vlm.load(str(checkpoint))
    prompt = mlx_vlm.apply_chat_template(processor, theirs.config, "Hello", num_images=1)

    def generate():
        return mlx_vlm.generate(theirs, processor, prompt, [str(paths[0])], max_tokens=4, temperature=0).text

    before = generate()
    with vlmbatch.Model(theirs, processor, dtype="float32", device="cpu") as model:
        assert texts(model.caption(paths, max_tokens=8)) == captions
        assert generate() == before
    assert before and generate() == before
