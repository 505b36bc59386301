"""Nodes that call torch: ATen's three forms, and what a model may name."""

import io
import json
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper
from torching import MARKS, assert_matches, module_of, pytorch, torch  # noqa: F401

from ort_lite import InferenceSession, LoadError
from support import assert_same, f32, model_of, node_model, normal, python

X = f32([[4, 1, 2], [0, 3, 1], [1, 0, 5]])


def needs_torch(test):
    for mark in [*MARKS, pytest.mark.usefixtures("pytorch")]:
        test = mark(test)
    return test


def wrapped(operator, inputs, types=(1,), **arguments):
    attributes = {"operator": operator, "arguments": json.dumps(arguments), "types": list(types)}
    return node_model("ort_lite.pytorch::Call", inputs, len(types), **attributes)


def run(model, feeds):
    return InferenceSession(model).run(None, feeds)


def test_without_the_import_the_error_says_so_and_torch_is_not_imported(tmp_path):
    models = [
        wrapped("aten::linalg_inv", [X], A={"input": 0}),
        node_model("::ATen", [X], opset=9, operator="inverse"),
        node_model("org.pytorch.aten::ATen", [X], operator="inverse"),
        node_model("org.pytorch.aten::inverse", [X]),
    ]
    for position, (model, _) in enumerate(models):
        onnx.save(model, tmp_path / f"{position}.onnx")
    script = """
        import sys, ort_lite
        for path in sys.argv[1:]:
            try:
                ort_lite.InferenceSession(path)
            except ort_lite.LoadError as error:
                print(error)
        assert "torch" not in sys.modules
    """
    assert python(script, *tmp_path.iterdir()).stdout.count("--ops ort_lite.pytorch") == len(models)


@needs_torch
@pytest.mark.parametrize("form", ["ONNX_ATEN_FALLBACK", "ONNX_FALLTHROUGH", "ONNX_ATEN"])
def test_what_the_older_exporter_writes(torch, form):  # noqa: F811
    def function(x):
        largest, at = torch.cummax(torch.linalg.inv(x), 1)
        return (
            torch.rot90(largest, 1, [0, 1]) + torch.logcumsumexp(x, 0),
            at + 1,
            torch.searchsorted(torch.logcumsumexp(x, 1), x, right=True),
            torch.linalg.qr(largest, mode="r")[1],
            torch.nansum(x, 0, dtype=torch.float64),
            torch.histc(x, 3, 0.0, 1.5),
            torch.bincount(torch.diagflat(at).flatten()),
        )

    file, kind = io.BytesIO(), getattr(torch.onnx.OperatorExportTypes, form)
    with warnings.catch_warnings(action="ignore"):
        axes = {"input_names": ["x"], "dynamic_axes": {"x": [0, 1]}}
        torch.onnx.export(module_of(function), torch.eye(3), file, dynamo=False, operator_export_type=kind, **axes)
    session = InferenceSession(file.getvalue())
    assert {found.domain for found in session.custom_nodes()} == {"org.pytorch.aten"}
    assert_matches(session, function, torch.from_numpy(normal(4, 4)))


@needs_torch
@pytest.mark.parametrize(
    ("outputs", "offsets", "attributes", "expected"),
    [
        (3, [0, 2, 2], {"mode": 0}, [[5, 1, 7], [0, 0, 0], [0, 3, 1]]),
        (4, [0, 2], {"mode": 1}, [[2.5, 0.5, 3.5], [0, 3, 1]]),
        (4, [0, 2, 3], {"mode": 2, "include_last_offset": 1}, [[4, 1, 5], [0, 3, 1]]),
        (4, [0, 2], {"mode": 0, "include_last_offset": 0, "padding_idx": 2}, [[4, 1, 2], [0, 3, 1]]),
    ],
)
def test_embedding_bag_in_the_old_form(outputs, offsets, attributes, expected):
    inputs, attributes = (
        [X, np.array([0, 2, 1]), np.array(offsets)],
        {"scale_grad_by_freq": 0, "sparse": 0, **attributes},
    )
    found = run(*node_model("::ATen", inputs, outputs, opset=9, operator="embedding_bag", **attributes))
    assert_same(found[0], f32(expected))
    assert [array.dtype for array in found[1:]] == [np.int64] * (outputs - 1)


