"""Python values as the steps that a loop carries or a branch gives, and back again.

A ``Table`` has a step for each path into a value. A path that ends in a ``Kind`` has the flag of that option:

    pair = (3, x)        ("pair", record)                       true
                         ("pair", record, 0, int, "value")      3
                         ("pair", record, 1, array, "value")    x

Where two tables have different kinds at one place, the value that is built from both is an ``Either``.
"""

import collections
import enum
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from types import CellType, NoneType
from typing import Any

import numpy as np

from ort_lite._compiler.program import constant_folding, steps
from ort_lite._compiler.program.blocks import Binding
from ort_lite._compiler.program.expressions import Size, late_in
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.syntax.backend import Return, Variable
from ort_lite._compiler.tracing import pairs
from ort_lite._compiler.tracing.alternatives import Either, Lost, either, possible
from ort_lite._compiler.tracing.array import Array, as_array, is_traced_type
from ort_lite._compiler.tracing.handlers import tracing
from ort_lite._compiler.tracing.numbers import Number
from ort_lite._compiler.tracing.recorded import Intercepting
from ort_lite._compiler.tracing.staging import Site
from ort_lite._compiler.tracing.storage import Storage

Path = tuple[Any, ...]
Fact = tuple[Any, ...]  # ("alias", path, path or storage), or "read-only", "unordered" or "appended", and a path
TRUE, FALSE = steps.constant(True), steps.constant(False)
EVERY_EXIT = ("end", "break", "continue", "return")
SIGNAL, LENGTHS = ("signal",), ("lengths",)
_NUMBERS = (bool, int, float, complex)
_EQUAL_IF_ALIKE = (NoneType, str, bytes, range, enum.Enum, np.dtype, type, Lost)


@dataclass(frozen=True)
class Kind:
    """``key`` is what two values must share to be carried as one. ``value`` is the object that one of no steps is."""

    name: str
    key: Any = None
    value: Any = field(default=None, compare=False)


@dataclass(frozen=True, eq=False)
class Columns:
    """The content of a list: a table of one item, whose steps have a first axis for the items.

    That axis is longer than ``count`` if a loop has reserved room. ``memory`` may alias each array among the items.
    """

    count: Size
    steps: Mapping[Path, Step]
    memory: Storage
    is_reserved: bool = False
    origin: object = field(default_factory=object)  # the same as long as items are only appended


class ListBase(Intercepting):
    """A list that grows in a loop or a branch. Its content is a variable of each block that can reach it."""

    def __init__(self, site: Site, content: Columns) -> None:
        self.site, self.content = site, Variable(f"list {site}", CellType(content), EVERY_EXIT)


