"""A block is traced once, but may run any number of times. So it must change nothing but what it carries.

    seen = {}
    for t in range(len(x)):
        seen["last"] = x[t]      # refused: the dictionary is not what it was before the block

A ``Watch`` notes the state of all that the block can reach, and compares it afterwards.
"""

import array
import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from ort_lite._compiler import bytecode
from ort_lite._compiler.reachability import is_compilers, is_installed
from ort_lite._compiler.refusals import SizeNeeded
from ort_lite._compiler.syntax.backend import Return, Variable
from ort_lite._compiler.tracing.alternatives import Either, Lost, possible
from ort_lite._compiler.tracing.array import Array
from ort_lite._compiler.tracing.assumptions import refuse
from ort_lite._compiler.tracing.carried import EVERY_EXIT, ListBase
from ort_lite._compiler.tracing.handlers import tracing
from ort_lite._compiler.tracing.iteration import Items
from ort_lite._compiler.tracing.recorded import Proxy, Recorded

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_LONGEST_CARRIED = 64  # of the lists whose items a block may replace
_WAY_OUT = "keep what changes in the function's own variables, in arrays, or in a list that it makes with []"


class _Slot(Variable):
    """An item of a list whose length does not change, such as a state for each layer."""

    def __init__(self, items: list[Any], position: int) -> None:
        super().__init__(f"item {position}", CellType(), EVERY_EXIT)
        self._items, self._position = items, position

    @property
    def value(self) -> Any:
        return self._items[self._position] if self._position < len(self._items) else None

    @value.setter
    def value(self, value: Any) -> None:
        for option in possible(value):
            if type(option) is Lost:  # since nothing sees a read of it
                refuse(option.what, option.way_out)
        self._items[self._position : self._position + 1] = [value]


class Watch:
    """``seen`` has every object by id. ``places`` are the lists' contents that a block may change, as variables."""

    def __init__(self, roots: Iterable[Any], variables: Iterable[Variable]) -> None:
        self.seen: dict[int, Any] = {}
        self.places: list[Variable] = []
        self.reaches_data = False
        self._states: list[tuple[Any, list[Any]]] = []
        self._names: set[str] = set()
        self._modules: list[ModuleType] = []
        self._iterator: Any = None
        self._carried = {id(variable.cell) for variable in variables}
        self.include([*roots, *(variable.cell for variable in variables)])
        short = [x for x in self.seen.values() if type(x) is list and len(x) <= _LONGEST_CARRIED]
        self.places += [_Slot(items, position) for items in short for position in range(len(items))]
        self._lists_of_slots = {*map(id, short)}

    def include(self, roots: Iterable[Any]) -> None:
        pending = list(roots)[::-1]
        while pending:
            value = pending.pop()
            if type(value) not in _ATOMS and id(value) not in self.seen:
                self.seen[id(value)] = value
                pending += self._visit(value)
            if not pending:
                members = (x for module in self._modules for name, x in vars(module).items() if name in self._names)
                pending = [x for x in members if type(x) not in _ATOMS and id(x) not in self.seen]

    def _visit(self, value: Any) -> list[Any]:
        """What it leads to."""
        if isinstance(value, Either):
            self.reaches_data = True
            return possible(value)
        if isinstance(value, ListBase):
            self.places.append(value.content)
        if isinstance(value, Recorded):
            step = value.storage.held if isinstance(value, Array) else vars(value).get("step")
            self.reaches_data |= not getattr(step, "is_known", False)
            return []
        if isinstance(value, Iterator):
            self._iterator = value
            return [value.source] if isinstance(value, Items) else []
        if isinstance(value, FunctionType) and not is_installed(value.__globals__):
            self._names |= bytecode.mentioned_names(value.__code__)
        state = _state_of(value)
        if id(value) not in self._carried:
            self._states.append((value, state))
        if isinstance(value, ModuleType):
            self._modules += [] if is_installed(vars(value)) else [value]
            return []
        return state

    def run(self, block: Callable[..., Any], *arguments: Any) -> Any:
        """Globals join it as the block asks for them."""
        watches = tracing().staging.watches
        watches.append(self)
        try:
            returned = block(*arguments)
        except (Exception, SizeNeeded):
            self._let_empty_lists_grow()
            raise
        finally:
            watches.pop()
        for value, before in self._states:
            after = _state_of(value)
            if len(after) != len(before) or not (
                id(value) in self._lists_of_slots or all(map(_is_same, before, after))
            ):
                _refuse_change(value)
        if self._iterator is not None:
            refuse("an iterator from outside a loop or a branch on the data", "index an array")
        return returned

    def _let_empty_lists_grow(self) -> None:
        """A block may fail before it shows that a list grows, as with ``counts[-1] += 1`` or ``keep.extend(rows)``."""
        known = tracing()
        made = [known.staging.lists.get(id(value)) for value, before in self._states if len(before) == 1]  # its type
        if not known.has_learnt and (sites := [site for _, site in filter(None, made)]):
            known.lessons.ragged_axes |= dict.fromkeys(sites, ())
            known.start_again()


