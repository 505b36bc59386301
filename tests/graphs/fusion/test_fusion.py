"""Fused models against the stock runtime. What each node means in a region is tested with the meanings."""

import itertools
import json
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from authoring import F32
from onnx.helper import make_node as node

from ort_lite import InferenceSession, LoadError, graphs, onnx_op
from ort_lite.export import export_library
from support import f32, model_of, normal, quiet_options, stock


def parsed(text, opset=18, **weights):
    """Each node is named after its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "test": 1]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    for found in model.graph.node:
        found.name = found.output[0]
    return model


def block():
    text = """(float[n, 128, 64] x) => (float[n, 128, 128] y) {
        product = MatMul(x, w)  sine = Sin(product)  square = Mul(sine, sine)  y = Add(square, product)
    }"""
    return parsed(text, w=normal(64, 128) / 8)


FEEDS = {"x": normal(2, 128, 64)}


def assert_like_stock(session, model, *feeds):
    for given in feeds or [FEEDS]:
        for found, wanted in zip(session.run(None, given), stock(model).run(None, given), strict=True):
            np.testing.assert_allclose(found, wanted, 1e-5, 1e-5, strict=True)


def regions_of(session):
    return [record.replaced for record in session.custom_nodes()]


def test_a_region_is_reported_with_its_nodes_and_its_neighbours():
    model = parsed(f"(float[n, 128, 64] x) => (float[n, 128, 64] y) {{ p = Hardmax(x) {SNAKE} }}")
    assert not InferenceSession(model).custom_nodes()
    session = InferenceSession(model, fuse=True)
    (record,) = session.custom_nodes()
    assert (record.name, record.path, record.replaced) == ("s", "compiled", ("s", "q", "y"))
    assert record.left_out == (("p", "Hardmax does not fuse"),)
    assert_like_stock(session, model, *({"x": normal(n, 128, 64)} for n in (2, 1, 0, 7)))


def test_the_cache_gives_the_same_regions_and_never_another_models_constants():
    text = "(float[32, 512] x) => (float[32, 512] y) { s = Sin(x) t = Mul(s, k) y = Add(t, b) }"
    models = [parsed(text, k=f32(k), b=normal(512, seed=seed)) for k, seed in [(2, 0), (2, 0), (3, 0), (2, 1)]]
    sessions = [InferenceSession(model, fuse=True) for model in models]
    assert sessions[0].custom_nodes() == sessions[1].custom_nodes() != []
    for session, model in zip(sessions, models, strict=True):
        assert_like_stock(session, model, {"x": normal(32, 512)})


def test_a_region_that_would_not_gain_stays_and_says_so():
    model = parsed("(float[8] x) => (float[8] y) { a = Neg(x) y = Abs(a) }")
    assert not InferenceSession(model, fuse=True).custom_nodes()
    rewrite = graphs.optimize(model, fuse=True)
    assert not rewrite.changed and [found.note for found in rewrite.left] == ["its region is too small to gain"] * 2


def test_a_region_that_fails_to_compile_stays_and_says_so(monkeypatch, no_cached_models):
    def fail(*arguments):
        raise RuntimeError("out of registers")

    monkeypatch.setattr("ort_lite._compiler.machine.loader.object_code", fail)
    session = InferenceSession(block(), fuse=True)
    assert not session.custom_nodes()
    assert_like_stock(session, block())
    assert ["out of registers" in found.note for found in graphs.optimize(block(), fuse=True).left] == [True] * 3


def test_shapes_that_were_not_expected_are_served_and_wrong_ones_are_errors():
    model = parsed("(float[a, b] x, float[c, d] z) => (float[e, f] y) { s = Sin(x) t = Mul(s, z) y = Add(t, x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 300
    session = InferenceSession(model, fuse=True)
    assert regions_of(session) == [("s", "t", "y")]
    assert_like_stock(session, model, {"x": normal(300, 9), "z": normal(1, 9)})
    assert_like_stock(session, model, {"x": normal(300, 1), "z": normal(300, 7)})
    with pytest.raises(Exception, match=r"node 's' .*ValueError.*broadcast"):
        session.run(None, {"x": normal(300, 9), "z": normal(300, 8)})


def test_a_bad_index_is_an_error(every_region_gains):
    model = parsed("(int64[n] i) => (float[n, 16] y) { rows = Gather(table, i) y = Neg(rows) }", table=normal(5, 16))
    session = InferenceSession(model, fuse=True)
    assert regions_of(session) == [("rows", "y")]
    assert_like_stock(session, model, {"i": np.array([4, -5, 0])})
    with pytest.raises(Exception, match="IndexError"):
        session.run(None, {"i": np.array([0, 5])})


def test_sizes_pass_into_and_out_of_regions_and_no_cycle_forms(every_region_gains):
    text = """(float[n, m] x) => (float[n, m] y, int64[2] sizes) {
        a = Sin(x)  b = Neg(a)  sizes = Shape(a)
        back = Hardmax(b)
        c = Tanh(back)  flat = Flatten<axis = 0>(c)  d = Abs(flat)  e = Reshape(d, sizes)  y = Add(e, b)
    }"""
    model = parsed(text)
    rewrite = graphs.optimize(model, fuse=True)
    for session in (InferenceSession(model, fuse=True), InferenceSession(rewrite.model)):
        assert regions_of(session) == [("a", "b", "sizes"), ("c", "d", "y")]
        assert_like_stock(session, model, {"x": normal(9, 6)})
    assert_like_stock(stock(rewrite.model), model, {"x": normal(2, 6)})


def test_equal_regions_share_an_operator_and_may_lie_in_subgraphs():
    text = """(float[128, 128] x, bool flag) => (float[128, 128] y) {
        y = If(flag) <
            then_branch = one () => (float[128, 128] p) { s = Sin(x) p = Mul(s, u) },
            else_branch = other () => (float[128, 128] q) { t = Sin(x) q = Mul(t, v) }
        >
    }"""
    model = parsed(text, u=normal(128), v=normal(128, seed=1))
    session = InferenceSession(model, fuse=True)
    first, second = session.custom_nodes()
    assert first.op_type == second.op_type
    assert_like_stock(session, model, *({"x": normal(128, 128), "flag": np.array(flag)} for flag in (True, False)))


def test_a_users_compiled_operator_joins_a_region():
    @onnx_op("test::Twice", compiled=True)
    def twice(x: F32) -> F32:
        return x + x

    model = parsed("(float[n, 256] x) => (float[n, 256] y) { a = Sin(x) b = test.Twice(a) y = Neg(b) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 64
    session, x = InferenceSession(model, fuse=True), normal(64, 256)
    assert regions_of(session) == [("a", "b", "y")]
    np.testing.assert_allclose(session.run(None, {"x": x})[0], -2 * np.sin(x), 1e-6, 1e-6)


def test_options_and_methods_keep_working_and_nothing_stays_on_disk(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    onnx.save(block(), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    options = quiet_options(2)
    options.add_free_dimension_override_by_name("n", 2)
    for _ in range(2):
        session = InferenceSession(tmp_path / "m.onnx", options, fuse=True)
        session.set_providers(["CPUExecutionProvider"])
        assert len(session.custom_nodes()) == 1 and session.get_inputs()[0].shape == [2, 128, 64]
        assert not list(scratch.iterdir())
        assert_like_stock(session, block())
    assert options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    assert (options.optimized_model_filepath, options.intra_op_num_threads) == ("", 2)


def test_external_data_may_come_from_the_options(tmp_path):
    onnx.save(block(), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    in_a_folder, in_memory = quiet_options(), quiet_options()
    in_a_folder.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    weights = onnxruntime.OrtValue.ortvalue_from_numpy(normal(64, 128) / 8)
    in_memory.add_external_initializers(["w"], [weights])
    for options in (in_a_folder, in_memory):
        session = InferenceSession((tmp_path / "m.onnx").read_bytes(), options, fuse=True)
        assert len(session.custom_nodes()) == 1
        assert_like_stock(session, block())


def test_an_initializer_can_still_be_overridden():
    model = parsed("(float[128, 128] x, float k) => (float[128, 128] y) { s = Sin(x) y = Mul(s, k) }", k=f32(2))
    session, x = InferenceSession(model, fuse=True), normal(128, 128)
    assert len(session.custom_nodes()) == 1
    assert_like_stock(session, model, {"x": x}, {"x": x, "k": f32(5)})


@pytest.mark.parametrize("suffix", ["onnx", "ort"])
@pytest.mark.parametrize("from_a_file", [False, True])
def test_a_model_that_a_session_saved_opens_again(tmp_path, suffix, from_a_file):
    options = quiet_options()
    options.optimized_model_filepath = str(tmp_path / f"saved.{suffix}")
    InferenceSession(
        graphs.optimize(block(), fuse=True).model if from_a_file else block(), options, fuse=not from_a_file
    )
    session = InferenceSession(options.optimized_model_filepath)
    assert [record.path for record in session.custom_nodes()] == ["compiled"]
    assert_like_stock(session, block())


def test_a_saved_region_that_is_damaged_is_refused(tmp_path):
    options = quiet_options()
    options.optimized_model_filepath = str(path := tmp_path / "saved.onnx")
    InferenceSession(block(), options, fuse=True)
    with pytest.raises(LoadError, match="fused region that cannot be used"):
        InferenceSession(re.sub(rb"(ort_lite\.region:)....", rb"\1AAAA", path.read_bytes()))


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_that_cannot_gain_warns_and_fuses_nothing(monkeypatch):
    with pytest.warns(UserWarning, match="nothing is fused: this session runs no compiled kernels"):
        assert not InferenceSession(block(), fuse=True, kernels="numpy").custom_nodes()
    session = InferenceSession(block(), providers=onnxruntime.get_available_providers(), fuse=True)
    assert session.custom_nodes()
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.warns(UserWarning, match="nothing is fused: .* CUDAExecutionProvider"):
        session.set_providers(["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert not session.custom_nodes()
    assert_like_stock(session, block())


def test_a_fused_file_runs_on_a_stock_runtime_and_is_compiled_by_a_session():
    rewrite = graphs.optimize(block(), fuse=True)
    assert [(found.name, found.replaced) for found in rewrite.changed] == [("sine", ("sine", "square", "y"))]
    (function,) = rewrite.model.functions
    assert [(found.domain, found.op_type) for found in function.node] == [("", "Sin"), ("", "Mul"), ("", "Add")]
    onnx.checker.check_model(rewrite.model, full_check=True)
    for fuses_again, count in [(False, 3), (True, 4)]:  # a session also takes the product
        session = InferenceSession(rewrite.model, fuse=fuses_again)
        assert [len(replaced) for replaced in regions_of(session)] == [count]
        assert_like_stock(session, block())
    assert_like_stock(stock(rewrite.model), block())


def test_a_file_leaves_the_runtime_what_it_merges_into_a_convolution():
    nodes = [node("Conv", ["x", "w"], ["c"]), node("Relu", ["c"], ["r"]), node("Sin", ["r"], ["s"])]
    model = model_of([*nodes, node("Neg", ["s"], ["y"])], {"x": normal(1, 8, 4096)}, ["y"], {"w": normal(8, 8, 1)})
    (region,) = graphs.optimize(model, fuse=True).changed
    assert (region.replaced, region.left_out) == (("s", "y"), (("r", "the runtime merges it into FusedConv"),))


def _lengthen(function):
    names = [function.output[0], *(f"extra{number}" for number in range(600))]
    function.node.extend(node("Neg", [one], [other]) for one, other in itertools.pairwise(names))
    function.output[0] = names[-1]


@pytest.mark.parametrize(
    ("edit", "is_compiled"),
    [
        (lambda function: setattr(function.node[0], "op_type", "Cos"), True),
        (lambda function: setattr(function.node[0], "op_type", "Hardmax"), False),
        (lambda function: setattr(function, "doc_string", "[]"), False),
        (_lengthen, False),
    ],
    ids=["another body", "a node that does not fuse", "no signature", "too long"],
)
def test_a_functions_body_counts_and_not_its_name(edit, is_compiled):
    model = graphs.optimize(block(), fuse=True).model
    edit(model.functions[0])
    session = InferenceSession(model)
    assert len(session.custom_nodes()) == is_compiled
    assert_like_stock(session, model)


def test_an_exported_library_serves_a_fused_file(tmp_path):
    graphs.optimize(block(), fuse=True).save(path := tmp_path / "fused.onnx")
    (title,) = export_library(path, tmp_path / "ops.so", cpu="native")
    model = onnx.load(path)
    assert title == f"{model.functions[0].domain}::{model.functions[0].name}"
    model.ClearField("functions")  # so that only the library can run it
    assert_like_stock(stock(model, tmp_path / "ops.so"), block(), *({"x": normal(n, 128, 64)} for n in (3, 1, 0)))


@pytest.mark.slow
def test_fused_minilm_agrees_with_the_stock_runtime_on_real_sentences():
    if "minilm" not in os.environ.get("ORT_LITE_DOWNLOADS", "").split(","):
        pytest.skip("it downloads a model; set ORT_LITE_DOWNLOADS=minilm and install the examples extra")
    from huggingface_hub import hf_hub_download

    path, words = (hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in ("onnx/model.onnx", "tokenizer.json"))
    vocabulary = json.loads(Path(words).read_text(encoding="utf-8"))["model"]["vocab"]
    sentences = ["bring the soup to a boil , then let it cool for an hour .", "the train leaves at noon .", "hello"]
    rows = [[vocabulary[word] for word in ("[CLS]", *sentence.split(), "[SEP]")] for sentence in sentences]
    padded = np.array([row + [0] * (len(rows[0]) - len(row)) for row in rows])
    session = InferenceSession(path, fuse=True)
    assert sum(map(len, regions_of(session))) > 50
    for ids in (padded, *(np.array([row]) for row in rows)):
        feeds = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}
        assert_like_stock(session, path, feeds)


def test_activations_between_convolutions_fuse_with_the_runtimes_reorders():
    text = """(float[1, 32, 40, 40] x) => (float[1, 32, 40, 40] y) {
        a = Conv(x, u)  b = Sin(a)  mean = ReduceMean(b, axes)  gate = Conv(mean, v)  c = Mul(b, gate)  y = Conv(c, u)
    }"""
    model = parsed(text, u=normal(32, 32, 1, 1) / 8, v=normal(32, 32, 1, 1, seed=1), axes=[2, 3])
    session = InferenceSession(model, fuse=True)
    assert {"b", "mean"} <= {name for replaced in regions_of(session) for name in replaced}
    assert_like_stock(session, model, {"x": normal(1, 32, 40, 40)})


def test_tiny_weights_survive_a_softmax():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        both (float[8, 64, 64] x, float[8, 64, 64] v) => (float[8, 64, 64] logs, float[8, 64, 64] mixed) {
            kept = Softmax(x)
            logs = Log(kept)
            scores = Add(x, x)
            weights = Softmax(scores)
            mixed = MatMul(weights, v)
        }""")
    x, v = normal(8, 64, 64), normal(8, 64, 64, seed=1)
    x[..., ::3] -= 86
    session = InferenceSession(model, fuse=True)
    assert {"kept", "logs", "weights", "mixed"} <= {name for node in session.custom_nodes() for name in node.replaced}
    logs, mixed = session.run(None, {"x": x, "v": v})
    single, double = (np.exp(x.astype(np.float64) * times) for times in (1, 2))
    np.testing.assert_allclose(logs, np.log(single / single.sum(-1, keepdims=True)), rtol=1e-3)
    np.testing.assert_allclose(mixed, double / double.sum(-1, keepdims=True) @ v, atol=1e-5)
    x[:], x[..., 0], v[:], v[:, 0, 0], v[:, 0, 1] = 0, -40, 0, np.inf, 1e38
    mixed = session.run(None, {"x": x, "v": v})[1]
    np.testing.assert_allclose(mixed[0, 0, :2], [np.inf, 1e38 * np.exp(-80) / 63], rtol=1e-4)


