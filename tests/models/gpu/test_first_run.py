"""A first run on a GPU: the self-check, late faults, small memories and MLX's settings."""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
import tiny
from models.families.driving import driving, long_on_mlx

import vlmbatch
from vlmbatch import machine
from vlmbatch.errors import RowError
from vlmbatch.models import devices, loading, packed, resolve
from vlmbatch.models.general.runner import GeneralRunner
from vlmbatch.models.ops import native
from vlmbatch.models.ops.native_cache import LaneCache
from vlmbatch.models.packed import PackedRunner
from vlmbatch.options import ModelOptions

FAULT = "[METAL] Command buffer execution failed: Impacting Interactivity (0000000e)."


def captions(folder, pictures, **options):
    with vlmbatch.Model(str(folder), dtype="float32", **options) as model:
        return [(one.caption, one.error) for one in model.caption(pictures[:3], max_tokens=4)]


def mix_up_lanes(monkeypatch):
    """Breaks only what a batch adds: generating rows read each other's keys."""
    attend = LaneCache.store_and_attend

    def broken(self, layer, heads, queries, keys, values):
        found = attend(self, layer, heads, queries, keys, values)
        return found[::-1] if len(found) < 8 else found

    monkeypatch.setattr(LaneCache, "store_and_attend", broken)


def forget_positions(monkeypatch):
    monkeypatch.setattr(
        native, "_factors", lambda cos, sin, right=native._factors: right(cos * 0 + 1, sin * 0)
    )


def reorder_image_tokens(order, monkeypatch):
    def reordered(self, visuals, encode=PackedRunner.encode):
        found = encode(self, visuals)
        for visual, features in zip(visuals, found, strict=True):
            places = order(np.arange(visual.tokens).reshape(visual.grid)).ravel()
            features["tokens"] = features["tokens"][mx.array(places)]
        return found

    monkeypatch.setattr(PackedRunner, "encode", reordered)


def decode_one_place_late(monkeypatch):
    def late(chunks, right=packed._positions):
        return right(chunks) + np.concatenate([[chunk.tokens is None] * chunk.length for chunk in chunks])

    monkeypatch.setattr(packed, "_positions", late)


def crash(monkeypatch):
    monkeypatch.setattr(LaneCache, "begin", lambda *_: mx.zeros(2) + mx.zeros(3))


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=long_on_mlx(name)) for name in tiny.NAMES if name != "llava_padded"),
        "siglip2",
        "clip",
        "owlv2",
    ],
)
def test_no_family_is_wrongly_found_broken(gpu, checkpoint, name):
    with driving(checkpoint(name), "mlx", device="gpu") as driver:
        assert driver.verdict.agrees and driver.verdict.reference and not driver.notes, driver.verdict


@pytest.mark.parametrize(("damage", "dtype"), [(forget_positions, "bfloat16"), (crash, "float32")])
def test_a_broken_pass_is_caught(gpu, checkpoint, monkeypatch, damage, dtype):
    damage(monkeypatch)
    with driving(checkpoint("smolvlm"), "mlx", device="gpu", dtype=dtype) as driver:
        assert not driver.verdict.agrees and "not batched" in driver.notes[-1]


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", pytest.param("gemma3", marks=long_on_mlx("gemma3"))])
@pytest.mark.parametrize(
    "damage",
    [
        None,
        partial(reorder_image_tokens, np.transpose),
        partial(reorder_image_tokens, np.flip),
        decode_one_place_late,
    ],
    ids=["sound", "transposed", "reversed", "late"],
)
def test_16_bits_pass_but_not_with_misplaced_tokens(gpu, checkpoint, monkeypatch, name, damage):
    if damage:
        damage(monkeypatch)
    with driving(checkpoint(name), "mlx", device="gpu", dtype="bfloat16") as driver:
        assert driver.verdict.reference == "mlx-vlm" and driver.verdict.agrees == (not damage), driver.verdict


