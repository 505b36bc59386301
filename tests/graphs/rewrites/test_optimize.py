import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.helper import make_node as node

from ort_lite import InferenceSession, graphs
from support import declared, f32, model_of, normal, stock

X = abs(normal(8, 3, 512))
NUMBERS = {"two": f32(2), "three": f32(3), "half": f32(0.5), "zero": f32(0), "axis": [1], "many": np.arange(300) % 3}
NUMBERS |= {f"i{at}": np.array(at) for at in range(3)} | {f"s{at}": [at] for at in range(4)}
PARTS = ["a", "b", "c"]


def optimized(nodes, outputs=("y",), inputs=None, opset=21, rewrite=graphs.optimize, **constants):
    """Checks that the result means the same, with the library and without."""
    feeds = inputs or {"x": X}
    used = {name for found in nodes for name in found.input}
    model = model_of(nodes, feeds, outputs, {name: x for name, x in NUMBERS.items() if name in used} | constants, opset)
    result, expected = rewrite(model), stock(model).run(None, feeds)
    session = InferenceSession(result.model)
    assert [output.name for output in session.get_outputs()] == list(outputs)
    for runner in (session, stock(result.model)):
        for found, wanted in zip(runner.run(None, feeds), expected, strict=True):
            np.testing.assert_allclose(found, wanted, 1e-5, 1e-5, strict=True)
    assert len(session.custom_nodes()) == len(result.changed)
    return result


def op_types(result):
    return [found.op_type for found in result.model.graph.node]


@pytest.mark.parametrize(
    "nodes",
    [
        [
            node("Split", ["x"], ["A", "B", "C"], axis=1, num_outputs=3),
            *(node("Squeeze", [n.upper(), "axis"], [n]) for n in PARTS),
        ],
        [node("Gather", ["x", f"i{at}"], [PARTS[at]], axis=-2) for at in (2, 0, 1)],
        [
            made
            for at, name in enumerate(PARTS)
            for made in (
                node("Slice", ["x", f"s{at}", f"s{at + 1}", "axis"], [name * 2]),
                node("Squeeze", [name * 2, "axis"], [name]),
            )
        ],
    ],
    ids=["split", "gather", "slice"],
)
def test_the_forms_of_an_unbind(nodes):
    result = optimized(nodes, PARTS)
    assert op_types(result) == ["Unstack"] and not result.model.graph.initializer


def test_an_incomplete_unbind_and_a_shared_part_stay():
    assert not optimized([node("Gather", ["x", f"i{at}"], [PARTS[at]], axis=1) for at in (0, 1)], ["a", "b"]).changed
    split = node("Split", ["x"], ["A", "B", "C"], axis=1, num_outputs=3)
    assert not optimized(
        [split, *(node("Squeeze", [name.upper(), "axis"], [name]) for name in PARTS)], [*PARTS, "A"]
    ).changed


@pytest.mark.parametrize(
    ("shift", "outputs", "expected"),
    [
        ("half", ["y"], ["PowFusion"]),
        ("half", ["y", "m"], ["Mul", "PowFusion"]),
        ("zero", ["y"], ["Mul", "Add", "PowFusion"]),
    ],
)
def test_pow_takes_in_a_mul_and_an_add_that_nothing_else_uses(shift, outputs, expected):
    nodes = [node("Mul", ["three", "x"], ["m"]), node("Add", ["m", shift], ["s"]), node("Pow", ["s", "half"], ["y"])]
    assert op_types(optimized(nodes, outputs)) == expected


def test_a_constant_that_an_attribute_cannot_hold_or_that_adds_axes_stays():
    nodes = [node("Mul", ["x", "k"], ["m"]), node("Pow", ["m", "two"], ["y"])]
    assert op_types(optimized(nodes, inputs={"x": X.astype(float)}, k=0.1)) == ["Mul", "PowFusion"]
    assert op_types(optimized(nodes, k=f32([[[[2]]]]))) == ["Mul", "PowFusion"]


def test_chained_matches_and_max_roi_pool():
    nodes = [
        node("MaxRoiPool", ["x", "rois"], ["p"], pooled_shape=[7, 7], spatial_scale=0.5),
        node("Pow", ["p", "three"], ["q"]),
        node("LogSoftmax", ["q"], ["r"], axis=1),
        node("Gather", ["r", "many"], ["y"], axis=3),
    ]
    result = optimized(nodes, inputs={"x": normal(1, 32, 9, 9) / 2, "rois": f32([[0, 1, 2, 15, 12]])})
    assert op_types(result) == ["ROIPooling", "PowFusion", "LogSoftmax", "Gather"]


