import os
import platform
import shutil
import subprocess
import uuid

import numpy as np
import onnx
import pytest
from authoring import F32, unary
from onnx.helper import make_node as node

from ort_lite import InferenceSession, graphs, onnx_op
from ort_lite.export import compile_model, export_library
from support import DOMAIN, ROOT, assert_same, f32, model_of, node_model, normal, outside_file, python, stock

pytestmark = pytest.mark.slow


def output_of(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    library = tmp_path_factory.mktemp("export") / "libops.so"
    python("-m", "ort_lite", "export", "-o", library, timeout=900)
    return library


@pytest.mark.sweep
@pytest.mark.xdist_group("export")
def test_the_conformance_tests_pass_in_a_process_without_ort_lite(everything):
    result = python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/ops/conformance", ORT_LITE_TEST_LIBRARY=everything
    )
    assert " passed" in result.stdout


@pytest.mark.sweep
@pytest.mark.xdist_group("export")
def test_it_needs_only_the_c_library_and_exports_one_symbol(everything):
    needed = {
        line.split("[")[1][:-1] for line in output_of("readelf", "-d", everything).splitlines() if "NEEDED" in line
    }
    assert needed <= {"libc.so.6", "libm.so.6"}
    assert output_of("nm", "-D", "--defined-only", "--format=just-symbols", everything).split() == ["RegisterCustomOps"]
    assert everything.stat().st_size < 2e6


@pytest.mark.sweep
@pytest.mark.xdist_group("export")
def test_errors_have_the_same_text_and_two_libraries_share_a_process(everything, tmp_path):
    model, feeds = node_model(f"{DOMAIN}::Gather", [normal(3), np.array([0, 7])])
    export_library(model, tmp_path / "gather.so", cpu="native")
    messages = set()
    for session in (InferenceSession(model), stock(model, everything), stock(model, tmp_path / "gather.so")):
        with pytest.raises(Exception, match="index 7") as caught:
            session.run(None, feeds)
        messages.add(str(caught.value))
    assert len(messages) == 1


@pytest.mark.sweep
def test_attributes_come_from_the_node_and_names_stay_text(tmp_path, monkeypatch):
    @onnx_op('odd"domain\\::Scale */ né', elementwise=True)
    def scale(x: F32, *, by: float = 2.0, plus: float | None = None) -> F32:
        return x * by if plus is None else x * by + plus

    export_library(node_model(scale.schema.title, [normal(2)])[0], library := tmp_path / "lib scale.so")
    for attributes, expected in [({}, 6), ({"by": 3.0, "plus": 1.0}, 10)]:
        model, feeds = node_model(scale.schema.title, [f32([[3]])], **attributes)
        assert_same(stock(model, library).run(None, feeds)[0], f32([[expected]]))
        with monkeypatch.context() as patch:
            patch.setenv("ORT_LITE_CPU", "baseline")
            assert_same(stock(model, library).run(None, feeds)[0], f32([[expected]]))