def test_a_reference_that_gives_no_numbers_gives_no_verdict(gpu, checkpoint, monkeypatch):
    monkeypatch.setattr(GeneralRunner, "to_host", lambda _, logits: np.full(logits.shape, np.nan))
    with monkeypatch.context() as patch:
        patch.setattr(loading, "_cpu_can_check", lambda *_: False)
        with driving(checkpoint("smolvlm"), "mlx", device="gpu") as driver:
            assert driver.verdict.reference is None and "not numbers" in driver.verdict.finding
            assert isinstance(driver.runner, PackedRunner) and not driver.notes
    with driving(checkpoint("smolvlm"), "mlx", device="gpu") as driver:
        assert driver.verdict.reference == "the CPU" and driver.verdict.agrees


def test_a_run_with_a_broken_pass_is_right_and_the_verdict_is_remembered(
    gpu, checkpoint, pictures, monkeypatch, command
):
    folder = checkpoint("qwen3_vl")
    wanted = captions(folder, pictures, device="cpu", detail="low")
    mix_up_lanes(monkeypatch)
    arguments = (
        "caption",
        *pictures[:3],
        "-m",
        folder,
        "--dtype",
        "float32",
        "--detail",
        "low",
        "--max-tokens",
        4,
    )
    for _ in range(2):
        code, out, err = command(*arguments)
        assert code == 0 and "The self-check found" in err and "not batched" in err
        assert [(row["caption"], row["error"]) for row in map(json.loads, out.splitlines())] == wanted
        monkeypatch.setattr(loading, "verify", None)


@pytest.mark.parametrize("name", ["siglip", "owlvit"])
def test_an_encoder_that_is_wrong_on_the_gpu_runs_on_the_cpu(two_devices, checkpoint, monkeypatch, name):
    attend = native.NativeOps.attend_within

    def wrong_on_the_gpu(*arguments):
        return attend(*arguments) * (two_devices.default == "cpu")

    monkeypatch.setattr(native.NativeOps, "attend_within", wrong_on_the_gpu)
    with driving(checkpoint(name), "mlx", device="gpu") as driver:
        assert driver.options.device == "cpu" and "So the CPU runs it" in driver.notes[0]


@pytest.mark.parametrize("name", [*tiny.DUAL_ENCODERS, *tiny.DETECTORS, "smolvlm"])
def test_encoders_take_float16_on_a_gpu(gpu, checkpoint, name):
    with driving(checkpoint(name), "mlx", device="gpu", dtype="auto") as driver:
        assert driver.options.dtype == ("bfloat16" if name == "smolvlm" else "float16")
        assert driver.verdict.agrees and driver.verdict.reference, driver.verdict


@pytest.mark.parametrize("order", [("cpu", "gpu"), ("gpu", "cpu")])
@pytest.mark.parametrize("runner", [PackedRunner, GeneralRunner])
def test_each_model_keeps_its_device(two_devices, checkpoint, pictures, monkeypatch, order, runner):
    forward, seen = runner.forward, defaultdict(set)

    def watched(self, *arguments):
        seen[self].add(two_devices.default)
        time.sleep(0.002)  # so that the other threads run meanwhile
        hidden = forward(self, *arguments)
        seen[self].add(two_devices.default)
        return hidden

    def errors(model):
        return {one.error for one in model.caption(pictures[:3], max_tokens=3)}

    monkeypatch.setenv("VLMBATCH_KERNELS", "mlx")
    monkeypatch.setattr(runner, "forward", watched)
    monkeypatch.setattr(loading, "_self_check", lambda *_, **__: None)
    if runner is GeneralRunner:
        monkeypatch.setattr(loading, "family_of", lambda _: None)
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        folder = str(checkpoint("smolvlm"))
        models = [stack.enter_context(vlmbatch.Model(folder, device=one, dtype="float32")) for one in order]
        assert [*map(errors, models), *pool.map(errors, models)] == [{None}] * 4
        stack.pop_all()
        for model in models:  # not in the reverse order
            model.close()
    assert list(seen.values()) == [{device} for device in order] and two_devices.default == "gpu"


