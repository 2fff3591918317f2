"""Each route against the function of MLX that it stands in for."""

import gc
import sys
import threading

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from models.general.driving import noise, open_session, show, write

from vlmbatch.models.patches import patched

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="MLX's own kernels are used elsewhere")


def random(*shape):
    return mx.array(np.random.default_rng(shape).standard_normal(shape, np.float32))


def routed(arithmetic="float32"):
    """The routes, which may not hand the work back to MLX."""
    from vlmbatch.models.general.routing.functions import routes

    def refuse(*_, **__):
        raise AssertionError("it was left to MLX")

    return patched(
        (owner, name, lambda _, *given, route=route, **named: route(refuse, *given, **named))
        for owner, name, route in routes(arithmetic)
    )


def check(compute, atol=2e-5, arithmetic="float32"):
    wanted = compute()
    with routed(arithmetic):
        found = compute()
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_allclose(found.astype(mx.float32), wanted.astype(mx.float32), atol=atol, rtol=1e-5)


def attention(mask=None, keys=2, values=16, count=9, **more):
    q, k, v = random(2, 4, 7, 16), random(2, keys, count, 16), random(2, keys, count, values)[::-1]
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.25, mask=mask, **more)


BAND = np.tri(7, 9, 2, bool) & ~np.tri(7, 9, -2, bool)
HOLES = np.random.default_rng(0).random((2, 1, 7, 9)) < 0.6
MASKS = {
    "window": BAND,
    "padding": (np.arange(9) < np.array([[5], [9]]))[:, None, None],
    "holes": HOLES,
    "a query that sees nothing": BAND & (np.arange(7) != 3)[:, None],
    "added": np.where(BAND, 0, -np.inf).astype(np.float32),
    "added ones": np.ones((1, 9), np.float32),
    "bias": np.array(random(7, 9)),
    "by head": np.array(random(4, 7, 9)),
}
X = random(2, 3, 20, 36)
CALLS = {
    "attention": attention,
    "causal": lambda: attention("causal"),
    "narrow values": lambda: attention("causal", values=8),
    "sinks": lambda: attention("causal", sinks=random(4)),
    **{f"mask: {name}": lambda mask=mask: attention(mx.array(mask)) for name, mask in MASKS.items()},
    "layer norm": lambda: mx.fast.layer_norm(X.swapaxes(1, 2), random(36), random(72)[::2], 1e-5),
    "bare rms norm": lambda: mx.fast.rms_norm(X.swapaxes(2, 3), None, 1e-6),
    "rope": lambda: nn.RoPE(36, base=500.0)(X, offset=7),
    "rope on part": lambda: nn.RoPE(16, traditional=True, scale=0.5)(X),
    "rope by table": lambda: mx.fast.rope(
        X, 8, traditional=False, base=None, scale=1.0, offset=3, freqs=mx.array([1.0, 9.0, 80.0, mx.inf])
    ),
    "product": lambda: X @ random(36, 5),
    "products": lambda: mx.matmul(X, X.swapaxes(2, 3)),
    "addmm": lambda: mx.addmm(random(5), X, random(36, 5), alpha=0.5, beta=2.0),
    "einsum": lambda: mx.einsum("bhqd,hkd->bqhk", X, X[0]),
    "softmax": lambda: mx.softmax(X, axis=2, precise=True),
    "cube": lambda: X**3,
    "conv1d": lambda: mx.conv1d(X[0], random(6, 3, 12), stride=2, padding=1, dilation=2, groups=3),
    "conv2d": lambda: mx.conv2d(X, random(5, 3, 2, 36), (1, 3), (1, 2)),
    "depthwise": lambda: mx.conv2d(X, random(36, 3, 3, 1), 2, 1, 1, 36),
    "conv3d": lambda: mx.conv3d(X[None], random(4, 2, 3, 5, 36), (2, 3, 5)),
    **{name: lambda name=name: getattr(mx, name)(X) for name in ("cos", "exp", "sigmoid", "sin", "tanh")},
    **{f"gelu {form}": lambda form=form: nn.GELU(form)(X) for form in ("none", "precise", "fast")},
    "silu": lambda: nn.silu(X),
}


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("name", CALLS)
def test_route(name):
    check(CALLS[name])


def test_half_precision_keeps_its_type():
    check(lambda: X.astype(mx.bfloat16) @ random(36, 5).astype(mx.bfloat16), atol=0.2)


def test_attention_in_integers():
    check(lambda: attention(keys=4, count=7), atol=0.02, arithmetic="int8")


def test_compiled_functions_reach_the_routes_or_fall_back(general):
    from mlx_vlm.models import base

    from vlmbatch.models.general.routing import uncompiled
    from vlmbatch.models.general.routing.functions import routes

    q, reached = random(1, 2, 5, 64), []

    def note(original, *given, **named):
        reached.append(given[0].sum().item())  # which fails if it is being compiled
        return original(*given, **named)

    with patched([*uncompiled(), (mx.fast, "scaled_dot_product_attention", note)]):
        base.ensure_fused_sdpa(q, q, q, 1.0)
    assert reached == [q.sum().item()]
    with patched(routes("float32")):
        found = mx.compile(lambda x: x @ x.swapaxes(2, 3))(q)
    np.testing.assert_allclose(found, q @ q.swapaxes(2, 3), atol=1e-4)


def test_other_threads_keep_mlx_and_so_does_this_one_afterwards():
    before, found = (mx.softmax, mx.array.__matmul__, nn.gelu), []
    with patched([(mx, "softmax", lambda *_: "ours"), (mx.array, "__matmul__", lambda *_: "ours")]), routed():
        thread = threading.Thread(target=lambda: found.append(mx.softmax(mx.ones(2)).tolist()))
        thread.start()
        thread.join()
    assert found == [[0.5, 0.5]]
    assert before == (mx.softmax, mx.array.__matmul__, nn.gelu)


def test_weights_are_used_packed_and_are_not_kept_in_mlx_as_well(checkpoint):
    folder = checkpoint("mllama")
    gc.collect()
    before = mx.get_active_memory()
    with open_session(folder) as session:
        write(session, [show(session, noise(0)), "?"])
        gc.collect()
        held = mx.get_active_memory() - before
    assert 0 < held < (folder / "model.safetensors").stat().st_size * 0.6