SNAKE = "s = Sin(p) q = Mul(s, s) y = Add(q, p)"


@pytest.mark.parametrize("stale", ["[1, 300]", "[300]"])
def test_a_branch_may_declare_a_stale_shape(stale):
    model = parsed(f"""(bool c, float[200, 300] p) => (float[200, 300] z) {{
        z = If(c) <then_branch = t () => (float{stale} y) {{ {SNAKE} }},
                   else_branch = e () => (float{stale} b) {{ b = Neg(p) }}>
    }}""")
    for session in (InferenceSession(model, fuse=True), InferenceSession(graphs.optimize(model, fuse=True).model)):
        assert len(session.custom_nodes()) == 1
        assert_like_stock(session, model, *({"c": np.array(c), "p": normal(200, 300)} for c in (True, False)))


def test_an_empty_cache_may_have_another_batch_size():
    inputs = "float[a, 8, m, 64] past, float[b, 8, n, 64] x"
    model = parsed(f"({inputs}) => (float[b, 8, k, 64] y) {{ p = Concat<axis = 2>(past, x) {SNAKE} }}")
    session, x = InferenceSession(model, fuse=True), normal(3, 8, 16, 64)
    assert regions_of(session) == [("p", "s", "q", "y")]
    assert_like_stock(session, model, *({"past": normal(a, 8, m, 64), "x": x} for a, m in [(1, 0), (3, 5)]))
    with pytest.raises(Exception, match="ValueError"):
        session.run(None, {"past": normal(1, 8, 5, 64), "x": x})