@needs_torch
@pytest.mark.parametrize("shapes", ["static", "dynamic", "unknown"])
@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "expected"),
    [
        ("cumsum", [X], {"dim": 1}, [X.cumsum(1)]),
        ("max", [X], {"dim": 0, "keepdim": 0}, [X.max(0), X.argmax(0)]),
        ("max", [X], {}, [X.max()]),
        ("max", [X, X.T], {}, [np.maximum(X, X.T)]),
        ("index", [X, np.array([2, 0]), np.array([1, 1])], {}, [f32([0, 1])]),
        ("index_put", [X[0], np.array([0, 0]), f32([1, 2])], {"accumulate": 1}, [f32([7, 1, 2])]),
        (
            "layer_norm",
            [f32([[0, 2]]), f32([2, 3]), f32([1, 1])],
            {"normalized_shape": [2], "eps": 0.0},
            [f32([[-1, 4]])],
        ),
        ("_unique", [np.array([3, 1, 3])], {"sorted": 1, "return_inverse": 1}, [[1, 3], [1, 0, 1]]),
        ("gt", [X.astype(np.float16)], {"other": 2.0}, [X > 2]),
    ],
)
def test_the_old_form_takes_attributes_by_name(shapes, operator, inputs, attributes, expected):
    model, feeds = node_model("::ATen", inputs, len(expected), shapes, opset=9, operator=operator, **attributes)
    for found, wanted in zip(run(model, feeds), expected, strict=True):
        assert_same(found, wanted)


@needs_torch
def test_two_nodes_with_other_types_and_counts():
    nodes = [
        helper.make_node("ATen", ["x"], ["a"], operator="neg"),
        helper.make_node("ATen", ["a"], ["b", "at"], operator="min", dim=1),
    ]
    found = run(model_of(nodes, {"x": X}, ["b", "at"], opset=9), {"x": X})
    assert_same(found[0], f32([-4, -3, -5]))
    assert_same(found[1], [0, 1, 2])


@needs_torch
def test_a_list_has_the_nodes_length_and_is_no_sequence():
    model, feeds = node_model("::ATen", [X], 3, opset=9, operator="unbind", dim=0)
    assert_same(run(model, feeds), X)
    with pytest.raises(Exception, match="the node has 3 outputs, but the body returned 4"):
        run(model, {"x0": normal(4, 3)})
    with pytest.raises(LoadError, match="one output is a sequence"):
        InferenceSession(node_model("org.pytorch.aten::unbind", [X])[0])


@needs_torch
def test_bfloat16_crosses_between_casts():
    nodes = [
        helper.make_node("Cast", ["x"], ["a"], to=onnx.TensorProto.BFLOAT16),
        helper.make_node("neg", ["a"], ["b"], domain="org.pytorch.aten"),
        helper.make_node("Cast", ["b"], ["y"], to=onnx.TensorProto.FLOAT),
    ]
    assert_same(run(model_of(nodes, {"x": X}, ["y"]), {"x": X})[0], -X)


@needs_torch
def test_an_exception_in_torch_is_an_error_from_run():
    model, feeds = wrapped("aten::linalg_inv", [X], A={"input": 0})
    session = InferenceSession(model)
    with pytest.raises(Exception, match=r"node 'the_node' \(ort_lite.pytorch::Call\): .*singular"):
        session.run(None, {"x0": 0 * X})
    np.testing.assert_allclose(session.run(None, feeds)[0], np.linalg.inv(X), atol=1e-6)


@needs_torch
def test_torch_never_writes_to_the_runtimes_inputs():
    """In training, batch_norm updates its running statistics, though its schema says that it mutates nothing."""
    mean, variance = np.zeros(3, np.float32), np.ones(3, np.float32)
    attributes = {"training": 1, "momentum": 0.5, "eps": 1e-5, "cudnn_enabled": 0}
    run(*node_model("org.pytorch.aten::batch_norm", [X, None, None, mean, variance], **attributes))
    assert (mean.tolist(), variance.tolist()) == ([0, 0, 0], [1, 1, 1])


