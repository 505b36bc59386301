"""Sessions on ONNX Runtime for aarch64, in a C program under QEMU. It never imports ort_lite."""

import atexit
import functools
import shutil
import subprocess
import tempfile
import weakref
import zipfile
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from support import ROOT, outside_file

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
OPEN, RUN, CLOSE = range(3)
# A Raspberry Pi 4's, which has nothing beyond ARMv8.0. The runtime crashes if it reads this machine's description.
PROCESSOR = "cortex-a72"
CPU_INFO = """processor\t: {}
Features\t: fp asimd evtstrm crc32 cpuid
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd08
CPU revision\t: 3

"""


def requirements():
    """The runtime's wheel and the folder of its headers. Skips the test if anything is missing."""
    wheel = outside_file("ORT_LITE_ARM_WHEEL", "ONNX Runtime's wheel for aarch64; `make test-arm` sets it")
    prefix = outside_file("ORT_LITE_RUNTIME_PREFIX", "an installation of ONNX Runtime with its headers")
    return wheel, next(prefix.rglob("onnxruntime_c_api.h")).parent


def build_root(root):
    """Fills the folder that QEMU shows the program in place of /."""
    wheel, headers = requirements()
    libc = subprocess.check_output([COMPILER, "-print-file-name=libc.so.6"], text=True).strip()
    (root / "lib").mkdir()
    for library in Path(libc).resolve().parent.glob("*.so.*"):
        (root / "lib" / library.name).symlink_to(library)
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if "/libonnxruntime.so" in name)
        (runtime := root / "lib/libonnxruntime.so.1").write_bytes(archive.read(name))
    (root / "proc").mkdir()
    (root / "proc/cpuinfo").write_text("".join(map(CPU_INFO.format, range(4))))
    flags = ["-O1", "-Wall", "-Werror", "-isystem", headers, "-Wl,--allow-shlib-undefined"]
    subprocess.run([COMPILER, *flags, ROOT / "tests/helpers/arm_host.c", runtime, "-o", root / "host"], check=True)


class Host:
    """The other end of arm_host.c."""

    def __init__(self):
        root = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, root)
        build_root(root)
        command = [EMULATOR, "-cpu", PROCESSOR, "-L", root, root / "host"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root)
        atexit.register(self.process.communicate)
        self.unused_sessions = []

    def ask(self, *items):
        while self.unused_sessions:
            self.send(CLOSE, self.unused_sessions.pop())
        self.send(*items)
        if message := self.read_block():
            raise RuntimeError(message.decode())

    def send(self, *items):
        for item in items:
            is_block = isinstance(item, bytes)
            self.process.stdin.write(np.int64(len(item) if is_block else item).tobytes())
            if is_block:
                self.process.stdin.write(item)
        self.process.stdin.flush()

    def read_word(self):
        if len(word := self.process.stdout.read(8)) < 8:
            host.cache_clear()
            pytest.fail(f"the emulated process ended with status {self.process.wait()}")
        return int.from_bytes(word, "little")

    def read_block(self):
        return self.process.stdout.read(self.read_word())

    def read_tensor(self):
        dtype = helper.tensor_dtype_to_np_dtype(self.read_word())
        shape = np.frombuffer(self.read_block(), np.int64)
        return np.frombuffer(self.read_block(), dtype).reshape(shape).copy()


host = functools.cache(Host)


class EmulatedSession:
    def __init__(self, model, library, threads=1):
        self.host, self.outputs = host(), [output.name for output in model.graph.output]
        self.host.ask(OPEN, threads, bytes(Path(library).resolve()), model.SerializeToString())
        self.handle = self.host.read_word()
        weakref.finalize(self, self.host.unused_sessions.append, self.handle)

    def run(self, outputs, feeds):
        outputs = outputs or self.outputs
        request = [RUN, self.handle, len(feeds), len(outputs), *(name.encode() for name in (*feeds, *outputs))]
        for x in map(np.asarray, feeds.values()):
            request += [helper.np_dtype_to_tensor_dtype(x.dtype), np.array(x.shape, np.int64).tobytes(), x.tobytes()]
        self.host.ask(*request)
        return [self.host.read_tensor() for _ in outputs]
