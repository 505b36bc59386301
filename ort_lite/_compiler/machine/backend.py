"""Links, optimizes and emits a kernel as an object file that needs only the bridge, libc and libm."""

import ctypes
import functools
import threading
from typing import Any, Protocol

import llvmlite.binding as llvm
from llvmlite import ir

from ort_lite._base.signals import uninterrupted
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.target import Target

lock = threading.RLock()


class Job(Protocol):
    """Something to compile: a hand-written kernel for some types, or a traced body."""

    @property
    def title(self) -> str: ...
    @property
    def identity(self) -> tuple[Any, ...]:
        """Everything that its code depends on, for the key of the cache."""

    def emit(self, unit: trace.Unit, symbol: str) -> None: ...


def _numba_front_end(unit: trace.Unit) -> Any:
    # Importing numba would be most of a warm start, and an import that is cut short leaves it broken for good.
    with uninterrupted():
        from ort_lite._compiler.numba.frontend import Helpers

        return Helpers(unit)


@functools.cache
def machine_for(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=3, reloc="pic", codemodel="small"
    )


def optimized_module(job: Job, target: Target, symbol: str, checked: bool = False) -> Any:
    unit, machine = trace.Unit(target, checked, _numba_front_end), machine_for(target)
    job.emit(unit, symbol)
    # numba's own modules come last: the linker drops their functions if nothing calls them yet.
    ordered = sorted(unit.modules, key=lambda module: not isinstance(module, ir.Module))
    linked, *others = (_parsed(module, target) for module in ordered)
    for module in others:
        linked.link_in(module)
    for value in (*linked.functions, *linked.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    linked.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(linked, passes)
    _refuse_foreign_symbols(linked)
    return linked


def compile_object(job: Job, target: Target, symbol: str, checked: bool = False) -> bytes:
    with lock:
        return machine_for(target).emit_object(optimized_module(job, target, symbol, checked))


def assembly(job: Job, target: Target) -> str:
    with lock:
        return machine_for(target).emit_assembly(optimized_module(job, target, "kernel"))


def _parsed(module: Any, target: Target) -> Any:
    parsed = llvm.parse_assembly(str(module)) if isinstance(module, ir.Module) else module.clone()
    parsed.triple, parsed.data_layout = target.triple, str(machine_for(target).target_data)
    return parsed


def _refuse_foreign_symbols(module: Any) -> None:
    c_library = ctypes.CDLL("libm.so.6")  # a lookup there also searches libc
    for value in (*module.functions, *module.global_variables):
        name = value.name
        if value.is_declaration and not name.startswith(("llvm.", "ort_lite_")) and not hasattr(c_library, name):
            raise TypeError(
                f"the kernel needs {name}, a part of Python or numba; it has only libm, cannot print or make arrays, "
                "lists or strings, and gets its memory from kernels.scratch"
            )
