"""Outputs on links, devices and private files, and what a signal or a full disk leaves."""

import contextlib
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node

from ort_lite import graphs
from ort_lite._base.files import replacing
from ort_lite._cli import main
from support import DOMAIN, assert_same, model_of, node_model, normal, python, stock

W = normal(300, 300)  # large enough to stay in external data


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model := model_of([node("Neg", ["w"], ["y"])], {}, ["y"], {"w": W}), "model.onnx")
    onnx.save(model, "large.onnx", save_as_external_data=True, location="weights")
    os.mkdir("elsewhere")


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def result_of(model):
    return stock(model).run(None, {})[0]


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_written_through(exists):
    if exists:
        Path("elsewhere/real").write_text("earlier")
    os.symlink("elsewhere/real", "link.onnx")
    graphs.lower("model.onnx").save("link.onnx")
    assert os.readlink("link.onnx") == "elsewhere/real" and os.listdir("elsewhere") == ["real"]
    assert_same(result_of("elsewhere/real"), -W)


def test_external_data_is_found_through_both_names_of_a_link_or_is_refused():
    os.symlink("real.onnx", "near.onnx")
    graphs.lower("large.onnx").save("near.onnx")
    for name in ("near.onnx", "real.onnx"):
        assert_same(result_of(name), -W)
    os.symlink("elsewhere/far.onnx", "far.onnx")
    with pytest.raises(ValueError, match=r"far\.onnx is a link into another folder.*name /.*elsewhere/far\.onnx"):
        graphs.lower("large.onnx").save("far.onnx")
    assert os.listdir("elsewhere") == [] and not os.path.exists("far.onnx.data")


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755], ids=oct)
def test_a_file_keeps_its_mode_and_owner_and_its_external_data_gets_them(mode):
    Path("out.onnx").touch()
    os.chmod("out.onnx", mode)
    owner = (12345, 12345) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown("out.onnx", *owner)
    graphs.lower("large.onnx").save("out.onnx")
    for name in ("out.onnx", "out.onnx.data"):
        assert (mode_of(name), os.stat(name).st_uid, os.stat(name).st_gid) == (mode, *owner)


def save_other_weights(path):
    model = model_of([node("Neg", ["w"], ["y"])], {}, ["y"], {"w": 2 * W})
    onnx.save(model, "elsewhere/other.onnx", save_as_external_data=True, location="other")
    graphs.lower("elsewhere/other.onnx").save(path)


@pytest.mark.parametrize("locked", ["out.onnx", "out.onnx.data"])
def test_a_read_only_file_is_not_replaced(locked):
    graphs.lower("large.onnx").save("out.onnx")
    os.chmod(locked, 0o444)
    with pytest.raises(PermissionError, match=f"{locked} is read-only"):
        save_other_weights("out.onnx")
    assert_same(result_of("out.onnx"), -W)


@pytest.mark.parametrize("keep", [os.rename, shutil.copy])
def test_a_data_file_that_another_model_reads_is_not_replaced(keep):
    graphs.lower("large.onnx").save("out.onnx")
    keep("out.onnx", "kept")
    with pytest.raises(FileExistsError, match=r"out\.onnx\.data holds the weights of kept"):
        save_other_weights("out.onnx")
    graphs.lower("large.onnx").save("out.onnx")  # the same bytes harm nobody
    assert_same(result_of("kept"), -W)


def test_a_data_file_is_replaced_only_with_the_model_that_reads_it():
    graphs.lower("large.onnx").save("out.onnx")
    os.rename("out.onnx", "elsewhere/moved.onnx")
    with pytest.raises(FileExistsError, match="may hold the weights of another model"):
        save_other_weights("out.onnx")
    os.rename("elsewhere/moved.onnx", "out.onnx")
    save_other_weights("out.onnx")
    assert_same(result_of("out.onnx"), -2 * W)


@pytest.mark.parametrize("command", ["run", "lower"])
def test_an_output_is_not_the_weights_of_an_unrelated_model(command, capsys):
    assert main([command, "model.onnx", "-o", "weights"]) == 1
    assert "holds the weights of large.onnx" in capsys.readouterr().err
    assert_same(result_of("large.onnx"), -W)


