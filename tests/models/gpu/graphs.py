"""Counts what a GPU would be asked to do for a model of Qwen3-VL-2B's shape, by us and by mlx-vlm.

It runs as a script, as it replaces parts of MLX before anything imports them, and prints JSON.
The model has the real depth and 1/64 of the widths. What a GPU runs as one kernel is replaced by a tagged
node, as the CPU backend would expand it. Launches follow MLX's Metal backend: a view is free, a
concatenation takes one for each part, and a scatter writes in place.
"""

import json
import math
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import contextmanager
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map

mx.set_default_device(mx.cpu)
QUESTION = "Describe it"
KERNELS = ("matmul", "norm", "attention", "kernel", "enter", "exit")  # the last two enclose compiled code
VIEWS = {"Broadcast", "Transpose", "Slice", "Split", "ExpandDims", "Squeeze", "Depends", "enter", "exit"}
RESHAPES = {"Reshape", "Flatten", "Unflatten"}
POINTWISE = {"Add", "Subtract", "Multiply", "Divide", "Negative", "Sigmoid", "Exp", "AsType", "Select"}
POINTWISE |= {"Tanh", "Erf", "Power", "Square", "Sqrt", "Cos", "Sin", "Maximum", "Minimum", "Broadcast"}
TAGS = {name: mx.zeros(number + 1, mx.int16) for number, name in enumerate(KERNELS)}
ZEROS = {dtype: mx.zeros((), dtype) for dtype in (mx.float32, mx.bfloat16)}
evaluate = mx.eval
evaluate(TAGS, ZEROS)


def tagged(name, result, *inputs):
    return mx.depends(result, [*(one for one in inputs if isinstance(one, mx.array)), TAGS[name]])


def made_by(name, shape, dtype, *inputs):
    return tagged(name, mx.broadcast_to(ZEROS[dtype], shape), *inputs)


def compiled(function=None, depth=[], **_):  # noqa: B006
    def marked(name, tree):
        return tree_map(lambda x: tagged(name, x) if isinstance(x, mx.array) and not depth else x, tree)

    def call(*arguments, **keywords):
        arguments = marked("enter", arguments)
        depth.append(function)
        result = function(*arguments, **keywords)
        depth.pop()
        return marked("exit", result)

    return call if function else compiled


def replace_fused_operations():
    def attention(queries, keys, values, *_, mask=None, **__):
        return tagged("attention", queries, keys, values, mask)

    def kernel(*, inputs, output_shapes, output_dtypes, **_):
        return [made_by("kernel", *kind, *inputs) for kind in zip(output_shapes, output_dtypes, strict=True)]

    def without_gradients(function):
        function.vjp = function.jvp = function.vmap = lambda other: other
        return function

    mx.compile, mx.custom_function = compiled, without_gradients
    mx.fast.rms_norm = mx.fast.layer_norm = lambda x, *_, **__: tagged("norm", x)
    mx.fast.scaled_dot_product_attention, mx.fast.metal_kernel = attention, lambda **_: kernel
    mx.addmm = lambda residual, x, _: tagged("matmul", residual, x)
    import mlx.nn as nn
    from mlx_vlm.models import rope_utils
    from mlx_vlm.models.qwen3_vl import vision

    nn.Linear.__call__ = nn.Embedding.as_linear = lambda module, x: made_by(
        "matmul", (*x.shape[:-1], len(module.weight)), x.dtype, x
    )
    rope_utils._HAS_METAL, vision.ensure_fused_sdpa = True, attention  # mlx-vlm has a rotary kernel for Metal


def dense(shape):
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def strides_after_reshape(shape, strides, wanted):
    """Gives None if it takes a copy."""
    view = np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), shape, strides)
    try:
        return view.reshape(wanted, copy=False).strides
    except ValueError:
        return None


def size(tensor):
    return math.prod(tensor[1]) * tensor[2].size