@needs_torch
def test_an_operator_may_keep_its_inputs_and_runs_on_one_thread(torch):  # noqa: F811
    kept = []

    @torch.library.custom_op("test::keep", mutates_args=())
    def keep(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        kept.append((x[1:], torch.get_num_threads()))
        return x - y

    ones, threads = np.ones(1 << 16, np.float32), torch.get_num_threads()
    session = InferenceSession(wrapped("test::keep", [ones, ones], x={"input": 0}, y={"input": 1})[0])
    torch.set_num_threads(2)
    for step in range(6):
        assert_same(session.run(None, {"x0": step * ones, "x1": ones})[0], (step - 1) * ones)
    assert [(x.unique().item(), count) for x, count in kept] == [(step, 1) for step in range(6)]
    assert torch.get_num_threads() == 2
    torch.set_num_threads(threads)


@needs_torch
@pytest.mark.parametrize(
    ("operator", "message"),
    [
        ("aten::from_file", "string argument 'filename' could name a file"),
        ("aten::add_.Tensor", "mutates"),
        ("aten::add.out", "mutates"),
        ("aten::_print", "does not return tensors"),
        ("aten::_unsafe_index.Tensor", "internal to torch"),
        ("aten::max_pool2d_with_indices_backward", "internal to torch"),
        ("aten::empty_like", "internal to torch"),
        ("aten::save", "torch has no operator"),
        ("aten::manual_seed", "torch has no operator"),
        ("aten::add.int", "torch has no operator"),
        ("aten::add.overloads", "torch has no operator"),
        ("load_library::__call__", "torch has no operator"),
        ("os.system", "torch has no operator"),
        ("ort_lite::call", "machinery"),
        ("profiler::_record_function_enter", "machinery"),
    ],
)
def test_what_a_model_may_not_name(operator, message):
    with pytest.raises(LoadError, match=message):
        InferenceSession(wrapped(operator, [X])[0])
    if operator.startswith("aten::"):
        name, _, overload = operator.removeprefix("aten::").partition(".")
        with pytest.raises(LoadError, match=message):
            InferenceSession(node_model("org.pytorch.aten::ATen", [X], operator=name, overload_name=overload)[0])


@needs_torch
def test_no_form_reaches_a_file(tmp_path):
    arguments = {"filename": str(tmp_path / "made"), "shared": 1, "size": 4}
    for title, more in [("::ATen", {"operator": "from_file"}), ("org.pytorch.aten::from_file", {})]:
        with pytest.raises(LoadError, match="could name a file"):
            InferenceSession(node_model(title, [], **arguments, **more)[0])
    assert not list(tmp_path.iterdir())


@needs_torch
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "meta"}, "argument 'device' is 'meta'"),
        ({"layout": "sparse_coo"}, "argument 'layout' is 'sparse_coo'"),
        ({"dtype": "load"}, "argument 'dtype' is 'load'"),
        ({"dtype": 99}, "argument 'dtype' is 99"),
        ({"out": {"input": 0}}, "has no argument 'out'"),
        ({"self": None}, "argument 'self' is missing"),
    ],
)
def test_arguments_that_a_model_may_not_give(arguments, message):
    with pytest.raises(LoadError, match=message):
        InferenceSession(wrapped("aten::ones_like", [X], **{"self": {"input": 0}, **arguments})[0])


@needs_torch
def test_a_model_may_not_turn_checks_off():
    arguments = {"data": {"input": 0}, "reduce": "sum", "lengths": {"input": 1}}
    assert_same(run(*wrapped("aten::segment_reduce", [X[0], np.array([2, 1])], **arguments))[0], f32([5, 2]))
    with pytest.raises(LoadError, match="may not turn off the checks"):
        InferenceSession(wrapped("aten::segment_reduce", [X[0], np.array([2, 1])], **arguments, unsafe=True)[0])


@needs_torch
def test_every_registered_operator_against_the_rule(torch):  # noqa: F811
    """It reads each schema's text, which the rule does not."""
    from ort_lite.pytorch import _permitted

    permitted, strings = {}, set()
    for schema in torch._C._jit_get_all_schemas():
        try:
            permitted[str(schema)] = _permitted.find(schema.name, schema.overload_name)
        except (LookupError, PermissionError):
            continue
    tags = {torch.Tag.inplace, torch.Tag.inplace_view, torch.Tag.out}
    for text, overload in permitted.items():
        assert "!" not in text and not tags & set(overload.tags), text
        assert not re.search(r"Storage|Stream|__torch__|Any |backward|unsafe(?!=)", text), text
        assert set(
            re.findall(r"\b[A-Za-z]+(?=[\s,)\[(?]|$)", re.sub(r"\(\w\)| \w+", "", text.rpartition(" -> ")[2]))
        ) <= {"Tensor"}, text
        if overload.namespace in ("aten", "prims"):
            strings |= set(re.findall(r"str\?? (\w+)", text))
    # Each was read in torch's documentation. A new one must be read too.
    assert strings <= {
        *("UPLO", "activation", "algorithm", "approximate", "driver", "equation", "indexing", "interpolation", "mode"),
        *("norm", "ord", "p", "pad_mode", "padding", "padding_side", "reduce", "rounding_mode", "side"),
    }
    namespaces = {overload.namespace for overload in permitted.values()}
    assert namespaces - {"torchvision", "image", "test", "example"} == {"aten", "prims"}
    assert len(permitted) > 1000