@pytest.mark.parametrize(
    ("nodes", "opset", "reason"),
    [
        ([node("Shape", ["x"], ["s"]), node("Gather", ["s", "many"], ["y"])], 21, "folds"),
        ([node("Gather", ["x", "many"], ["y"])], 21, "whole rows"),
        ([node("ReduceMax", ["x"], ["m"]), node("Pow", ["m", "two"], ["y"])], 21, "too small"),
        (
            [
                node("Transpose", ["x"], ["t"], perm=[1, 0, 2]),
                node("Pow", ["t", "two"], ["p"]),
                node("Transpose", ["p"], ["y"], perm=[1, 0, 2]),
            ],
            21,
            "merges it",
        ),
        ([node("LogSoftmax", ["x"], ["y"])], 12, "all the axes from its own on"),
    ],
)
def test_what_is_left_and_why(nodes, opset, reason):
    result = optimized(nodes, opset=opset)
    assert not result.changed and [reason in decision.note for decision in result.left] == [True]


@pytest.mark.parametrize(("scale", "moved"), [((512,), []), ((3, 1), ["Pow"])], ids=["merged", "not merged"])
def test_a_power_stays_only_if_the_runtime_makes_a_layer_normalization_of_it(scale, moved):
    nodes = [
        node("ReduceMean", ["x"], ["mean"], axes=[-1]),
        node("Sub", ["x", "mean"], ["centred"]),
        node("Pow", ["centred", "two"], ["squares"]),
        node("ReduceMean", ["squares"], ["variance"], axes=[-1]),
        node("Add", ["variance", "half"], ["padded"]),
        node("Sqrt", ["padded"], ["deviation"]),
        node("Div", ["centred", "deviation"], ["normed"]),
        node("Mul", ["normed", "w"], ["scaled"]),
        node("Add", ["scaled", "w"], ["y"]),
    ]
    result = optimized(nodes, opset=17, w=normal(*scale))
    assert [decision.op_type for decision in result.changed] == moved
    assert ["LayerNormalization" in decision.note for decision in result.left] == [True] * (not moved)


def test_of_two_standard_forms_that_differ_in_structure_the_costlier_wins():
    nodes = [
        node("LogSoftmax", ["small"], ["a"], axis=-1),
        node("LogSoftmax", ["x"], ["b"], axis=2),
        node("LogSoftmax", ["b"], ["c"], axis=2),
    ]
    result = optimized(nodes, ["a", "c"], {"x": X, "small": normal(2000, 2)}, opset=12)
    assert [[decision.name for decision in side] for side in (result.changed, result.left)] == [["b", "c"], ["a"]]
    assert not graphs.optimize(result.model).changed


@pytest.mark.parametrize("opset", [11, 13, 21])
def test_powers_with_different_scales_and_shifts_all_move(opset):
    nodes = [
        node("Pow", ["x", "half"], ["a"]),
        *(node("Mul", ["x", "two"], ["doubled"]), node("Pow", ["doubled", "three"], ["b"])),
        *(node("Add", ["x", "three"], ["shifted"]), node("Pow", ["shifted", "half"], ["c"])),
        *(node("Mul", ["half", "x"], ["m"]), node("Add", ["m", "two"], ["s"]), node("Pow", ["s", "two"], ["d"])),
    ]
    result = optimized(nodes, list("abcd"), opset=opset)
    assert op_types(result) == ["PowFusion"] * 4 and len(result.model.functions) == 1


def test_gathers_along_different_axes_all_move_and_keep_their_function():
    nodes = [node("Gather", ["x", "many"], ["a"], axis=1), node("Gather", ["x", "many"], ["b"], axis=0)]
    model = optimized(nodes, ["a", "b"], {"x": normal(3, 3, 2)}).model
    assert [found.domain for found in model.graph.node] == ["ai.ortlite"] * 2
    assert not graphs.inspect(model).problems and graphs.optimize(model).model == model


