"""Compiled models and libraries of kernels, which ONNX Runtime loads with no Python. See docs/deploying.md."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from ort_lite._base.files import replacing
from ort_lite._base.protected_files import protect_model, protect_modules
from ort_lite._compiler.vectors.target import Target, highest_level, native_target, portable_targets
from ort_lite._library import compiled_folder, kernel_choice, linker
from ort_lite._library.linker import LinkedKernel, Requirements, find_compiler

__all__ = ["compile_model", "export_library"]


def compile_model(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    cpu: Literal["native", "avx512", "avx2", "baseline"] = "native",
    arch: Literal["x86_64", "aarch64"] | None = None,
    dims: Mapping[str, int] | None = None,
) -> None:
    """Write ``model.onnx``, its data and ``libmodel.so``: the model as a fused session runs it, for any host.

    ``cpu`` is the processor that it needs, and ``arch`` the architecture, by default this machine's. For another
    architecture, ``"native"`` means its baseline. ``dims`` has typical sizes, as for a session.
    """
    _check_arch(arch)
    levels, is_own = portable_targets(arch), arch in (None, native_target().architecture)
    if cpu not in ("native", *levels):
        raise ValueError(f"cpu is {cpu!r}, but must be one of {', '.join(map(repr, ['native', *levels]))}")
    if not os.fspath(folder):
        raise ValueError("the name of the folder to write is empty")
    target = levels[cpu if cpu != "native" else highest_level() if is_own else "baseline"]
    may_block = cpu == "native" and is_own and not target.is_arm and target.vector_bytes == native_target().vector_bytes
    compiled_folder.write(model, Path(folder).absolute(), target, may_block, dims, find_compiler(target.architecture))


def export_library(
    model: Any,
    output: str | os.PathLike[str],
    *,
    cpu: Literal["portable", "native"] = "portable",
    arch: Literal["x86_64", "aarch64"] | None = None,
    progress: Callable[[Sequence[Any]], Iterable[Any]] = iter,
) -> list[str]:
    """Write the kernels that ``model`` uses, or with None all there are, and return their operators' names.

    ``cpu="portable"`` holds a build for each generation of processors, and ``"native"`` one for this
    processor. ``arch`` is the architecture that the library is for, by default this machine's.
    ``progress`` wraps the list of compilations, as ``tqdm`` or ``rich.progress.track`` does.
    """
    targets = _targets(cpu, arch)
    protect_modules(output)
    if model is not None:
        protect_model(output, model)
    compiler = find_compiler(targets[0].architecture)
    kernels = kernel_choice.all_kernels() if model is None else kernel_choice.kernels_of(model)
    with replacing(output) as library:
        by_domain: dict[str, list[LinkedKernel]] = {}
        for kernel in linker.compile_kernels(kernels, targets, progress):
            by_domain.setdefault(kernel.schema.domain, []).append(kernel)
        linker.link(compiler, by_domain, Requirements(targets[0]), library)
    return sorted({kernel.operator.schema.title for kernel in kernels})


def _targets(cpu: str, arch: str | None) -> list[Target]:
    if cpu not in ("portable", "native"):
        raise ValueError(f"cpu is {cpu!r}, but must be 'portable' or 'native'")
    _check_arch(arch)
    if cpu == "portable":
        return list(portable_targets(arch).values())
    if arch not in (None, own := native_target().architecture):
        raise ValueError(f"cpu 'native' means this processor, which is {own}; for {arch}, leave cpu out")
    return [native_target()]


def _check_arch(arch: str | None) -> None:
    if arch not in (None, "x86_64", "aarch64"):
        raise ValueError(f"arch is {arch!r}, but must be 'x86_64' or 'aarch64'")
