"""Models that the runtime loads, and that only some runs show it cannot serve."""

import gc
import os

import numpy as np
import onnx
import onnxruntime
import pytest
from authoring import F32

from ort_lite import InferenceSession, onnx_op
from support import f32, normal, quiet_options


def parsed(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "spare": 1]> g {text}')


NODES = "{ a = Sin(x) b = Cos(a) s = ReduceSum(b) c = Mul(z, s) d = Abs(c) y = ReduceMax(d) }"
TWO_SIZES = parsed(f"(float[n] x, float[n] z) => (float[1] y) {NODES}")
FEEDS = {"x": f32([0, 0]), "z": f32([1, 2, 3])}


def with_ort_values(session):
    feeds = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in FEEDS.items()}
    return session.run_with_ort_values(["y"], feeds)[0].numpy()


def bound_outputs(session, feeds):
    binding = session.io_binding()
    for name, x in feeds.items():
        binding.bind_cpu_input(name, x)
    for output in session.get_outputs():
        binding.bind_output(output.name)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def with_a_binding(session):
    return bound_outputs(session, FEEDS)[0]


@pytest.mark.parametrize("run", [lambda session: session.run(None, FEEDS)[0], with_ort_values, with_a_binding])
def test_one_name_for_two_sizes(run):
    session = InferenceSession(TWO_SIZES)
    assert [run(session).tolist() for _ in range(2)] == [[6], [6]]
    session.set_providers(["CPUExecutionProvider"])
    assert run(session).tolist() == [6]
    assert [found.shape for found in session.get_inputs()] == [["n"], ["n"]]


def test_one_name_for_two_sizes_inside_the_graph():
    model = parsed(f"(float[n] x, float[m] z) => (float[1] y) <float[k] a, float[k] b, float[k] c> {NODES}")
    for declared in model.graph.input:
        declared.type.tensor_type.shape.dim[0].Clear()
    assert InferenceSession(model).run(None, FEEDS)[0].tolist() == [6]


@pytest.mark.parametrize(("fuse", "binds"), [(False, False), (True, False), (True, True)])
def test_one_name_for_sizes_that_broadcast(fuse, binds):
    nodes = "a = Sin(x) b = Mul(a, z) c = Add(b, a) size = Shape(z) y = Tanh(c)"
    model = parsed(f"(float[n, 4096] x, float[n, 4096] z) => (float[] y, int64[2] size) {{ {nodes} }}")
    session = InferenceSession(model, fuse=fuse)
    for rows in [(3, 3), (1, 3), (3, 1), (2, 2)]:
        x, z = (normal(count, 4096) for count in rows)
        y, size = bound_outputs(session, {"x": x, "z": z}) if binds else session.run(None, {"x": x, "z": z})
        np.testing.assert_allclose(y, np.tanh(np.sin(x) * z + np.sin(x)), atol=1e-5, strict=True)
        assert tuple(size) == z.shape
    assert bool(session.custom_nodes()) == fuse


def test_without_the_fallback_the_run_fails():
    with pytest.raises(Exception, match="re-use buffer"):
        InferenceSession(TWO_SIZES, fallback=False).run(None, FEEDS)


def test_a_file_that_has_changed_is_not_opened_again(tmp_path):
    onnx.save(TWO_SIZES, tmp_path / "m.onnx")
    session = InferenceSession(tmp_path / "m.onnx")
    onnx.save(parsed("(float[n] x, float[n] z) => (float[1] y) { y = ReduceMin(z) }"), tmp_path / "m.onnx")
    with pytest.raises(Exception, match="re-use buffer") as raised:
        session.run(None, FEEDS)
    assert "its file has changed" in str(raised.value.__cause__)


@pytest.mark.parametrize("change", ["nothing", "data", "initializer", "injected memory"])
def test_a_spare_never_gets_other_weights(tmp_path, change):
    model = parsed(f"(float[n] x, float[n] z) => (float[1] scaled) {NODES[:-1]} scaled = Mul(y, w) }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(f32([10]), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    options, other = quiet_options(), onnxruntime.OrtValue.ortvalue_from_numpy(f32([7]))
    if change == "injected memory":
        options.add_external_initializers(["w"], [other])
    session = InferenceSession(tmp_path / "m.onnx", options)
    if change == "nothing":
        assert session.run(None, FEEDS)[0].tolist() == [60]
        return
    if change == "data":
        f32([7]).tofile(tmp_path / "new.bin")
        os.replace(tmp_path / "new.bin", tmp_path / "w.bin")
    if change == "initializer":
        options.add_initializer("w", other)
    with pytest.raises(Exception, match="re-use buffer") as raised:
        session.run(None, FEEDS)
    assert "needs the model to be opened again" in str(raised.value.__cause__)


@pytest.mark.parametrize("fuse", [False, True])
def test_a_spare_and_new_providers_see_the_globals_of_the_first_opening(fuse, every_region_gains):
    settings = {"factor": 10}

    @onnx_op("spare::Scale", compiled=True)
    def scale(x: F32) -> F32:
        return x * settings["factor"]

    nodes = "a = spare.Scale(x) b = Mul(a, z) c = Add(b, a) y = Abs(c)"
    session = InferenceSession(parsed(f"(float[n, 4096] x, float[n, 4096] z) => (float[] y) {{ {nodes} }}"), fuse=fuse)
    assert any("a" in node.replaced for node in session.custom_nodes()) == fuse
    settings["factor"] = 7
    feeds = {"x": np.ones((1, 4096), "f"), "z": np.ones((3, 4096), "f")}
    for _ in range(2):
        assert [np.unique(session.run(None, feeds)[0]).tolist() for _ in range(2)] == [[20], [20]]
        session.set_providers(["CPUExecutionProvider"])


@pytest.mark.parametrize("host", ["bridge", "extensions"])
def test_a_spare_that_does_not_help_leaves_the_first_sessions_bodies_alone(host):
    @onnx_op("spare::Double")
    def double(x: F32) -> F32:
        return x * 2

    model = parsed(f"(float[n] x, float[n] z) => (float[] total) {NODES[:-1]} e = spare.Double(d) total = Add(x, e) }}")
    session = InferenceSession(model, host=host)
    with pytest.raises(Exception, match="re-use buffer"):
        session.run(None, FEEDS)
    gc.collect()
    assert session.run(None, FEEDS | {"z": f32([1, 2])})[0].tolist() == [4, 8]


def test_a_reduction_of_bools_leaves_its_kernel_only_for_an_empty_tensor():
    session = InferenceSession(parsed("(bool[n] x) => (bool[1] y) { y = ReduceMin(x) }", 20))
    assert session.run(None, {"x": np.array([True, False])})[0].tolist() == [False]
    assert not session.custom_nodes()
    assert session.run(None, {"x": np.zeros(0, bool)})[0].tolist() == [True]
    assert [found.path for found in session.custom_nodes()] == ["reference"]


def test_a_short_mask_of_open_size_is_served_and_a_bad_one_changes_nothing():
    inputs = "float[1, 1, 1, 1] q, float[1, 1, n, 1] v, float[1, m] mask"
    session = InferenceSession(parsed(f"({inputs}) => (float[] y) {{ y = Attention(q, v, v, mask) }}", 24))
    feeds = {"q": np.zeros((1, 1, 1, 1), "f"), "v": f32([1, 3, 100]).reshape(1, 1, 3, 1)}
    with pytest.raises(Exception, match="Attention"):
        session.run(None, feeds | {"mask": np.zeros((1, 5), "f")})
    assert not session.custom_nodes()
    assert session.run(None, feeds | {"mask": np.zeros((1, 2), "f")})[0].item() == 2
