"""Writes compiled kernels as a shared library that ONNX Runtime loads with no Python. See docs/deploying.md."""

import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from ort_lite._base.files import replacing
from ort_lite._base.protected_files import protect_model, protect_modules
from ort_lite._base.signals import scratch_folder
from ort_lite._compiler.vectors.target import Target, native_target, portable_targets
from ort_lite._library import kernel_choice, linker
from ort_lite._library.linker import find_compiler

__all__ = ["export_library"]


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
    with replacing(output) as library, scratch_folder() as folder:
        symbols = linker.compile_kernels(kernels, targets, folder, progress)
        (folder / "tables.c").write_text(linker.tables(kernels, symbols))
        shutil.move(linker.link(compiler, folder), library)
    return sorted({kernel.operator.schema.title for kernel in kernels})


def _targets(cpu: str, arch: str | None) -> list[Target]:
    if cpu not in ("portable", "native"):
        raise ValueError(f"cpu is {cpu!r}, but must be 'portable' or 'native'")
    if arch not in (None, "x86_64", "aarch64"):
        raise ValueError(f"arch is {arch!r}, but must be 'x86_64' or 'aarch64'")
    if cpu == "portable":
        return list(portable_targets(arch).values())
    if arch not in (None, own := native_target().architecture):
        raise ValueError(f"cpu 'native' means this processor, which is {own}; for {arch}, leave cpu out")
    return [native_target()]
