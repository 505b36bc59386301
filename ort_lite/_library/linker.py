"""Compiles a library's kernels, and has the C compiler link them with the bridge's core."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ort_lite._base import cache
from ort_lite._base.errors import message_of, place_of
from ort_lite._base.schema import Schema
from ort_lite._base.signals import scratch_folder
from ort_lite._compiler.machine import loader
from ort_lite._compiler.machine.fingerprint import fingerprint
from ort_lite._compiler.machine.loader import ObjectCode
from ort_lite._compiler.vectors.target import Target, native_target
from ort_lite._host.bridge import encoding
from ort_lite._library.kernel_choice import ExportedKernel

_BRIDGE = Path(__file__).parents[1] / "bridge"
_LEVELS_BY_VECTOR_BYTES = {16: 0, 32: 1, 64: 2}  # as exported.h numbers those of x86-64
_LEVEL_COUNT = len(_LEVELS_BY_VECTOR_BYTES)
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


class LinkedKernel(NamedTuple):
    """``builds`` has its code for each level of processor, or one for all."""

    schema: Schema
    pattern: tuple[int, ...]
    builds: tuple[ObjectCode, ...]
    inner_model: bytes = b""


class Requirements(NamedTuple):
    """What a library needs of its host."""

    lowest_target: Target
    has_blocked_layout: bool = False  # of that target
    disabled_optimizers: tuple[str, ...] = ()


def compile_kernels(
    kernels: Sequence[ExportedKernel], targets: list[Target], progress: Callable[[Sequence[Any]], Iterable[Any]] = iter
) -> list[LinkedKernel]:
    builds: list[list[ObjectCode]] = [[] for _ in kernels]
    for (kernel, own), target in progress(list(itertools.product(zip(kernels, builds, strict=True), targets))):
        try:
            own.append(loader.object_code(kernel.job, target, loader.key_of(kernel.job, target)))
        except TypeError as error:
            raise TypeError(f"{kernel.job.title}: {message_of(error)}{place_of(error)}") from error
    pairs = zip(kernels, builds, strict=True)
    return [LinkedKernel(x.operator.schema, x.pattern, tuple(own), x.inner_model) for x, own in pairs]


def _words(words: Iterable[int]) -> str:
    return "(const int64_t[]){" + ", ".join(f"(int64_t){word % 2**64:#x}u" for word in words) + "}"


def _bytes(data: bytes) -> str:
    return "(const char[]){" + ", ".join(f"(char){byte}" for byte in data + b"\0") + "}" if data else "NULL"


def _tables(by_domain: Mapping[str, Sequence[LinkedKernel]], requirements: Requirements) -> str:
    """C source for exported.h. Names travel inside the descriptions as numbers, so none is ever source text."""
    kernels = [(domain, kernel) for domain, own in by_domain.items() for kernel in own]
    operators = list(dict.fromkeys((kernel.schema, domain) for domain, kernel in kernels))
    rows = []
    for domain, (schema, pattern, builds, inner) in kernels:
        symbols = ", ".join(code.symbol for code in (builds * _LEVEL_COUNT)[:_LEVEL_COUNT])
        fields = operators.index((schema, domain)), _words([*pattern, 0]), f"{{{symbols}}}", _bytes(inner), len(inner)
        rows.append(f"{{{', '.join(map(str, fields))}}},")
    target, has_blocked_layout, disabled = requirements
    level = _LEVELS_BY_VECTOR_BYTES[target.vector_bytes] if not target.is_arm else 0
    return "\n".join(
        [
            '#include "exported.h"',
            *(f"int32_t {code.symbol}(const Frame*);" for _, kernel in kernels for code in kernel.builds),
            "const int64_t* const exported_descriptions[] = {",
            *(_words(np.frombuffer(encoding.describe(*pair), np.int64).tolist()) + "," for pair in operators),
            "};",
            f"Operator* exported_operators[{len(operators)}];",
            f"void* exported_domains[{len(operators)}];",
            f"const size_t exported_operator_count = {len(operators)};",
            "const ExportedKernel exported_kernels[] = {",
            *rows,
            "};",
            f"const size_t exported_kernel_count = {len(rows)};",
            f"const int exported_level = {level};",
            f"const bool exported_is_blocked = {int(has_blocked_layout)};",
            f"const char* const exported_disabled_optimizers = {_bytes(';'.join(disabled).encode())};\n",
        ]
    )


def link(
    compiler: CCompiler, by_domain: Mapping[str, Sequence[LinkedKernel]], requirements: Requirements, library: Path
) -> None:
    with scratch_folder() as folder:
        _compile_core(compiler, folder)
        for code in (code for kernels in by_domain.values() for kernel in kernels for code in kernel.builds):
            (folder / f"{code.symbol}.o").write_bytes(code.data)
        (folder / "tables.c").write_text(_tables(by_domain, requirements))
        (folder / "exports").write_text("{ global: RegisterCustomOps; local: *; };\n")
        linking = "-Wl,--version-script=exports,-z,defs,-z,nodelete,-z,noexecstack,--as-needed"
        inputs: list[str | Path] = ["-I", _BRIDGE, "tables.c", *sorted(folder.glob("*.o"))]
        compiler.run(folder, *_FLAGS, "-shared", "-s", *inputs, linking, "-lm", "-o", "ops.so")
        shutil.move(folder / "ops.so", library)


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
