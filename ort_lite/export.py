"""Writes compiled kernels as a shared library that ONNX Runtime loads with no Python. See docs/deploying.md."""

import itertools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ort_lite import graphs
from ort_lite._base.element_types import ALL_CODES, DType, from_code, name_of
from ort_lite._base.files import replacing
from ort_lite._compiler.kernels.kernel import Specialization
from ort_lite._compiler.machine import loader
from ort_lite._compiler.vectors.target import Target, native_target, portable_targets
from ort_lite._defining import registry
from ort_lite._defining.operator import AnyOperator
from ort_lite._hosting.bridge import encoding

__all__ = ["export_library"]

_BRIDGE = Path(__file__).parent / "bridge"
_LEVEL_COUNT = 3
_MOST_KERNELS = 256  # of one operator, when no model says which are needed
_BY_NAME = {name_of(dtype): dtype for dtype in map(from_code, ALL_CODES)}


def export_library(
    model: Any,
    output: str | os.PathLike[str],
    *,
    cpu: Literal["portable", "native"] = "portable",
    progress: Callable[[Sequence[Any]], Iterable[Any]] = iter,
) -> list[str]:
    """Write the kernels that ``model`` uses, or with None all there are, and return their operators' names.

    ``cpu="portable"`` holds a build for each generation of processors, and ``"native"`` one for this
    processor. ``progress`` wraps the list of compilations, as ``tqdm`` or ``rich.progress.track`` does.
    """
    if cpu not in ("portable", "native"):
        raise ValueError(f"cpu is {cpu!r}, but must be 'portable' or 'native'")
    compiler = _find_compiler()
    kernels = _all_kernels() if model is None else _kernels_of(model)
    targets = [native_target()] if cpu == "native" else list(portable_targets().values())
    with replacing(output) as library, tempfile.TemporaryDirectory() as folder:
        symbols = _compile(list(kernels), targets, Path(folder), progress)
        (Path(folder) / "tables.c").write_text(_tables(kernels, symbols))
        _link(compiler, Path(folder), library)
    return sorted({operator.schema.title for operator in kernels.values()})


def _find_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CC") or "cc")
    if not (program := shutil.which(command[0])):
        raise RuntimeError(
            f"export needs a C compiler, and {command[0]!r} is not found; install gcc or clang, or set CC"
        )
    return [os.path.abspath(program), *command[1:]]  # it runs in another folder


def _specializations(operator: AnyOperator, dtypes: Sequence[DType | None]) -> Iterator[Specialization]:
    """Attributes are read from the node, so those that may be absent need a build each way."""
    attributes = operator.schema.attributes
    may_be_absent = [(True, None) if not found.required and found.default is None else (True,) for found in attributes]
    for presence in itertools.product(*may_be_absent):
        given = {found.name: present for found, present in zip(attributes, presence, strict=True)}
        yield from filter(None, [operator._specialize(operator.schema.padded(dtypes), given)])


def _kernels_of(model: Any) -> dict[Specialization, AnyOperator]:
    inspection, kernels = graphs.inspect(model), dict[Specialization, AnyOperator]()
    if refusals := dict.fromkeys(filter(None, map(_refusal, inspection.problems + inspection.custom_nodes))):
        raise ValueError("; ".join(refusals))
    if not inspection.custom_nodes:
        raise ValueError("the model has no custom node; `ort-lite optimize` moves nodes into the domain")
    by_name = {(operator.schema.domain, operator.schema.op_type): operator for operator in registry.operators()}
    for node in inspection.custom_nodes:
        operator = by_name[node.domain, node.op_type]
        # The runtime may hand a float16 node float32, to match its neighbours.
        for names in (node.input_types, ["float32" if name == "float16" else name for name in node.input_types]):
            dtypes = [_BY_NAME.get(name or "") for name in names]
            if _fits(operator, dtypes):
                kernels |= dict.fromkeys(_specializations(operator, dtypes), operator)
    return kernels


