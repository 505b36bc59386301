"""Variables, loops and functions for inline code, whose own ``if`` and ``for`` run while it compiles."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ort_lite._compiler.kernels.resources import rebuilt, run_time_values
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.lanes import Number
from ort_lite._compiler.vectors.trace import SUCCESS, Traced, builder
from ort_lite._compiler.vectors.vector import BOOL, Vector, convert, index


class Cell:
    """A variable, of the type of its first value. A Python integer makes an int64. LLVM keeps it in a register."""

    def __init__(self, first: Any) -> None:
        self._like = first if isinstance(first, Traced) else index(first)
        self._slot = trace.stack_slot(self._like.llvm_type)
        self.set(first)

    def get(self) -> Any:
        return self._like.holding(builder().load(self._slot))

    def set(self, value: Any) -> None:
        like = self._like
        builder().store(
            (convert(value, like.dtype, like.lanes) if isinstance(like, Vector) else value).value, self._slot
        )

    def add(self, amount: Any) -> None:
        self.set(self.get() + amount)


@contextmanager
def when(condition: Number, likely: bool | None = None) -> Iterator[None]:
    with builder().if_then(convert(condition, BOOL).value, likely):
        yield


@contextmanager
def while_loop(condition: Callable[[], Number]) -> Iterator[None]:
    code = builder()
    test, body, after = (code.append_basic_block() for _ in range(3))
    code.branch(test)
    code.position_at_end(test)
    code.cbranch(convert(condition(), BOOL).value, body, after)
    code.position_at_end(body)
    yield
    code.branch(test)
    code.position_at_end(after)


def for_loop(start: Number, stop: Number, step: Number = 1) -> AbstractContextManager[Vector]:
    """The step is positive, and need not be a constant."""
    return trace.loop(index(start), index(stop), step if isinstance(step, int) else index(step))


def in_vectors(count: Number, lanes: int, body: Callable[[Vector, int], None]) -> None:
    """Call ``body(start, lanes)`` for each whole vector, and with one lane for the rest. ``lanes`` is a power of 2."""
    whole = index(count) & -lanes
    for start, stop, width in ((0, whole, lanes), (whole, count, 1)):
        with for_loop(start, stop, width) as position:
            body(position, width)


def subroutine(function: Callable[..., None]) -> Callable[..., None]:
    """Emit it once for each set of types and constants, however often it is called.

    The constants are its keywords, and whatever in a tuple is no run-time value.
    """

    @trace.inline
    @functools.wraps(function)
    def called(*given: Any, **constants: Any) -> None:
        arguments = tuple(x if isinstance(x, Traced | tuple) else index(x) for x in given)
        code, values = builder(), run_time_values(arguments)
        variant = repr([function.__module__, _key_of(arguments), constants])
        name = f"{function.__name__}.{hashlib.sha256(variant.encode()).hexdigest()[:16]}"
        if name not in code.module.globals:
            with trace.new_function(trace.current().unit, code.module, name, [x.type for x in values]) as made:
                made.linkage = "internal"
                function(*rebuilt(arguments, iter(made.args)), **constants)
        status = code.call(code.module.globals[name], values)
        trace.return_if(code.icmp_signed("!=", status, SUCCESS))

    return called


def _key_of(item: Any) -> Any:
    if isinstance(item, tuple):
        return type(item), *map(_key_of, item)
    return item.key if isinstance(item, Traced) else item