class Table:
    """``old`` has the ids of the objects that were there before the block, and so keep their identity."""

    def __init__(self, old: Container[int] = ()) -> None:
        self.steps: dict[Path, Step] = {}
        self.counts: dict[Path, Size] = {}  # of the lists
        self.arrays: dict[Path, Any] = {}  # and the contents of lists
        self.lists: dict[Path, list[Any]] = {}  # the plain ones, which were taken apart
        self._old, self._lists = old, set[int]()

    def add(self, path: Path, value: Any, flag: Step = TRUE) -> None:
        if isinstance(value, Either):
            for own_flag, option in value.options:
                self.add(path, option, own_flag)
            return
        kind = self._kind_of(value)
        if (*path, kind) in self.steps:
            kind = _lost("a choice between two lists")
        place = (*path, kind)
        self.steps[place] = flag
        if kind.name in ("number", "scalar", "array"):
            step = steps.constant(value) if type(value) in _NUMBERS else as_array(value).step
            self.add_step(place, step)
            self.arrays.update({place: as_array(value)} if kind.name == "array" else {})
        elif kind.name == "record":
            self.lists.update({place: value} if type(value) is list else {})
            for position, member in enumerate([value.value] if isinstance(value, Return) else value):
                self.add((*place, position), member)
        elif kind.name == "list":
            self.add((*place, 0), value.content.value)
        elif kind.name == "columns":
            self.steps.update({place + inner: step for inner, step in value.steps.items()})
            self.counts[place], self.arrays[place] = value.count, value

    def add_step(self, place: Path, step: Step) -> None:
        parts = zip(("value", "imaginary"), pairs.parts(step) if pairs.is_complex(step) else [step], strict=False)
        self.steps.update({(*place, name): part for name, part in parts})

    def _kind_of(self, value: Any) -> Kind:
        kind = type(value)
        if kind is int and not -(2**63) <= value < 2**63:
            return _lost("an integer that int64 cannot hold")
        if kind in _NUMBERS or isinstance(value, Number):
            return Kind("number", value.python_type if isinstance(value, Number) else kind)
        if isinstance(value, Array | Columns) and (doubt := storage_of(value).doubt):
            return _lost(*doubt)
        is_real = (kind is np.ndarray or isinstance(value, np.generic)) and is_traced_type(value.dtype)
        if is_real or isinstance(value, Array):
            x = as_array(value)
            return Kind("scalar" if x.is_scalar or isinstance(value, np.generic) else "array", (x.dtype, len(x.sizes)))
        if kind is Columns:
            return Kind("columns")
        if kind in (tuple, Return) or (isinstance(value, tuple) and hasattr(kind, "_make")):
            return Kind("record", (kind, 1 if kind is Return else len(value)))
        if isinstance(value, _EQUAL_IF_ALIKE):
            return Kind("object", (kind, value), value)
        if id(value) in self._old:
            return Kind("object", id(value), value)
        if (kind is list or isinstance(value, ListBase)) and id(value) not in self._lists:
            self._lists.add(id(value))
            return Kind("record", (list, len(value))) if kind is list else Kind("list", (kind, value.site))
        return _lost(f"a {'shared list' if kind is list else kind.__name__} that a loop or a branch on the data made")

    def facts(self, is_outer: Callable[[Storage], bool]) -> set[Fact]:
        """What the arrays that are built from it must respect."""
        appended = {id(items) for items, _ in tracing().staging.appended}
        found: set[Fact] = {("appended", place) for place, items in self.lists.items() if id(items) in appended}
        for place, value in self.arrays.items():
            storage = storage_of(value)
            shared = storage.relatives()
            found |= {("alias", place, at) for at, x in self.arrays.items() if at != place and storage_of(x) in shared}
            found |= {("alias", place, x.family[0]) for x in shared if x.is_writable and is_outer(x.family[0])}
            if storage.may_be_read_only or (isinstance(value, Array) and not value.is_writable):
                found.add(("read-only", place))
            if isinstance(value, Array) and not value.is_in_order:
                found.add(("unordered", place))
        return found

    def completed(self, layout: Mapping[Path, Step]) -> dict[Path, Step]:
        """A step for each path of the layout that needs one. Those that this table lacks are never used."""
        options = collections.Counter(path[:-1] for path in layout if isinstance(path[-1], Kind))
        filled = {}
        for path, example in layout.items():
            is_flag, count = isinstance(path[-1], Kind), self._count_around(path)
            if is_flag and options[path[:-1]] > 1:
                flag = self.steps.get(path, FALSE)
                filled[path] = flag if count is None else steps.broadcast(flag, flag.shape or (count,))
            elif not is_flag:
                filled[path] = self.steps.get(path) or _placeholder(example, count)
        return filled

    def _count_around(self, path: Path) -> Size | None:
        """The length of the list whose column this is."""
        ends = [
            end for end in range(len(path)) if path[:end] in self.counts or path[end - 1 : end] == (Kind("columns"),)
        ]
        return self.counts.get(path[: ends[0]], 0) if ends else None


def _lost(what: str, way_out: str = "carry arrays, numbers and tuples of them") -> Kind:
    return Kind("object", lost := Lost(what, way_out), lost)


def storage_of(value: Any) -> Storage:
    return value.memory if isinstance(value, Columns) else value.storage


