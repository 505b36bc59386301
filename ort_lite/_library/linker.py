"""Compiles a library's kernels, and has the C compiler link them with the bridge's core."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ort_lite._base import cache
from ort_lite._base.errors import message_of, place_of
from ort_lite._base.signals import scratch_folder
from ort_lite._compiler.machine import loader
from ort_lite._compiler.machine.fingerprint import fingerprint
from ort_lite._compiler.vectors.target import Target, native_target
from ort_lite._host.bridge import encoding
from ort_lite._library.kernel_choice import ExportedKernel

_BRIDGE = Path(__file__).parents[1] / "bridge"
_LEVEL_COUNT = 3
_FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-fvisibility=hidden", "-pthread")
_DEBIAN_NAMES = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass(frozen=True)
class CCompiler:
    command: tuple[str, ...]
    macros: str  # they tell its version, its target and its C library

    def run(self, folder: Path, *arguments: str | Path) -> None:
        _output_of([*self.command, *arguments], folder)


def _output_of(command: list[str | Path], folder: Path) -> str:
    environment = {**os.environ, "TMPDIR": str(folder)}  # so that a stopped compiler leaves nothing elsewhere
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise RuntimeError(f"the C compiler failed: {result.stderr.strip()[-600:]}")
    return result.stdout


def find_compiler(architecture: str) -> CCompiler:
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
    command = (os.path.abspath(program), *arguments)  # it runs in another folder
    with scratch_folder() as folder:
        (folder / "probe.c").write_text("#include <pthread.h>\n")
        try:
            macros = _output_of([*command, "-E", "-dM", "probe.c"], folder)
        except RuntimeError as error:
            raise RuntimeError(f"{error}; {remedy}") from None
    if f"#define __{architecture}__ " not in macros:
        raise RuntimeError(f"{name!r} does not compile for {architecture}; unset CC to use {default}, or {remedy}")
    return CCompiler(command, macros)


def compile_kernels(
    kernels: Sequence[ExportedKernel],
    targets: list[Target],
    folder: Path,
    progress: Callable[[Sequence[Any]], Iterable[Any]],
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


def tables(kernels: Sequence[ExportedKernel], symbols: list[list[str]]) -> str:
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


def link(compiler: CCompiler, folder: Path) -> Path:
    _compile_core(compiler, folder)
    (folder / "exports").write_text("{ global: RegisterCustomOps; local: *; };\n")
    linking = "-Wl,--version-script=exports,-z,defs,-z,nodelete,-z,noexecstack,--as-needed"
    objects = sorted(folder.glob("*.o"))
    compiler.run(folder, *_FLAGS, "-shared", "-s", "-I", _BRIDGE, "tables.c", *objects, linking, "-lm", "-o", "ops.so")
    return folder / "ops.so"


def _compile_core(compiler: CCompiler, folder: Path) -> None:
    """Its objects are cached, since compiling them would be most of an export whose kernels are."""
    files = [path for path in sorted(_BRIDGE.glob("*.[ch]")) if not path.name.startswith("python")]
    digest = fingerprint(compiler, *(path.read_bytes() for path in files))
    for source in (path for path in files if path.suffix == ".c"):
        key, output = f"bridge_{digest}_{source.stem}", folder / f"{source.stem}.o"
        if code := cache.read(key):
            output.write_bytes(code)
        else:
            compiler.run(folder, *_FLAGS, "-c", source, "-o", output)
            cache.write(key, output.read_bytes())


def oldest_glibc(library: Path) -> str | None:
    """The newest version that its symbols name. None for another C library."""
    versions = re.findall(rb"\0GLIBC_(\d+)\.(\d+)", library.read_bytes())
    return "{}.{}".format(*max((int(major), int(minor)) for major, minor in versions)) if versions else None