@pytest.mark.sweep
def test_the_compiler_may_be_named_by_a_relative_path(tmp_path, monkeypatch):
    (tmp_path / "mine").symlink_to(shutil.which("cc"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", "./mine -w")
    model, feeds = node_model(f"{DOMAIN}::LogSoftmax", [f32([7])])
    export_library(model, "libops.so", cpu="native")
    assert stock(model, tmp_path / "libops.so").run(None, feeds)[0] == 0


def test_the_bridge_is_compiled_again_only_for_another_compiler(tmp_path, monkeypatch):
    model, _ = node_model(f"{DOMAIN}::LogSoftmax", [f32([7])])
    monkeypatch.setenv("CC", str(compiler := tmp_path / "logging-cc"))
    compiled, old, new = [], uuid.uuid4().hex, uuid.uuid4().hex
    for version in (old, old, new):
        compiler.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/log\nexec cc -DVERSION={version} "$@" -O0\n')
        compiler.chmod(0o755)
        export_library(model, tmp_path / "libops.so", cpu="native")
        compiled.append((tmp_path / "log").read_text().count("exported_host.c"))
    assert compiled == [1, 1, 2]


def test_a_type_that_was_not_exported_says_so(tmp_path):
    export_library(node_model(f"{DOMAIN}::LogSoftmax", [normal(2)])[0], tmp_path / "single.so", cpu="native")
    with pytest.raises(Exception, match=r"no kernel for inputs of type \(float64\); export it again"):
        stock(node_model(f"{DOMAIN}::LogSoftmax", [np.zeros(2)])[0], tmp_path / "single.so")


def test_refusals_leave_what_was_there(tmp_path, monkeypatch):
    (library := tmp_path / "libops.so").write_text("earlier")
    good, _ = node_model(f"{DOMAIN}::LogSoftmax", [normal(2)])
    with pytest.raises(ValueError, match=r"test::Unary has only a numpy body for \(float32\): pass compiled=True"):
        export_library(node_model(unary(abs).schema.title, [normal(2)])[0], library)
    with pytest.raises(ValueError, match="vendor::Mystery is unknown"):
        export_library(node_model("vendor::Mystery", [normal(2)])[0], library)
    with pytest.raises(ValueError, match="no custom node"):
        export_library(model_of([node("Neg", ["x"], ["y"])], {"x": f32(1)}, ["y"]), library)
    for compiler, message in [
        ("no-such-cc", "needs a C compiler, and 'no-such-cc' is not found"),
        ("false", "compiler failed"),
    ]:
        monkeypatch.setenv("CC", compiler)
        with pytest.raises(RuntimeError, match=message):
            export_library(good, library, cpu="native")
    assert os.listdir(tmp_path) == ["libops.so"] and library.read_text() == "earlier"


def test_another_architecture_needs_its_own_compiler(tmp_path, monkeypatch):
    model, library = node_model(f"{DOMAIN}::LogSoftmax", [normal(2)])[0], tmp_path / "libops.so"
    other = "x86_64" if platform.machine() == "aarch64" else "aarch64"
    with pytest.raises(ValueError, match="arch is 'armv7', but must be 'x86_64' or 'aarch64'"):
        export_library(model, library, arch="armv7")
    with pytest.raises(ValueError, match=f"'native' means this processor, which is {platform.machine()}"):
        export_library(model, library, arch=other, cpu="native")
    monkeypatch.setenv("CC", "cc")
    with pytest.raises(RuntimeError, match=f"'cc' does not compile for {other}; unset CC to use {other}-linux-gnu-gcc"):
        export_library(model, library, arch=other)
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match=rf"'{other}-linux-gnu-gcc' is not found; .*apt install gcc-\S+ libc6-dev-"):
        export_library(model, library, arch=other)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (np.linalg.pinv, r"attach a \.kernel, since compiled=True would not be enough: np.linalg.pinv cannot"),
        (np.sort, "pass compiled=True"),
        (np.cumsum, "pass compiled=True"),
        (lambda x: x - x.mean(), "pass compiled=True"),
        (lambda x: x.T, "pass compiled=True"),
    ],
)
def test_a_numpy_body_is_told_whether_the_flag_is_enough(tmp_path, body, advice):
    with pytest.raises(ValueError, match=rf"only a numpy body for \(float32\): {advice}"):
        export_library(node_model(unary(body).schema.title, [normal(2, 2)])[0], tmp_path / "libops.so")


def test_strings_are_not_told_to_attach_a_kernel(tmp_path):
    model, _ = node_model(f"{DOMAIN}::Gather", [np.array(["a"], object), np.array([0])])
    with pytest.raises(ValueError, match="no kernel can handle strings"):
        export_library(model, tmp_path / "libops.so")


@pytest.mark.parametrize(
    ("op_type", "x", "advice"),
    [
        ("Neg", normal(2), "needs no library: ONNX Runtime runs it as it is"),
        ("LogSoftmax", normal(64, 1000), "`ort-lite optimize` would move nodes"),
        ("Erf", np.zeros(2), "no library can help it; `ort-lite inspect`"),
    ],
)
def test_a_model_with_no_custom_node_gets_advice_that_fits(tmp_path, op_type, x, advice):
    with pytest.raises(ValueError, match=advice):
        export_library(node_model(op_type, [x], shapes="static")[0], tmp_path / "libops.so")


