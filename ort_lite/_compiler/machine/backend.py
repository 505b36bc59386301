"""Links, optimizes and emits a kernel as an object file that needs only the bridge, libc and libm."""

import contextlib
import ctypes
import functools
import gc
import hashlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import llvmlite
import llvmlite.binding as llvm

from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.target import Target

lock = threading.RLock()
_ENTRY = "ort_lite_kernel"
_OWN_VERSION = f"{llvmlite.__version__} {llvm.llvm_version_info}".encode() + Path(__file__).read_bytes()


class Job(Protocol):
    """Something to compile: a hand-written kernel for some types, or a traced body."""

    @property
    def title(self) -> str: ...
    @property
    def identity(self) -> tuple[Any, ...]:
        """Everything that its code depends on, for the key of the cache."""

    def emit(self, unit: trace.Unit, symbol: str) -> None: ...


def _front_end(unit: trace.Unit) -> Any:
    from ort_lite._compiler.language.functions import Functions  # a warm start has no need of it

    return Functions(unit)


@functools.cache
def machine_for(target: Target, is_fallback: bool = False) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=1 if is_fallback else 3, reloc="pic", codemodel="small"
    )


@dataclass(frozen=True)
class KernelIR:
    """A kernel as LLVM's text, before it is optimized. With LLVM and this file, it decides the machine code."""

    modules: tuple[str, ...]
    target: Target
    is_fallback: bool = False

    @functools.cached_property
    def symbol(self) -> str:
        """The name of its entry point."""
        return "code_" + hashlib.sha256(_OWN_VERSION + repr(self).encode()).hexdigest()


def ir_of(job: Job, target: Target, checked: bool = False) -> KernelIR:
    with lock, _few_collections():
        unit = trace.Unit(target, checked, _front_end)
        job.emit(unit, _ENTRY)
        return KernelIR(tuple(map(str, unit.modules)), target, unit.is_fallback)


@contextlib.contextmanager
def _few_collections() -> Iterator[None]:
    """Emitting makes so many objects that collecting garbage at the usual rate would add a fifth to its time."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], 50_000))
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def compile_object(kernel_ir: KernelIR) -> bytes:
    with lock, _optimized(kernel_ir, kernel_ir.symbol) as module:
        return machine_for(kernel_ir.target, kernel_ir.is_fallback).emit_object(module)


def assembly(job: Job, target: Target) -> str:
    kernel_ir = ir_of(job, target)
    with lock, _optimized(kernel_ir, _ENTRY) as module:
        return machine_for(target, kernel_ir.is_fallback).emit_assembly(module)


@contextlib.contextmanager
def _optimized(kernel_ir: KernelIR, symbol: str) -> Iterator[Any]:
    """In a context of its own, since a context keeps every constant that it has seen."""
    with llvm.create_context() as context, _parsed(kernel_ir.modules[0], kernel_ir.target, context) as linked:
        for text in kernel_ir.modules[1:]:
            linked.link_in(_parsed(text, kernel_ir.target, context))
        _optimize(linked, kernel_ir, symbol)
        yield linked


def _optimize(linked: Any, kernel_ir: KernelIR, symbol: str) -> None:
    for value in (*linked.functions, *linked.global_variables):
        if not value.is_declaration and value.name != _ENTRY:
            value.linkage = "internal"
    linked.get_function(_ENTRY).name = symbol
    linked.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.slp_vectorization = options.loop_unrolling = False
    with (
        llvm.create_pass_builder(machine_for(kernel_ir.target), options) as passes,
        _few_passes() if kernel_ir.is_fallback else passes.getModulePassManager() as manager,
    ):
        manager.run(linked, passes)
    _refuse_foreign_symbols(linked)


def _few_passes() -> Any:
    """They put variables in registers and fold constants. The back end still hoists and shares instructions."""
    manager = llvm.create_new_module_pass_manager()
    manager.add_always_inliner_pass()
    manager.add_sroa_pass()
    manager.add_simplify_cfg_pass()
    manager.add_instruction_combine_pass()
    manager.add_simplify_cfg_pass()
    return manager


def _parsed(text: str, target: Target, context: Any) -> Any:
    parsed = llvm.parse_assembly(text, context)
    parsed.triple, parsed.data_layout = target.triple, str(machine_for(target).target_data)
    return parsed


def _refuse_foreign_symbols(module: Any) -> None:
    c_library = ctypes.CDLL("libm.so.6")  # a lookup there also searches libc
    for value in (*module.functions, *module.global_variables):
        name = value.name
        if value.is_declaration and not name.startswith(("llvm.", "ort_lite_")) and not hasattr(c_library, name):
            raise TypeError(f"the kernel needs {name}, which the C library does not have")
