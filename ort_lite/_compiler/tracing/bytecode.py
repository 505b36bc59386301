"""What a function's code does that its stand-ins could not see."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


@functools.lru_cache(maxsize=1024)
def tests_identity(code: CodeType) -> bool:
    """Whether it has an ``is`` with anything but a constant such as None."""
    pairs = itertools.pairwise(_instructions(code))
    return any(second.opname == "IS_OP" and first.opname != "LOAD_CONST" for first, second in pairs)


@functools.lru_cache(maxsize=1024)
def assigns_outer_name(code: CodeType) -> bool:
    return any(
        found.opname == "STORE_GLOBAL" or (found.opname == "STORE_DEREF" and found.argval in code.co_freevars)
        for found in _instructions(code)
    )


@functools.lru_cache(maxsize=1024)
def assigns_attribute(code: CodeType) -> bool:
    return any(found.opname == "STORE_ATTR" for found in _instructions(code))
