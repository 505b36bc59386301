"""The shape analysis, against the shapes that real runs give."""

import itertools
import random

import numpy as np
import onnx
import onnxruntime
import pytest
from authoring import F32
from onnx_cases import as_array, onnx_cases

from ort_lite import InferenceSession, onnx_op
from ort_lite._compiler.program.expressions import as_atom, nested_atoms
from ort_lite._compiler.program.sizes import value_of
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.shapes import ShapeAnalysis
from support import quiet_options

CONSTANTS = """<int64 i0 = {0}, int64 i1 = {1}, int64 i2 = {2}, int64 minus = {-1}, bool go = {1},
    int64[1] v0 = {0}, int64[1] v1 = {1}, int64[1] v2 = {2}, int64[1] v4 = {4}, int64[1] rest = {-1},
    int64[1] end = {9223372036854775807}>"""

# The TorchScript exporter takes a size with Gather and Unsqueeze, and the dynamo exporter with Shape and Squeeze.
MODELS = {
    "heads, by script": (
        """s = Shape(x)  b = Gather(s, i0)  n = Gather(s, i1)  ub = Unsqueeze(b, v0)  un = Unsqueeze(n, v0)
        t = Concat <axis = 0> (ub, un, rest, v4)  h = Reshape(x, t)  q = Transpose <perm = [0, 2, 1, 3]> (h)
        k = Transpose <perm = [0, 2, 3, 1]> (h)  y = MatMul(q, k)""",
        "b, 2, n, n",
    ),
    "heads, by dynamo": (
        """ub = Shape <end = 1> (x)  un = Shape <start = 1, end = 2> (x)  b = Squeeze(ub)  n = Squeeze(un)
        rows = Mul(b, n)  ur = Reshape(rows, rest)  t = Concat <axis = 0> (ur, v2, v4)
        y = Reshape <allowzero = 1> (x, t)""",
        "b * n, 2, 4",
    ),
    "a mask, by script": (
        """s = Shape(z)  lead = Slice(s, v0, v2)  t = Concat <axis = 0> (rest, lead, rest)  length = Shape(t)
        ones = ConstantOfShape <value = int64[1] {1}> (length)  negative = Mul(ones, minus)  same = Equal(t, negative)
        sizes = Where(same, ones, t)  y = Expand(x, sizes)""",
        "1, b, n, 8",
    ),
    "positions, by dynamo": (
        """un = Shape <start = 1, end = 2> (x)  n = Squeeze(un)  twice = Mul(n, i2)  r = Range(i0, twice, i2)
        f = Cast <to = 1> (r)  column = Unsqueeze(f, v1)  y = Add(z, column)""",
        "b, n, 1",
    ),
    "a cache": ("c = Concat <axis = 1> (x, x, x)  y = Slice(c, v1, end, v1)", "b, 3 * n - 1, 8"),
    "halves, by script": (
        """s = Shape(x)  n = Gather(s, v1)  more = Add(n, v1)  half = Div(more, v2)  bound = Cast <to = 7> (half)
        y = Slice(x, v0, bound, v1)""",
        "b, ((n + 1) // 2), 8",
    ),
    "windows": (
        """p = Transpose <perm = [0, 2, 1]> (x)  pads = Concat <axis = 0> (v0, v0, v1, v0, v0, v2)  wide = Pad(p, pads)
        y = MaxPool <kernel_shape = [3], strides = [2]> (wide)""",
        "b, 8, (n // 2) + 1",
    ),
    "branches": (
        """count = Size(x)  many = Greater(count, i2)  y = If(many) <
            then_branch = a () => (float[] p) { p = Concat <axis = 1> (x, x) },
            else_branch = b () => (float[] q) { times = Concat <axis = 0> (v1, v2, v1)  q = Tile(x, times) }>""",
        "b, 2 * n, 8",
    ),
    "a loop that keeps its shape": (
        """y, all = Loop(i2, go, x) <body = turn (int64 i, bool c, float[1, 1, 8] v) => (bool d, float[] w, float[] e)
        { d = Identity(c)  w = Add(v, x)  e = Neg(v) }>""",
        "b, n, 8",
    ),
    "a loop that grows": (
        """grown = Loop(i2, go, x) <body = turn (int64 i, bool c, float[] v) => (bool d, float[] w)
        { d = Identity(c)  w = Concat <axis = 1> (v, x) }>  y = ReduceSum(grown, v1)""",
        "b, 1, 8",
    ),
    "a scan": (
        """y = Scan(x) <num_scan_inputs = 1, body = turn (float[] row) => (float[] w)
        { w = Concat <axis = 0> (row, row) }>""",
        "b, 2 * n, 8",
    ),
    "a custom operator": ("c = Concat <axis = 1> (x, x)  y = test.RowSums(c)", "b, 2 * n"),
}