def _refusal(node: Any) -> str | None:
    title = f"{node.domain}::{node.op_type}"
    if node.reason == "unknown operator":
        return f"{title} is unknown: load its definition with --ops"
    if node.path == "numpy":
        types = ", ".join(name or "absent" for name in node.input_types)
        return f"{title} has only a numpy body for ({types}): pass elementwise=True to onnx_op, or attach a .kernel"
    return None if node.path or node.reason in ("type", "opset") else f"node {node.name!r} ({title}): {node.detail}"


def _fits(operator: AnyOperator, dtypes: Sequence[DType | None]) -> bool:
    try:
        operator.schema.output_dtypes(dtypes)
    except TypeError:
        return False
    return True


def _all_kernels() -> dict[Specialization, AnyOperator]:
    kernels: dict[Specialization, AnyOperator] = {}
    for operator in (operator for operator in registry.operators() if operator._kernels):
        own: dict[Specialization, AnyOperator] = {}
        for dtypes in operator.schema.type_combinations():
            own |= dict.fromkeys(_specializations(operator, dtypes), operator)
            if len(own) > _MOST_KERNELS:
                raise ValueError(
                    f"{operator.schema.title} has over {_MOST_KERNELS} combinations of types; name a model"
                )
        kernels |= own
    return kernels


def _compile(
    kernels: list[Specialization],
    targets: list[Target],
    folder: Path,
    progress: Callable[[Sequence[Any]], Iterable[Any]],
) -> dict[Specialization, list[str]]:
    symbols: dict[Specialization, list[str]] = {kernel: [] for kernel in kernels}
    for kernel, target in progress(list(itertools.product(kernels, targets))):
        symbol = loader.symbol_of(kernel, target)
        try:
            (folder / f"{symbol}.o").write_bytes(loader.object_code(kernel, target, symbol))
        except TypeError as error:
            raise TypeError(f"{kernel.kernel.schema.title}: {error}") from error
        symbols[kernel].append(symbol)
    return symbols


def _words(words: Iterable[int]) -> str:
    return "(const int64_t[]){" + ", ".join(f"(int64_t){word % 2**64:#x}u" for word in words) + "}"


def _tables(kernels: dict[Specialization, AnyOperator], symbols: dict[Specialization, list[str]]) -> str:
    """C source for exported.h. Names travel inside the descriptions as numbers, so none is ever source text."""
    operators = sorted(dict.fromkeys(kernels.values()), key=lambda operator: operator.schema.domain)
    descriptions = (encoding.describe(operator.schema, operator.schema.domain) for operator in operators)
    rows = []
    for kernel, operator in kernels.items():
        builds = ", ".join((symbols[kernel] * _LEVEL_COUNT)[:_LEVEL_COUNT])
        rows.append(f"{{{operators.index(operator)}, {_words([*kernel.pattern, 0])}, {{{builds}}}}},")
    return "\n".join(
        [
            '#include "exported.h"',
            *(f"int32_t {symbol}(const Frame*);" for builds in symbols.values() for symbol in builds),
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


def _link(compiler: list[str], folder: Path, library: Path) -> None:
    (folder / "exports").write_text("{ global: RegisterCustomOps; local: *; };\n")
    core = [path for path in sorted(_BRIDGE.glob("*.c")) if not path.name.startswith("python")]
    flags = ["-std=gnu11", "-O2", "-fPIC", "-fvisibility=hidden", "-shared", "-s", "-pthread", "-I", _BRIDGE]
    linking = "-Wl,--version-script=exports,-z,defs,-z,nodelete,-z,noexecstack,--as-needed"
    command = [
        *compiler,
        *flags,
        *core,
        "tables.c",
        *sorted(folder.glob("*.o")),
        linking,
        "-lm",
        "-o",
        library.absolute(),
    ]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")  # type: ignore[arg-type]
    if result.returncode:
        raise RuntimeError(f"the C compiler failed: {result.stderr.strip()[-600:]}")
