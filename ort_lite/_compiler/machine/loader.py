"""Gets a kernel's machine code, from the cache or the compiler, and loads it into this process."""

import functools
import sys
import uuid
from typing import Any

import llvmlite.binding as llvm

from ort_lite import _bridge
from ort_lite._compiler.machine import backend, cache
from ort_lite._compiler.machine.backend import Job
from ort_lite._compiler.machine.fingerprint import Opaque, fingerprint, toolchain_is_as_imported
from ort_lite._compiler.vectors.target import Target, session_target

# Code is never unloaded: the runtime may call it for as long as any session lives.
_loaded: dict[str, Any] = {}


def symbol_of(job: Job, target: Target, checked: bool = False) -> str:
    """The name of the entry point, which is also its key in the cache."""
    try:
        return "kernel_" + fingerprint(*job.identity, target, checked)
    except Opaque:
        return "uncached_" + uuid.uuid4().hex


def object_code(job: Job, target: Target, symbol: str, checked: bool = False, announce: bool = False) -> bytes:
    is_cacheable = symbol.startswith("kernel_")
    if is_cacheable and (code := cache.read(symbol)):
        return code
    if announce and sys.stderr and sys.stderr.isatty():
        print(f"ort-lite: compiling {job.title}", file=sys.stderr)
    code = backend.compile_object(job, target, symbol, checked)
    if is_cacheable and toolchain_is_as_imported():
        cache.write(symbol, code)
    return code


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def load(job: Job, checked: bool) -> int:
    """The address of the kernel's entry point."""
    target = session_target()
    symbol = symbol_of(job, target, checked)
    with backend.lock:
        if symbol not in _loaded:
            code = object_code(job, target, symbol, checked, announce=True)
            library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(symbol)
            for name, address in _bridge.services().items():
                library.import_symbol(name, address)
            _loaded[symbol] = library.link(_linker(), symbol)
        return _loaded[symbol][symbol]
