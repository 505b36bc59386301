"""Fusion with the caller's SessionOptions, against the stock runtime with equal options."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import OrtValue

from ort_lite import InferenceSession, graphs
from ort_lite.export import export_library
from support import f32, normal, quiet_options, stock

pytestmark = pytest.mark.filterwarnings("error")

SNAKE = "s = Sin(p) q = Mul(s, s) y = Add(q, p)"
FEEDS = {"x": normal(128, 128)}


def parsed(nodes, **weights):
    text = f"(float[128, 128] x) => (float[a, b] y) {{ {nodes} {SNAKE} }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def sharing(**weights):
    """Returns a maker of options, which keeps the values alive."""
    values = {name: OrtValue.ortvalue_from_numpy(np.asarray(x)) for name, x in weights.items()}

    def options():
        made = quiet_options()
        for name, value in values.items():
            made.add_initializer(name, value)
        return made

    return options


def make_external(model):
    """Returns each weight's bytes, by the name of its file."""
    files = {}
    for tensor in model.graph.initializer:
        files[f"{tensor.name}.bin"] = tensor.raw_data
        onnx.external_data_helper.set_external_data(tensor, f"{tensor.name}.bin", 0, len(tensor.raw_data))
        tensor.ClearField("raw_data")
    return files


def injecting(**weights):
    values = [OrtValue.ortvalue_from_numpy(np.asarray(x)) for x in weights.values()]

    def options():
        made = quiet_options()
        made.add_external_initializers(list(weights), values)
        return made

    return options


@pytest.mark.parametrize("place", ["branches", "text"])
def test_a_shared_initializer_counts_in_a_repaired_branch_or_text_model(place):
    nodes, weight = "m = Max(i, w)", "<int16[1] w = {0}>"
    if place == "branches":
        then, otherwise = (f"{name} () => (int16[1] {name}) {weight} {{ {name} = Max(i, w) }}" for name in "ab")
        nodes, weight = f"m = If <then_branch = {then}, else_branch = {otherwise}> (c)", ""
    header = '<ir_version: 9, opset_import: ["": 18]> g (int16[1] i, bool c) => (int16[1] m)'
    text = f"{header} {weight} {{ {nodes} }}"
    options = sharing(w=np.int16([7]))
    with pytest.warns(UserWarning, match="ort-lite"):
        session = InferenceSession(text.encode() if place == "text" else onnx.parser.parse_model(text), options())
    for branch in (False, True):
        assert session.run(None, {"i": np.int16([3]), "c": np.array(branch)})[0].tolist() == [7]


@pytest.mark.parametrize("place", ["main graph", "loop"])
def test_a_shared_initializer_counts_where_an_old_model_lists_it_as_an_input(place):
    nodes, weight = "m = Max(i, w)", ", int16[1] w = {0}"
    if place == "loop":
        body = f"b (int64 n, bool go, int16[1] v{weight}) => (bool c, int16[1] u) {{ c = Identity(go) u = Max(v, w) }}"
        nodes, weight = f'm = Loop <body = {body}> (turns, "", i)', ""
    header = f'<ir_version: 3, opset_import: ["": 18]> g (int16[1] i, int64 turns{weight}) => (int16[1] m)'
    options = sharing(w=np.int16([7]))
    with pytest.warns(UserWarning, match="ort-lite"):
        session = InferenceSession(onnx.parser.parse_model(f"{header} {{ {nodes} }}"), options())
    assert session.run(None, {"i": np.int16([3]), "turns": np.array(2)})[0].tolist() == [7]


def on_stock(model, options):
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_same_results(session, other, feeds=FEEDS):
    np.testing.assert_allclose(session.run(None, feeds)[0], other.run(None, feeds)[0], 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize(
    ("nodes", "own", "other"),
    [
        ("p = Mul(x, w)", f32(2), f32(7)),
        pytest.param("p = Pow(x, w)", f32(2), f32(3), marks=pytest.mark.sweep),
        pytest.param("a = Gather(x, w) p = Tile(a, many)", [0, 1, 2, 3], [7, 6, 5, 4], marks=pytest.mark.sweep),
        pytest.param("a = CumSum(x, w) p = Tanh(a)", 0, 1, marks=pytest.mark.sweep),
    ],
)
def test_a_shared_initializer_counts_in_sessions_and_files_whatever_the_cache_has(nodes, own, other):
    model = parsed(nodes, w=own, **({"many": [32, 1]} if "many" in nodes else {}))
    file = graphs.optimize(model, fuse=True).model
    for options in (sharing(), sharing(w=other), sharing()):
        wanted, fused = on_stock(model, options()), InferenceSession(model, options(), fuse=True)
        assert fused.custom_nodes()
        from_a_file = [InferenceSession(file, options(), fuse=fuse) for fuse in (False, True)]
        for session in (fused, *from_a_file, on_stock(file, options())):
            assert_same_results(session, wanted)


def test_a_fused_file_follows_an_initializer_that_was_edited():
    file = graphs.optimize(parsed("p = Mul(x, w)", w=f32(2)), fuse=True).model
    file.graph.initializer[0].raw_data = f32(7).tobytes()
    session = InferenceSession(file)
    assert session.custom_nodes()
    assert_same_results(session, stock(parsed("p = Mul(x, w)", w=f32(7))))


@pytest.mark.sweep
def test_an_exported_library_refuses_another_value_than_it_holds(tmp_path):
    model = parsed("p = Mul(x, w)", w=f32(2))
    graphs.optimize(model, fuse=True).save(path := tmp_path / "fused.onnx")
    export_library(path, library := tmp_path / "ops.so", cpu="native")
    assert_same_results(stock(path, library), stock(model))
    maker = sharing(w=f32(7))
    (options := maker()).register_custom_ops_library(str(library))
    with pytest.raises(Exception, match="an initializer differs from the value that the kernel holds"):
        onnxruntime.InferenceSession(path, options).run(None, FEEDS)


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("t = Transpose<perm = [1, 0]>(x) a = Add(t, w) p = Transpose<perm = [1, 0]>(a)", (128, 128)),
        ("n = Neg(w) p = MatMul(x, n)", (128, 128)),
        ("p = Mul(x, w)", ()),
    ],
    ids=["transposed in place", "folded away", "a number"],
)
def test_an_injected_initializer_counts_once(nodes, shape):
    model = parsed(nodes, w=np.zeros(shape, np.float32))
    make_external(model)
    for seed in (1, 2):
        options = injecting(w=np.float32(np.random.default_rng(seed).uniform(-1, 1, shape)))
        session = InferenceSession(model, options(), fuse=True)
        assert session.custom_nodes() and not session.get_overridable_initializers()
        assert_same_results(session, on_stock(model, options()))


