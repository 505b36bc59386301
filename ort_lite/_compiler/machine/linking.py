"""Puts a kernel's object file into this process's memory, ready to call.

LLVM's linker does that, but merely to load LLVM takes most of a warm start's memory. A kernel for x86-64 is nearly
always simple enough to do without it. It has only code and constants, which refer to each other by their distance:

    executable   .text      call sinf ─┐      vmovups table(%rip) ─┐
                 stubs      jmp *libm ◀┘                           │
    read-only    .rodata    table ◀────────────────────────────────┘

Any other object file, such as one with a table of pointers, goes to LLVM.
"""

import ctypes
import functools
import itertools
import mmap
import struct
from typing import Any, NamedTuple

from ort_lite import _bridge

# From the ELF specification, and its supplement for x86-64.
_HEADER, _SECTION, _SYMBOL, _RELOCATION = map(struct.Struct, ("<18xH20xQ12xH2x", "<4xIQ8xQQIIQ8x", "<I2xHQ8x", "<QIIq"))
_X86_64 = 62
_SYMBOL_TABLE, _RELOCATIONS, _UNWIND_TABLE = 2, 4, 0x70000001
_WRITABLE, _IN_MEMORY, _EXECUTABLE = 1, 2, 4
_PC32, _PLT32 = 2, 4
_UNDEFINED = 0
_STUB = struct.Struct("<6sQ2x")
_JUMP_TO_NEXT_ADDRESS = b"\xff\x25\0\0\0\0"  # jmp *0(%rip)

_serial_numbers = itertools.count()  # LLVM's linker never takes a name again


class Linked(NamedTuple):
    """The code is unloaded with ``owner``."""

    entry: int
    owner: Any


class _NeedsLLVM(Exception):
    pass


class _Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


class _Symbol(NamedTuple):
    name: str
    section: int
    offset: int


def linked(symbol: str, code: bytes) -> Linked:
    try:
        return _mapped(symbol, code)
    except _NeedsLLVM:
        return _linked_by_llvm(symbol, code)


def _mapped(entry: str, code: bytes) -> Linked:
    machine, table, count = _HEADER.unpack_from(code)
    if machine != _X86_64:
        raise _NeedsLLVM
    sections = [_Section(*_SECTION.unpack_from(code, table + at * _SECTION.size)) for at in range(count)]
    symbols = _symbols(code, sections)
    imported = [symbol.name for symbol in symbols if symbol.name and symbol.section == _UNDEFINED]
    stubs = {name: at * _STUB.size for at, name in enumerate(imported)}
    starts, executable, size = _layout(sections, len(stubs) * _STUB.size)

    def place_of(symbol: _Symbol, is_called: bool) -> int:
        if symbol.section in starts:
            return starts[symbol.section] + symbol.offset
        if is_called and symbol.name in stubs:
            return stubs[symbol.name]
        raise _NeedsLLVM

    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    for name, start in stubs.items():
        _STUB.pack_into(memory, start, _JUMP_TO_NEXT_ADDRESS, _address_of(name))
    for index, start in starts.items():
        memory[start : start + sections[index].size] = _contents(code, sections[index])
    for section in (found for found in sections if found.kind == _RELOCATIONS and found.info in starts):
        for offset, kind, index, addend in _RELOCATION.iter_unpack(_contents(code, section)):
            if kind not in (_PC32, _PLT32):
                raise _NeedsLLVM
            here = starts[section.info] + offset
            struct.pack_into("<i", memory, here, place_of(symbols[index], kind == _PLT32) + addend - here)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    _protect(base, size, mmap.PROT_READ)
    _protect(base, executable, mmap.PROT_READ | mmap.PROT_EXEC)
    return Linked(base + next(place_of(symbol, False) for symbol in symbols if symbol.name == entry), memory)


def _contents(code: bytes, section: _Section) -> memoryview:
    return memoryview(code)[section.offset : section.offset + section.size]


def _symbols(code: bytes, sections: list[_Section]) -> list[_Symbol]:
    (table,) = (section for section in sections if section.kind == _SYMBOL_TABLE)
    names = bytes(_contents(code, sections[table.link]))
    entries = _SYMBOL.iter_unpack(_contents(code, table))
    return [_Symbol(names[at : names.index(0, at)].decode(), section, offset) for at, section, offset in entries]


def _layout(sections: list[_Section], size: int) -> tuple[dict[int, int], int, int]:
    """Where each section starts, after ``size`` bytes of stubs; where the executable pages end; and where all do."""
    needed = {
        at: found for at, found in enumerate(sections) if found.flags & _IN_MEMORY and found.kind != _UNWIND_TABLE
    }
    if any(found.flags & _WRITABLE or found.alignment > mmap.PAGESIZE for found in needed.values()):
        raise _NeedsLLVM
    starts, ends = {}, []
    for flag in (_EXECUTABLE, 0):
        for index, section in needed.items():
            if section.flags & _EXECUTABLE == flag:
                starts[index] = _rounded_up(size, section.alignment or 1)
                size = starts[index] + section.size
        size = _rounded_up(size, mmap.PAGESIZE)
        ends.append(size)
    if size >= 1 << 31:  # a distance has 32 bits
        raise _NeedsLLVM
    return starts, ends[0], size


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL("libm.so.6")  # a lookup there also searches libc


def _address_of(name: str) -> int:
    if address := _bridge.services().get(name):
        return address
    try:
        return ctypes.cast(_c_library()[name], ctypes.c_void_p).value or 0
    except AttributeError:
        raise _NeedsLLVM from None


def _protect(address: int, size: int, protection: int) -> None:
    if _c_library().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), protection):
        raise _NeedsLLVM


@functools.cache
def _llvm_linker() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def _linked_by_llvm(symbol: str, code: bytes) -> Linked:
    import llvmlite.binding as llvm

    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(symbol)
    for name, address in _bridge.services().items():
        builder.import_symbol(name, address)
    library = builder.link(_llvm_linker(), f"kernel_{next(_serial_numbers)}")
    return Linked(library[symbol], library)
