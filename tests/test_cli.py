import json
import warnings

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node

from ort_lite._cli import main
from support import DOMAIN, assert_same, f32, model_of, normal, python, stock

X, TWO = normal(40, 50), f32(2)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in a folder with model.onnx, and gives the status, the output and the errors."""
    monkeypatch.chdir(tmp_path)
    nodes = [node("PowFusion", ["x", "a=b"], ["file"], domain=DOMAIN)]
    onnx.save(model_of(nodes, {"x": (np.float32, ["n", 50]), "a=b": TWO}, ["file"]), "model.onnx")
    np.savez("in.npz", **{"x": X, "a=b": TWO})
    np.save("two.npy", TWO)

    def run(line):
        with warnings.catch_warnings(action="always"):
            return main(line.split()), *capsys.readouterr()

    return run


@pytest.mark.parametrize("x", [X, np.asfortranarray(X), X.astype(">f4"), X.astype(">f8", order="F")])
def test_run_gives_the_same_however_an_array_was_saved(command, x):
    np.save("x.npy", x)
    status, _, errors = command("run model.onnx --input x=x.npy --input a=b=two.npy -o out.npz --threads 2")
    assert status == 0 and ("float64" in errors and "cast" in errors) == (x.itemsize == 8)
    assert_same(np.load("out.npz")["file"], X * X)


def test_run_prints_a_summary(command):
    _, output, _ = command("run model.onnx --input in.npz")
    assert all(part in output for part in ("file", "float32", "[40, 50]", f"max {(X * X).max():.6g}"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "run model.onnx --input a=b=two.npy",
            "no --input gives 'x'; the model expects 'x' (tensor(float) [n, 50]), 'a=b'",
        ),
        ("run model.onnx --input y=two.npy", "there is no input 'y'; the model expects 'x'"),
        ("run model.onnx --input two.npy", "pass it as NAME=two.npy"),
        ("run model.onnx --input x=two.npy", "has the shape [], but must have [n, 50]"),
        ("run model.onnx --input in.npz --input a=b=two.npy", "given twice"),
        ("run model.onnx --input x=pickled.npy", "pickles are refused"),
        ("run model.onnx --input cut.npz", "cut.npz is damaged"),
        ("run model.onnx --input a=b=huge.npy", "cannot hold its values"),
        ("run model.onnx --input x=absent.npy", "absent.npy"),
        ("run model.onnx --input in.npz --threads 0", "threads is 0"),
        ("run model.onnx --input in.npz --ops absent.py", "absent.py does not exist"),
        ("run model.onnx --input in.npz --ops broken.py", "ZeroDivisionError: division by zero"),
        ("run in.npz", "in.npz is not an ONNX model"),
        ("bench model.onnx --dim m=3", "a name among (n)"),
        ("optimize model.onnx -o absent/out.onnx", "the folder absent does not exist"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(command, tmp_path, line, message):
    np.save("pickled.npy", np.array([{}]))
    np.save("huge.npy", 1e300)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "in.npz").read_bytes()[:500])
    (tmp_path / "broken.py").write_text("1 / 0")
    before = set(tmp_path.iterdir())
    status, _, errors = command(line + " -o out.npz" * line.startswith("run"))
    assert (status, errors.count("\n")) == (1, 1) and message in errors
    assert set(tmp_path.iterdir()) == before


def test_from_an_unknown_operator_to_a_run_in_a_real_process(command, tmp_path):
    onnx.save(model_of([node("Twice\x1b[31m", ["x"], ["y"], domain="vendor")], {"x": TWO}, ["y"]), "vendor.onnx")
    _, output, _ = command("inspect vendor.onnx --stubs ops.py")
    assert "unknown operator" in output and "\x1b" not in output
    stub = (tmp_path / "ops.py").read_text()
    failed = python("-m", "ort_lite", "run", "vendor.onnx", "--input", "two.npy", "--ops", "ops.py", check=False)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1) and "node 'y'" in failed.stderr
    (tmp_path / "ops.py").write_text(stub[: stub.index("raise ")] + "return x0 * 2\n")
    assert "may hold your work" in command("inspect vendor.onnx --stubs ops.py")[2]
    assert "[4.]" in python("-m", "ort_lite", "run", "vendor.onnx", "--input", "two.npy", "--ops", "ops").stdout


def test_lower_optimize_inspect_and_bench(command):
    assert "Note: PowFusion" in command("lower model.onnx -o plain.onnx")[1]
    assert "ai.ortlite::PowFusion" in command("optimize plain.onnx -o fast.onnx")[1]
    assert json.loads(command("inspect fast.onnx --json")[1])["custom_nodes"][0]["path"] == "compiled"
    assert_same(stock("fast.onnx").run(None, {"x": X, "a=b": TWO})[0], X * X)
    _, output, _ = command("bench fast.onnx --dim n=7 --seconds 0.01")
    assert all(part in output for part in ("[7, 50]", "Median", "PowFusion", "compiled", "100.0%"))


def test_demo(command):
    status, output, _ = command("demo --threads 2")
    assert (status, output.count("compiled")) == (0, 5) and "standard operators" in output