def test_move_to_domain_is_one_for_one():
    nodes = [
        node("Gather", ["x", "i1"], ["g"], axis=1),
        node("Pow", ["g", "two"], ["p"]),
        node("LogSoftmax", ["p"], ["y"]),
    ]
    result = optimized(nodes, opset=11, rewrite=graphs.move_to_domain)
    assert op_types(result) == ["Gather", "PowFusion", "LogSoftmax"]
    assert {found.domain for found in result.model.graph.node} == {"ai.ortlite"}


def test_move_to_domain_leaves_float16_that_the_runtime_keeps_in_float32():
    nodes = [
        node("Pow", ["x", "e"], ["p"]),
        node("ReduceMean", ["p"], ["m"]),
        node("Sqrt", ["m"], ["s"]),
        node("Div", ["x", "s"], ["y"]),
        node("Gather", ["x", "i1"], ["picked"]),
    ]
    x = np.full(4, 300, np.float16)
    result = optimized(nodes, ["y", "picked"], {"x": x}, rewrite=graphs.move_to_domain, e=np.float16(2))
    assert InferenceSession(result.model).run(["y"], {"x": x})[0].tolist() == [1] * 4
    assert [[decision.op_type for decision in side] for side in (result.changed, result.left)] == [["Gather"], ["Pow"]]


@pytest.mark.parametrize("rewrite", [graphs.optimize, graphs.lower, graphs.move_to_domain])
@pytest.mark.parametrize(
    ("imports", "expected"),
    [([("", 11), ("", 13)], 0.5), ([("", 11), ("ai.onnx", 13)], 0.5), ([("ai.onnx", 13), ("", 11)], 0.25)],
)
def test_the_last_import_of_a_domain_counts(rewrite, imports, expected):
    model = model_of([node("Softmax", ["x"], ["y"])], feeds := {"x": np.zeros((1, 2, 2), np.float32)}, ["y"])
    model.ClearField("opset_import")
    model.opset_import.extend(helper.make_opsetid(*pair) for pair in imports)
    for found in (model, rewrite(model).model):
        assert (stock(found).run(None, feeds)[0] == expected).all()


def test_the_default_domain_may_be_spelt_out():
    model = model_of([node("Pow", ["x", "half"], ["y"])], {"x": X}, ["y"], {"half": f32(0.5)})
    model.graph.node[0].domain = "ai.onnx"
    assert op_types(graphs.optimize(model)) == ["PowFusion"]


@pytest.mark.parametrize("shape", [[512], [7], None], ids=["true", "stale", "no shape"])
@pytest.mark.parametrize("place", ["value_info", "output"])
def test_a_declaration_of_an_initializer_makes_no_difference(place, shape):
    nodes = [node("Add", ["x", "w"], ["s"]), *(node("Gather", ["s", f"i{at}"], [PARTS[at]], axis=1) for at in range(3))]
    model = model_of(nodes, {"x": X}, PARTS, {"w": normal(512), **{f"i{at}": at for at in range(3)}})
    getattr(model.graph, place).append(declared("w", np.float32, shape))
    once = graphs.optimize(model)
    assert op_types(once) == ["Add", "Unstack"] and graphs.optimize(once.model).model == once.model


@pytest.mark.parametrize("rewrite", [graphs.optimize, graphs.move_to_domain])
@pytest.mark.parametrize("source", ["row", "gelu"], ids=["rank known", "rank known to the runtime alone"])
def test_a_scan_body_keeps_the_rank_of_its_output(rewrite, source):
    nodes = [
        node("Gelu", ["row"], ["gelu"], domain="com.microsoft"),
        node("Gather", [source, "i1"], ["g"], axis=-1),
        node("Pow", ["g", "two"], ["p"]),
    ]
    constants = [onnx.numpy_helper.from_array(NUMBERS[name], name) for name in ("i1", "two")]
    body = helper.make_graph(nodes, "body", [declared("row", np.float32, [2000, 2])], [declared("p", np.float32)])
    body.initializer.extend(constants)
    body.value_info.extend([declared("i1", np.int64, []), declared("two", np.float32, [])])
    scan = node("Scan", ["x"], ["y"], body=body, num_scan_inputs=1)
    result = optimized([scan], inputs={"x": normal(3, 2000, 2)}, rewrite=rewrite)
    assert len(result.changed) == (2 if source == "row" else 0)