def _placeholder(example: Step, count: Size | None) -> Step:
    if count is None and example.is_known:
        return example
    known = tracing()
    bound = {x.size for level in known.levels for x in level.effects if isinstance(x, Binding)}
    shape = [size if late_in(size) <= bound.union(known.staging.turns) else 0 for size in example.shape]
    if count is None and shape:
        return steps.unwritten(shape, example.dtype)
    return steps.broadcast(steps.constant(0, example.dtype), shape if count is None else [count, *shape[1:]])


def layout_of(*tables: Mapping[Path, Step]) -> dict[Path, Step]:
    """All their paths, each with the first step that it has."""
    layout: dict[Path, Step] = {}
    for table in tables:
        layout |= {path: step for path, step in table.items() if path not in layout}
    return layout


class Builder:
    """Makes values of a layout again, from the steps that ``Table.completed`` asks for."""

    def __init__(
        self, layout: Iterable[Path], found: Mapping[Path, Step], facts: set[Fact], reserved: Mapping[Path, Size] = {}
    ) -> None:
        self._layout, self._steps, self._facts, self._reserved = list(layout), found, facts, reserved
        self._storages: dict[Path, Storage] = {}

    def has(self, path: Path) -> bool:
        return bool(self.kinds_at(path))

    def kinds_at(self, path: Path) -> list[Kind]:
        return [place[-1] for place in self._layout if place[:-1] == path and isinstance(place[-1], Kind)]

    def value(self, path: Path) -> Any:
        options = [(self._steps.get((*path, kind), TRUE), kind) for kind in self.kinds_at(path)]
        options = [option for option in options if option[0] is not FALSE] or options[:1]
        value = either((flag, self._option((*path, kind))) for flag, kind in options)
        if path != SIGNAL:
            staging = tracing().staging
            staging.may_be_none |= isinstance(value, Either) and any(x is None for x in possible(value))
            staging.may_be_bool |= any(isinstance(x, Number) and x.python_type is bool for x in possible(value))
        return value

    def step_at(self, place: Path) -> Step:
        real, imaginary = self._steps[*place, "value"], self._steps.get((*place, "imaginary"))
        return pairs.pair(real, imaginary) if imaginary else real

    def _option(self, place: Path) -> Any:
        kind = place[-1]
        match kind.name:
            case "number":
                step = self.step_at(place)
                return constant_folding.array_of(step).item() if step.is_known else Number(step)
            case "scalar":
                return Array(Storage(self.step_at(place)), is_scalar=True)
            case "array":
                storage = self._storage(place, self.step_at(place))
                return Array(storage, is_in_order=("unordered", place) not in self._facts)
            case "record":
                maker, members = kind.key[0], [self.value((*place, at)) for at in range(kind.key[1])]
                lost = [x for member in members for x in possible(member) if type(x) is Lost]
                if lost and maker is not Return:
                    return lost[0]
                made = maker(members) if maker in (tuple, list) else maker(*members)
                if ("appended", place) in self._facts:
                    tracing().staging.appended.append((made, members))
                return made
            case "list":
                return kind.key[0](kind.key[1], self.value((*place, 0)))
            case "columns":
                return self._columns(place)
        return kind.value

    def _columns(self, place: Path) -> Columns:
        inner = [path for path in self._layout if path[: len(place)] == place and path != place]
        columns = {path[len(place) :]: self._steps.get(path, TRUE) for path in inner}
        counted = [columns[LENGTHS]] if LENGTHS in columns else [step for step in columns.values() if step.shape]
        count = self._reserved.get(place, counted[0].shape[0] if counted else 0)
        return Columns(count, columns, self._storage(place, TRUE), place in self._reserved)

    def _storage(self, place: Path, step: Step) -> Storage:
        storage = self._storages[place] = Storage(step)
        storage.may_be_read_only = ("read-only", place) in self._facts
        for name, one, *other in self._facts:
            if name == "alias" and place in (one, *other):
                relative = other[0] if one == place else one
                if found := relative if isinstance(relative, Storage) else self._storages.get(relative):
                    storage.alias(found)
        return storage
