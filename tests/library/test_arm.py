"""Libraries exported for aarch64, on the real ONNX Runtime under QEMU. `make test-arm` runs these."""

import os
import subprocess

import narrow_products
import numpy as np
import onnx
import pytest
import test_foreign_nms as nms
import test_foreign_sampling as sampling
import test_maths
from compiling import assert_like_numpy, operator_for, run_on, with_numpy
from emulation import EmulatedSession, requirements
from functions import anywhere, bases_and_exponents, pairs
from generated_bodies import generate
from generated_layers import Network, fuse_everything
from test_fusion import SNAKE, assert_like_stock, parsed
from test_generated_bodies import check_trials, define, depends_on_strides, export_together, model_for, showing
from test_generated_loops import CASES as BODIES

from ort_lite import InferenceSession, graphs
from ort_lite.export import compile_model, export_library
from support import DOMAIN, IS_SOAK, ROOT, assert_same, node_model, normal, python

pytestmark = pytest.mark.arm
# Emulation is slow, so these are left to the long form.
LARGE_CASES = "uncached or million or whole_range or against_the_built_in or confident and not shape1"
# Sizes that a body divides, or indexes with its other input.
SPECIAL_SIZES = {
    "group_norm_silu": {320: 96},
    "swiglu": {4096: 1022},
    "dequantize_int4": {512: 144},
    "cross_entropy": {4000: 4001, 256: 17},
    "max_pool": {112: 30},
    "embed": {8000: 8001},
}


@pytest.fixture(scope="module", autouse=True)
def _is_installed():
    requirements()


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """The library, and what the command printed."""
    library = tmp_path_factory.mktemp("arm") / "libops.so"
    return library, python("-m", "ort_lite", "export", "--arch", "aarch64", "-o", library, timeout=900).stdout


@pytest.mark.xdist_group("arm")
def test_the_conformance_tests_pass(everything):
    chosen = [] if IS_SOAK else ["-k", f"not ({LARGE_CASES})"]
    environment = {"ORT_LITE_TEST_LIBRARY": everything[0], "ORT_LITE_TEST_EMULATED": 1}
    arguments = ["-q", "-p", "no:cacheprovider", ROOT / "tests/ops/conformance", *chosen]
    assert " passed" in python("-m", "pytest", *arguments, timeout=3000, **environment).stdout


@pytest.mark.xdist_group("arm")
def test_it_needs_only_an_old_c_library_and_allows_large_pages(everything):
    library, printed = everything
    lines = subprocess.check_output(["readelf", "-W", "-d", "-l", "-V", library], text=True).splitlines()
    assert {line.split()[-1] for line in lines if "NEEDED" in line} == {"[libc.so.6]", "[libm.so.6]"}
    assert {line.split()[2] for line in lines if "Name: GLIBC" in line} == {"GLIBC_2.17", "GLIBC_2.29"}
    assert "It needs glibc 2.29 or later." in printed
    assert {int(line.split()[-1], 16) for line in lines if "LOAD" in line} == {65536}


@pytest.mark.xdist_group("arm")
def test_errors_have_the_same_text(everything):
    model, feeds = node_model(f"{DOMAIN}::Gather", [normal(3), np.array([0, -7])])
    messages = []
    for session in (InferenceSession(model, kernels="numpy"), EmulatedSession(model, everything[0])):
        with pytest.raises(Exception, match="index -7") as caught:
            session.run(None, feeds)
        messages.append(str(caught.value))
    assert messages[1] in messages[0]


class OnEachThreadCount:
    """An emulated session whose results must not depend on the count of threads."""

    def __init__(self, model, library):
        self.sessions = [EmulatedSession(model, library, threads) for threads in (1, 2)]

    def run(self, outputs, feeds):
        one, two = (session.run(outputs, feeds) for session in self.sessions)
        assert [result.tobytes() for result in one] == [result.tobytes() for result in two]
        return one


@pytest.fixture
def exported(tmp_path):
    """Gives a session of the model on a library of its own."""

    def session_of(model):
        library = tmp_path / f"{len(os.listdir(tmp_path))}.so"  # a path that was loaded once stays loaded
        export_library(model, library, arch="aarch64")
        return OnEachThreadCount(model, library)

    return session_of


def model_with(body, inputs, shapes, name=None, **flags):
    schema = operator_for(body, inputs, name=name, **flags).schema
    return node_model(schema.title, inputs, len(schema.outputs), shapes)[0]