def test_a_model_that_only_the_card_can_hold_is_not_loaded_on_the_cpu(gpu, checkpoint, monkeypatch):
    monkeypatch.setattr(mx, "device_info", lambda _: {"free_memory": 80 * 10**9})
    monkeypatch.setattr(machine, "memory_limit", lambda: 10**5)
    with driving(checkpoint("paligemma2"), "mlx", device="gpu") as driver:
        assert driver.verdict.reference is None and driver.engine.scheduler.plan.decode_bytes < 10**5


def test_a_fault_during_the_check_gives_no_verdict(gpu, checkpoint, monkeypatch):
    def fail():
        raise RuntimeError(FAULT)

    with monkeypatch.context() as patch:
        patch.setattr(devices, "sync", fail)
        with driving(checkpoint("smolvlm"), "mlx", device="gpu") as driver:
            assert driver.verdict.reference is None and isinstance(driver.runner, PackedRunner)
    with driving(checkpoint("smolvlm"), "mlx", device="gpu") as driver:
        assert driver.verdict.reference == "mlx-vlm"


@pytest.mark.parametrize("failing", [0, 2])
def test_a_launch_that_fails_late_changes_no_caption(
    gpu, checkpoint, pictures, monkeypatch, tmp_path, failing
):
    folder, launch, launches = checkpoint("qwen3_vl"), mx.async_eval, []
    monkeypatch.setattr(loading, "_self_check", lambda *_, **__: None)
    wanted = captions(folder, pictures, batch_size=1)

    def faulty(*arrays):
        launches.append(arrays)
        if len(launches) == failing + 2:
            raise RuntimeError(FAULT)
        for array in arrays if len(launches) == failing + 1 else ():
            array[...] = 0
        launch(*arrays)

    monkeypatch.setattr(mx, "async_eval", faulty)
    for _ in range(2):  # the second run reads what the first has cached
        assert captions(folder, pictures, batch_size=1, cache=tmp_path) == wanted


@pytest.mark.long
def test_doctor_checks_on_demand_and_exits_1_on_a_mismatch(gpu, checkpoint, monkeypatch, command):
    arguments = "doctor", "--check", "-m", checkpoint("qwen3_vl"), "--dtype", "float32"
    code, out, _ = command(*arguments)
    assert code == 0 and "self check: passed" in out and "times the rate of mlx-vlm's batch_generate" in out
    assert "mlx-vlm 0." in out and "device: GPU" in out and "cache" not in out.replace(str(arguments[3]), "")
    mix_up_lanes(monkeypatch)
    code, out, _ = command(*arguments, "--json")
    assert code == 1 and json.loads(out)["self_check"].startswith("FAILED")


def test_doctor_checks_a_cpu_too(checkpoint, command, monkeypatch):
    monkeypatch.setattr(devices, "has_gpu", lambda: False)
    code, out, _ = command("doctor", "--check", "-m", checkpoint("smolvlm"), "--dtype", "float32")
    assert code == 0 and "self check: passed" in out and "times the rate of mlx-vlm" in out
    assert command("doctor", "-m", checkpoint("smolvlm"))[0] == 2


@pytest.mark.parametrize(
    ("working_set", "options", "ending"),
    [
        (5.73e9, {}, "Instruct"),
        (5.73e9, {"max_memory": 4 * 10**9}, "8bit"),
        (2.9e9, {}, "4bit"),
        (2.9e9, {"revision": "main"}, "Instruct"),
    ],
)
def test_the_default_model_is_quantised_where_it_would_not_fit(
    gpu, monkeypatch, working_set, options, ending
):
    monkeypatch.setattr(mx, "device_info", lambda _: {"max_recommended_working_set_size": int(working_set)})
    monkeypatch.setattr(resolve.hub, "locate", lambda name, revision: (name, "0", {}))
    resolved = resolve.resolve(given := ModelOptions(**{"purpose": "generative"} | options))
    assert resolved.model.endswith(ending) and len(resolve.default_note(given, resolved)) == (
        ending != "Instruct"
    )


