"""Other projects' operators load when a model needs them, and give way to the user's."""

import numpy as np
import onnxruntime
import pytest
from numpy.typing import NDArray
from onnx import helper

import ort_lite
from ort_lite import graphs
from ort_lite._custom_ops import registry
from ort_lite.ops import _foreign
from support import assert_same, f32, model_of, node_model, python, quiet_options

BOXES, SCORES = f32([[[0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 6, 6]]]), f32([[[0.7], [0.9], [0.8]]])
KEPT = f32([[0.9, 0.8, 0]])
ATTRIBUTES = {"score_threshold": 0.1, "iou_threshold": 0.5, "max_output_boxes": 3, "plugin_version": "1"}
ATTRIBUTES |= {"background_class": -1, "score_activation": 0, "box_coding": 0}
DEFINITION = "efficient_nms.efficient_nms"


def detector(title="TRT::EfficientNMS_TRT", opset=11, **attributes):
    return node_model(title, [BOXES, SCORES], 4, opset=opset, **ATTRIBUTES, **attributes)


def scores_of(model, feeds, options=None, **settings):
    return ort_lite.InferenceSession(model, options, **{"kernels": "numpy", **settings}).run(["y2"], feeds)[0]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    ort_lite.operators()
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))


@pytest.fixture
def more_names(monkeypatch):
    names = [
        _foreign.Name("Second", ("TRT",), DEFINITION),
        _foreign.Name("Anywhere", None, DEFINITION),
        _foreign.Name("Picky", ("",), DEFINITION, only_where=("plugin_version", "the-one")),
    ]
    monkeypatch.setattr(_foreign, "NAMES", (*_foreign.NAMES, *names))
    _foreign.names_in.cache_clear()
    yield
    _foreign.names_in.cache_clear()


def define_own():
    @ort_lite.onnx_op("TRT::EfficientNMS_TRT")
    def own(
        boxes: NDArray[np.float32], scores: NDArray[np.float32]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float32], NDArray[np.float32]]:
        return boxes, boxes, -scores, boxes


@pytest.mark.parametrize("opset", [9, 12, 21])
@pytest.mark.parametrize("domain", ["TRT", "trt.plugins", ""])
def test_each_domain_loads_and_is_not_listed(domain, opset):
    model, feeds = detector(f"{domain}::EfficientNMS_TRT", opset, class_agnostic=0)
    session = ort_lite.InferenceSession(model, kernels="numpy", fallback=False)
    assert_same(session.run(["y2"], feeds)[0], KEPT)
    assert session.custom_nodes() == [ort_lite.CustomNode("the_node", domain, "EfficientNMS_TRT", "numpy")]
    inspection = graphs.inspect(model)
    assert (inspection.problems, [node.domain for node in inspection.custom_nodes]) == ([], [domain])
    assert not [operator for operator in ort_lite.operators() if "NMS" in operator.schema.op_type]


def test_every_row_of_the_table_loads():
    for name in _foreign.NAMES:
        for domain in name.domains or ["any"]:
            assert _foreign.load(domain, name.op_type).schema.title == f"{domain}::{name.op_type}"


def test_another_domain_is_unknown():
    with pytest.raises(ort_lite.LoadError, match=r"mine::EfficientNMS_TRT \(unknown operator"):
        scores_of(*detector("mine::EfficientNMS_TRT"))


@pytest.mark.parametrize("domain", ["mine", "ai.onnx.contrib", ""])
def test_a_name_for_every_domain(more_names, domain):
    assert_same(scores_of(*detector(f"{domain}::Anywhere")), KEPT)


def test_a_name_that_depends_on_an_attribute(more_names):
    wanted, other = (
        node_model("Picky", [BOXES, SCORES], 4, **{**ATTRIBUTES, "plugin_version": version})
        for version in ("the-one", "another")
    )
    assert_same(scores_of(*wanted), KEPT)
    assert not graphs.inspect(wanted[0]).problems
    assert [node.reason for node in graphs.inspect(other[0]).problems] == ["unknown operator"]
    with pytest.raises(ort_lite.LoadError, match="unknown operator"):
        scores_of(*other)


@pytest.mark.parametrize("is_loaded_first", [False, True])
def test_the_users_definition_wins(is_loaded_first):
    if is_loaded_first:
        assert_same(scores_of(*detector()), KEPT)
    define_own()
    assert_same(scores_of(*detector()), -SCORES)
    assert_same(scores_of(*detector("trt.plugins::EfficientNMS_TRT")), KEPT)


