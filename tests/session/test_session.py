import inspect
import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from authoring import F32, I64, run, session_for, unary
from onnx.helper import make_node

import ort_lite
from ort_lite import CustomNode, InferenceSession, onnx_op, ops
from support import DOMAIN, assert_same, f32, model_of, node_model, normal, python, quiet_options

pytestmark = pytest.mark.bridge
X = normal(2, 3)
MODEL, FEEDS = node_model(f"{DOMAIN}::PowFusion", [X, f32(2)])


def test_a_model_is_a_path_bytes_or_a_proto(tmp_path):
    onnx.save(MODEL, path := tmp_path / "modèle.onnx")
    for model in (path, str(path), MODEL, MODEL.SerializeToString()):
        session = InferenceSession(model, threads=2)
        assert isinstance(session, onnxruntime.InferenceSession)
        assert session.get_session_options().intra_op_num_threads == 2
        assert_same(session.run(None, FEEDS)[0], X * X)
    with pytest.raises(FileNotFoundError):
        InferenceSession(tmp_path / "missing.onnx")


@pytest.mark.parametrize("keywords", [{"threads": 0}, {"threads": 1.5}, {"kernels": "fast"}, {"host": "gpu"}])
def test_a_wrong_setting_says_what_is_allowed(keywords):
    with pytest.raises(ValueError, match=f"{next(iter(keywords))} is .*, but must be"):
        InferenceSession(MODEL, **keywords)


def test_custom_nodes_shows_every_path():
    unary(abs)
    nodes = [
        make_node("Unary", ["x"], ["a"], domain="test"),
        make_node("LogSoftmax", ["a"], ["y"], "last", domain=DOMAIN),
    ]
    model = model_of(nodes, {"x": X}, ["y"])
    first = CustomNode("a", "test", "Unary", "numpy")
    assert set(InferenceSession(model).custom_nodes()) == {first, CustomNode("last", DOMAIN, "LogSoftmax", "compiled")}
    assert {node.path for node in InferenceSession(model, kernels="numpy").custom_nodes()} == {"numpy"}
    with pytest.raises(Exception, match=r"node 'a'.*no compiled kernel serves inputs of type \(float32\)"):
        InferenceSession(model, kernels="compiled")


def test_register_is_harmless_twice_and_carries_its_settings():
    options = ort_lite.register(ort_lite.register(onnxruntime.SessionOptions(), threads=2))
    assert options.intra_op_num_threads == 2
    for session in (onnxruntime.InferenceSession(MODEL.SerializeToString(), options), InferenceSession(MODEL, options)):
        assert_same(session.run(None, FEEDS)[0], X * X)
    model, _ = node_model(unary(abs).schema.title, [X])
    with pytest.raises(Exception, match="no compiled kernel"):
        onnxruntime.InferenceSession(
            model.SerializeToString(), ort_lite.register(onnxruntime.SessionOptions(), kernels="compiled")
        )


def test_options_used_again_get_a_new_body_or_a_clear_refusal():
    options, (model, feeds) = onnxruntime.SessionOptions(), node_model("test::Unary", [f32(1)])
    for addend in (1, 2):
        unary(lambda x, addend=addend: x + addend)
        assert InferenceSession(model, options, threads=addend).run(None, feeds)[0] == 1 + addend
    assert options.intra_op_num_threads == 0

    @onnx_op("test::Unary")
    def changed(x: F32) -> I64: ...

    @onnx_op("test::DefinedLate")
    def late(x: F32) -> F32: ...

    for operator in (changed, late):
        with pytest.raises(Exception, match="make new ones"):
            InferenceSession(node_model(operator.schema.title, [X])[0], options)


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes", "expected"),
    [
        ("LogSoftmax", [["n", 3]], {}, ["n", 3]),
        ("PowFusion", [["n", 1, "a"], [5, "b"]], {}, ["n", 5, None]),
        ("Gather", [[9, "d"], ["n", 2]], {}, ["n", 2, "d"]),
        ("ROIPooling", [[1, None, None, "c"], ["r", 5]], {"pooled_h": 2, "pooled_w": 3}, ["r", 2, 3, "c"]),
        ("Unstack", [["n", 1]], {"axis": 1}, ["n"]),
    ],
)
def test_shapes_are_inferred(op_type, shapes, attributes, expected):
    inputs = {
        f"x{at}": (np.int64 if (op_type, at) == ("Gather", 1) else np.float32, shape) for at, shape in enumerate(shapes)
    }
    model = model_of([make_node(op_type, list(inputs), ["y"], domain=DOMAIN, **attributes)], inputs, ["y"])
    found = InferenceSession(model).get_outputs()[0].shape
    assert [None if str(size).startswith("unknown") else size for size in found] == expected