@pytest.mark.parametrize(("asked", "given"), [("auto", "low"), ("medium", "medium")])
def test_only_a_detail_that_nobody_chose_is_lowered_to_fit(gpu, checkpoint, monkeypatch, asked, given):
    plan = loading.make_plan
    monkeypatch.setattr(loading, "_self_check", lambda *_, **__: None)
    monkeypatch.setattr(loading, "make_plan", lambda *facts: loading.replace(plan(*facts), cached_tokens=600))
    with driving(checkpoint("smolvlm"), "mlx", device="gpu", detail=asked) as driver:
        assert driver.options.detail == driver.model.detail == given
        assert "too little memory for medium detail" in driver.notes[0]


def test_only_new_short_captions_default_to_low_detail(gpu, checkpoint, pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_self_check", lambda *_, **__: None)
    folder, seen, encode = str(checkpoint("smolvlm")), [], PackedRunner.encode
    monkeypatch.setattr(PackedRunner, "encode", lambda self, some: (seen.extend(some), encode(self, some))[1])
    with vlmbatch.Model(folder, detail="medium") as model:
        list(model.caption(pictures[:1], max_tokens=1, output=tmp_path / "old.jsonl"))
    cases = [
        ({}, "low"),
        ({"style": "detailed"}, "medium"),
        ({"prompt": "Read it."}, "medium"),
        ({"embeddings": True}, "low"),
        ({"output": tmp_path / "old.jsonl"}, "medium"),
    ]
    with vlmbatch.Model(folder) as model:
        for picture, (options, detail) in zip(pictures[1:], cases, strict=False):
            seen.clear()
            assert not any(one.error for one in model.caption([picture], max_tokens=1, **options))
            found = {visual.key.split()[1] for visual in seen}  # a tile's key names no detail
            assert found == {detail} or (detail, found) == ("medium", {"medium", "tile"}), options
        assert len(set(model._sessions.loaded.values())) == 1


@pytest.mark.parametrize(("weights", "wired"), [(2 * 10**9, 2 * 10**9), (10**10, 6 * 10**9)])
def test_weights_are_wired_up_to_a_cap_and_only_while_they_are_loaded(monkeypatch, weights, wired):
    limits = [7]
    monkeypatch.setattr(mx, "device_info", lambda _: {"max_recommended_working_set_size": 8 * 10**9})
    monkeypatch.setattr(mx, "get_active_memory", lambda: weights)
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: (limits.append(limit), limits[-2])[1])
    with devices.wired_weights():
        assert limits[-1] == wired
    assert limits[-1] == 7


def test_cuda_gets_large_caches_and_no_thrashing_check_unless_the_user_has_chosen():
    names = "MLX_ENABLE_CACHE_THRASHING_CHECK", "MLX_CUDA_SDPA_CACHE_SIZE", "MLX_CUDA_GRAPH_CACHE_SIZE"
    code = f"import vlmbatch.models.devices as d; print(*(d.mx.config.get(name, -1) for name in {names}))"
    own = {name: value for name, value in os.environ.items() if name not in names} | {names[2]: "77"}
    assert subprocess.check_output([sys.executable, "-c", code], env=own, text=True) == "0 2048 77\n"


def test_float32_is_exact_though_the_process_allows_tf32(checkpoint):
    with mx.config.scoped_update(MLX_ENABLE_TF32=1), driving(checkpoint("smolvlm"), "mlx"):
        assert mx.config.get("MLX_ENABLE_TF32", 1) == 0


@pytest.mark.parametrize(("device", "notes"), [("auto", 1), ("cpu", 0)])
def test_a_run_says_that_an_nvidia_gpu_is_idle(checkpoint, monkeypatch, device, notes):
    monkeypatch.setattr(devices, "has_gpu", lambda: False)
    monkeypatch.setattr(machine, "has_nvidia_driver", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with driving(checkpoint("smolvlm"), device=device) as driver:
        assert sum("NVIDIA GPU" in note for note in driver.notes) == notes


def test_a_huge_prompt_is_refused_before_it_is_tokenised(checkpoint):
    with driving(checkpoint("smolvlm")) as driver:
        driver.model.vocabulary.encode = None
        with pytest.raises(RowError, match="over the limit of 1,000,000 characters"):
            driver.prompt(["word " * 2_000_000])
