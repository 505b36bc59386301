"""Links, optimizes and emits a kernel's IR as an object file that needs only the bridge, libc and libm.

This file is also the program of a worker process, so it imports nothing of ort-lite's.
"""

import contextlib
import ctypes
import functools
import hashlib
import json
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

lock = threading.RLock()
ENTRY = "ort_lite_kernel"
_OWN_VERSION = f"{llvmlite.__version__} {llvm.llvm_version_info}".encode() + Path(__file__).read_bytes()


class Processor(NamedTuple):
    triple: str
    cpu: str
    features: str


@dataclass(frozen=True)
class KernelIR:
    """A kernel as LLVM's text, before it is optimized. With LLVM and this file, it decides the machine code."""

    modules: tuple[str, ...]
    processor: Processor
    is_fallback: bool = False

    @functools.cached_property
    def symbol(self) -> str:
        """The name of its entry point."""
        return "code_" + hashlib.sha256(_OWN_VERSION + repr(self).encode()).hexdigest()


@functools.cache
def _machine_for(processor: Processor, is_fallback: bool = False) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.cpu, processor.features, opt=1 if is_fallback else 3, reloc="pic", codemodel="small"
    )


def compile_object(kernel_ir: KernelIR) -> bytes:
    with lock, _optimized(kernel_ir, kernel_ir.symbol) as module:
        return _machine_for(kernel_ir.processor, kernel_ir.is_fallback).emit_object(module)


def assembly(kernel_ir: KernelIR) -> str:
    with lock, _optimized(kernel_ir, ENTRY) as module:
        return _machine_for(kernel_ir.processor, kernel_ir.is_fallback).emit_assembly(module)


@contextlib.contextmanager
def _optimized(kernel_ir: KernelIR, symbol: str) -> Iterator[Any]:
    """In a context of its own, since a context keeps every constant that it has seen."""
    with llvm.create_context() as context, _parsed(kernel_ir.modules[0], kernel_ir.processor, context) as linked:
        for text in kernel_ir.modules[1:]:
            linked.link_in(_parsed(text, kernel_ir.processor, context))
        _optimize(linked, kernel_ir, symbol)
        yield linked


def _optimize(linked: Any, kernel_ir: KernelIR, symbol: str) -> None:
    for value in (*linked.functions, *linked.global_variables):
        if not value.is_declaration and value.name != ENTRY:
            value.linkage = "internal"
    linked.get_function(ENTRY).name = symbol
    linked.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.slp_vectorization = options.loop_unrolling = False
    with (
        llvm.create_pass_builder(_machine_for(kernel_ir.processor), options) as passes,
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


def _parsed(text: str, processor: Processor, context: Any) -> Any:
    parsed = llvm.parse_assembly(text, context)
    parsed.triple, parsed.data_layout = processor.triple, str(_machine_for(processor).target_data)
    return parsed


def _refuse_foreign_symbols(module: Any) -> None:
    c_library = ctypes.CDLL("libm.so.6")  # a lookup there also searches libc
    for value in (*module.functions, *module.global_variables):
        name = value.name
        if value.is_declaration and not name.startswith(("llvm.", "ort_lite_")) and not hasattr(c_library, name):
            raise TypeError(f"the kernel needs {name}, which the C library does not have")


def _serve() -> None:
    """Answers each line of JSON with the object file, after a symbol that shows the version of this side."""
    for line in sys.stdin.buffer:
        modules, processor, is_fallback = json.loads(line)
        kernel_ir = KernelIR(tuple(modules), Processor(*processor), is_fallback)
        print(kernel_ir.symbol, compile_object(kernel_ir).hex(), flush=True)


if __name__ == "__main__":
    _serve()