@pytest.mark.parametrize("declared_shape", [None, [None, None], ["n", "n"], [2, 2]])
@pytest.mark.parametrize(
    "rule", [lambda x: (x.shape[0] * 2, *x.shape[1:]), lambda x: (4, 2) if x.shape[0] == 2 else (0, 0)]
)
def test_a_wrong_shape_is_never_declared(declared_shape, rule):
    """The runtime would fold the Shape node to whatever was declared."""
    unary(lambda x: np.concatenate([x, x])).shape(rule)
    nodes = [make_node("Unary", ["x"], ["a"], domain="test"), make_node("Shape", ["a"], ["y"])]
    session = InferenceSession(model_of(nodes, {"x": (np.float32, declared_shape)}, ["y"]))
    assert session.run(None, {"x": normal(2, 2)})[0].tolist() == [4, 2]


def test_a_bad_constant_is_refused_at_load():
    node = make_node("Gather", ["x", "at", "axis"], ["y"], domain=DOMAIN)
    with pytest.raises(Exception, match="index 3 at position 0"):
        InferenceSession(model_of([node], {"x": X}, ["y"], {"at": [3], "axis": 1}))


def test_limits_are_refused_clearly():
    with pytest.raises(Exception, match="rank 33, but the limit is 32"):
        run(ops.log_softmax, normal(*[1] * 33), shapes="unknown")
    with pytest.raises(Exception, match="rank 39, but the limit is 32"):
        run(ops.gather, normal(*[1] * 20), np.zeros([1] * 20, np.int64))
    with pytest.raises(Exception, match="65537 outputs, but the limit is 65536"):
        session_for(ops.unstack, normal(1), outputs=65537)


@pytest.mark.parametrize("model", [MODEL, node_model(f"{DOMAIN}::Gather", [X, np.array([1])])[0]], ids=["pow", "any"])
def test_opening_and_running_a_model_imports_little(tmp_path, model):
    onnx.save(model, tmp_path / "model.onnx")
    script = "import sys, ort_lite; ort_lite.InferenceSession('model.onnx')"
    script += "; print({'onnx', 'ort_lite._compiler.language', 'onnx_ir', 'ml_dtypes'} & set(sys.modules))"
    python(script, cwd=tmp_path)
    assert python(script, cwd=tmp_path).stdout == "set()\n"


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_a_type_from_ml_dtypes_reaches_a_body_in_a_process_that_has_not_imported_it(tmp_path, name):
    nodes = [
        make_node("Cast", ["x"], ["a"], to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name))),
        make_node("Turn", ["a"], ["b"], domain="test"),
        make_node("Cast", ["b"], ["y"], to=onnx.TensorProto.FLOAT),
    ]
    onnx.save(model_of(nodes, {"x": f32([1, 3])}, ["y"]), tmp_path / "model.onnx")
    script = """
        import sys, typing, numpy as np, ort_lite
        from numpy.typing import NDArray
        T = typing.TypeVar("T")
        @ort_lite.onnx_op("test::Turn")
        def turn(x: NDArray[T]) -> NDArray[T]:
            print(x.dtype)
            return x[::-1]
        assert "ml_dtypes" not in sys.modules
        print(*ort_lite.InferenceSession("model.onnx").run(None, {"x": np.float32([1, 3])}))
    """
    assert python(script, cwd=tmp_path).stdout == f"{name}\n[3. 1.]\n"


