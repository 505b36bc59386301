"""The runtime's operators that only GPUs have, as in optimized Stable Diffusion models.

Expected values come from the definitions below, in float64, and from onnx's own evaluator.
"""

import math

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

import ort_lite
from ort_lite import InferenceSession, graphs
from ort_lite._custom_ops import registry
from ort_lite.export import export_library
from ort_lite.ops import _foreign
from support import IS_SOAK, node_model, normal, quiet_options, stock

pytestmark = pytest.mark.filterwarnings("ignore:ONNX Runtime has no kernel")
sweep = pytest.mark.sweep
PATHS = pytest.mark.parametrize("path", ["numpy", "repaired", pytest.param("compiled", marks=sweep)])
TYPES = pytest.mark.parametrize("dtype", [np.float32, np.float16])


def run(op_type, inputs, path, outputs=1, shapes="dynamic", opset=14, **attributes):
    model, feeds = node_model(f"com.microsoft::{op_type}", inputs, outputs, shapes, opset, **attributes)
    if path == "repaired":
        rewrite = graphs.repair(model)
        assert not rewrite.left
        return stock(rewrite.model).run(None, feeds)
    if path == "registered":  # which cannot change the model, so the body runs
        options = ort_lite.register(quiet_options(), model=model)
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    if path == "called":
        return [_foreign.load("com.microsoft", op_type)(*inputs, **attributes)]
    return InferenceSession(model, quiet_options(), **({} if path == "default" else {"kernels": path})).run(None, feeds)


def compile_only_if(path, is_usual):
    if path in ("compiled", "registered") and not (is_usual or IS_SOAK):
        pytest.skip("a soak compiles this case too")


def assert_near(found, expected, dtype=np.float32):
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    np.testing.assert_allclose(found, expected, rtol=max(1e-5, np.finfo(dtype).eps), atol=2e-5)


def group_norm(x, gamma, beta, groups, activation, epsilon=1e-5):
    y = x.astype(np.float64)
    for image in y:
        for group in np.split(image, groups, axis=2):
            group[...] = (group - group.mean()) / math.sqrt(group.var() + epsilon)
    y = y * gamma + beta
    return y * (1 + np.tanh(y / 2)) / 2 if activation else y


def bias_split_gelu(x, bias):
    total, half = x.astype(np.float64) + bias, len(bias) // 2
    return total[..., :half] * np.vectorize(lambda gate: gate * math.erfc(-gate / math.sqrt(2)) / 2)(total[..., half:])


def conv(x, weight, bias=None, **attributes):
    inputs = [x.transpose(0, 3, 1, 2), weight.transpose(0, 3, 1, 2), *([] if bias is None else [bias])]
    model, feeds = node_model("Conv", [value.astype(np.float64) for value in inputs], **attributes)
    return ReferenceEvaluator(model).run(None, feeds)[0].transpose(0, 2, 3, 1)


def attention(queries, keys, values, added=0, scale=None):
    """Each is ``[B, S, heads, H]``, and ``added`` broadcasts to ``[B, heads, S, L]``."""
    images, length, heads, size = queries.shape
    added, y = np.broadcast_to(added, (images, heads, length, keys.shape[1])), np.zeros(queries.shape)
    for b, s, n in np.ndindex(images, length, heads):
        weights = np.exp(keys[b, :, n].astype(np.float64) @ queries[b, s, n] * (scale or size**-0.5) + added[b, n, s])
        y[b, s, n] = weights @ values[b, :, n] / weights.sum()
    return y.reshape(images, length, -1)


@PATHS
@pytest.mark.parametrize(
    ("dtype", "scale_type", "activation", "channels_last", "opset"),
    [(np.float32, np.float32, 1, 1, 14), (np.float16, np.float32, 0, 1, 18), (np.float16, np.float16, 1, 0, 11)],
)
def test_group_norm(path, dtype, scale_type, activation, channels_last, opset):
    compile_only_if(path, dtype != scale_type)
    x, (gamma, beta) = 3 + normal(2, 5, 7, 12, dtype=dtype), normal(2, 12, dtype=scale_type, seed=1)
    order = (0, 1, 2, 3) if channels_last else (0, 3, 1, 2)
    attributes = {"groups": 4, "activation": activation, "epsilon": 0.125}
    inputs = [x.transpose(order).copy(), gamma, beta]
    (y,) = run("GroupNorm", inputs, path, opset=opset, channels_last=channels_last, **attributes)
    assert_near(y, group_norm(x, gamma, beta, **attributes).transpose(order), dtype)


