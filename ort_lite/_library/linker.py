"""Compiles a library's kernels, and links them with the bridge's core."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ort_lite._base.errors import message_of, place_of
from ort_lite._compiler.machine import cache, loader
from ort_lite._compiler.machine.fingerprint import fingerprint
from ort_lite._compiler.vectors.target import Target
from ort_lite._host.bridge import encoding
from ort_lite._library.c_compiler import CCompiler
from ort_lite._library.kernel_choice import Kernel

_BRIDGE = Path(__file__).parents[1] / "bridge"
_LEVEL_COUNT = 3
_FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-fvisibility=hidden", "-pthread")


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
