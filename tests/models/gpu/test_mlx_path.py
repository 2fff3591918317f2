"""What a GPU needs of the forward pass on MLX's kernels, on the GPU or on MLX's CPU backend."""

import gc
import io
import types

import mlx.core as mx
import numpy as np
import pytest
import tiny
from models.families.driving import driving, picture, words
from tiny import parts

from vlmbatch.engine.requests import Branch, Generate, Prompt
from vlmbatch.models.ops import Heads, native_cache
from vlmbatch.models.ops.native import NativeOps


def held_arrays(root):
    found, seen, waiting = [], set(), [root]
    while waiting:
        one = waiting.pop()
        if id(one) in seen or isinstance(one, type | types.ModuleType):
            continue
        seen.add(id(one))
        if isinstance(one, mx.array):
            found.append(one)
        elif isinstance(one, types.FunctionType):
            waiting += one.__closure__ or ()
        else:
            waiting += gc.get_referents(one)
    return found


def pending_operations(root):
    """The size of the lazy graph behind all arrays that can be reached from `root`."""
    mx.synchronize()
    mx.export_to_dot(text := io.StringIO(), *held_arrays(root))
    return text.getvalue().count("shape=rectangle")


def address(array):
    mx.synchronize()
    return np.asarray(array).ctypes.data


def lanes_of(driver):
    return driver.runner._cache.state()


def test_the_count_of_pending_operations_sees_a_chain():
    holder = types.SimpleNamespace(total=mx.array(0))
    for _ in range(20):
        holder.total += 1
    assert pending_operations(holder) >= 20


# MLX's CPU backend is slow at recurrent layers, but one operation too many would show after a few steps.
@pytest.mark.long
@pytest.mark.parametrize(("name", "rows", "tokens"), [("qwen3_vl", 16, 65_000), ("qwen3_5", 8, 4000)])
def test_no_graph_or_memory_grows_in_a_batch_that_never_empties(tmp_path, name, rows, tokens):
    rng, samples, futures = np.random.default_rng(0), [], []
    with driving(tiny.build(name, tmp_path, edit=narrow), "mlx", batch_size=rows) as driver:
        engine = driver.engine
        while (done := engine.tokens["prefill"] + engine.tokens["decode"]) < tokens:
            while len(engine.scheduler.active) + len(engine.scheduler.waiting) < rows:
                futures.append(
                    driver.add(Branch(Prompt(rng.integers(16, size=60)), Generate(rng.integers(2, 8))))
                )
            engine.step()
            assert engine.scheduler.active
            if done > (len(samples) + 3) * tokens // 10:
                samples.append((pending_operations(engine), mx.get_active_memory()))
    assert not any(future.done() and future.exception() for future in futures)
    operations, memory = np.array(samples).T
    assert len(samples) == 7 and operations.max() < 20 and operations[-3:].min() <= operations[:3].max()
    assert memory[-3:].min() < 1.1 * memory[:3].max()


def narrow(files):
    """Two layers, as small as they can be."""
    from mlx.utils import tree_flatten
    from mlx_vlm.utils import get_model_and_args, update_module_configs

    config = files["config.json"]
    heads = "num_attention_heads", "num_key_value_heads", "linear_num_key_heads", "linear_num_value_heads"
    sizes = (
        "hidden_size",
        "intermediate_size",
        "linear_key_head_dim",
        "linear_value_head_dim",
        "num_hidden_layers",
    )
    config["text_config"] |= (
        dict.fromkeys(heads, 1) | dict.fromkeys(sizes, 2) | {"head_dim": 8, "vocab_size": 16}
    )
    family, _ = get_model_and_args(config)
    model = family.Model(
        update_module_configs(family.ModelConfig.from_dict(config), family, config, ["text"])
    )
    files[parts.WEIGHTS] = {name: weight.shape for name, weight in tree_flatten(model.parameters())}


