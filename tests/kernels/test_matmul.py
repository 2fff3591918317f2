import math
import os
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("llvmlite")

from vlmbatch.kernels.arithmetic import arithmetic_for
from vlmbatch.kernels.elementwise import Norm, activate, normalise_pixels
from vlmbatch.kernels.matmul import Linear, is_fast
from vlmbatch.kernels.target import Target, host
from vlmbatch.kernels.weights import Weights

ACTIVATIONS = {
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "gelu_quick": lambda x: x * (1 + np.tanh(0.851 * x)) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}
# The largest error, as a share of the outputs' spread.
ERRORS = {"float32": 1e-5, "int16": 2e-3, "bfloat16": 2e-2, "int8": 8e-2}
DOT_PRODUCTS = {"avx512vnni", "avxvnni", "avx512bf16", "dotprod", "bf16"}
# This processor, and older ones that it can stand in for.
TARGETS = {
    "host": host(),
    "no dot products": replace(host(), features=host().features - DOT_PRODUCTS),
    "avx2": replace(host(), features=host().features & {"avx", "avx2", "fma", "f16c"}),
    "baseline": replace(host(), features=frozenset()),
}


def numbers(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def error(found, wanted):
    return np.abs(found - wanted).max() / wanted.std()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("arithmetic", ERRORS)
def test_every_precision_sums_right_on_every_processor(arithmetic, target):
    weights, bias = numbers(77, 203), numbers(77)
    layer = Linear(Weights.of("float32", weights), bias, arithmetic=arithmetic, target=TARGETS[target])
    for rows in (1, 2, 5, 7, 300):
        x, residual = numbers(rows, 203), numbers(rows, 77)
        assert error(layer(x, residual), x.astype(float) @ weights.T + bias + residual) < ERRORS[arithmetic]


@pytest.mark.parametrize("arithmetic", ERRORS)
def test_a_row_gets_the_same_bits_whatever_its_neighbours(arithmetic):
    layer, x = Linear(Weights.of("float32", numbers(77, 203)), arithmetic=arithmetic), numbers(150, 203)
    x[3], x[4, 0], x[5] = x[3] * 1e6, np.nan, 0
    together = layer(x)
    assert np.isnan(together[4]).all() and not together[5].any()
    for row in (0, 2, 3, 6, 149):
        assert np.array_equal(together[row], layer(x[row : row + 1])[0])


def turned(rows, target):
    """Rows of the same length, which the int8 kernel's own transform turns back into these."""
    target = TARGETS[target]
    count, lanes = arithmetic_for("int8", target, 256).rotated_vectors(target), target.lanes
    signs = [[(-1) ** (i & j).bit_count() for j in range(count)] for i in range(count)]
    return np.float32(np.array(signs) / count**0.5 @ rows.reshape(-1, count, lanes)).reshape(rows.shape)


@pytest.mark.parametrize("arithmetic", ["int8", "int16"])
@pytest.mark.parametrize("target", ["host", "avx2"])
def test_the_largest_products_do_not_overflow(arithmetic, target):
    ones = np.ones((2, 256), np.float32) * np.float32([[1], [-1]])
    ones = turned(ones, target) if arithmetic == "int8" else ones
    found = Linear(Weights.of("float32", ones), arithmetic=arithmetic, target=TARGETS[target])(ones)
    assert np.allclose(found, [[256, -256], [-256, 256]], rtol=1e-4)


@pytest.mark.parametrize("target", ["host", "avx2"])
def test_inputs_that_point_along_the_weights_do_not_overflow(target):
    weights = numbers(200, 256) * (np.abs(numbers(200, 256, seed=1)) < np.linspace(0.1, 3, 200)[:, None])
    weights = np.concatenate([weights, np.sign(weights), weights * (np.arange(256) % 4 < 2)])
    weights = np.concatenate([weights, turned(weights, target)])
    found = Linear(Weights.of("float32", weights), arithmetic="int8", target=TARGETS[target])(weights)
    assert np.allclose(np.diag(found), (weights**2).sum(axis=1), rtol=2e-2)


def test_an_outlier_costs_the_other_inputs_less_than_a_plain_scale_would():
    x, weights = numbers(64, 128), numbers(64, 128, seed=1)
    x[:, 5], weights[:, 5] = 127, 0
    layer = Linear(Weights.of("float32", weights), arithmetic="int8", target=TARGETS["baseline"])
    assert (layer(x) - x @ weights.T).std() < (np.rint(x) @ weights.T - x @ weights.T).std() / 2


@pytest.mark.parametrize("target", ["host", "baseline"])
@pytest.mark.parametrize("inputs", [192, 576, 960])
def test_the_widths_of_small_language_models_spread_an_outlier_over_a_whole_block(inputs, target):
    x, weights = numbers(64, inputs), numbers(77, inputs, seed=1)
    layer = Linear(Weights.of("float32", weights), arithmetic="int8", target=TARGETS[target])
    assert error(layer(x), x @ weights.T) < ERRORS["int8"]
    if TARGETS[target].int8 != "vpmaddubsw":
        x[:, 5::192], weights[:, 5::192] = 127, 0
        layer = Linear(Weights.of("float32", weights), arithmetic="int8", target=TARGETS[target])
        assert (layer(x) - x @ weights.T).std() < (np.rint(x) @ weights.T - x @ weights.T).std() / 2


@pytest.mark.parametrize("centred", [True, False])
def test_norm_activation_and_gate_are_fused(centred):
    x, weights, norm = (
        numbers(9, 100) + 3,
        numbers(70, 100),
        Norm(numbers(100), numbers(100, seed=1), 1e-5, centred),
    )
    centre = x - x.mean(axis=1, keepdims=True) * centred
    normalised = centre / np.sqrt((centre**2).mean(axis=1, keepdims=True) + 1e-5) * norm.weight + norm.bias
    assert error(norm(x), normalised) < 1e-5
    gate, value = np.split(normalised @ weights.T, 2, axis=1)
    layer = Linear(Weights.of("float32", weights), norm=norm, activation="silu", gated=True)
    assert error(layer(x), ACTIVATIONS["silu"](gate) * value) < 1e-4


@pytest.mark.parametrize(
    ("target", "hidden", "gated"),
    [("host", 768, False), ("host", 256, True), ("host", 200, False), ("avx2", 320, False)],
)
def test_chained_layers_give_the_same_bits_as_two_calls(target, hidden, gated):
    def layer(outputs, inputs, **fused):
        weights, bias = Weights.of("float32", numbers(outputs, inputs)), numbers(outputs)
        return Linear(weights, bias, arithmetic="int8", target=TARGETS[target], **fused)

    up, down = layer(hidden * (1 + gated), 64, activation="silu", gated=gated), layer(77, hidden)
    for rows in (0, 1, 2, 17, 301):
        x, residual = numbers(rows, 64), numbers(rows, 77)
        x[5:6, 0] = np.nan
        found = up.then(down)(x, residual)
        assert np.array_equal(found, down(up(x), residual), equal_nan=True)
        assert np.isnan(found).any(axis=1).tolist() == [row == 5 for row in range(rows)]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_hold_over_the_whole_range(name):
    x = np.concatenate([np.linspace(-12, 12, 1001), [-1e4, 1e4, 0]]).astype(np.float32)
    assert np.allclose(activate(name, x), ACTIVATIONS[name](x.astype(float)), atol=2e-6, rtol=1e-6)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "gelu_quick"])