def test_an_older_runtime_gets_a_clear_message():
    script = "import onnxruntime; onnxruntime.__version__ = '1.23.2'; import ort_lite; ort_lite.InferenceSession(b'')"
    assert "needs ONNX Runtime 1.24 or later, not 1.23.2" in python(script, check=False).stderr


def test_every_way_to_run_of_the_runtimes_is_guarded():
    ways = [name for name, _ in inspect.getmembers(onnxruntime.InferenceSession) if name.startswith("run")]
    assert set(ways) <= set(vars(InferenceSession))


def test_options_that_served_one_model_do_not_give_its_weights_to_the_next(tmp_path):
    @ort_lite.onnx_op("Twice")  # such a name makes the session open the model from memory
    def twice(x: F32) -> F32:
        return 2 * x

    options, sessions = quiet_options(), []
    for weight, last in [
        (1, make_node("Twice", ["w"], ["y"], domain="ai.onnx.contrib")),
        (9, make_node("Abs", ["w"], ["y"])),
    ]:
        (path := tmp_path / str(weight) / "model.onnx").parent.mkdir()
        model = model_of([last], {}, ["y"], {"w": np.full(1000, weight, "f")})
        onnx.save(model, path, save_as_external_data=True, location="weights")
        sessions.append(InferenceSession(path, options, threads=3))
    sessions[0].set_providers(["CPUExecutionProvider"])
    assert [session.run(None, {})[0][0] for session in sessions] == [2, 9]
    assert options.intra_op_num_threads == 1


def test_the_kernels_chosen_in_registered_options_hold():
    options = ort_lite.register(quiet_options(), kernels="numpy")
    session = InferenceSession(node_model(f"{DOMAIN}::LogSoftmax", [normal(2)])[0], options)
    assert session.custom_nodes()[0].path == "numpy"


def test_a_model_in_the_runtimes_own_format_with_a_bare_name(tmp_path):
    @ort_lite.onnx_op("Thrice")
    def thrice(x: F32) -> F32:
        return 3 * x

    options = ort_lite.register(quiet_options())
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    model, feeds = node_model(thrice.schema.title, [f32([2])])
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert InferenceSession(tmp_path / "model.ort").run(None, feeds)[0] == 6


@pytest.mark.parametrize("kernels", ["compiled", "numpy"])
def test_an_output_that_the_node_leaves_unnamed_is_dropped(kernels):
    feeds = {"x": normal(3, 500)}
    model = model_of([make_node("Unstack", ["x"], ["a", "", "c"], domain=DOMAIN)], feeds, ["a", "c"])
    assert np.array_equal(InferenceSession(model, kernels=kernels).run(None, feeds), feeds["x"][::2])


def test_ctrl_c_in_a_shape_rule_stops_the_load():
    operator, calls = unary(abs), itertools.count()

    @operator.shape
    def interrupted_once(x):
        if not next(calls):
            raise KeyboardInterrupt
        return x.shape

    with pytest.raises(KeyboardInterrupt):
        InferenceSession(node_model(operator.schema.title, [normal(2)])[0])


@pytest.mark.sweep
@pytest.mark.parametrize(
    "call", ["sys.exit(main(['inspect', 'absent.onnx']))", "ort_lite.testing.check_op(ort_lite.ops.gather)"]
)
def test_the_tools_refuse_an_older_runtime_too(call):
    script = "import sys, onnxruntime; onnxruntime.__version__ = '1.23.2'; import ort_lite.testing, ort_lite.ops; "
    errors = python(f"{script}from ort_lite._cli import main; {call}", check=False).stderr
    assert errors.rstrip().endswith("needs ONNX Runtime 1.24 or later, not 1.23.2; upgrade it")