def test_steps_write_the_cache_in_place(checkpoint):
    with driving(checkpoint("qwen3_vl"), "mlx", device="cpu") as driver:
        driver.write_plainly()
        driver.add(Branch(driver.prompt(["First."]), Generate(30)))
        places = set()
        for step in range(14):
            if step % 3 == 0:
                driver.add(Branch(driver.prompt([f"Row {step}."]), Generate(3)))
            driver.engine.step()
            if step >= 4:  # by then, there is a lane for each row
                places.add(tuple(map(address, driver.runner._cache.state())))
    assert len(places) == 1


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_small"])
def test_a_step_waits_only_for_the_tokens_of_the_step_before(checkpoint, monkeypatch, name):
    with driving(checkpoint(name), "mlx") as driver:
        driver.write_plainly()
        events, forward = [], driver.runner.forward

        def spy(name, call):
            return lambda *arguments, **more: (events.append(name), call(*arguments, **more))[1]

        def watch(call):
            def watched(first, *arguments, **more):
                events.extend(["read"] * isinstance(first, mx.array))
                return call(first, *arguments, **more)

            return watched

        for name in ("item", "tolist", "__bool__", "__int__", "__float__"):
            monkeypatch.setattr(mx.array, name, watch(getattr(mx.array, name)))
        for name in ("array", "asarray"):
            monkeypatch.setattr(np, name, watch(getattr(np, name)))
        monkeypatch.setattr(mx, "eval", spy("read", mx.eval))
        driver.runner.forward = spy("forward", forward)
        for seed in range(4):
            driver.add(Branch(driver.prompt([picture(seed, 24, 24), "What?"]), Generate(9)))
            driver.engine.step()
        monkeypatch.undo()
    reads = ["read"] * 3  # the tokens, and their log-probabilities among all and among those allowed
    assert events == ["forward", *["forward", *reads] * 3]


def test_a_long_prompt_does_not_widen_the_lanes_of_short_ones(checkpoint, monkeypatch):
    monkeypatch.setattr(native_cache, "_COMMON_LANE", 256)
    with driving(checkpoint("qwen2_vl"), "mlx") as driver:
        driver.write_plainly()
        messages = [["One."], [words(280)], *([f"Row {number}."] for number in range(8))]
        futures = [driver.add(Branch(driver.prompt(one), Generate(6, logprobs=True))) for one in messages]
        driver.plan(step_tokens=4096)
        for _ in range(4):
            driver.engine.step()
        assert len(driver.engine.scheduler.running) == 10
        assert {(one.shape[0], one.shape[2] > 500) for one in lanes_of(driver)} == {(16, False), (1, True)}
        driver.finish()
        assert not lanes_of(driver)
        for message, future in zip(messages[:3:2], futures[::2], strict=False):
            assert future.result(0).results[0].logprobs == pytest.approx(
                driver.write(message, 6).logprobs, abs=1e-4
            )


def test_lanes_shrink_when_most_rows_have_left(checkpoint):
    with driving(checkpoint("qwen2_vl"), "mlx") as driver:
        driver.write_plainly()
        first = driver.add(Branch(driver.prompt(["Go on."]), Generate(10, logprobs=True)))
        for number in range(30):
            driver.add(Branch(driver.prompt([str(number)]), Generate(3)))
        counts = []
        while driver.engine.is_busy:
            driver.engine.step()
            counts += [one.shape[0] for one in lanes_of(driver)[:1]]
        assert (max(counts), counts[-1]) == (32, 1)
        assert first.result(0).results[0].logprobs == pytest.approx(
            driver.write(["Go on."], 10).logprobs, abs=1e-4
        )


@pytest.mark.parametrize("shapes_met", [0, 40], ids=["exact", "padded"])
def test_a_towers_attention_is_the_same_when_it_is_padded(shapes_met):
    ops, heads = NativeOps(mx.float32), Heads(2, 2, 72, 0.1)
    for length in range(shapes_met):
        ops.attend_within(mx.zeros((length + 1, 6, 72)), 1, heads)
    qkv = np.random.default_rng(0).standard_normal((15, 6, 72), np.float32)
    found = ops.attend_within(mx.array(qkv), 3, heads)
    queries, keys, values = np.split(qkv.reshape(3, 5, 6, 72), 3, axis=2)
    weights = np.exp(np.einsum("sqhd,skhd->shqk", queries, keys) * 0.1)
    wanted = np.einsum("shqk,skhd->sqhd", weights / weights.sum(axis=3, keepdims=True), values)
    np.testing.assert_allclose(found, wanted.reshape(15, -1), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "bfloat16") for name in ("qwen3_vl", "qwen3_5", "gemma3", "gemma4_moe")]
    + [("llava_next", "float16")],
)
def test_half_precision_is_kept_throughout_and_stays_close(checkpoint, name, dtype):
    found = {}
    for precision in ("float32", dtype):
        with driving(checkpoint(name), "mlx", dtype=precision) as driver:
            seen, prompt = driver.record(), driver.prompt([picture(1, 30, 24), "What?"])
            driver.write_plainly()
            widths, norm = set(), driver.runner._decoder.norm
            driver.runner._decoder.norm = lambda x, widths=widths, norm=norm: (widths.add(x.dtype), norm(x))[
                1
            ]
            driver.add(Branch(prompt, Generate(2)))
            driver.finish()
        assert widths == {getattr(mx, precision)} and len(seen[prompt]) == 2
        found[precision] = seen[prompt][0]
    assert np.linalg.norm(found[dtype] - found["float32"]) < 0.1 * np.linalg.norm(found["float32"])