def at_odd_sizes_with_a_nan(name):
    def smaller(size):
        return SPECIAL_SIZES.get(name, {}).get(size, size // 8 | 1 if size > 64 else size)

    inputs = [np.resize(x, [*map(smaller, x.shape)]) for x in BODIES[name][1]]
    next(x for x in inputs if x.dtype.kind == "f").flat[-2] = np.nan
    return inputs


def test_the_example_bodies(tmp_path):
    inputs = {name: at_odd_sizes_with_a_nan(name) for name in BODIES}
    models = {name: model_with(body, inputs[name], "static", f"test::{name}") for name, (body, _) in BODIES.items()}
    together = node_model("test::all", [])[0]
    together.ClearField("graph")
    for name, model in models.items():
        together.graph.MergeFrom(onnx.compose.add_prefix_graph(model.graph, name))
    export_library(together, library := tmp_path / "libops.so", arch="aarch64")
    for name, (body, _) in BODIES.items():
        with showing(name):
            found = run_on(OnEachThreadCount(models[name], library), *inputs[name])
            assert_like_numpy(found, with_numpy(body, *inputs[name]), tolerance=5)


@pytest.mark.parametrize("dtype", [np.float32, *[np.float64, np.bool_, *test_maths.INTEGERS] * IS_SOAK])
def test_numpys_functions(dtype, exported, monkeypatch):
    def session_for(operator, *inputs, outputs, kernels):
        return exported(node_model(operator.schema.title, inputs, outputs)[0]), None

    monkeypatch.setattr(test_maths, "session_for", session_for)
    test_maths.test_exact_operations_match_numpy(dtype)
    for sample in (anywhere, pairs, bases_and_exponents) if dtype in test_maths.FLOATS else ():
        test_maths.test_functions_are_within_their_published_errors(sample, dtype)


def test_an_elementwise_body_keeps_nan_zeros_and_the_limits_of_casts(exported):
    def body(x, y):
        return np.maximum(x, y), np.fmin(x, y), x.astype(np.int32), x.astype(np.uint8), x.astype(np.float16), x // y

    values = np.float32([np.nan, np.inf, -np.inf, 3e9, -3e9, 65520, 300.7, -1.5, 6e-8, 1e-40, 1])
    inputs = [values[:, None], values]
    found = run_on(exported(model_with(body, inputs, "static", elementwise=True)), *inputs)
    x, y = np.broadcast_arrays(*inputs)
    expected = list(with_numpy(body, x, y))
    for at in (2, 3):  # numpy leaves these to the processor
        limits = np.iinfo(expected[at].dtype)
        expected[at] = np.nan_to_num(x.astype(float)).clip(limits.min, limits.max).astype(limits.dtype)
    for result, wanted in zip(found, expected, strict=True):
        assert_same(result, wanted)


def test_a_bodys_error_comes_from_whichever_thread_meets_it(exported):
    table, ids = normal(5, 3), np.arange(70_001) % 5
    session = exported(model_with(lambda table, ids: table[ids] * 2, [table, ids], "dynamic"))
    ids[-1] = 5
    for one in session.sessions:
        with pytest.raises(RuntimeError, match=r"node 'the_node' \(test::Body\): IndexError: index 5"):
            run_on(one, table, ids)
    for count in (70_000, 3, 0):
        assert_same(run_on(session, table, ids[:count])[0], table[ids[:count]] * 2)


@pytest.mark.parametrize("title", nms.DEFINITIONS)
def test_another_projects_nms(title, exported):
    random = np.random.default_rng(5)
    boxes = nms.rotated_boxes(random, 2, 37) if title == nms.ROTATED else nms.grid_boxes(random, 2, 37, 1)
    inputs = [boxes, nms.tied_scores(random, 2, 37, 37)]
    inputs[1][1, 36, 36] = np.nan
    attributes = nms.USUAL[title] | ({"numClasses": 37} if "numClasses" in nms.USUAL[title] else {})
    session = exported(node_model(title, inputs, nms.OUTPUTS[title], opset=11, **attributes)[0])
    for found, wanted in zip(run_on(session, *inputs), nms.DEFINITIONS[title](*inputs, **attributes), strict=True):
        assert_same(found, wanted)


def test_a_fused_model(tmp_path, every_region_gains):
    text = """(float[n, 37, 70] x) => (float[n, 37, 45] y) {
        axes = Constant<value_ints = [-1]>()  mean = ReduceMean(x, axes)  centred = Sub(x, mean)
        error = Erf(centred)  gated = Mul(error, x)  product = MatMul(gated, w)
        sine = Sin(product)  shifted = Add(sine, b)  y = Softmax(shifted)
    }"""
    original = parsed(text, w=normal(70, 45) / 8, b=normal(45))
    model, library = graphs.optimize(original, fuse=True).model, tmp_path / "libops.so"
    assert len(export_library(model, library, arch="aarch64")) == 2
    model.ClearField("functions")  # so that only the library can run it
    poisoned = normal(3, 37, 70)
    poisoned[1, 5, 69] = np.nan
    feeds = ({"x": x} for x in (poisoned, normal(1, 37, 70), normal(0, 37, 70)))
    assert_like_stock(OnEachThreadCount(model, library), original, *feeds)


def test_a_compiled_folder_with_regions_and_a_repair(tmp_path):
    text = f"""(float[n, 32, h, w] x, float[a, 32, b, c] z, double[k] d) => (float[n, 32, h, w] y, double[k] e) {{
        convolved = Conv(x, u)  p = Sub(convolved, z)  {SNAKE}  e = Erf(d)
    }}"""
    onnx.save(parsed(text, u=normal(32, 32, 1, 1) / 8), source := tmp_path / "source.onnx")
    python("-m", "ort_lite", "compile", source, "--arch", "aarch64", "-o", folder := tmp_path / "compiled")
    session = EmulatedSession(onnx.load(folder / "model.onnx"), folder / "libmodel.so")
    with pytest.warns(UserWarning, match="ort-lite serves"):
        here = InferenceSession(source)
    for shape in ((2, 32, 5, 3), (1, 32, 1, 3)):
        feeds = {"x": normal(2, 32, 5, 3), "z": normal(*shape, seed=1), "d": normal(9, dtype=np.float64)}
        for found, expected in zip(session.run(None, feeds), here.run(None, feeds), strict=True):
            np.testing.assert_allclose(found, expected, 1e-5, 1e-5, strict=True)


@pytest.mark.filterwarnings("ignore:ONNX Runtime")
@pytest.mark.parametrize("seed", range(4004, 4074) if IS_SOAK else [15, 19])
def test_generated_convolutions_in_a_compiled_folder(seed, tmp_path, monkeypatch):
    fuse_everything(monkeypatch)
    with showing(network := Network(seed)):
        compile_model(network.model(weights := network.weights()), tmp_path, arch="aarch64")
        model = onnx.load(tmp_path / "model.onnx")
        assert not any("Conv" in node.op_type for node in model.graph.node)
        session = OnEachThreadCount(model, tmp_path / "libmodel.so")
        for x in network.inputs() + network.spoilt_inputs():
            network.check(session.run(None, {"x0": x}), x, weights)


@pytest.mark.parametrize("seed", range(1, 13 if IS_SOAK else 2))
def test_a_product_with_blocks_in_a_compiled_folder(seed, tmp_path):
    model, weights, bias = narrow_products.product_with_blocks(**narrow_products.generated_form(seed))
    compile_model(model, tmp_path, arch="aarch64")
    fused = onnx.load(tmp_path / "model.onnx")
    assert not any(node.op_type == "MatMulNBits" for node in fused.graph.node)
    session = OnEachThreadCount(fused, tmp_path / "libmodel.so")
    narrow_products.assert_is_the_product(session, weights, bias, rows=(1, 9))


@pytest.mark.parametrize("first", range(7000, 7060 if IS_SOAK else 7004, 4))
def test_random_bodies(first, tmp_path):
    bodies = [generate(seed) for seed in range(first, first + 4)]
    for body in bodies:
        define(body)
    bodies = [body for body in bodies if not depends_on_strides(body)]
    export_together(bodies, library := tmp_path / "bodies.so", arch="aarch64")
    for body in bodies:
        with showing(body):
            check_trials(OnEachThreadCount(model_for(body, True), library), body, body.trials)


@pytest.mark.parametrize(("title", "inputs", "attributes"), list(sampling.exported_cases()))
def test_another_projects_sampler(title, inputs, attributes, exported):
    model = sampling.model_with(title, inputs, **attributes)
    sampling.assert_near(sampling.run(exported(model), inputs), sampling.run(sampling.ours(model, "numpy"), inputs))