def _refuse_change(value: Any) -> None:
    known = tracing()
    if made := known.staging.lists.get(id(value)):
        known.lessons.ragged_axes.setdefault(made[1], ())
        known.start_again()
    names = {CellType: "an outer function's variable", FunctionType: "a global", ModuleType: "a global"}
    what = names.get(type(value), "an attribute" if isinstance(value, type | Proxy) else f"a {type(value).__name__}")
    refuse(f"a change to {what} in a loop or a branch on the data", _WAY_OUT)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) is bytes and one == other)


def _state_of(value: Any) -> list[Any]:
    """All that it holds itself."""
    match value:
        case CellType():
            with contextlib.suppress(ValueError):
                return [value.cell_contents]
            return []
        case FunctionType():
            return _state_of_function(value)
        case MethodType():
            return [value.__self__, value.__func__]
        case BuiltinMethodType():
            return [value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case np.ndarray() if value.dtype == object:
            return list(value.flat)
        case np.ndarray() | bytearray() | array.array():
            return [value.tobytes() if isinstance(value, np.ndarray) else bytes(value)]
        case ModuleType():
            return [] if is_installed(vars(value)) else list(vars(value).values())
        case Return():
            return [value.value]
        case type():
            return [*vars(value).values(), *value.__bases__] if _is_users(value) else []
    is_ours = is_compilers(type(value).__module__) and not isinstance(value, Proxy)
    return [] if is_ours else _state_of_object(value)


def _is_users(kind: type) -> bool:
    return not is_installed(vars(module)) if (module := sys.modules.get(kind.__module__)) else True


def _state_of_function(function: FunctionType) -> list[Any]:
    state: list[Any] = list(function.__closure__ or ())
    if is_installed(function.__globals__):
        return state
    # With ``dict.get``, stand-ins for globals are not made before they are needed.
    state += [dict.get(function.__globals__, name) for name in sorted(bytecode.mentioned_names(function.__code__))]
    return [*state, function.__defaults__, function.__kwdefaults__, *vars(function).values()]


def _state_of_object(value: Any) -> list[Any]:
    state: list[Any] = [type(value)]
    for base in (list, tuple, set, frozenset, collections.deque):
        state += base.__iter__(value) if isinstance(value, base) else ()  # type: ignore[arg-type]
    if isinstance(value, dict):
        state += [*value.keys(), *value.values()]
    if isinstance(value, staticmethod | classmethod | property):
        state += [getattr(value, name, None) for name in ("__func__", "fget", "fset")]
    if type(value).__dictoffset__:
        state += vars(value).values()
    for owner in filter(lambda owner: "__slots__" in vars(owner), type(value).__mro__):
        slots = (name for name, slot in vars(owner).items() if isinstance(slot, MemberDescriptorType))
        state += [getattr(value, name, None) for name in slots]
    return state
