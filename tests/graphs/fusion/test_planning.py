"""Which regions the planner keeps, and that their kernels take the sizes that runs bring."""

import numpy as np
import onnx
import pytest

from ort_lite import InferenceSession
from ort_lite._compiler.program.sizes import value_of
from ort_lite.graphs._fusion import planner
from ort_lite.graphs._fusion.legality import classify_nodes
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.shapes import ShapeAnalysis
from support import normal, stock


def parsed(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def regions_of(model, dims=None):
    document = Document(model)
    return planner.plan(document.model, classify_nodes(document, {}, dims), {}).regions


def passes_guards(program, shapes):
    pairs = zip(program.dimensions, shapes, strict=True)
    given = {symbol.text: size for symbols, shape in pairs for symbol, size in zip(symbols, shape, strict=True)}
    return all(value_of(guard.margin, given) >= 0 for guard in program.guards)


def test_a_kernel_knows_that_tokens_are_the_pixels_of_an_image():
    text = """(float[b, 8, h, w] x) => (float[b, 8, h, w] y) {
        flat = Reshape(x, merged)  tokens = Transpose <perm = [0, 2, 1]> (flat)  mixed = Hardmax(tokens)
        sine = Sin(mixed)  planes = Transpose <perm = [0, 2, 1]> (sine)  s = Shape(x)  image = Reshape(planes, s)
        y = Abs(image)
    }"""
    model = parsed(text, merged=[0, 8, -1])
    (region,) = (found for found in regions_of(model) if found.candidate.work[0].op_type == "Sin")
    assert [spec.dims for spec in region.code.signature.inputs] == [("n0", "n1*n2", 8), (0, "n0", 8, "n1", "n2")]
    session = InferenceSession(model, fuse=True)
    for batch, height, width in [(2, 5, 7), (1, 1, 1), (3, 1, 20)]:
        assert passes_guards(region.code.program, [(batch, height * width, 8), (0, batch, 8, height, width)])
        feeds = {"x": normal(batch, 8, height, width)}
        np.testing.assert_allclose(session.run(None, feeds), stock(model).run(None, feeds), 1e-5, 1e-5)


def test_regions_that_share_a_kernel_are_each_weighed_at_their_own_sizes():
    text = """(float[n] x, float[m] z) => (float[n] y, float[m] v) {
        a = Sin(x)  y = Mul(a, x)  b = Sin(z)  v = Mul(b, z)
    }"""
    large, small = regions_of(parsed(text), {"n": 1_000_000, "m": 10_000})
    assert large.code is small.code
    assert 50 < large.gain / small.gain < 150


def test_a_region_stays_if_its_kernel_would_decline_the_typical_sizes():
    text = """(float[rows, n] x, float[k] z) => (float[rows, m] y) {
        stop = Shape(z)  part = Slice(x, start, stop, axis)  s = Sin(part)  y = Abs(s)
    }"""
    model = parsed(text, start=[0], axis=[1])
    assert regions_of(model, {"rows": 1000, "n": 200, "k": 100})
    assert not regions_of(model, {"rows": 1000, "n": 50, "k": 100})


def test_a_mask_is_as_long_as_the_cache_and_the_new_tokens_together():
    text = """(float[64, past] cache, float[64, new] keys, float[1, total] mask) => (float[64, all] y) {
        joined = Concat <axis = 1> (cache, keys)  masked = Add(joined, mask)  y = Sin(masked)
    }"""
    (region,) = regions_of(parsed(text))
    assert passes_guards(region.code.program, [(64, 9), (64, 1), (1, 10)])


@pytest.mark.parametrize(
    "node",
    [
        'Conv <auto_pad = "VALID", strides = [2]> (x, w)',
        'Conv <auto_pad = "SAME_UPPER", strides = [3]> (x, w)',
        'ConvTranspose <auto_pad = "SAME_LOWER", strides = [2]> (x, w)',
        "MaxPool <ceil_mode = 1, kernel_shape = [3], strides = [2]> (x)",
        'Resize(x, "", scales)',
        'STFT(column, step, "", frame)',
    ],
)
def test_typical_sizes_are_followed_through_a_node(node):
    text = f"(float[1, 1, n] x) => (float[] y) {{ column = Transpose <perm = [0, 2, 1]> (x)  y = {node} }}"
    model = parsed(text, w=normal(1, 1, 3), scales=np.float32([1, 1, 1 / 3]), step=4, frame=10)
    document, session = Document(model), stock(model)
    for length in (30, 31):
        analysis = ShapeAnalysis(document.model, document.catalog, document.prober, True, {"n": length})
        (found,) = session.run(None, {"x": normal(1, 1, length)})
        assert analysis.usual_shape(analysis.values[document.model.graph.outputs[0]].shape) == list(found.shape)


def test_a_phase_taken_by_division_is_finite_where_it_is_on_the_runtime():
    text = """(float[1, 6000, 1] x) => (float[] y) {
        spectrum = STFT(x, step, "", frame)
        real = Gather <axis = 3> (spectrum, first)  imaginary = Gather <axis = 3> (spectrum, second)
        slope = Div(imaginary, real)  y = Atan(slope)
    }"""
    model, feeds = parsed(text, step=5, frame=20, first=0, second=1), {"x": np.full((1, 6000, 1), 0.3, np.float32)}
    (expected,), (found,) = stock(model).run(None, feeds), InferenceSession(model, fuse=True).run(None, feeds)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, equal_nan=False)
