"""Gets a kernel's machine code, from the cache or the compiler, and loads it into this process."""

import collections
import sys
import threading
import weakref
from collections.abc import Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ort_lite._base import cache
from ort_lite._base.signals import suppressing
from ort_lite._compiler.machine import linking
from ort_lite._compiler.machine.fingerprint import Opaque, fingerprint, toolchain_is_as_imported
from ort_lite._compiler.vectors.target import Target, session_target

if TYPE_CHECKING:
    from ort_lite._compiler.machine.backend import Job
    from ort_lite._compiler.machine.optimizer import KernelIR

_LARGEST_RETAINED = 1 << 17  # bytes of an object file; a larger one holds a table

_libraries: weakref.WeakValueDictionary[str, "_Library"] = weakref.WeakValueDictionary()  # by symbol, and by key
_recent: collections.deque[Any] = collections.deque(maxlen=128)  # kept for the next session of the same model
_lock = threading.RLock()


class Address(int):
    """Of a kernel's entry point. The code is unloaded when no such object is left."""

    library: "_Library"

    @property
    def symbol(self) -> str:
        """By which ``load_stored`` finds it in the cache."""
        return self.library.symbol


class ObjectCode(NamedTuple):
    """A kernel's object file, and the name of its entry point."""

    symbol: str
    data: bytes


def key_of(job: "Job", target: Target, checked: bool = False) -> str | None:
    """Its key in the cache, or None if it must not be cached."""
    try:
        return "kernel_" + fingerprint(*job.identity, target, checked)
    except Opaque:
        return None


def object_code(
    job: "Job", target: Target, key: str | None, checked: bool = False, announce: bool = False
) -> ObjectCode:
    """From the cache or the compiler.

    The key's entry holds the symbol, and the symbol's entry holds the code. So a kernel with a new key but the same
    instructions, as after an upgrade of numpy or an edit to a comment, is not optimized again.
    """
    if code := _cached(key):
        return code
    from ort_lite._compiler.machine import backend, optimizer  # and with them LLVM, which a hit does not need

    if announce and sys.stderr and sys.stderr.isatty():
        print(f"ort-lite: compiling {job.title}", file=sys.stderr)
    kernel_ir = backend.ir_of(job, target, checked)
    found = cache.read(kernel_ir.symbol)
    code = ObjectCode(kernel_ir.symbol, found or optimizer.compile_object(kernel_ir))
    _store(key, code, is_new=not found)
    return code


def compiled_ahead(
    jobs: Mapping[str, "Job"], target: Target, checked: bool
) -> Generator[tuple[str, ObjectCode], None, None]:
    """Has other processes compile what the cache lacks, and gives that by key. ``object_code`` must make the rest."""
    missing = {key: job for key, job in jobs.items() if not _cached(key)}
    if len(missing) < 2:
        return
    from ort_lite._compiler.machine import backend, workers

    def emitted() -> Iterator[tuple[str, "KernelIR"]]:
        for key, job in missing.items():
            with suppressing(Exception):  # object_code will raise it again
                kernel_ir = backend.ir_of(job, target, checked)
                if found := cache.read(kernel_ir.symbol):
                    _store(key, ObjectCode(kernel_ir.symbol, found), is_new=False)
                else:
                    yield key, kernel_ir

    for key, symbol, data in workers.compiled(emitted(), len(missing)):
        _store(key, code := ObjectCode(symbol, data), is_new=True)
        yield key, code


def _cached(key: str | None) -> ObjectCode | None:
    if key and (name := cache.read(key)) and (code := cache.read(name.decode())):
        return ObjectCode(name.decode(), code)
    return None


def _store(key: str | None, code: ObjectCode, is_new: bool) -> None:
    if key and toolchain_is_as_imported():
        if is_new:
            cache.write(code.symbol, code.data)
        cache.write(key, code.symbol.encode())


def load(job: "Job", checked: bool) -> Address:
    target = session_target()
    key = key_of(job, target, checked)
    with _lock:
        if key and (library := _libraries.get(key)):
            return library.address()
        address = link(object_code(job, target, key, checked, announce=True))
        if key:
            _libraries[key] = address.library
    return address


def load_stored(symbol: str) -> Address | None:
    """A kernel without its job, and so without the modules that emit it. None if the cache no longer has it."""
    if library := _libraries.get(symbol):
        return library.address()
    return link(ObjectCode(symbol, code)) if (code := cache.read(symbol)) else None


def link(code: ObjectCode) -> Address:
    with _lock:
        library = _libraries[code.symbol] = _libraries.get(code.symbol) or _Library(*code)
    return library.address()


class _Library:
    def __init__(self, symbol: str, code: bytes) -> None:
        self._linked = linking.linked(symbol, code)
        self.symbol = symbol
        if len(code) <= _LARGEST_RETAINED:
            _recent.append(self)

    def address(self) -> Address:
        address = Address(self._linked.entry)
        address.library = self
        return address