@PATHS
@pytest.mark.parametrize(
    ("dtype", "skip_shape", "has_bias", "outputs", "shapes"),
    [
        (np.float32, (2, 3, 2, 6), True, 2, "unknown"),
        (np.float32, (2, 6), False, 1, "unknown"),
        (np.float16, (2, 1, 1, 6), True, 2, "dynamic"),
        (np.float16, (2, 6), True, 1, "static"),
    ],
)
def test_skip_group_norm(path, dtype, skip_shape, has_bias, outputs, shapes):
    compile_only_if(path, not has_bias)
    x, skip, bias = (normal(*shape, dtype=dtype, seed=at) for at, shape in enumerate([(2, 3, 2, 6), skip_shape, (6,)]))
    gamma, beta = normal(2, 6, seed=3)
    total = x.astype(np.float64) + (skip if skip.ndim == 4 else skip.reshape(2, 1, 1, 6)) + bias * has_bias
    inputs = [x, gamma, beta, skip, *[bias] * has_bias]
    found = run("SkipGroupNorm", inputs, path, outputs, shapes, groups=3, activation=1)
    for pair in zip(found, [group_norm(total, gamma, beta, 3, 1), total][:outputs], strict=True):
        assert_near(*pair, dtype)


@PATHS
def test_a_batch_of_no_images(path):
    compile_only_if(path, False)
    (y,) = run("SkipGroupNorm", [normal(0, 2, 3, 4), *normal(2, 4), normal(0, 4)], path, groups=2, activation=0)
    assert y.shape == (0, 2, 3, 4)


@PATHS
@TYPES
def test_the_operators_with_a_bias(path, dtype):
    (x, skip), bias = normal(2, 2, 5, 22, dtype=dtype), normal(22, dtype=dtype, seed=1)
    assert_near(run("BiasAdd", [x, bias, skip], path)[0], x.astype(np.float64) + bias + skip, dtype)
    opset = 17 if dtype == np.float32 else 18
    assert_near(run("BiasSplitGelu", [x, bias], path, opset=opset)[0], bias_split_gelu(x, bias), dtype)