def test_a_definition_for_the_whole_domain_wins():
    @ort_lite.onnx_op("TRT::*", output_types=lambda *inputs, **attributes: [np.float32] * 4)
    def anything(*inputs: NDArray[np.float32], **attributes) -> list[NDArray[np.float32]]:
        return [-inputs[1]] * 4

    assert_same(scores_of(*detector()), -SCORES)
    assert [node.path for node in graphs.inspect(detector()[0]).custom_nodes] == ["numpy"]


def test_used_options_do_not_hide_a_later_definition():
    options = quiet_options()
    scores_of(*detector(), options)
    define_own()
    with pytest.raises(Exception, match="make new ones"):
        scores_of(*detector(), options)


def test_a_function_of_the_model_wins():
    nodes = [helper.make_node("Neg", ["x"], ["y"])]
    function = helper.make_function("TRT", "EfficientNMS_TRT", ["x"], ["y"], nodes, [helper.make_opsetid("", 21)])
    call = helper.make_node("EfficientNMS_TRT", ["x"], ["y2"], domain="TRT")
    model = model_of([call], {"x": SCORES}, ["y2"], functions=[function])
    assert_same(scores_of(model, {"x": SCORES}), -SCORES)
    assert graphs.inspect(model).custom_nodes == []


def test_options_serve_one_model_after_another_and_what_they_save_loads(more_names, tmp_path):
    options = quiet_options()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    for title in ["TRT::EfficientNMS_TRT", "TRT::Second", "TRT::EfficientNMS_TRT", "TRT::Anywhere", "TRT::Second"]:
        model, feeds = detector(title)
        session = ort_lite.InferenceSession(model, options, kernels="numpy")
        assert_same(session.run(["y2"], feeds)[0], KEPT)
        assert session.custom_nodes()[0].domain == "TRT"
        assert_same(scores_of(tmp_path / "saved.onnx", feeds), KEPT)


@pytest.mark.parametrize("domain", ["TRT", ""])
@pytest.mark.parametrize("has_options", [False, True])
def test_it_shares_a_domain_with_the_users_operators(domain, has_options):
    @ort_lite.onnx_op(f"{domain}::Halve")
    def halve(x: NDArray[np.float32]) -> NDArray[np.float32]:
        return x / 2

    model, feeds = detector(f"{domain}::EfficientNMS_TRT")
    model.graph.node[0].output[2] = "whole"
    model.graph.node.append(helper.make_node("Halve", ["whole"], ["y2"], domain=domain))
    assert_same(scores_of(model, feeds, quiet_options() if has_options else None), KEPT / 2)


def test_register_adds_those_of_a_model_and_no_others():
    model, feeds = detector()
    options = ort_lite.register(quiet_options(), kernels="numpy", model=model)
    assert_same(onnxruntime.InferenceSession(model.SerializeToString(), options).run(["y2"], feeds)[0], KEPT)
    with pytest.raises(Exception, match="not a registered"):
        onnxruntime.InferenceSession(model.SerializeToString(), ort_lite.register(quiet_options()))
    with pytest.raises(ort_lite.LoadError, match="binary format"):
        ort_lite.register(quiet_options(), model=b"no model")


def test_only_a_model_that_needs_one_imports_it(tmp_path):
    models = [node_model("Neg", [SCORES])[0], detector()[0], detector("EfficientNMS_TRT")[0]]
    for position, model in enumerate(models):
        (tmp_path / f"{position}.onnx").write_bytes(model.SerializeToString())
        ort_lite.InferenceSession(model)  # fills the cache
    script = """
        import sys, onnxruntime, ort_lite
        ort_lite.InferenceSession("0.onnx")
        ort_lite.register(onnxruntime.SessionOptions())
        assert not [name for name in sys.modules if "ops._foreign" in name]
        ort_lite.InferenceSession("1.onnx")
        ort_lite.InferenceSession("2.onnx", onnxruntime.SessionOptions())
        assert "ort_lite.ops._foreign.efficient_nms" in sys.modules
        assert not {"onnx", "ort_lite._compiler.language"} & set(sys.modules)
    """
    python(script, cwd=tmp_path)
