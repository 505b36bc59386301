"""Gets a kernel's machine code, from the cache or the compiler, and loads it into this process."""

import functools
import sys
from typing import Any

import llvmlite.binding as llvm

from ort_lite import _bridge
from ort_lite._compiler.machine import backend, cache
from ort_lite._compiler.machine.backend import Job
from ort_lite._compiler.machine.fingerprint import Opaque, fingerprint, toolchain_is_as_imported
from ort_lite._compiler.vectors.target import Target, session_target

# Code is never unloaded: the runtime may call it for as long as any session lives.
_libraries: dict[str, Any] = {}  # by symbol
_addresses: dict[str, int] = {}  # by key


def key_of(job: Job, target: Target, checked: bool = False) -> str | None:
    """Its key in the cache, or None if it must not be cached."""
    try:
        return "kernel_" + fingerprint(*job.identity, target, checked)
    except Opaque:
        return None


def object_code(
    job: Job, target: Target, key: str | None, checked: bool = False, announce: bool = False
) -> tuple[str, bytes]:
    """The name of its entry point, and its object file.

    The key's entry holds that name, and the name's entry holds the code. So a kernel with a new key but the same
    instructions, as after an upgrade of numpy or an edit to a comment, is not optimized again.
    """
    if key and (name := cache.read(key)) and (code := cache.read(name.decode())):
        return name.decode(), code
    if announce and sys.stderr and sys.stderr.isatty():
        print(f"ort-lite: compiling {job.title}", file=sys.stderr)
    source = backend.source_of(job, target, checked)
    found = cache.read(source.symbol)
    code = found or backend.compile_object(source)
    if key and toolchain_is_as_imported():
        if not found:
            cache.write(source.symbol, code)
        cache.write(key, source.symbol.encode())
    return source.symbol, code


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def load(job: Job, checked: bool) -> int:
    """The address of the kernel's entry point."""
    target = session_target()
    key = key_of(job, target, checked)
    with backend.lock:
        if key in _addresses:
            return _addresses[key]
        symbol, code = object_code(job, target, key, checked, announce=True)
        if symbol not in _libraries:
            library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(symbol)
            for name, address in _bridge.services().items():
                library.import_symbol(name, address)
            _libraries[symbol] = library.link(_linker(), symbol)
        if key:
            _addresses[key] = _libraries[symbol][symbol]
        return _libraries[symbol][symbol]
