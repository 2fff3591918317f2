from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("llvmlite")

from vlmbatch.kernels import integer_attention
from vlmbatch.kernels.attention import AttentionPlan, attend, attend_within
from vlmbatch.kernels.integer_attention import attend_in_integers
from vlmbatch.kernels.target import Target, host

TARGETS = [host(), replace(host(), features=host().features & {"avx", "avx2", "fma", "neon"})]


def reference(queries, keys, values, seen, scale, softcap=0.0):
    """All are [token, head, dim]."""
    keys, values = (np.repeat(part, queries.shape[1] // part.shape[1], axis=1) for part in (keys, values))
    scores = np.einsum("qhd,khd->hqk", queries.astype(float), keys) * scale
    scores = np.where(seen, np.tanh(scores / softcap) * softcap if softcap else scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), values).reshape(
        len(queries), -1
    )


def within(qkv, sequences, scale):
    return np.concatenate(
        [reference(*np.split(own, 3, axis=1), True, scale) for own in np.split(qkv, sequences)]
    )


@pytest.mark.parametrize("generating", [0, 3])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("window", "softcap"), [(1000, 0.0), (20, 5.0)])
def test_sequences_of_any_length_in_scattered_slots_share_a_launch(target, window, softcap, generating):
    random = np.random.default_rng(0)
    keys, values = random.standard_normal((2, 2, 500, 20), np.float32)
    counts, lengths = [1, 1, 1, 70, 3, 1], [130, 32, 1, 100, 3, 1]
    slots = np.split(random.permutation(500)[: sum(lengths)], np.cumsum(lengths)[:-1])
    unused = np.setdiff1d(np.arange(500), np.concatenate(slots))
    keys[:, unused] = values[:, unused] = np.nan  # as a failed row may leave them
    queries = random.standard_normal((sum(counts), 6, 20), np.float32)
    stop = np.concatenate(
        [np.arange(length - count, length) + 1 for count, length in zip(counts, lengths, strict=True)]
    )
    first = np.maximum(stop - window, 0)
    found = attend(
        queries, keys, values, AttentionPlan(counts, slots, first, stop, 3, target, generating), 0.4, softcap
    )
    for rows, own in zip(np.split(np.arange(len(queries)), np.cumsum(counts)[:-1]), slots, strict=True):
        seen = (np.arange(len(own)) >= first[rows, None]) & (np.arange(len(own)) < stop[rows, None])
        wanted = reference(
            queries[rows], keys[:, own].swapaxes(0, 1), values[:, own].swapaxes(0, 1), seen, 0.4, softcap
        )
        assert np.abs(found[rows] - wanted).max() < 1e-5


@pytest.mark.parametrize("generating", [0, 4])
@pytest.mark.parametrize(("group", "dim"), [(1, 128), (3, 64), (8, 72)])
def test_a_cache_in_halves_gives_what_the_same_numbers_give_in_floats(group, dim, generating):
    if not host().converts_halves:
        pytest.skip("this processor keeps its cache in floats")
    random, lengths = np.random.default_rng(dim), np.array([63, 64, 65, 300])
    halves = random.standard_normal((2, 2, lengths.sum(), dim)).astype(np.float16)
    slots = np.split(random.permutation(lengths.sum()), np.cumsum(lengths)[:-1])
    queries = random.standard_normal((4, 2 * group, dim), np.float32)
    plan = AttentionPlan([1] * 4, slots, np.zeros(4), lengths, group, generating=generating)
    found = attend(queries, *halves, plan, 0.2)
    for row, own in enumerate(slots):
        wanted = reference(queries[row : row + 1], *np.float32(halves[:, :, own]).swapaxes(1, 2), True, 0.2)
        assert np.abs(found[row] - wanted).max() < 1e-5


@pytest.mark.parametrize("part", range(3))
def test_a_nan_reaches_the_sequence_that_generates_from_it_and_no_other(part):
    random, slots = np.random.default_rng(0), [np.arange(40), np.arange(40, 80)]
    queries, (keys, values) = random.random((2, 8, 20), np.float32), random.random((2, 1, 80, 20), np.float32)
    plan = AttentionPlan([1, 1], slots, np.zeros(2), np.full(2, 40), 8, generating=2)
    sound = attend(queries, keys, values, plan, 0.4)
    (queries, keys, values)[part][0, 7, 3] = np.nan
    found = attend(queries, keys, values, plan, 0.4)
    assert np.isnan(found[0]).any() and np.array_equal(found[1], sound[1])


