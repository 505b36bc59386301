"""``--fuse``, and ``ort-lite compare``."""

import json
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node

from ort_lite._cli import main
from ort_lite._cli.compare import difference
from support import f32, model_of, normal, stock

X, WEIGHTS = normal(64, 512), normal(512, 512, seed=1) / 16
NAN, INFINITY = np.nan, np.inf


def gated(scale=0.5, last="Add", x=X):
    """A MatMul, which stays, and a chain, which fuses."""
    nodes = [
        node("MatMul", ["x", "weights"], ["product"], "project"),
        node("Tanh", ["product"], ["bounded"], "bound"),
        node("Mul", ["bounded", "scale"], ["scaled"], "rescale"),
        node("Sub", ["scaled", "x"], ["shifted"], "shift"),
        node(last, ["shifted", "product"], ["y"], "join"),
    ]
    return model_of(nodes, {"x": x}, ["y"], {"weights": WEIGHTS, "scale": f32(scale)})


def expected(scale=0.5):
    product = X.astype(np.float64) @ WEIGHTS
    return np.tanh(product) * scale - X + product


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in a folder with model.onnx and x.npy, and gives the output, or the errors if it should fail."""
    monkeypatch.chdir(tmp_path)
    onnx.save(gated(), "model.onnx")
    np.save("x.npy", X)

    def run(line, status=0):
        with warnings.catch_warnings(action="always"):
            found, output, errors = main(line.split()), *capsys.readouterr()
        assert found == status, errors
        return errors if status else output

    return run


def test_run_fused(command):
    command("run model.onnx --fuse --input x.npy -o y.npz")
    np.testing.assert_allclose(np.load("y.npz")["y"], expected(), atol=2e-5)


def test_bench_lists_the_costliest_nodes_with_their_shapes(command):
    onnx.save(gated(x=(np.float32, ["n", 512])), "model.onnx")
    output = command("bench model.onnx --dim n=7 --seconds 0")
    assert re.search(r"shift +Sub +\[7, 512\] \[7, 512\] +\[7, 512\] +[\d.]+ .s +[\d.]+%", output)


def test_bench_shows_before_and_after(command):
    output = command("bench model.onnx --fuse --input x.npy --seconds 0")
    regions, before, after = re.split(r"Time by operator \w+ fusion", output)
    assert "bound, rescale, shift, join" in regions and re.search(r"Left out.*project", regions, re.DOTALL)
    assert "Tanh" in before and "Tanh" not in after
    assert re.search(r"regions +compiled +1 ", after)
    assert re.search(r"region of bound, rescale, shift and 1 more +\[64, 512\]", after)
    assert re.search(r"unfused .* 1\.00 *\n +fused ", after)


def test_bench_says_why_nothing_was_fused(command):
    onnx.save(model_of([node("Neg", ["x"], ["y"], "negate")], {"x": f32([1])}, ["y"]), "small.onnx")
    assert re.search(r"Nothing was fused.*gain +negate", command("bench small.onnx --fuse --seconds 0"), re.DOTALL)


def test_optimize_writes_regions_that_a_stock_runtime_runs(command):
    assert "bound, rescale, shift, join" in command("optimize model.onnx --fuse -o fused.onnx")
    assert len(onnx.load("fused.onnx").functions) == 1
    assert re.search(r"bound, rescale, shift, join +project.*Left out", command("inspect fused.onnx"), re.DOTALL)
    (region,) = json.loads(command("inspect fused.onnx --json"))["regions"]
    assert region["replaced"] == ["bound", "rescale", "shift", "join"]
    np.testing.assert_allclose(stock("fused.onnx").run(None, {"x": X})[0], expected(), atol=2e-5)
    output = command("compare model.onnx fused.onnx --input x.npy --seconds 0")
    assert "No tensor differs" in output and "bound, rescale, shift" in output


@pytest.mark.parametrize("models", ["model.onnx", "model.onnx model.onnx --fuse"])
def test_compare_one_model_fused_and_unfused(command, models):
    output = command(f"compare {models} --input x.npy --seconds 0")
    assert "No tensor differs" in output and "No tensor holds a NaN" in output
    (error,) = re.findall(r"bound, rescale, shift and 1 more +at most \S+, or (\S+) of", output)
    assert 0 < float(error) < 1e-6  # two ways to compute tanh


def test_compare_finds_the_first_tensor_that_differs(command):
    onnx.save(gated(scale=0.75), "other.onnx", save_as_external_data=True, location="other.data")
    output = command("compare model.onnx other.onnx --input x.npy --seconds 0")
    assert "The first tensor that differs is 'scaled', from Mul node 'rescale': at most 0.25, or 3.3e-01" in output
    assert re.search(rf"y +at most 0.25, or {0.25 / np.abs(expected(0.75)).max():.1e}", output)
    assert re.search(r"model.onnx .* 1\.00 *\n +other.onnx ", output)
    assert "No tensor differs" in command("compare model.onnx other.onnx --input x.npy --seconds 0 --tolerance 0.4")


def test_compare_finds_the_first_nan(command):
    onnx.save(gated(last="Pow"), "other.txtpb")
    output = command("compare model.onnx other.txtpb --input x.npy --seconds 0")
    assert "In other.txtpb, the first tensor that holds a NaN is 'y', from Pow node 'join'" in output
    assert "In model.onnx" not in output
    np.save("x.npy", np.where(X > 3, NAN, X))
    assert "Input 'x' holds a NaN" in command("compare model.onnx model.onnx --input x.npy --seconds 0")


def test_compare_models_with_other_outputs_and_values_that_are_no_arrays(command):
    nodes = [
        node("Cast", ["x"], ["narrow"], to=onnx.TensorProto.BFLOAT16),
        node("Cast", ["narrow"], ["wide"], to=onnx.TensorProto.FLOAT),
        node("SequenceConstruct", ["wide", "x"], ["pair"]),
    ]
    onnx.save(model_of(nodes, {"x": X}, ["pair"]), "other.onnx")
    output = command("compare model.onnx other.onnx --input x.npy --seconds 0")
    assert re.search(r"y +only in model.onnx", output) and re.search(r"pair/1 +only in other.onnx", output)
    assert "no tensor's name in common" in output


def test_compare_refuses_models_with_other_inputs(command):
    onnx.save(model_of([node("Neg", ["z"], ["y"])], {"z": X}, ["y"]), "other.onnx")
    assert "other.onnx does not take the same inputs" in command("compare model.onnx other.onnx", status=1)
    assert "missing.onnx: No such file" in command("compare model.onnx missing.onnx", status=1)
    assert "--tolerance" in command("compare model.onnx --tolerance nan", status=1)


@pytest.mark.parametrize(
    ("first", "second", "share"),
    [
        (f32([1, NAN, -INFINITY]), f32([1, NAN, -INFINITY]), 0),
        (f32([1, 4, INFINITY, NAN]), f32([2, 4, INFINITY, NAN]), 0.25),
        (f32([1, 2]), f32([1, NAN]), INFINITY),
        (f32([INFINITY]), f32([-INFINITY]), INFINITY),
        (f32(0), f32(3), 1),
        (f32([]), f32([]), 0),
        (f32([1]), f32([[1]]), INFINITY),
        (f32([1]), np.array([1]), INFINITY),
        (np.float16([60000]), f32([-60000]), 2),
        (np.array([2**62]), np.array([2**62 + 1]), INFINITY),
        (np.array(["a"], object), np.array(["b"], object), INFINITY),
    ],
)
def test_difference(first, second, share):
    assert difference(np.asarray(first), np.asarray(second)).share == share