@pytest.mark.parametrize(
    ("output", "role"),
    [
        ("model.onnx", "the model,"),
        ("link.so", "the model,"),
        ("weights", "the model's external data"),
        ("value", "the model's external data"),
    ],
)
def test_it_never_overwrites_its_model(tmp_path, output, role):
    nodes = [
        node("Constant", [], ["value"], value=onnx.numpy_helper.from_array(normal(300), "value")),
        node("PowFusion", ["weights", "value"], ["y"], domain=DOMAIN),
    ]
    apart = {"all_tensors_to_one_file": False, "convert_attribute": True, "size_threshold": 0}
    model = tmp_path / "model.onnx"
    onnx.save(model_of(nodes, {}, ["y"], {"weights": normal(300)}), model, save_as_external_data=True, **apart)
    (tmp_path / "link.so").symlink_to("model.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=f"would overwrite {role}"):
        export_library(model, tmp_path / output)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.xdist_group("export")
@pytest.mark.sweep
def test_a_cpp_program_runs_a_library_and_a_compiled_folder(tmp_path):
    prefix = outside_file("ORT_LITE_RUNTIME_PREFIX", "an installation of ONNX Runtime with its headers")
    example = ROOT / "examples/deploy"
    model, library, folder, program = (tmp_path / name for name in ("model.onnx", "libops.so", "compiled", "main"))
    python(str(example / "swish.py"), model)
    python("-m", "ort_lite", "export", model, "--ops", example / "swish.py", "-o", library)
    python("-m", "ort_lite", "compile", model, "--ops", example / "swish.py", "-o", folder)
    include = next(prefix.rglob("onnxruntime_cxx_api.h")).parent
    linking = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-Wl,--allow-shlib-undefined", "-lonnxruntime"]
    output_of(
        "c++", "-std=c++17", "-Wall", "-Werror", "-isystem", include, example / "main.cpp", *linking, "-o", program
    )
    x = np.array([-1, 0.5, 2])
    swish = x / (1 + np.exp(-1.5 * x))
    for files in ((library, model), (folder / "libmodel.so", folder / "model.onnx")):
        np.testing.assert_allclose(
            f32(output_of(program, *files, *x).split()), swish - np.log(np.exp(swish).sum()), 1e-6
        )
    nodes = [node("Sin", ["x"], ["sine"]), node("Mul", ["sine", "x"], ["y"])]
    compile_model(model_of(nodes, {"x": (np.float32, ["n"])}, ["y"]), folder, dims={"n": 1 << 16})
    assert len(onnx.load(folder / "model.onnx").graph.node) == 1
    printed = output_of(program, folder / "libmodel.so", folder / "model.onnx", *x)
    np.testing.assert_allclose(f32(printed.split()), np.sin(x) * x, 1e-6)


def test_a_library_ignores_the_attributes_that_only_a_models_function_reads(tmp_path):
    nodes = [node("Mul", ["x", "two"], ["doubled"]), node("Pow", ["doubled", "three"], ["y"])]
    nodes += [node("Gather", ["x", "i"], [f"picked{axis}"], axis=axis) for axis in (1, 2)]
    x = np.arange(4096, dtype=np.float32).reshape(-1, 4, 4) % 7
    constants = {"two": f32(2), "three": f32(3), "i": np.array([3, 0])}
    model = graphs.optimize(model_of(nodes, {"x": x}, ["y", "picked1", "picked2"], constants)).model
    assert any(found.name == "ort_lite_standard_0" for call in model.graph.node for found in call.attribute)
    export_library(model, library := tmp_path / "libops.so", cpu="native")
    del model.functions[:]  # so that only the library can serve the nodes
    results = stock(model, library).run(None, {"x": x})
    for found, expected in zip(results, [(2 * x) ** 3, x[:, [3, 0]], x[:, :, [3, 0]]], strict=True):
        assert_same(found, expected)