@pytest.fixture(autouse=True)
def row_sums():
    @onnx_op("test::RowSums", compiled=True)
    def row_sums(x: F32) -> F32:
        return x.sum(-1)


def parsed(nodes):
    """Every value is an output, so that a run shows its shape."""
    text = f"g (float[b, n, 8] x, float[m, k, 1] z) => (float[] y) {CONSTANTS} {{ {nodes} }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18, "test": 1]> {text}')
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for node in model.graph.node for name in node.output)
    return model


def analysed(model, speculates=False):
    document = Document(model)
    analysis = ShapeAnalysis(document.model, document.catalog, document.prober, speculates)
    return {value.name: found for value, found in analysis.values.items() if value.graph is document.model.graph}


def session_of(model):
    options = quiet_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = False  # it goes by the runtime's own inference
    if any(node.domain == "test" for node in model.graph.node):
        return InferenceSession(model, options, kernels="numpy")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def arrays_of(session, x, z):
    feeds = {"x": np.ones((*x, 8), np.float32), "z": np.ones((*z, 1), np.float32)}
    return feeds | dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def assert_holds(inferred, arrays):
    """A symbol takes its number from the first size that it stands for."""
    numbers = {}
    for name, array in arrays.items():
        found = inferred[name]
        assert found.dtype in (None, array.dtype) or array.dtype.kind == "U", name
        claims = [] if found.shape is None else list(zip(found.shape, array.shape, strict=True))
        if found.contents is not None and array.dtype.kind in "ib":
            claims += zip(found.contents.ravel().tolist(), array.ravel().tolist(), strict=True)
        for size, actual in claims:
            if (atom := as_atom(size)) and not atom.parts:
                numbers.setdefault(atom.text, actual)
            if size is not None and all(atom.parts or atom.text in numbers for atom in nested_atoms(size)):
                assert value_of(size, numbers) == actual, (name, found, array.shape, numbers)


@pytest.mark.parametrize("name", MODELS)
def test_what_is_proved_holds_in_every_run(name):
    model = parsed(MODELS[name][0])
    inferred, session = analysed(model), session_of(model)
    assert all(found.shape is not None for found in inferred.values())
    for x, z in [((2, 5), (2, 5)), ((3, 1), (3, 4)), ((1, 6), (4, 1)), ((1, 1), (1, 1))]:
        assert_holds(inferred, arrays_of(session, x, z))


@pytest.mark.parametrize("name", MODELS)
def test_the_usual_case_has_formulas_of_the_inputs_sizes(name):
    nodes, expected = MODELS[name]
    model = parsed(nodes)
    inferred = analysed(model, speculates=True)
    assert ", ".join(map(str, inferred["y"].shape)).replace("m", "b").replace("k", "n") == expected
    session = session_of(model)
    for sizes in [(2, 5), (3, 12)]:
        assert_holds(inferred, arrays_of(session, sizes, sizes))


def test_sizes_that_broadcast_together_are_equal_only_in_the_usual_case():
    model = parsed("s = Add(x, z)  t = Mul(z, x)  y = Sub(s, x)")
    proved, usual = analysed(model), analysed(model, speculates=True)
    assert proved["s"].shape == proved["t"].shape == proved["y"].shape
    assert len({proved[name].shape[1] for name in "xzy"}) == 3
    assert len({usual[name].shape[1] for name in "xzy"}) == 1