@pytest.mark.parametrize("path", ["default", "called", "repaired", pytest.param("registered", marks=sweep)])
@pytest.mark.parametrize(
    ("dtype", "shapes", "attributes"),
    [
        (np.float32, "unknown", {"pads": [1, 1, 1, 1], "kernel_shape": [3, 2]}),
        (np.float16, "dynamic", {"pads": [0, 2, 1, 0], "strides": [2, 1], "dilations": [1, 2], "group": 2}),
        (np.float32, "dynamic", {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
        (np.float32, "static", {"auto_pad": "SAME_UPPER", "dilations": [2, 3], "strides": [1, 2]}),
    ],
)
def test_nhwc_conv(path, dtype, shapes, attributes):
    compile_only_if(path, "group" in attributes)
    inputs = [normal(2, 8, 7, 4, dtype=dtype), normal(6, 3, 2, 4 // attributes.get("group", 1), dtype=dtype, seed=1)]
    inputs += [normal(6, dtype=dtype, seed=2)] * ("pads" in attributes)
    keywords = {} if path == "called" else {"shapes": shapes}
    assert_near(run("NhwcConv", inputs, path, **keywords, **attributes)[0], conv(*inputs, **attributes), dtype)


@pytest.mark.parametrize("path", ["numpy", pytest.param("compiled", marks=sweep)])
@pytest.mark.parametrize(
    ("op_type", "sizes", "attributes", "message"),
    [
        ("GroupNorm", [(1, 2, 2, 6), (6,), (6,)], {"groups": 4, "activation": 0}, "must divide 6 channels"),
        ("GroupNorm", [(1, 2, 2, 6), (1,), (6,)], {"groups": 2, "activation": 0}, "gamma has the shape"),
        ("GroupNorm", [(1, 2, 2, 6), (6,), (6,)], {"groups": 2, "activation": 2}, "activation"),
        ("SkipGroupNorm", [(1, 2, 2, 2), (2,), (2,), (1, 2, 1, 2)], {"groups": 2, "activation": 0}, "skip has the"),
        ("BiasAdd", [(1, 2, 4), (4,), (1, 1, 4)], {}, "skip has the shape"),
        ("BiasSplitGelu", [(1, 2, 3), (3,)], {}, "an even number of channels"),
        ("NhwcConv", [(1, 3, 3, 2), (1, 1, 1, 2)], {"auto_pad": "SAME"}, "auto_pad"),
        ("NhwcConv", [(1, 3, 3, 2), (1, 2, 1, 1)], {}, "weight has the shape"),
    ],
)
def test_a_faulty_node_is_refused_with_its_cause(path, op_type, sizes, attributes, message):
    with pytest.raises(Exception, match=message):
        run(op_type, [normal(*size) for size in sizes], path, shapes="static", **attributes)


MASKS = {
    "lengths": (np.int32([5, 2]), np.arange(5) < np.int32([5, 2])[:, None, None, None]),
    "keys": (np.int32([[1, 0, 1, 1, 0], [0, 1, 1, 1, 1]]), np.int32([[[[1, 0, 1, 1, 0]]], [[[0, 1, 1, 1, 1]]]])),
    "pairs": (np.tile(np.tri(5, dtype=np.int32).T, (2, 1, 1)), np.tri(5).T),
}
ATTENTION_PATHS = pytest.mark.parametrize("path", ["default", "called", "repaired"])


@ATTENTION_PATHS
@pytest.mark.parametrize(
    ("dtype", "shapes", "extra"),
    [(np.float16, "unknown", ""), (np.float32, "static", "bias"), (np.float32, "dynamic", "causal")]
    + [(np.float32, "dynamic", mask) for mask in MASKS],
)
def test_attention_of_packed_queries_keys_and_values(path, dtype, shapes, extra):
    packed, bias = normal(2, 5, 3, 3, 4, dtype=dtype), normal(36, seed=1) if extra == "bias" else None
    mask, is_seen = MASKS.get(extra, (None, np.tri(5) if extra == "causal" else 1))
    parts = [packed[:, :, :, at] + (0 if bias is None else np.split(bias, 3)[at].reshape(3, 4)) for at in range(3)]
    keywords = {"num_heads": 3, "unidirectional": int(extra == "causal")} | (
        {} if path == "called" else {"shapes": shapes}
    )
    inputs = [packed, None, None, bias, mask] if extra else [packed]
    (y,) = run("MultiHeadAttention", inputs, path, **keywords)
    assert_near(y, attention(*parts, np.where(is_seen, 0, -np.inf)), dtype)


@ATTENTION_PATHS
@TYPES
def test_attention_of_packed_keys_and_values(path, dtype):
    query, packed, added = (
        normal(2, 3, 8, dtype=dtype),
        normal(2, 7, 2, 2, 4, dtype=dtype),
        normal(1, 2, 3, 7, dtype=dtype),
    )
    (y,) = run("MultiHeadAttention", [query, packed, None, None, None, added], path, num_heads=2, scale=0.25)
    assert_near(y, attention(query.reshape(2, 3, 2, 4), packed[:, :, :, 0], packed[:, :, :, 1], added, 0.25), dtype)


@pytest.mark.parametrize(
    ("sizes", "outputs", "attributes", "message"),
    [
        ([(1, 3, 8), (1, 5, 2, 2, 4), None, (24,)], 1, {}, "cannot have a bias"),
        ([(1, 3, 8), (1, 5, 2, 2, 4)], 1, {"unidirectional": 1}, "cannot be unidirectional"),
        ([(1, 5, 3, 3, 4)], 1, {}, r"must be \[B, S, 2, 3, H\]"),
        ([(1, 5, 2, 3, 4), *[None] * 5, (1, 2, 3, 4), (1, 2, 3, 4)], 3, {}, "8 inputs"),
    ],
)
def test_packed_attention_that_is_not_defined_is_refused_at_load(sizes, outputs, attributes, message):
    inputs = [size and normal(*size) for size in sizes]
    model, _ = node_model("com.microsoft::MultiHeadAttention", inputs, outputs, "static", num_heads=2, **attributes)
    with pytest.raises(ort_lite.LoadError, match=message):
        InferenceSession(model)


BLOCK = """<ir_version: 8, opset_import: ["": 14, "com.microsoft": 1]>
    g (float[n, h, w, 4] x, float[n, 4] time, float[n, l, 2, 2, 2] text) => (float[n, s, 4] y)
    <int64[3] flat = {0, -1, 4}, int64[5] packed = {0, 0, 2, 3, 2}> {
        a = com.microsoft.NhwcConv <pads = [1, 1, 1, 1]> (x, filters)
        b = com.microsoft.SkipGroupNorm <groups = 2, activation = 1> (a, gamma, beta, time)
        c = Reshape(b, flat)
        d = com.microsoft.Gelu(c)
        e = MatMul(d, to_qkv)
        f = Reshape(e, packed)
        g = com.microsoft.MultiHeadAttention <num_heads = 2> (f)
        i = com.microsoft.MultiHeadAttention <num_heads = 2> (g, text)
        j = com.microsoft.MultiHeadAttention <num_heads = 2> (i, c, d)
        k = MatMul(j, to_gate)
        m = com.microsoft.BiasSplitGelu(k, gate_bias)
        y = com.microsoft.BiasAdd(m, beta, c)
    }"""
SIZES = {"filters": (4, 3, 3, 4), "gamma": (4,), "beta": (4,), "to_qkv": (4, 12), "to_gate": (4, 8), "gate_bias": (8,)}
WEIGHTS = {name: normal(*size, seed=seed) for seed, (name, size) in enumerate(SIZES.items())}


def block_model():
    model = onnx.parser.parse_model(BLOCK)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in WEIGHTS.items())
    return model


def check_block(session, images=2, height=3, width=4):
    x, time, text = normal(images, height, width, 4), normal(images, 4), normal(images, height + 2, 2, 2, 2)
    filters, gamma, beta, to_qkv, to_gate, gate_bias = WEIGHTS.values()
    normed = group_norm(conv(x, filters, pads=[1] * 4) + time[:, None, None], gamma, beta, 2, 1).reshape(images, -1, 4)
    gelu = bias_split_gelu(np.concatenate([np.ones_like(normed), normed], 2), np.zeros(8))

    def heads(values):
        return values.reshape(images, -1, 2, 2)

    y = attention(*np.moveaxis((gelu @ to_qkv).reshape(images, -1, 2, 3, 2), 3, 0))
    y = attention(heads(attention(heads(y), *np.moveaxis(text, 3, 0))), heads(normed), heads(gelu))
    (found,) = session.run(None, {"x": x, "time": time, "text": text})
    assert_near(found, bias_split_gelu(y @ to_gate, gate_bias) + beta + normed)


@pytest.mark.parametrize("settings", [{"kernels": "numpy"}, pytest.param({"fuse": True}, marks=sweep)])
def test_a_block_among_the_runtimes_own_operators(settings, tmp_path):
    onnx.save(block_model(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=100)
    session = InferenceSession(tmp_path / "m.onnx", threads=1, **settings)
    repaired = [(node.name, node.op_type) for node in session.custom_nodes() if node.path == "repaired"]
    assert sorted(repaired) == [("a", "NhwcConv"), ("g", "MultiHeadAttention"), ("i", "MultiHeadAttention")]
    for opened in (session, stock(graphs.repair(block_model()).model)):
        check_block(opened)
        check_block(opened, 1, 5, 2)


def test_inspect_gives_a_convolution_the_path_that_a_session_does():
    paths = {node.op_type: node.path for node in graphs.inspect(block_model()).custom_nodes}
    assert (paths["NhwcConv"], paths["BiasAdd"]) == ("repaired", "compiled")


def test_options_serve_one_model_after_another_and_what_they_save_loads(tmp_path):
    options, (x, skip), bias = quiet_options(), normal(2, 1, 2, 4), normal(4, seed=1)
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    small, feeds = node_model("com.microsoft::BiasAdd", [x, bias, skip])
    assert_near(InferenceSession(small, options, kernels="numpy").run(None, feeds)[0], x + bias + skip)
    check_block(InferenceSession(block_model(), options, kernels="numpy"))
    check_block(InferenceSession(tmp_path / "saved.onnx", threads=1, kernels="numpy"))


def test_the_users_attention_wins(monkeypatch):
    ort_lite.operators()
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))

    @ort_lite.onnx_op("com.microsoft::MultiHeadAttention")
    def own(packed: NDArray[np.float32], *, num_heads: int) -> NDArray[np.float32]:
        return -packed

    packed = normal(1, 5, 2, 3, 4)
    assert_near(run("MultiHeadAttention", [packed], "default", num_heads=2)[0], -packed)


def test_ordinary_attention_is_left_alone():
    model, _ = node_model("com.microsoft::MultiHeadAttention", [normal(1, 3, 8)] * 3, num_heads=2)
    assert InferenceSession(model).custom_nodes() == graphs.repair(model).changed == []


@sweep
@pytest.mark.slow
def test_exported(tmp_path):
    inputs = [normal(2, 5, 7, 24), *normal(2, 24, seed=1), normal(2, 24, seed=2)]
    model, feeds = node_model("com.microsoft::SkipGroupNorm", inputs, groups=2, activation=1)
    export_library(model, tmp_path / "norm.so", cpu="native")
    (y,) = stock(model, tmp_path / "norm.so").run(None, feeds)
    assert_near(y, group_norm(inputs[0] + inputs[3][:, None, None], *inputs[1:3], 2, 1))