@pytest.mark.parametrize("rewrite", [graphs.optimize, graphs.move_to_domain])
@pytest.mark.parametrize("index", ["bad", "negated", "long"])
def test_a_bad_index_in_a_branch_that_is_not_taken_is_no_error(rewrite, index):
    never = [node("Neg", ["bad"], ["negated"]), node("Gather", ["x", index], ["inner"], axis=-1)]
    never = helper.make_graph(never, "never", [], [declared("inner", np.float32)])
    choice = node("If", ["flag"], ["y"], then_branch=never, else_branch=branch("LogSoftmax"))
    feeds = {"x": X, "flag": np.array(False)}
    result = optimized([choice], inputs=feeds, rewrite=rewrite, bad=np.full(99, 999), long=np.full(5000, 999))
    assert [decision.op_type for decision in result.left] == ["Gather"]


@pytest.mark.parametrize("shape", ["Shape(b)", "Abs(s)"])
def test_a_shape_in_one_branch_does_not_show_under_the_same_name_in_another(shape):
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 17]>
        g (float[2, 3] a, float[3, 2] b, int64[2] s, bool c) => (int64[2] y) {{
            y = If (c) <
                then_branch = first () => (int64[2] r) {{ t = Shape(a) u = Reshape(b, t) p = Pow(u, u) r = Shape(p) }},
                else_branch = other () => (int64[2] r) {{ t = {shape} u = Reshape(a, t) p = Pow(u, u) r = Shape(p) }}
            >
        }}"""
    )
    feeds = {"a": abs(normal(2, 3)), "b": abs(normal(3, 2)), "s": np.array([3, 2])}
    moved = graphs.move_to_domain(model).model
    for session in (InferenceSession(moved), stock(moved)):
        assert [session.run(None, feeds | {"c": np.array(c)})[0].tolist() for c in (True, False)] == [[2, 3], [3, 2]]


def test_a_look_up_of_constants_in_a_branch_is_left_to_be_folded():
    nodes = [node("Gather", ["table", "i1"], ["g"]), node("Add", ["x", "g"], ["inner"])]
    constants = [onnx.numpy_helper.from_array(*pair) for pair in ((normal(5000), "table"), (np.array(1), "i1"))]
    taken = helper.make_graph(nodes, "taken", [], [declared("inner", np.float32)], constants)
    choice = node("If", ["always"], ["y"], then_branch=taken, else_branch=branch("Softmax"))
    assert "folds" in optimized([choice], rewrite=graphs.move_to_domain, always=True).left[0].note


def branch(op_type):
    return helper.make_graph(
        [node(op_type, ["x"], ["inner"], axis=1)], op_type, [], [declared("inner", np.float32, None)]
    )


def test_subgraphs():
    choice = node("If", ["flag"], ["y"], then_branch=branch("LogSoftmax"), else_branch=branch("LogSoftmax"))
    assert len(optimized([choice], inputs={"x": X, "flag": np.array(False)}).changed) == 2
    states = [[declared(name, np.float32, [3, 512])] for name in ("row", "powered")]
    body = helper.make_graph([node("Pow", ["row", "half"], ["powered"])], "body", *states)
    result = optimized([node("Scan", ["x"], ["y"], body=body, num_scan_inputs=1)], half=f32(0.5))
    assert len(result.changed) == 1
    np.testing.assert_allclose(stock(graphs.lower(result.model).model).run(None, {"x": X})[0], np.sqrt(X), 1e-6)


def test_local_functions_unsorted_nodes_sparse_weights_and_metadata():
    inner = node("LogSoftmax", ["in"], ["out"])
    inner.attribute.add(name="axis", ref_attr_name="along", type=onnx.AttributeProto.INT)
    function = helper.make_function("local", "Head", ["in"], ["out"], [inner], [helper.make_opsetid("", 21)], ["along"])
    nodes = [node("Head", ["s"], ["y"], domain="local", along=1), node("Add", ["x", "bias"], ["s"])]
    model = model_of(
        nodes, {"x": (np.float32, ["n", 3, 512])}, [declared("y", np.float32, ["n", 3, None])], functions=[function]
    )
    values, places = (onnx.numpy_helper.from_array(*pair) for pair in ((f32([5]), "bias"), (np.array([1]), "places")))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [3, 1]))
    model.metadata_props.add(key="author's", value="née")
    model.doc_string, model.model_version, before = "about", 7, None
    before = model.SerializeToString()
    result = graphs.optimize(model).model
    assert model.SerializeToString() == before and op_types(graphs.optimize(model)) == ["Add", "LogSoftmax"]
    assert (result.metadata_props, result.doc_string, result.model_version) == (model.metadata_props, "about", 7)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    np.testing.assert_allclose(
        InferenceSession(result).run(None, {"x": X}), stock(model).run(None, {"x": X}), 1e-5, 1e-5
    )


def test_a_classifier_that_ends_in_a_map():
    nodes = [
        node("LogSoftmax", ["x"], ["s"]),
        node("ZipMap", ["s"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[1, 2]),
    ]
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, [])))
    result = graphs.optimize(model_of(nodes, {"x": (np.float32, [None, 2])}, [helper.make_value_info("y", maps)]))
    assert len(result.changed) == 1 and result.model.graph.output[0].type == maps
    assert InferenceSession(result.model).run(None, {"x": f32([[0, 0]])})[0][0][2] == pytest.approx(np.log(0.5))


def test_external_data_follows_the_model_even_onto_itself(tmp_path):
    nodes = [node("MatMul", ["x", "weights"], ["m"]), node("Pow", ["m", "two"], ["y"])]
    model = model_of(nodes, {"x": X}, ["y"], {"weights": normal(512, 64), "two": f32(2)})
    expected, source = stock(model).run(None, {"x": X}), tmp_path / "model.onnx"
    onnx.save(model, source, save_as_external_data=True, location="model.onnx.data", size_threshold=0)
    (tmp_path / "elsewhere").mkdir()
    result = graphs.optimize(source)
    for path in (tmp_path / "elsewhere/out.onnx", source):
        result.save(path)
        assert path.stat().st_size < 5000 and sorted(path.parent.glob("*.*")) == [path, path.with_suffix(".onnx.data")]
    for moved in (tmp_path / "elsewhere/out.onnx", source, result.model):
        np.testing.assert_allclose(InferenceSession(moved).run(None, {"x": X}), expected, 1e-6)


def test_a_local_functions_default_attributes_survive():
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 17, "l": 1]>
        g (float[N] x) => (float[N] y) { y = l.Outer(x) }
        <domain: "l", opset_import: ["l": 1]> Outer <b> (x) => (y) { y = l.Inner <a: float = @b> (x) }
        <domain: "l", opset_import: ["": 17]> Inner <a: float = 0.5> (x) => (y)
        { y = LeakyRelu <alpha: float = @a> (x) }"""
    )
    assert stock(graphs.optimize(model).model).run(None, {"x": f32([-1])})[0] == -0.5