@pytest.mark.parametrize(("target", "dim"), [(TARGETS[0], 22), (TARGETS[1], 22)])  # bytes go in fours
@pytest.mark.parametrize("length", [1, 47, 48, 64, 80, 81, 131])
def test_attention_in_16_bits_is_close_to_floats(target, dim, length):
    qkv = np.random.default_rng(length).standard_normal((2 * length, 6, dim), np.float32)
    qkv[:, 4:, 0] *= 1000  # one large channel must not coarsen the others
    errors = np.abs(attend_in_integers(qkv, 2, 0.4, target) - within(qkv, 2, 0.4)).reshape(-1, 2, dim)
    assert errors[..., 1:].max() < 3e-3 and errors[..., 0].max() < 3


@pytest.mark.parametrize(("length", "dim"), [(1, 20), (47, 20), (48, 64), (131, 72)])
def test_attention_in_bytes_is_as_close_to_floats_as_a_matmul_in_bytes(length, dim):
    limit = 0.03 if host().int8 == "vpmaddubsw" else 0.02  # sums in 16 bits leave fewer levels
    qkv = np.random.default_rng(length).standard_normal((2 * length, 6, dim), np.float32)
    qkv[:, 4:, 0] *= 1000
    wanted = within(qkv, 2, dim**-0.5)
    qkv[:, 2:] += 50  # nor must an offset that all keys or all values share
    found = attend_in_integers(qkv, 2, dim**-0.5) - 50
    errors, wanted = (one.reshape(-1, dim) for one in (found - wanted, wanted))
    assert (np.sqrt((errors**2).mean(axis=0) / (wanted**2).mean(axis=0)) < limit).all()


def test_many_small_weights_count_beside_one_large_one():
    qkv = np.zeros((960, 3, 20), np.float32)
    qkv[:, 0, 0], qkv[0, 1, 0], qkv[1:, 2] = 1, 9.5, 1
    assert np.allclose(attend_in_integers(qkv, 1, 1.0), within(qkv, 1, 1.0), rtol=0.06)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("order", [1, -1])
def test_scores_that_rise_or_fall_far_from_block_to_block_keep_their_weights(target, order):
    qkv = np.zeros((480, 3, 20), np.float32)
    qkv[:, 0, 0], qkv[:, 1, 0] = np.linspace(-1, 1, 480), np.arange(480)[::order] // 48 * 15
    qkv[:, 2] = np.random.default_rng(0).standard_normal((10, 20)).repeat(48, axis=0)
    assert np.abs(attend_in_integers(qkv, 1, 1.0, target) - within(qkv, 1, 1.0)).max() < 0.01


@pytest.mark.parametrize("target", TARGETS)
def test_equal_scores_and_the_largest_values_do_not_overflow(target):
    qkv = np.ones((96, 6, 20), np.float32)
    assert np.allclose(attend_in_integers(qkv, 1, 0.4, target), 1, atol=1e-3)
    qkv[48:] = -1  # with no mean to take away, every number is at the end of its range
    assert np.allclose(attend_in_integers(qkv, 1, 0.4, target), qkv[:, 4:].reshape(96, -1), atol=1e-3)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dim", [64, 72, 128])
def test_queries_along_their_keys_and_weights_along_their_values_do_not_overflow(target, dim):
    signs = np.random.default_rng(dim).choice(np.float32([-1, 1]), (2, dim))
    rows = np.concatenate([signs[:1].repeat(24, 0), signs[1:].repeat(24, 0)] * 2)
    rows[48:] *= -1
    qkv = np.stack([rows] * 3, axis=1)
    assert np.allclose(attend_in_integers(qkv, 1, 1.0, target), rows, atol=0.02)


def test_dot_products_of_256_bits_attend_in_bytes():
    target = Target("x86_64-unknown-linux-gnu", "generic", frozenset(["avx2", "fma", "avxvnni"]))
    assert "vpdpbusd" in integer_attention._attend(target, 2, 72, 4, 0.1, target.vectors).assembly()


@pytest.mark.parametrize("arithmetic", ["float32", "int8"])
@pytest.mark.parametrize("part", range(3))
def test_a_nan_reaches_its_own_sequence_and_no_other(arithmetic, part):
    qkv = np.random.default_rng(0).standard_normal((120, 6, 20), np.float32)
    alone = attend_within(qkv[60:], 1, 0.4, arithmetic)
    qkv[7, 2 * part, 3] = np.nan
    together = attend_within(qkv, 2, 0.4, arithmetic)
    assert np.isnan(together[7]).any() and np.array_equal(together[60:], alone)
