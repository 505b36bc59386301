import json
import os
import pickle
import re
import sys
import warnings
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.helper import make_node as node

from ort_lite._cli import main
from support import DOMAIN, assert_same, declared, f32, model_of, normal, python, stock

X, TWO = normal(40, 50), f32(2)
OVERRUN = """
import numpy as np
from numpy.typing import NDArray
from ort_lite import onnx_op

def negated(x: NDArray[np.float32]) -> NDArray[np.float32]:
    return -x

onnx_op("cli::Plain")(negated)

@onnx_op("cli::Overrun")(negated).kernel
def resize(x, out):
    y = out.allocate(x.shape)
    y[0] = x[x.size]
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in a folder with model.onnx, and gives the status, the output and the errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    nodes = [node("PowFusion", ["x", "a=b"], ["file"], domain=DOMAIN)]
    onnx.save(model_of(nodes, {"x": (np.float32, ["n", 50]), "a=b": TWO}, ["file"]), "model.onnx")
    np.savez("in.npz", **{"x": X, "a=b": TWO})
    np.save("two.npy", TWO)

    def run(line):
        with warnings.catch_warnings(action="always"):
            return main(line.split()), *capsys.readouterr()

    yield run
    for name, module in list(sys.modules.items()):  # those that --ops imported
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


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
        ("run model.onnx --input x=absent.npy", "absent.npy: No such file"),
        ("run model.onnx --input x=table.csv", "table.csv is not a .npy, .npz or .pb file; load it in Python"),
        ("run model.onnx --input x=wide.csv", "wide.csv is not a .npy, .npz or .pb file"),
        ("run model.onnx --input tensor.pt", "tensor.pt is a zip archive but no .npz file"),
        ("run model.onnx --input list.pkl", "list.pkl is not a .npy, .npz or .pb file"),
        ("run model.onnx --input pointer.npz", "pointer.npz is a Git LFS pointer"),
        ("run model.onnx --input x=pointer.pb", "pointer.pb is a Git LFS pointer"),
        ("run model.onnx --input x=empty.npy", "empty.npy is empty"),
        ("run model.onnx --input x=empty.pb", "empty.pb is empty"),
        ("run model.onnx --input x=cut.pb", "cut.pb is no ONNX tensor(float), or is damaged"),
        ("run model.onnx --input input_2.pb", "there is no input number 2 for input_2.pb"),
        ("run model.onnx --input model.onnx", "model.onnx is not a .npy, .npz or .pb file"),
        ("run model.onnx --input unnamed.npz", "unnamed.npz holds arrays with no names"),
        ("run model.onnx --input x=in.npz", "pass it as --input in.npz"),
        ("inspect model.onnx --ops syntax.py", "SyntaxError: '(' was never closed (HERE/syntax.py:2)\n"),
        ("inspect model.onnx --ops syntax", "SyntaxError: '(' was never closed (HERE/syntax.py:2)\n"),
        ("inspect model.onnx --ops imports.py", "No module named 'absent' (HERE/imports.py:1 in <module>)\n"),
        ("inspect model.onnx --ops absent", "--ops absent: ModuleNotFoundError: No module named 'absent'\n"),
        ("inspect model.onnx --ops exits.py", "exits when imported"),
        ("inspect model.onnx --ops ./", "./ is a folder"),
        ("optimize model.onnx -o out.ort", "out.ort"),
        ("lower model.onnx -o new/", "new/ is a folder"),
        ("run model.onnx --input in.npz --threads 0", "threads is 0"),
        ("run model.onnx --input in.npz --ops absent.py", "absent.py does not exist"),
        ("run model.onnx --input in.npz --ops broken.py", "ZeroDivisionError: division by zero"),
        ("run in.npz", "in.npz is not an ONNX model"),
        ("bench model.onnx --dim m=3", "the size 'm', which no input of the model has; they have 'n'"),
        ("optimize model.onnx -o absent/out.onnx", "the folder absent does not exist"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(command, tmp_path, line, message):
    np.save("pickled.npy", np.array([{}]))
    np.save("huge.npy", 1e300)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "in.npz").read_bytes()[:500])
    np.savez("unnamed.npz", X, TWO)
    onnx.save_tensor(numpy_helper.from_array(X), "input_2.pb")
    with zipfile.ZipFile("tensor.pt", "w") as archive:  # torch.save's layout
        archive.writestr("tensor/data.pkl", pickle.dumps(None))
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 8128\n"
    files = {
        "broken.py": b"1 / 0",
        "syntax.py": b"\nprint(",
        "imports.py": b"import absent",
        "exits.py": b"raise SystemExit(0)",
        "table.csv": b"1,2\r\n3,4\r\n",
        "wide.csv": "1,2".encode("utf-16"),
        "list.pkl": pickle.dumps([1.0]),
        "pointer.npz": pointer,
        "pointer.pb": pointer,
        "empty.npy": b"",
        "empty.pb": b"",
        "cut.pb": Path("input_2.pb").read_bytes()[:500],
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    before = contents(tmp_path)
    status, _, errors = command(line + " -o out.npz" * line.startswith("run"))
    assert (status, errors.count("\n")) == (1, 1) and message.replace("HERE", str(tmp_path)) in errors
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("line", "role"),
    [
        ("run model.onnx --input in.npz -o model.onnx", "the model"),
        ("run model.onnx --input in.npz -o ./soft", "the model"),
        ("run soft --input in.npz -o model.onnx", "the model"),
        ("run model.onnx --input in.npz -o hard", "the model"),
        ("export model.onnx -o model.onnx", "the model"),
        ("run model.onnx --input in.npz -o in.npz", "an input"),
        ("run model.onnx --input a=b=two.npy -o two.npy", "an input"),
        ("run inner/large.onnx -o inner/weights", "external data"),
        ("run inner/large.json -o inner/weights", "external data"),
        ("export inner/large.onnx -o inner/weights", "external data"),
        ("lower inner/large.onnx -o inner/weights", "external data"),
        ("run model.onnx --input in.npz --ops mine.py -o mine.py", "module"),
        ("optimize model.onnx --ops mine.py -o mine.py", "module"),
        ("lower model.onnx --ops mine -o mine.py", "module"),
        ("export --ops mine.py -o helper.py", "module"),
    ],
)
def test_an_output_never_overwrites_what_it_is_made_from(command, tmp_path, line, role):
    os.symlink("model.onnx", "soft")
    os.link("model.onnx", "hard")
    os.mkdir("inner")
    large = model_of([node("Neg", ["w"], ["y"])], {}, ["y"], {"w": X})
    onnx.save(large, "inner/large.onnx", save_as_external_data=True, location="weights")
    onnx.save(large, "inner/large.json")
    Path("mine.py").write_text("import helper")
    Path("helper.py").write_text("SCALE = 2")
    before = contents(tmp_path)
    status, _, errors = command(line)
    assert status == 1 and re.search(f"would overwrite .*{role}", errors)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("suffix", ["onnxtxt", "json", "textproto"])
def test_a_model_in_a_text_form(command, suffix):
    onnx.save(onnx.load("model.onnx"), f"model.{suffix}")
    Path(f"model.{suffix}").write_bytes(Path(f"model.{suffix}").read_bytes().replace(b"\n", b"\r\n"))
    assert command(f"run model.{suffix} --input in.npz -o out.npz") == (0, "", "")
    assert_same(np.load("out.npz")["file"], X * X)
    assert command(f"lower model.{suffix} -o plain.onnx")[0] == 0
    assert_same(stock("plain.onnx").run(None, {"x": X, "a=b": TWO})[0], X * X)


def test_a_rewrite_may_replace_its_own_model(command):
    assert command("lower model.onnx -o model.onnx")[0] == 0
    assert_same(stock("model.onnx").run(None, {"x": X, "a=b": TWO})[0], X * X)


@pytest.mark.parametrize("argument", ["positional.npz", "x=positional.npz", "x=other.npz", "x.npy", "x.pb"])
def test_a_lone_array_serves_a_model_with_one_input(command, argument):
    onnx.save(model_of([node("Neg", ["x"], ["y"])], {"x": X}, ["y"]), "neg.onnx")
    np.savez("positional.npz", X)
    np.savez_compressed("other.npz", other=X)
    np.save("x.npy", X)
    onnx.save_tensor(numpy_helper.from_array(X), "x.pb")
    assert command(f"run neg.onnx --input {argument} -o out.npz") == (0, "", "")
    assert_same(np.load("out.npz")["y"], -X)


@pytest.mark.parametrize(
    ("names", "expected", "notices"), [(["", ""], 5, 0), (["a", "b"], 5, 0), (["b", "a"], -5, 0), (["p", "q"], 5, 2)]
)
def test_onnx_test_data_goes_by_name_or_else_by_number(command, names, expected, notices):
    onnx.save(model_of([node("Sub", ["a", "b"], ["y"])], {"a": TWO, "b": TWO}, ["y"]), "sub.onnx")
    for number, value in enumerate([7, 2]):
        onnx.save_tensor(numpy_helper.from_array(f32(value), names[number]), f"input_{number}.pb")
    _, _, errors = command("run sub.onnx --input input_1.pb --input input_0.pb -o out.npz")
    assert np.load("out.npz")["y"] == expected and errors.count("is taken for input") == notices


def test_onnx_test_data_with_a_sequence_an_optional_and_strings(command):
    nodes = [
        node("ConcatFromSequence", ["parts"], ["joined"], axis=0),
        node("OptionalGetElement", ["maybe"], ["element"]),
        node("Identity", ["words"], ["same"]),
    ]
    model = model_of(nodes, {"words": (object, [1])}, ["joined", "element", "same"])
    tensor, helper = declared("", np.float32, [None]).type, onnx.helper
    model.graph.input.append(helper.make_value_info("parts", helper.make_sequence_type_proto(tensor)))
    model.graph.input.append(helper.make_value_info("maybe", helper.make_optional_type_proto(tensor)))
    onnx.save(model, "kinds.onnx")
    protos = [
        numpy_helper.from_array(np.array(["né"], object)),
        numpy_helper.from_list([f32([1]), f32([2, 3])], "parts"),
        numpy_helper.from_optional(f32([4]), "maybe"),
    ]
    for number, proto in enumerate(protos):
        Path(f"input_{number}.pb").write_bytes(proto.SerializeToString())
    assert command("run kinds.onnx --input input_0.pb --input input_1.pb --input input_2.pb -o out.npz") == (0, "", "")
    found = {name: array.tolist() for name, array in np.load("out.npz").items()}
    assert found == {"joined": [1, 2, 3], "element": [4], "same": ["né"]}


def test_an_input_of_a_type_that_numpy_lacks_is_refused_by_name(command):
    x = TWO.astype(ml_dtypes.bfloat16)
    onnx.save(model_of([node("Cast", ["x"], ["y"], to=onnx.TensorProto.FLOAT)], {"x": x}, ["y"]), "cast.onnx")
    onnx.save_tensor(numpy_helper.from_array(x), "input_0.pb")
    assert "input 'x' is a tensor(bfloat16), which" in command("run cast.onnx --input input_0.pb")[2]


def test_an_output_named_as_another_format_gets_a_notice(command):
    assert "out.npy is an .npz file" in command("run model.onnx --input in.npz -o out.npy")[2]
    assert_same(np.load("out.npy")["file"], X * X)


def test_kernels_chooses_the_path(command, no_starts):
    assert re.search(r"PowFusion +numpy", command("bench model.onnx --kernels numpy --seconds 0")[1])
    assert re.search(r"PowFusion +compiled", command("bench model.onnx --kernels compiled --seconds 0")[1])
    Path("mine.py").write_text(OVERRUN)
    for name in ("Overrun", "Plain"):
        onnx.save(model_of([node(name, ["x"], ["y"], domain="cli")], {"x": TWO}, ["y"]), f"{name}.onnx")
    assert "[-2.]" in command("run Overrun.onnx --input two.npy --ops mine.py --kernels numpy")[1]
    assert "IndexError" in command("run Overrun.onnx --input two.npy --kernels checked")[2]
    assert "[-2.]" in command("run Plain.onnx --input two.npy --kernels auto")[1]
    assert "no compiled kernel serves" in command("run Plain.onnx --input two.npy --kernels compiled")[2]


def test_bench_counts_the_time_inside_a_subgraph_once(command, no_starts):
    def branch(inner):
        return onnx.helper.make_graph([inner], "branch", [], [declared(inner.output[0], np.float32)])

    def choice(inner, output):
        other = branch(node("Neg", ["x"], [f"{output}_negated"]))
        return node("If", ["flag"], [output], then_branch=branch(inner), else_branch=other)

    nested = choice(choice(node("MatMul", ["x", "x"], ["product"]), "inner"), "y")
    onnx.save(model_of([nested], {"flag": (bool, []), "x": (np.float32, [700, 700])}, ["y"]), "if.onnx")
    output = command("bench if.onnx --seconds 0 --threads 1")[1]
    assert float(re.search(r"MatMul .* ([\d.]+)%", output)[1]) > 50  # a third, if each If counted it too


def test_bench_says_which_sizes_it_chose(command, no_starts):
    shapes = {"a": (np.float32, ["n", "m"]), "b": (np.float32, ["n", None])}
    onnx.save(model_of([node("Concat", ["a", "b"], ["y"], axis=1)], shapes, ["y"]), "open.onnx")
    errors = command("bench open.onnx --seconds 0")[2]
    assert "uses n=1, m=1; set them with --dim" in errors and "unnamed sizes open in 'b', so this uses 1" in errors
    np.save("b.npy", X)
    _, output, errors = command("bench open.onnx --input b=b.npy --dim m=3 --seconds 0")
    assert re.search(r"a +float32 +\[40, 3\] +generated", output) and errors == ""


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


def test_repair_and_what_inspect_says_before_and_after(command):
    nodes = [node("Mul", ["x", "x"], ["a"], broadcast=1), node("Cast", ["a"], ["y"], to=onnx.TensorProto.FLOAT)]
    onnx.save(model_of(nodes, {"x": TWO}, [declared("y", np.float16)], opset=6), "old.onnx")
    before = command("inspect old.onnx")[1]
    assert "Mul(float32, float32)" in before and "declaration" in before and "Every node can run" not in before
    assert "with 3 changes" in command("repair old.onnx -o old.onnx")[1]
    assert "Every node can run" in command("inspect old.onnx")[1]
    assert_same(stock("old.onnx").run(None, {"x": TWO})[0], f32(4))


def test_lower_optimize_inspect_and_bench(command, no_starts):
    assert "Note: PowFusion" in command("lower model.onnx -o plain.onnx")[1]
    assert "ai.ortlite::PowFusion" in command("optimize plain.onnx -o fast.onnx")[1]
    assert json.loads(command("inspect fast.onnx --json")[1])["custom_nodes"][0]["path"] == "compiled"
    assert_same(stock("fast.onnx").run(None, {"x": X, "a=b": TWO})[0], X * X)
    _, output, _ = command("bench fast.onnx --dim n=7 --seconds 0.01")
    assert all(part in output for part in ("[7, 50]", "Median", "PowFusion", "compiled", "100.0%"))


@pytest.mark.sweep
def test_demo(command):
    status, output, _ = command("demo --threads 2")
    assert (status, output.count("compiled")) == (0, 5) and output.count("standard operators") == 3
    for name in ("transformer block", "convolutional network"):
        assert re.search(
            rf"{name}, with \d+ nodes fused into [1-9]\d* regions.*\n +fused +[\d.]+ .s", output, re.DOTALL
        )


def test_inspect_points_out_subnormal_weights(command):
    onnx.save(model_of([node("Mul", ["x", "w"], ["y"])], {"x": TWO}, ["y"], {"w": f32([1e-40, 1, 1e-39])}), "m.onnx")
    assert "2 weights are subnormal, in w." in command("inspect m.onnx")[1]