def test_a_stale_declared_shape_is_not_trusted():
    nodes = [node("Relu", ["x"], ["t"]), node("Pow", ["t", "e"], ["p"]), node("Shape", ["p"], ["y"])]
    model = model_of(nodes, {"x": X}, ["y"], {"e": f32(1.5)})
    model.graph.value_info.append(declared("t", np.float32, [2, 3, 512]))
    assert InferenceSession(graphs.optimize(model).model).run(None, {"x": X})[0].tolist() == [8, 3, 512]


@pytest.mark.filterwarnings("ignore:ONNX Runtime has no kernel")
def test_external_data_behind_links_is_read_and_never_overwritten(tmp_path):
    x, weights = np.array(0.0), normal(5000, dtype=float)
    model = model_of([node("Erf", ["x"], ["e"]), node("Add", ["e", "w"], ["y"])], {"x": x}, ["y"], {"w": weights})
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    onnx.save(model, tmp_path / "blobs/m.onnx", save_as_external_data=True, location="weights")
    for name in ("m.onnx", "weights"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    result = graphs.optimize(source := tmp_path / "snapshot/m.onnx")
    with pytest.raises(ValueError, match="would overwrite the external data"):
        result.save(tmp_path / "blobs/weights")
    result.save(tmp_path / "out.onnx")
    for copy in (source, result.model, tmp_path / "out.onnx"):
        np.testing.assert_array_equal(InferenceSession(copy).run(None, {"x": x})[0], weights)


def test_a_node_whose_result_is_unused_outlives_a_rewrite():
    """The runtime runs it, so it may check its inputs."""
    nodes = [node("Gather", ["x", "i"], ["y"]), node("Reshape", ["x", "i"], ["unused"])]
    moved = graphs.move_to_domain(model_of(nodes, {"x": normal(4), "i": np.array([3])}, ["y"]))
    assert [found.op_type for found in moved.changed] == ["Gather"]
    assert "Reshape" in [found.op_type for found in moved.model.graph.node]