@pytest.mark.parametrize("is_sequence", [False, True])
def test_an_output_is_not_the_external_data_of_an_input(is_sequence, capsys):
    declared, operator = ("seq(float[2])", "ConcatFromSequence<axis=0>") if is_sequence else ("float[2]", "Identity")
    text = f'<ir_version: 9, opset_import: ["": 18]> g ({declared} x) => (float[2] y) {{ y = {operator}(x) }}'
    onnx.save(onnx.parser.parse_model(text), "copy.onnx")
    tensor = onnx.numpy_helper.from_array(W[0, :2], "x")
    Path("elsewhere/x.bin").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, "x.bin")
    tensor.ClearField("raw_data")
    held = onnx.SequenceProto(elem_type=onnx.SequenceProto.TENSOR, tensor_values=[tensor]) if is_sequence else tensor
    Path("elsewhere/x.pb").write_bytes(held.SerializeToString())
    command = ["run", "copy.onnx", "--input", "x=elsewhere/x.pb", "-o"]
    assert main([*command, "elsewhere/x.bin"]) == 1 and "an input's external data" in capsys.readouterr().err
    assert main([*command, "out.npz"]) == 0
    assert_same(np.load("out.npz")["y"], W[0, :2])


@contextlib.contextmanager
def other_end(shell_line):
    """A pipe blocks until its other end is open."""
    with subprocess.Popen(f"exec {shell_line}", shell=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_pipe_is_written_and_read():
    os.mkfifo("pipe")
    onnx.save(model_of([node("Neg", ["y"], ["z"])], {"y": W}, ["z"]), "second.onnx")
    with other_end("cat pipe > received.npz") as reader:
        assert main(["run", "model.onnx", "-o", "pipe"]) == 0 and reader.wait(60) == 0
    with other_end("cat received.npz > pipe"):
        assert main(["run", "second.onnx", "--input", "pipe", "-o", "out.npz"]) == 0
    assert_same(np.load("received.npz")["y"], -W)
    assert_same(np.load("out.npz")["z"], W)
    with other_end("cat pipe > received.onnx"), pytest.raises(ValueError, match="external data cannot lie beside it"):
        graphs.lower("large.onnx").save("pipe")
    assert Path("pipe").is_fifo()


def test_a_device_is_written():
    terminal, device = os.openpty()
    with replacing(os.ttyname(device)) as partial:
        partial.write_text("text")
    assert os.read(terminal, 10) == b"text"
    os.close(terminal)
    os.close(device)


def test_standard_output_gets_the_file_and_not_the_report():
    os.symlink("/dev/fd/1", "out")
    command = [sys.executable, "-P", "-m", "ort_lite", "lower", "model.onnx", "-o", "out"]
    result = subprocess.run(command, capture_output=True, check=True)
    assert b"Wrote" in result.stderr
    assert_same(result_of(onnx.load_from_string(result.stdout)), -W)


def test_an_open_file_is_written_for_whoever_holds_it():
    with tempfile.TemporaryFile(dir="elsewhere") as file:
        assert main(["run", "model.onnx", "-o", f"/dev/fd/{file.fileno()}"]) == 0
        assert_same(np.load(file)["y"], -W)
    assert os.listdir("elsewhere") == []


def test_a_read_only_folder_and_a_full_disk_are_reported_with_the_users_path():
    os.mkdir("locked", 0o555)
    Path("out.npz").write_text("earlier")
    os.chmod(".", 0o755)
    script = """
        import os, resource
        from ort_lite._cli import main, run

        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, unlimited[1]))
        assert main(["run", "model.onnx", "-o", "out.npz"]) == 1
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)

        from ort_lite._base.files import replacing
        if os.geteuid() == 0:  # root may write anywhere
            os.setuid(12345)
        try:
            replacing("locked/out.npz").__enter__()
        except PermissionError as error:
            print(error)
    """
    result = python(script)
    assert result.stderr == "ort-lite: error: out.npz: File too large\n"
    assert result.stdout == "locked/out.npz cannot be written: the folder locked is read-only\n"
    assert Path("out.npz").read_text() == "earlier" and not list(Path().glob(".partial*"))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("number", "status"),
    [
        pytest.param(signal.SIGTERM, -15, id="TERM"),
        pytest.param(signal.SIGHUP, -1, id="HUP", marks=pytest.mark.sweep),
        pytest.param(signal.SIGINT, 130, id="INT", marks=pytest.mark.sweep),
    ],
)
def test_a_signal_during_export_leaves_nothing(tmp_path, number, status):
    onnx.save(node_model(f"{DOMAIN}::LogSoftmax", [W])[0], "custom.onnx")
    answer_the_probe = '[ "$1" = -E ] && exec cc "$@"'
    Path("stopping-cc").write_text(f"#!/bin/sh\n{answer_the_probe}\ntouch $TMPDIR/part.o\nkill -{int(number)} $PPID\n")
    os.chmod("stopping-cc", 0o755)
    Path("libops.so").write_text("earlier")
    before = set(tmp_path.rglob("*"))
    arguments = ["export", "custom.onnx", "--cpu", "native", "-o", "libops.so"]
    result = command_with_default_signals(["-m", "ort_lite", *arguments], CC="./stopping-cc", TMPDIR="elsewhere")
    assert (result.returncode, result.stderr) == (status, "")
    runtimes_own = {tmp_path / "elsewhere/.ses"}
    assert set(tmp_path.rglob("*")) - runtimes_own == before and Path("libops.so").read_text() == "earlier"