class Graph:
    """Holds the operations behind some arrays. A tensor is a name, a shape and a type."""

    def __init__(self, arrays):
        items, root = [], mx.depends(mx.array(0), arrays)
        mx.export_function(items.append, lambda _: [root], root + 0)
        self.nodes = [item for item in items if item["type"] == "primitive"][:-1]
        self.readers, self.compiled, self.strides, self.sources = defaultdict(set), set(), {}, {}
        for node in self.nodes:
            if node["name"] == "Depends" and node["inputs"][-1][2] == mx.int16:
                node["name"] = KERNELS[node["inputs"].pop()[1][0] - 1]
            if node["name"] == "kernel":
                node["inputs"].pop(0)
            inputs = {one[0] for one in node["inputs"]}
            for name in inputs:
                self.readers[name].add(node["name"])
            if node["name"] == "enter" or (inputs & self.compiled and node["name"] != "exit"):
                self.compiled.update(one[0] for one in node["outputs"])

    def launches(self):
        """Yields for each launch the bytes that it reads and writes, or 0 if arithmetic bounds it."""
        for node in self.nodes:
            name, inputs, out = node["name"], node["inputs"], node["outputs"][0]
            if name in VIEWS:
                self.strides |= dict.fromkeys((one[0] for one in node["outputs"]), self.view(node))
                self.sources |= {out[0]: self.reads(inputs)} if name == "Broadcast" else {}
            elif name in RESHAPES:
                self.strides[out[0]] = strides_after_reshape(inputs[0][1], self.layout(inputs[0]), out[1])
                yield from [2 * size(out)] * (self.strides[out[0]] is None)
            elif name in POINTWISE and out[0] in self.compiled and self.readers[out[0]] <= POINTWISE:
                self.sources[out[0]] = self.reads(inputs)  # it is fused into its readers
            elif name in ("matmul", "attention"):
                if name == "attention" and out[1][2] > 8:  # Metal writes [row, query, head, dim]
                    _, heads, queries, dim = out[1]
                    self.strides[out[0]] = queries * heads * dim, dim, heads * dim, 1
                yield 0
            elif name == "norm":
                span = 1 + sum((n - 1) * step for n, step in zip(out[1], self.layout(inputs[0]), strict=True))
                yield from [2 * size(out)] * (1 + (span > math.prod(out[1])))  # gaps are copied out first
            elif name == "Concatenate":
                yield from (2 * size(part) for part in inputs if size(part))
            elif name == "Pad":
                yield from (size(out), 2 * size(inputs[0]))
            elif name in ("Scatter", "SliceUpdate", "Gather"):
                yield 2 * size({"Scatter": inputs[-1], "SliceUpdate": inputs[1], "Gather": out}[name])
            elif size(out):
                yield sum(self.reads(inputs).values()) + size(out)

    def layout(self, tensor):
        return self.strides.get(tensor[0]) or dense(tensor[1])

    def reads(self, tensors):
        found = {}
        for one in tensors:
            stored = math.prod(n for n, step in zip(one[1], self.layout(one), strict=True) if step)
            found |= self.sources.get(one[0], {one[0]: stored * one[2].size})
        return found

    def view(self, node):
        (_, shape, _), wanted, strides = (
            node["inputs"][0],
            node["outputs"][0][1],
            self.layout(node["inputs"][0]),
        )
        match node["name"]:
            case "Transpose":
                return tuple(strides[axis] for axis in node["arguments"][0])
            case "Slice":
                return tuple(a * b for a, b in zip(strides, node["arguments"][2], strict=True))
            case "Broadcast":
                kept = (step * (n > 1) for step, n in zip(strides, shape, strict=True))
                return (0,) * (len(wanted) - len(shape)) + tuple(kept)
            case "ExpandDims" | "Squeeze":
                return strides_after_reshape(shape, strides, wanted)
        return strides


@contextmanager
def counting():
    total = Counter()

    def watched(function, waits=True):
        def call(*arguments, **keywords):
            if arrays := [one for _, one in tree_flatten(arguments) if isinstance(one, mx.array)]:
                moved = list(Graph(arrays).launches())
                # To wait for work that was not queued before leaves the device idle.
                total.update(launches=len(moved), bytes=sum(moved), waits=int(waits and bool(moved)))
                evaluate(arrays)
            return function(*arguments, **keywords)

        return call

    reads = {name: watched(getattr(mx.array, name)) for name in ("tolist", "item", "__int__", "__bool__")}
    with (
        mock.patch.multiple(mx, eval=watched(evaluate), async_eval=watched(mx.async_eval, waits=False)),
        mock.patch.multiple(np, array=watched(np.array), asarray=watched(np.asarray)),
        mock.patch.multiple(mx.array, **reads),
    ):
        yield total


def ours(driver, pictures):
    from vlmbatch.engine.requests import Branch, Generate

    engine, prompts = driver.engine, [driver.prompt([one, QUESTION]) for one in pictures]
    engine.encoder.encode([prompt.visuals[0] for prompt in prompts], engine.scheduler.plan)
    futures = [driver.add(Branch(prompt, Generate(40))) for prompt in prompts]
    with counting() as prefill:
        while len(engine.scheduler.running) < len(prompts):
            engine.step()
    if len(futures) > 1:
        futures.pop(0).cancel()  # which leaves a lane idle
    with counting() as decode:
        engine.step()
    assert all(future.cancel() for future in futures)
    engine.step()
    return {"prefill": prefill, "decode": decode}


def theirs(model, processor, pictures):
    """Does what `batch_generate` does for one batch."""
    from mlx_vlm import apply_chat_template, prepare_inputs
    from mlx_vlm.generate import ar

    count, prompt = len(pictures), apply_chat_template(processor, model.config, QUESTION, num_images=1)
    images = [one.image for one in pictures]
    inputs = prepare_inputs(processor, images=images, prompts=[prompt] * count, pad_to_uniform_size=False)
    ids, pixels, mask = (inputs.pop(name) for name in ("input_ids", "pixel_values", "attention_mask"))
    found = model.get_input_embeddings(ids, pixels, mask=mask, **inputs).to_dict()
    inputs |= {name: value for name, value in found.items() if value is not None}
    evaluate(inputs)
    sizes = {"prefill_batch_size": count, "completion_batch_size": count}
    generator = ar.BatchGenerator(model.language_model, processor, compute_logprobs=False, **sizes)
    generator.insert(ids, [40] * count, ar._split_prompt_kwargs_per_row(inputs, count), attention_mask=mask)
    with counting() as prefill:
        while not generator.next()[1]:
            pass
    with counting() as decode:
        generator.next()
    generator.close()
    return {"prefill": prefill, "decode": decode}


def main(counts):
    replace_fused_operations()
    from mlx_vlm import load
    from models.families.driving import driving, plain
    from models.gpu.qwen_2b import build

    with (
        tempfile.TemporaryDirectory() as folder,
        driving(build(folder, is_narrow=True, blocks=4), "mlx", dtype="bfloat16", device="cpu") as driver,
    ):
        driver.plan(step_tokens=4096, whole_prompts=True)
        model, processor = load(folder, trust_remote_code=False)
        model.set_dtype(mx.bfloat16)
        evaluate(model.parameters())
        found = {}
        for count in counts:
            pictures = [plain(number, (160, 120)) for number in range(count)]  # the tokens of 640x480 pixels
            found[count] = {"ours": ours(driver, pictures), "theirs": theirs(model, processor, pictures)}
        print(json.dumps(found))


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]])