def test_a_size_that_squares_itself_again_and_again_stays_small():
    squares = " ".join(f"p{at} = Add(s{at}, v1)  s{at + 1} = Mul(p{at}, s{at})" for at in range(60))
    (size,) = analysed(parsed(f"s0 = Shape <end = 1> (x)  {squares}  y = ConstantOfShape(s60)"))["y"].shape
    assert as_atom(size)


def generated(seed):
    """Arithmetic on sizes, and then a node or two that take its results."""
    choose, sizes = random.Random(seed).choice, ["b", "n", "k", "v0", "v1", "v2", "rest"]
    nodes = ["b = Shape <end = 1> (x)", "n = Shape <start = 1, end = 2> (x)", "k = Shape <start = 1, end = 2> (z)"]
    for at in range(3):
        kind = choose(["Add", "Sub", "Mul", "Min", "Max", "Div", "Mod", "Mod <fmod = 1>"])
        nodes.append(
            f"s{at} = {kind} ({choose(sizes)}, {choose(['v2', 'v4'] if kind[:3] in ('Div', 'Mod') else sizes)})"
        )
        sizes += [f"s{at}"] * 2
    for source, result in [("x", "w"), ("w", "y")]:
        one, other, listed = choose(sizes), choose(sizes), f"{result}_sizes"
        last = choose([other, "rest"])
        forms = [
            f"{result} = Slice({source}, {one}, {choose([other, 'end'])}, v1, {choose(['v1', 'v2', 'rest'])})",
            f"{listed} = Concat <axis = 0> ({one}, {last}, v4)  {result} = Reshape({source}, {listed})",
            f"{listed} = Concat <axis = 0> (b, {one}, rest)  {result} = Reshape({source}, {listed})",
            f"{listed} = Concat <axis = 0> ({one}, {other}, v1)  {result} = Expand({source}, {listed})",
            f"{listed} = Concat <axis = 0> (v0, {one}, v0, v0, {other}, v0)  {result} = Pad({source}, {listed})",
            f"{listed} = Concat <axis = 0> (v1, {one}, v1)  {result} = Tile({source}, {listed})",
            f"{result} = Concat <axis = 1> ({source}, {source})",
            f"{result} = Add({source}, z)",
        ]
        nodes.append(choose(forms))
    return parsed("  ".join(nodes))


@pytest.mark.sweep
def test_what_is_proved_of_generated_models_holds_for_small_and_empty_tensors():
    runs = 0
    for seed in range(100):
        model = generated(seed)
        inferred = analysed(model)
        try:
            session = session_of(model)
        except onnxruntime.capi.onnxruntime_pybind11_state.Fail:
            continue
        for b, n, k in itertools.product([0, 1, 2], [0, 1, 2, 5], [0, 1, 5]):
            try:
                arrays = arrays_of(session, (b, n), (b, k))
            except Exception:  # the sizes do not suit this model
                continue
            assert_holds(inferred, arrays)
            runs += 1
    assert runs > 1000


@pytest.mark.sweep
@pytest.mark.xdist_group("node cases")
def test_what_is_proved_holds_in_onnxs_own_cases_with_open_sizes():
    """Short inputs of integers become constants, so that the rules can read them."""
    checked = 0
    for case in onnx_cases():
        model, (inputs, outputs) = onnx.ModelProto.FromString(case.model.SerializeToString()), case.data_sets[0]
        graph = model.graph
        if len(graph.node) > 1 or not all(
            value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)
        ):
            continue
        arrays = {
            value.name: as_array(x) for value, x in zip((*graph.input, *graph.output), (*inputs, *outputs), strict=True)
        }
        for value in list(graph.input):
            if arrays[value.name].dtype == np.int64 and arrays[value.name].ndim < 2:
                graph.initializer.append(onnx.numpy_helper.from_array(arrays[value.name], value.name))
                graph.input.remove(value)
            for axis, dim in enumerate(value.type.tensor_type.shape.dim):
                dim.dim_param = f"{value.name}_{axis}"
        assert_holds(analysed(model), arrays)
        checked += 1
    assert checked > 1000