def test_files_of_weights_may_be_in_memory():
    model = parsed("p = MatMul(x, w)", w=normal(128, 128) / 8)
    wanted, files, options = stock(model), make_external(model), quiet_options()
    options.add_external_initializers_from_files_in_memory([*files], [*files.values()], [*map(len, files.values())])
    session = InferenceSession(model, options, fuse=True)
    assert session.custom_nodes()
    assert_same_results(session, wanted)


def test_options_keep_no_trace_of_fusion(tmp_path, capfd):
    models = [parsed("p = MatMul(x, w)", w=normal(128, 128, seed=seed) / 8) for seed in (1, 2)]
    file, options = graphs.optimize(models[0], fuse=True).model, quiet_options()
    options.graph_optimization_level = level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
    for session in (InferenceSession(models[0], options, fuse=True), InferenceSession(file, options)):
        assert session.custom_nodes() and session.get_session_options().graph_optimization_level == level
    with pytest.raises(RuntimeError, match="does not have"):
        options.get_session_config_entry("session.optimized_model_external_initializers_file_name")
    assert_same_results(on_stock(file, options), stock(models[0]))
    assert not capfd.readouterr().err
    for number, model in enumerate(models):
        options.optimized_model_filepath = str(tmp_path / f"{number}.onnx")
        on_stock(model, options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0.onnx", "1.onnx"]
    assert_same_results(stock(tmp_path / "0.onnx"), stock(models[0]))


@pytest.mark.sweep
@pytest.mark.extensions
def test_a_library_in_the_options_still_serves_its_nodes():
    from onnxruntime_extensions import get_library_path

    model = parsed("p, rest = ai.onnx.contrib.NegPos(x)")
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("p", onnx.TensorProto.FLOAT, [128, 128]))
    model.graph.node.insert(1, onnx.helper.make_node("Cos", ["x"], ["c"]))
    model.graph.node[2].input[0] = "c"
    options = quiet_options()
    options.register_custom_ops_library(get_library_path())
    session = InferenceSession(model, options, fuse=True)
    assert session.custom_nodes()
    assert_same_results(session, stock(model, get_library_path()))
    with pytest.raises(RuntimeError, match="does not have"):
        options.get_session_config_entry("session.optimized_model_external_initializers_file_name")


@pytest.mark.parametrize("fuse", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("supplying", [sharing, injecting])
@pytest.mark.parametrize(
    ("nodes", "own", "other", "meaning"),
    [
        ("i = Cast<to = 5>(x) m = Max(i, w)", np.int16(-1), np.int16(1), lambda x: np.maximum(x, 1)),
        ("i = Cast<to = 16>(x) m = ReduceMax(i, w)", [0], [1], lambda x: x.max(1, keepdims=True)),
        ("m = Mul(x, w)", np.int64(2), np.int64(3), lambda x: x * 3),
    ],
    ids=["a type with no kernel", "the axes of a compiled node", "after a Cast"],
)
def test_a_supplied_initializer_counts_in_a_repaired_node(nodes, own, other, meaning, supplying, fuse):
    model, x = parsed(f"{nodes} p = Cast<to = 1>(m)", w=own), np.rint(FEEDS["x"])
    if supplying is injecting and "Reduce" in nodes:
        pytest.skip("the runtime reads axes before it injects them, in any model")
    if supplying is injecting:
        make_external(model)
    options = supplying(w=other)
    with pytest.warns(UserWarning, match="ort-lite"):
        session = InferenceSession(model, options(), fuse=fuse)
    p = meaning(x)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], np.sin(p) ** 2 + p, 1e-5)