@pytest.mark.sweep
def test_gather_nd_may_share_data_of_batch_size_one():
    inputs = "float[a, 64, 256] x, int64[b, 64, 1] i"
    model = parsed(f"({inputs}) => (float[b, 64, 256] y) {{ p = GatherND<batch_dims = 1>(x, i) {SNAKE} }}")
    session = InferenceSession(model, fuse=True)
    assert regions_of(session) == [("p", "s", "q", "y")]
    assert_like_stock(session, model, {"x": normal(1, 64, 256), "i": np.arange(128).reshape(2, 64, 1) // 2})


@pytest.mark.sweep
@pytest.mark.skipif(onnxruntime.__version__.startswith("1.24."), reason="the stock kernel fails too")
def test_a_reshape_of_no_rows_may_leave_a_size_open():
    nodes = "a = Sin(x) n = Shape<end = 1>(x) t = Concat<axis = 0>(n, rest) r = Reshape<allowzero = 1>(a, t)"
    model = parsed(f"(float[n, 256, 7, 7] x) => (float[n, m] y) {{ {nodes} y = Mul(r, r) }}", rest=[-1])
    session = InferenceSession(model, fuse=True)
    assert regions_of(session) == [("a", "y")]
    assert_like_stock(session, model, {"x": normal(0, 256, 7, 7)})


@pytest.mark.parametrize("opset", [7, *(pytest.param(opset, marks=pytest.mark.sweep) for opset in (8, 9, 10))])
def test_old_opsets_fuse_with_sizes_from_other_tensors(opset):
    nodes = "a = Clip<min = -1.0, max = 1.0>(x) sizes = Shape(like) p = Reshape(a, sizes)"
    model = parsed(f"(float[n, 16384] x, float[a, b] like) => (float[a, b] y) {{ {nodes} {SNAKE} }}", opset)
    session = InferenceSession(model, fuse=True)
    assert regions_of(session) == [("a", "s", "q", "y")]
    assert_like_stock(session, model, {"x": normal(2, 16384), "like": normal(64, 512)})


@pytest.mark.sweep
@pytest.mark.parametrize(("first", "replaced"), [("Cos", ("a", "columns", *"sqy")), ("Hardmax", ("columns", *"sqy"))])
def test_a_reshape_that_parts_batches_from_heads_fuses(first, replaced):
    """As torch writes the transposed keys of attention."""
    text = """(float[b, 3, n, 64] k) => (float[b, 3, 64, n] y) {
        first = Shape<end = 2>(k)  length = Shape<start = 2, end = 3>(k)
        merged = Concat<axis = 0>(gap, length, width)  parted = Concat<axis = 0>(first, width, length)
        a = %s(k)  rows = Reshape(a, merged)  columns = Transpose<perm = [0, 2, 1]>(rows)
        p = Reshape(columns, parted)  %s
    }"""
    model = parsed(text % (first, SNAKE), gap=[-1], width=[64])
    (record,) = (session := InferenceSession(model, fuse=True)).custom_nodes()
    assert record.replaced == replaced and "Error" not in str(record.left_out)
    assert_like_stock(session, model, {"k": normal(2, 3, 20, 64)})