@pytest.mark.parametrize("start", [["-m", "ort_lite"], ["./ort-lite"]], ids=["module", "script"])
def test_ctrl_c_at_start_up_is_quiet(start):
    result = command_with_default_signals([*start, "demo"], PYTHONPATH=interrupting_path())
    assert (result.returncode, result.stderr) == (130, "")


def test_ctrl_c_runs_a_users_finally_and_exit_handlers():
    Path("stopping.py").write_text(
        "import atexit, signal, numpy as np, ort_lite\n"
        "atexit.register(print, 'at exit')\n"
        "@ort_lite.onnx_op('test::Stop')\n"
        "def stop(x: np.typing.NDArray[np.float32]) -> np.typing.NDArray[np.float32]:\n"
        "    try: signal.raise_signal(signal.SIGINT)\n"
        "    finally: print('finally')\n"
    )
    onnx.save(node_model("test::Stop", [W], shapes="static")[0], "custom.onnx")
    result = command_with_default_signals(["-m", "ort_lite", "bench", "custom.onnx", "--ops", "stopping.py"])
    assert (result.returncode, result.stderr) == (130, "") and result.stdout.endswith("finally\nat exit\n")


@pytest.mark.sweep
def test_ctrl_c_runs_a_users_finally_in_a_process_that_bench_started():
    Path("stopping.py").write_text(
        "import os, signal, sys, time, numpy as np, ort_lite\n"
        "@ort_lite.onnx_op('test::Stop')\n"
        "def stop(x: np.typing.NDArray[np.float32]) -> np.typing.NDArray[np.float32]:\n"
        "    if sys.argv[0].endswith('fresh_process.py'):\n"
        "        try: os.kill(os.getppid(), signal.SIGINT), time.sleep(30)\n"
        "        finally: open('finished', 'w').close()\n"
        "    return x\n"
    )
    onnx.save(node_model("test::Stop", [W], shapes="static")[0], "custom.onnx")
    result = command_with_default_signals(["-m", "ort_lite", "bench", "custom.onnx", "--ops", "stopping.py"])
    assert (result.returncode, result.stderr) == (130, "") and Path("finished").exists()


def test_a_program_that_imports_the_package_keeps_its_keyboard_interrupt():
    result = command_with_default_signals(["-c", "import ort_lite"], PYTHONPATH=interrupting_path())
    assert result.stderr.endswith("KeyboardInterrupt\n")


def interrupting_path():
    """A search path on which importing numpy is the moment of Ctrl-C."""
    Path("ort-lite").write_text("from ort_lite._cli import main\nraise SystemExit(main())")
    Path("elsewhere/numpy.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    return os.pathsep.join(filter(None, [os.path.abspath("elsewhere"), os.environ.get("PYTHONPATH")]))


def command_with_default_signals(arguments, **environment):
    """A test run in the background, or under nohup, ignores some signals, and so would its children."""
    command = ["env", "--default-signal", sys.executable, "-P", *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
