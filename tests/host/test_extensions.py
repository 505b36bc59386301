import numpy as np
import pytest
from authoring import F32, session_for, unary
from onnx.helper import make_node

import ort_lite
from ort_lite import InferenceSession
from support import DOMAIN, assert_same, f32, model_of, node_model, normal, python, quiet_options

onnxruntime_extensions = pytest.importorskip("onnxruntime_extensions", reason="onnxruntime-extensions is not installed")
Types = onnxruntime_extensions.PyCustomOpDef
DECORATORS = pytest.mark.parametrize(
    ("decorator", "domain"), [(onnxruntime_extensions.onnx_op, "theirs"), (ort_lite.onnx_op, "ours")]
)


def run(title, *inputs, outputs=1, host="bridge", **attributes):
    model, feeds = node_model(title, inputs, outputs, **attributes)
    return InferenceSession(model, host=host).run(None, feeds)


@DECORATORS
def test_a_function_written_for_it_runs_unchanged(decorator, domain):
    keywords = {"inputs": [Types.dt_float], "outputs": [Types.dt_float, Types.dt_int32]}

    @decorator(op_type=f"{domain}::Shift", attrs={"by": Types.dt_float, "tag": Types.dt_string}, **keywords)
    def shift(x, **attributes):
        x += attributes["by"]
        return x.astype(np.float64), np.array([len(attributes["tag"]), 1 // len(x)])

    x = f32([1, 2])
    shifted, facts = run(f"{domain}::Shift", x, outputs=2, by=2.0**-20)
    assert_same(shifted, f32([1, 2]) + 2.0**-20)
    assert_same(facts, np.int32([0, 0]))
    assert x.tolist() == [1, 2]
    with pytest.raises(Exception, match="ZeroDivisionError"):
        run(f"{domain}::Shift", x[:0], outputs=2, by=1.0)


@DECORATORS
@pytest.mark.parametrize("host", ["bridge", "extensions"])
def test_one_name_may_have_a_body_for_each_type(decorator, domain, host):
    name = f"Which_{domain}_{host}"
    decorator(op_type=name)(lambda x: x + 1)
    decorator(op_type=name, inputs=[Types.dt_int64], outputs=[Types.dt_string])(lambda x: x.astype(str))
    assert run(f"ai.onnx.contrib::{name}", f32([1]), host=host)[0].tolist() == [2]
    assert run(f"ai.onnx.contrib::{name}", np.array([1]), host=host)[0].tolist() == ["1"]


def test_changing_one_import_is_enough():
    from ort_lite import PyCustomOpDef, PyOp

    assert PyCustomOpDef is PyOp is Types


@pytest.mark.parametrize(
    ("host", "registered_by_the_user"), [("bridge", False), ("bridge", True), ("extensions", False)]
)
def test_its_cpp_operators_share_a_model_and_a_domain_with_ours(host, registered_by_the_user):
    @ort_lite.onnx_op("Lengths")
    def lengths(text: np.typing.NDArray[np.str_]) -> F32:
        return np.strings.count(text, "A").astype(np.float32)

    nodes = [
        make_node("StringUpper", ["text"], ["upper"], domain="ai.onnx.contrib"),
        make_node("Lengths", ["upper"], ["counts"], domain="ai.onnx.contrib"),
        make_node("PowFusion", ["counts", "two"], ["y"], domain=DOMAIN),
    ]
    text, options = np.array(["banana", "A"], object), quiet_options()
    if registered_by_the_user:
        options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    session = InferenceSession(model_of(nodes, {"text": text}, ["y"], {"two": f32(2)}), options, host=host)
    assert session.run(None, {"text": text})[0].tolist() == [9, 1]


def test_the_extensions_host_really_runs_there():
    session, feeds = session_for(
        unary(lambda x: np.float32(x.flags.owndata or x.base is not None)), normal(2), host="extensions"
    )
    assert session.run(None, feeds)[0] == 1
    assert b"ort_lite.hosted" in session._model_bytes
    with pytest.raises(ValueError, match="numpy bodies only"):
        session_for(unary(abs), normal(2), host="extensions", kernels="compiled")


def test_strings_that_would_abort_it_are_refused_at_load():
    model = model_of([make_node("Gather", ["text", "at"], ["y"], domain=DOMAIN)], {"at": np.array(0)}, ["y"])
    model.graph.initializer.add(name="text", data_type=8, dims=[1], string_data=[b"\xff"])
    with pytest.raises(ort_lite.LoadError, match="not plain text"):
        InferenceSession(model, host="extensions")


@pytest.mark.sweep
@pytest.mark.parametrize("order", ["bridge extensions", "extensions bridge"])
def test_both_hosts_in_one_process_in_any_order(order):
    python(
        """
        import sys, numpy as np
        from authoring import session_for
        from ort_lite import ops

        opened = [
            session_for(ops.gather, np.arange(3).astype(dtype), np.array(2), host=host, kernels="numpy")
            for dtype in "fdiq" for host in sys.argv[1].split()
        ]
        assert [session.run(None, feeds)[0] for session, feeds in opened] == [2] * 8
        """,
        order,
    )


@pytest.mark.parametrize("strings", [np.array([b"\xff"]), np.array(["a\0b"], object)], ids=["not UTF-8", "NUL"])
def test_feeds_that_it_would_abort_on_or_cut_are_refused(strings):
    session, feeds = session_for(ort_lite.ops.gather, np.array(["é"], object), np.array(0), host="extensions")
    with pytest.raises(ValueError, match="input 'x0' is not plain text"):
        session.run(None, feeds | {"x0": strings})
    assert session.run(None, feeds)[0] == "é"


@pytest.mark.parametrize("host", ["bridge", "extensions"])
def test_its_tokenizer_feeds_our_gather(host):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "play", "##ing", "chess"]
    nodes = [
        make_node(
            "BertTokenizer",
            ["text"],
            ["ids", "kinds", "mask"],
            domain="ai.onnx.contrib",
            vocab_file="\n".join(vocabulary),
        ),
        make_node("Gather", ["table", "ids"], ["y"], domain=DOMAIN),
    ]
    feeds = {"text": np.array(["Playing chess well"], object)}
    session = InferenceSession(model_of(nodes, feeds, ["y"], {"table": f32(np.arange(8) * 10)}), host=host)
    assert session.run(None, feeds)[0].tolist() == [20, 50, 60, 70, 10, 30]


def test_options_that_have_its_library_also_serve_the_fallback():
    feeds = {"text": np.array(["a"], object), "small": np.int16([3])}
    nodes = [
        make_node("StringUpper", ["text"], ["upper"], domain="ai.onnx.contrib"),
        make_node("Min", ["small", "limit"], ["least"]),
    ]
    model, options = model_of(nodes, feeds, ["upper", "least"], {"limit": np.int16(1)}), quiet_options()
    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    with pytest.warns(UserWarning, match="has no kernel"):
        assert [y.tolist() for y in InferenceSession(model, options).run(None, feeds)] == [["A"], [1]]
    with pytest.raises(ort_lite.LoadError, match="a library that these SessionOptions have; leave it out"):
        InferenceSession(model, options, host="extensions")
