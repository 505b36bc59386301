"""Compiles a library's kernels, and links them with the bridge's core."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ort_lite._base.errors import message_of, place_of
from ort_lite._compiler.machine import loader
from ort_lite._compiler.vectors.target import Target, native_target
from ort_lite._exporting.choosing import Kernel
from ort_lite._hosting.bridge import encoding

_BRIDGE = Path(__file__).parents[1] / "bridge"
_LEVEL_COUNT = 3
_DEBIAN_NAMES = {"x86_64": "amd64", "aarch64": "arm64"}


def find_compiler(architecture: str) -> list[str]:
    """It is tried now, since compiling the kernels can take minutes."""
    if architecture == native_target().architecture:
        default, remedy = "cc", "install gcc or clang, or set CC"
    else:
        default = f"{architecture}-linux-gnu-gcc"
        packages = f"gcc-{architecture.replace('_', '-')}-linux-gnu libc6-dev-{_DEBIAN_NAMES[architecture]}-cross"
        remedy = f"install a cross compiler (on Debian and Ubuntu: apt install {packages}), or set CC to one"
    name, *arguments = shlex.split(os.environ.get("CC", "")) or [default]
    if not (program := shutil.which(name)):
        raise RuntimeError(f"export needs a C compiler, and {name!r} is not found; {remedy}")
    compiler = [os.path.abspath(program), *arguments]  # it runs in another folder
    probe = [*compiler, "-E", "-dM", "-x", "c", "-"]  # lists the macros
    result = subprocess.run(probe, input="#include <pthread.h>\n", capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise RuntimeError(f"the C compiler failed, so {remedy}: {result.stderr.strip()[-600:]}")
    if f"#define __{architecture}__ " not in result.stdout:
        raise RuntimeError(f"{name!r} does not compile for {architecture}; unset CC to use {default}, or {remedy}")
    return compiler


def compile_kernels(
    kernels: Sequence[Kernel], targets: list[Target], folder: Path, progress: Callable[[Sequence[Any]], Iterable[Any]]
) -> list[list[str]]:
    """Writes an object file for each kernel and target, and gives their symbols."""
    symbols: list[list[str]] = [[] for _ in kernels]
    for (kernel, builds), target in progress(list(itertools.product(zip(kernels, symbols, strict=True), targets))):
        try:
            symbol, code = loader.object_code(kernel.job, target, loader.key_of(kernel.job, target))
        except TypeError as error:
            raise TypeError(f"{kernel.job.title}: {message_of(error)}{place_of(error)}") from error
        (folder / f"{symbol}.o").write_bytes(code)
        builds.append(symbol)
    return symbols


def _words(words: Iterable[int]) -> str:
    return "(const int64_t[]){" + ", ".join(f"(int64_t){word % 2**64:#x}u" for word in words) + "}"


def tables(kernels: Sequence[Kernel], symbols: list[list[str]]) -> str:
    """C source for exported.h. Names travel inside the descriptions as numbers, so none is ever source text."""
    operators = sorted(
        dict.fromkeys(kernel.operator for kernel in kernels), key=lambda operator: operator.schema.domain
    )
    descriptions = (encoding.describe(operator.schema, operator.schema.domain) for operator in operators)
    rows = []
    for kernel, own in zip(kernels, symbols, strict=True):
        builds = ", ".join((own * _LEVEL_COUNT)[:_LEVEL_COUNT])
        rows.append(f"{{{operators.index(kernel.operator)}, {_words([*kernel.pattern, 0])}, {{{builds}}}}},")
    return "\n".join(
        [
            '#include "exported.h"',
            *(f"int32_t {symbol}(const Frame*);" for builds in symbols for symbol in builds),
            "const int64_t* const exported_descriptions[] = {",
            *(_words(np.frombuffer(description, np.int64).tolist()) + "," for description in descriptions),
            "};",
            f"Operator* exported_operators[{len(operators)}];",
            f"void* exported_domains[{len(operators)}];",
            f"const size_t exported_operator_count = {len(operators)};",
            "const ExportedKernel exported_kernels[] = {",
            *rows,
            "};",
            f"const size_t exported_kernel_count = {len(rows)};\n",
        ]
    )


def link(compiler: list[str], folder: Path) -> Path:
    (folder / "exports").write_text("{ global: RegisterCustomOps; local: *; };\n")
    core = [path for path in sorted(_BRIDGE.glob("*.c")) if not path.name.startswith("python")]
    flags = ["-std=gnu11", "-O2", "-fPIC", "-fvisibility=hidden", "-shared", "-s", "-pthread", "-I", _BRIDGE]
    linking = "-Wl,--version-script=exports,-z,defs,-z,nodelete,-z,noexecstack,--as-needed"
    objects = sorted(folder.glob("*.o"))
    command = [str(word) for word in (*compiler, *flags, *core, "tables.c", *objects, linking, "-lm", "-o", "ops.so")]
    environment = {**os.environ, "TMPDIR": str(folder)}  # so that a stopped compiler leaves nothing elsewhere
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise RuntimeError(f"the C compiler failed: {result.stderr.strip()[-600:]}")
    return folder / "ops.so"


def oldest_glibc(library: Path) -> str | None:
    """The newest version that its symbols name. None for another C library."""
    versions = re.findall(rb"\0GLIBC_(\d+)\.(\d+)", library.read_bytes())
    return "{}.{}".format(*max((int(major), int(minor)) for major, minor in versions)) if versions else None
