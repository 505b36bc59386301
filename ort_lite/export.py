"""Writes compiled kernels as a shared library that ONNX Runtime loads with no Python. See docs/deploying.md."""

import itertools
import os
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ort_lite import graphs
from ort_lite._base.element_types import ALL_CODES, STRING, DType, from_code, name_of
from ort_lite._base.files import replacing
from ort_lite._base.overwriting import protect_model, protect_modules
from ort_lite._base.stopping import scratch_folder
from ort_lite._compiler.kernels.entry import Specialization
from ort_lite._compiler.machine import loader
from ort_lite._compiler.vectors.target import Target, native_target, portable_targets
from ort_lite._defining import registry
from ort_lite._defining.elementwise import make_elementwise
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
    protect_modules(output)
    if model is not None:
        protect_model(output, model)
    compiler = _find_compiler()
    kernels = _all_kernels() if model is None else _kernels_of(model)
    targets = [native_target()] if cpu == "native" else list(portable_targets().values())
    with replacing(output) as library, scratch_folder() as folder:
        symbols = _compile(list(kernels), targets, folder, progress)
        (folder / "tables.c").write_text(_tables(kernels, symbols))
        shutil.move(_link(compiler, folder), library)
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
    by_name = {(operator.schema.domain, operator.schema.op_type): operator for operator in registry.operators()}
    refusals = [refusal for node in inspection.problems + inspection.custom_nodes if (refusal := _refusal(node))]
    numpy_nodes = (node for node in inspection.custom_nodes if node.path == "numpy")
    for name, types in dict.fromkeys(((node.domain, node.op_type), tuple(node.input_types)) for node in numpy_nodes):
        advice = _how_to_compile(by_name[name], [_BY_NAME.get(type_name or "") for type_name in types])
        listed = ", ".join(type_name or "absent" for type_name in types)
        refusals.append(f"{'::'.join(name)} has only a numpy body for ({listed}): {advice}")
    if refusals:
        raise ValueError("; ".join(dict.fromkeys(refusals)))
    if not inspection.custom_nodes:
        raise ValueError(f"the model has no custom node, so {_without_custom_nodes(model, inspection)}")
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
    return None if node.path or node.reason in ("type", "opset") else f"node {node.name!r} ({title}): {node.detail}"


def _without_custom_nodes(model: Any, inspection: graphs.Inspection) -> str:
    if inspection.problems:
        return "no library can help it; `ort-lite inspect` lists the standard nodes that the runtime cannot run"
    if graphs.optimize(model).changed:
        return "it needs no library as it is; `ort-lite optimize` would move nodes into the domain, to export then"
    return "it needs no library: ONNX Runtime runs it as it is"


def _how_to_compile(operator: AnyOperator, dtypes: Sequence[DType | None]) -> str:
    """Advice for an operator that has only a numpy body for these types."""
    outputs = (slot.first_dtype for slot in operator.schema.outputs if not slot.variable)
    if STRING in (dtype for dtype in (*dtypes, *outputs) if dtype is not None):
        return "no kernel can handle strings, so do that step outside the model"
    first = "define it with ort_lite.onnx_op and annotations, then " if operator._is_overload else ""
    if _compiles_elementwise(operator, dtypes):
        return f"{first}pass elementwise=True to onnx_op, or attach a .kernel"
    return f"{first}attach a .kernel that serves these types"


def _compiles_elementwise(operator: AnyOperator, dtypes: Sequence[DType | None]) -> bool:
    target = native_target()
    try:
        trial = make_elementwise(operator._body, operator.schema, copy_inputs=False)
        for kernel in _specializations(trial, dtypes):
            loader.object_code(kernel, target, loader.symbol_of(kernel, target))
    except Exception:  # the body is the user's code, and may raise anything when it is given vectors
        return False
    return trial.is_compiled(dtypes)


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
            raise TypeError(f"{kernel.title}: {error}") from error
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


def _link(compiler: list[str], folder: Path) -> Path:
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