def test_the_quicker_activations_of_int8_hold_over_the_whole_range(name):
    bias = np.concatenate([np.linspace(-12, 12, 97), [-1e4, 1e4]]).astype(np.float32)
    layer = Linear(Weights.of("float32", numbers(99, 64)), bias, activation=name, arithmetic="int8")
    found = layer(np.zeros((1, 64), np.float32))[0]
    assert np.allclose(found, ACTIVATIONS[name](bias.astype(float)), atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_pixels_are_normalised_to_the_same_bits_as_by_numpy(dtype):
    patches = np.random.default_rng(0).integers(256, size=(70, 75)).astype(dtype)
    mean, deviation = numbers(75), numbers(75, seed=1)
    wanted = (patches.astype(np.float32) / 255 - mean) / deviation
    assert np.array_equal(normalise_pixels(patches, mean, deviation), wanted)


@pytest.mark.parametrize("target", ["host", "baseline"])
def test_half_precision_weights_are_widened_exactly(target):
    halves, x = numbers(40, 131).astype(np.float16), numbers(4, 131)
    for weights in (Weights.of("float16", halves), Weights.of("float16", halves).as_bfloat16()):
        assert error(Linear(weights, target=TARGETS[target])(x), x @ weights.floats().T) < 1e-5
    assert np.array_equal(Weights.of("float16", halves).floats(), halves)


@pytest.mark.parametrize(("bits", "group"), [(2, 32), (3, 64), (4, 32), (4, 128), (5, 64), (6, 64), (8, 64)])
def test_quantised_weights_mean_what_they_do_to_mlx(bits, group):
    import mlx.core as mx

    packed, x = mx.quantize(mx.array(numbers(40, 256)), group, bits), numbers(4, 256)
    words, scales, biases = map(np.array, packed)
    wanted = x @ np.array(mx.dequantize(*packed, group, bits)).T
    assert error(Linear(Weights.affine(words, bits, group, scales, biases))(x), wanted) < 1e-5


def test_a_wrong_shape_is_refused_before_memory_is_read():
    with pytest.raises(ValueError, match="from 203 to 77"):
        Linear(Weights.of("float32", numbers(77, 203)))(numbers(2, 200))
    with pytest.raises(ValueError, match="does not fit 2 rows of 77"):
        Linear(Weights.of("float32", numbers(77, 203)))(numbers(2, 203), numbers(1, 77))


@pytest.mark.parametrize(
    ("triple", "features", "arithmetic", "instruction"),
    [
        ("aarch64", "neon", "float32", "fmla"),
        ("aarch64", "neon dotprod", "int8", "sdot"),
        ("aarch64", "neon bf16", "bfloat16", "bfdot"),
        ("x86_64", "avx2 fma avxvnni", "int8", "vpdpbusd"),
        ("x86_64", "avx2 fma avxvnni", "int16", "vpdpwssd"),
        ("x86_64", "avx2 fma avx512f avx512bw avx512bf16", "bfloat16", "vdpbf16ps"),
    ],
)
def test_other_processors_get_their_own_instructions(triple, features, arithmetic, instruction):
    target = Target(f"{triple}-unknown-linux-gnu", "generic", frozenset(features.split()))
    layer = Linear(Weights.of("float32", numbers(8, 128)), arithmetic=arithmetic, target=target)
    assert instruction in layer.kernel.assembly()


@pytest.mark.skipif(
    "QEMU_CPU" not in os.environ, reason="only `make test-arm64` knows what its processor has"
)
def test_the_dot_products_of_an_arm_processor_are_found_and_sum_right():
    assert (host().int8, host().bfloat16) == ("sdot", "bfdot") and is_fast("int8") and is_fast("bfloat16")


def test_no_sum_of_shorts_is_split_into_two_instructions():
    target = Target("x86_64-unknown-linux-gnu", "generic", frozenset(["avx2", "avx512bw", "avx512vnni"]))
    layer = Linear(Weights.of("float32", numbers(8, 128)), arithmetic="int16", target=target)
    assert "vpmaddwd" not in layer.kernel.assembly()


@pytest.mark.parametrize("inputs", [96, 100, 576])
def test_rows_packed_for_one_call_are_not_used_for_the_next(inputs):
    weights, x = numbers(900, inputs), np.empty((9, inputs), np.float32)
    layer = Linear(Weights.of("float32", weights), arithmetic="int16")
    for seed in range(3):
        x[:] = numbers(9, inputs, seed=seed)
        assert error(layer(x), x @ weights.T) < ERRORS["int16"]
