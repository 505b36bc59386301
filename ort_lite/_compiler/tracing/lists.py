"""Lists that grow in a loop or a branch on the data. The items are held as arrays, with a first axis for the list.

    keep = []                     keep: int64[0]
    while ...: keep.append(i)     keep: int64[size], joined with i[None] in each turn
    np.array(keep)                a copy of that

Where arrays differ in the sizes of some axes, those are merged into the first, and ``LENGTHS`` has them for each item.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.steps import INT64, Step
from ort_lite._compiler.tracing import shapes
from ort_lite._compiler.tracing.alternatives import Lost
from ort_lite._compiler.tracing.array import Array, as_array, mapped, new
from ort_lite._compiler.tracing.assumptions import refuse
from ort_lite._compiler.tracing.branches import as_integer, readable
from ort_lite._compiler.tracing.carried import (
    LENGTHS,
    TRUE,
    Builder,
    Columns,
    Fact,
    Kind,
    ListBase,
    Path,
    Table,
    layout_of,
    storage_of,
)
from ort_lite._compiler.tracing.claims import at_least
from ort_lite._compiler.tracing.dispatch import implements, leaves, record_call
from ort_lite._compiler.tracing.handlers import tracing
from ort_lite._compiler.tracing.iteration import Items
from ort_lite._compiler.tracing.numbers import number_for
from ort_lite._compiler.tracing.selection import taken
from ort_lite._compiler.tracing.staging import Site
from ort_lite._compiler.tracing.storage import Storage
from ort_lite._compiler.tracing.views import moveaxis

_AS_ARRAY = "make an array of it first, with np.array, np.stack or np.concatenate"
_JOINING = (np.stack, np.concatenate, np.vstack, np.hstack, np.column_stack)
_LONGEST_LISTED = 16  # of the vectors that ``tolist`` takes apart
_HELD = ("number", "scalar", "array", "record")


class GrowingList(ListBase):
    @classmethod
    def of(cls, site: Site, items: list[Any]) -> "GrowingList":
        made = cls(site, Columns(0, {}, Storage(TRUE)))
        made.extend(items)
        return made

    @property
    def real_type(self) -> type:
        return list

    @property
    def columns(self) -> Columns:
        columns: Columns = readable(self.content.value)
        columns.memory.read(())
        if self.site in tracing().lessons.lists_of_lists:
            _refuse_changed_items()
        return columns

    @property
    def length(self) -> Any:
        return number_for(self.columns.count)

    @property
    def _ragged(self) -> tuple[int, ...]:
        return tracing().lessons.ragged_axes.get(self.site, ())

    def _learn_ragged(self, axes: Sequence[int]) -> NoReturn:
        tracing().lessons.ragged_axes[self.site] = tuple(dict.fromkeys(axes))
        tracing().start_again()

    def append(self, item: Any) -> None:
        self._append_rows(self._as_row(item))

    def _append_rows(self, rows: Table) -> None:
        old, count = self.columns, rows.counts[()]

        def longer(column: Step, part: Step) -> Step:
            if not old.is_reserved:
                return steps.concatenate([column, part], 0)
            return steps.update(column, steps.slice_of(steps.places_of(column), 0, old.count, count), part)

        self._merge(rows, longer, old.count + count)

    def __setitem__(self, key: Any, item: Any) -> None:
        if isinstance(key := as_integer(key), slice) or self._ragged:
            refuse("this assignment to a list that grows in a loop", "assign one item, to items of one shape")
        count = self.columns.count
        place = new(steps.counting(count))[key]

        def replaced(column: Step, part: Step) -> Step:
            return steps.update(column, taken(steps.places_of(column), 0, place.step), part)

        self._merge(self._as_row(item), replaced, count)

    def _merge(self, rows: Table, combine: Callable[[Step, Step], Step], count: Size) -> None:
        """``combine`` makes each new column from the old one, and that of the rows."""
        old, whole = self.columns, Table()
        layout = layout_of(old.steps, rows.steps)
        whole.steps, whole.counts[()] = dict(old.steps), _capacity(old)
        joined = whole.completed(layout)
        for path, part in rows.completed(layout).items():
            joined[path] = Storage(combine(joined[path], self._fitted(part, joined[path]))).held
        memory = Storage(TRUE)
        for storage in (*old.memory.aliases, *(x for y in rows.arrays.values() for x in storage_of(y).relatives())):
            memory.alias(storage)
        columns = dict.fromkeys(layout, TRUE) | joined
        self.content.value = dataclasses.replace(old, count=count, steps=columns, memory=memory)

    def _as_row(self, item: Any) -> Table:
        """The columns of a list of this one item."""
        row = Table()
        if isinstance(item, GrowingList):
            tracing().lessons.lists_of_lists.add(self.site)
            inner, item = item, item.stacked().copy()
            inner.content.value = Lost("a list that grows, after it was appended to another,", "append np.array(row)")
        row.add((), item)
        row.counts[()] = 1
        kinds = [path[-1] for path in row.steps if isinstance(path[-1], Kind)]
        for items in row.lists.values():
            tracing().lessons.lists_of_lists.add(self.site)
            tracing().staging.appended.append((items, list(items)))
        if len(kinds) == len(row.steps) or any(kind.name not in _HELD for kind in kinds):
            refuse("a list that grows in a loop or a branch on the data, with such an item", "append numbers or arrays")
        if self._ragged:
            if not isinstance(x := item, Array | np.ndarray) or max(self._ragged) >= x.ndim:
                refuse("a list that holds arrays of several shapes, and other items too", "use one list for each")
            x = moveaxis(as_array(x), self._ragged, range(len(self._ragged)))
            lengths = x.sizes[: len(self._ragged)]
            row.add_step(next(iter(row.steps)), steps.reshape(x.step, (math.prod(lengths), *x.sizes[len(lengths) :])))
            row.steps[LENGTHS] = steps.concatenate([steps.reshape(steps.size_value(n), (1, 1)) for n in lengths], 1)
            return row
        for path, step in row.steps.items():
            row.steps[path] = (
                step if step is TRUE and isinstance(path[-1], Kind) else steps.reshape(step, (1, *step.shape))
            )
        return row

    def _fitted(self, part: Step, column: Step) -> Step:
        part = shapes.lined_up(part, (part.shape[0], *column.shape[1:]))
        differing = [axis for axis in range(1, len(part.shape)) if part.shape[axis] != column.shape[axis]]
        if differing:
            others = [axis for axis in range(len(part.shape) - 1 + len(self._ragged)) if axis not in self._ragged]
            self._learn_ragged([*self._ragged, *(others[axis - 1] for axis in differing)])
        return part

    def extend(self, items: Any) -> None:
        rows, lessons = Table(), tracing().lessons
        if isinstance(items, GrowingList) and not self._ragged and not items._ragged:
            rows.steps, rows.counts[()], rows.arrays[()] = items._filled(), items.columns.count, items.columns
            lessons.lists_of_lists |= {self.site} if items.site in lessons.lists_of_lists else set()
        elif isinstance(items, Array) and items.ndim and not self._ragged:
            place = (Kind("array" if items.ndim > 1 else "scalar", (items.dtype, items.ndim - 1)),)
            rows.steps[place], rows.counts[()] = TRUE, items.sizes[0]
            rows.add_step(place, items.step)
            rows.arrays.update({place: items} if items.ndim > 1 else {})
        else:
            for item in list(items):
                self.append(item)
        if rows.steps:
            self._append_rows(rows)

    def insert(self, index: Any, item: Any) -> None:
        rest = self[index:]
        self.content.value = self[:index].columns
        self.append(item)
        self.extend(rest)

    def clear(self) -> None:
        self.content.value = Columns(0, {}, Storage(TRUE))

    def copy(self) -> "GrowingList":
        return GrowingList(self.site, Columns(self.columns.count, self._filled(), self.columns.memory))

    def __iadd__(self, items: Any) -> Any:
        if isinstance(items, Array | np.ndarray):  # numpy adds then
            self._refuse()
        self.extend(items)
        return self

    def __add__(self, other: Any) -> Any:
        return self.copy().__iadd__(other) if isinstance(other, list | GrowingList) else self._refuse()

    def __radd__(self, other: Any) -> Any:
        return GrowingList.of(self.site, other).__iadd__(self) if type(other) is list else self._refuse()

    def pop(self, index: Any = -1) -> Any:
        if type(index) is not int or index not in (0, -1) or self._ragged:
            refuse("this pop from a list that grows in a loop", "pop the first or the last of items of one shape")
        tracing().require(at_least(self.columns.count, 1), IndexError, "pop from empty list")
        item = self[index]
        self.content.value = self._part(slice(1, None) if index == 0 else slice(-1))
        return item

    def reverse(self) -> None:
        self.content.value = self._part(slice(None, None, -1))

    def _filled(self) -> dict[Path, Step]:
        """The columns, without the room that is reserved."""
        columns = self.columns
        if not columns.is_reserved:
            return dict(columns.steps)
        return {at: steps.slice_of(x, 0, 0, columns.count) if x.shape else x for at, x in columns.steps.items()}

    def _part(self, part: slice) -> Columns:
        if self._ragged:
            refuse("a slice of a list of arrays of several shapes", _AS_ARRAY)
        kept = {path: new(step)[part].step if step.shape else step for path, step in self._filled().items()}
        return Columns(new(steps.counting(self.columns.count))[part].sizes[0], kept, self.columns.memory)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key := as_integer(key), slice):
            return GrowingList(self.site, self._part(key))
        columns = self._filled()
        if self.site in tracing().lessons.lists_of_lists:
            refuse("reading an item of a list of lists that grows in a loop", "append tuples, or np.array(row)")
        if not columns:
            raise IndexError("list index out of range")
        found = {
            path: new(step)[key, ...].step if step.shape else step for path, step in columns.items() if not self._ragged
        }
        found = found or self._ragged_item(columns, key)
        arrays = [path for path in columns if isinstance(path[-1], Kind) and path[-1].name == "array"]
        shared = [self.columns.memory, *self.columns.memory.aliases]
        facts: set[Fact] = {("alias", path, storage) for path in arrays for storage in shared}
        facts |= {(name, path) for path in arrays for name in ("read-only", "unordered")}
        return Builder(columns, found, facts).value(())

    def _ragged_item(self, columns: dict[Path, Step], key: Any) -> dict[Path, Step]:
        lengths = new(columns.pop(LENGTHS))
        counts = lengths.prod(1)
        start, sizes = (np.cumsum(counts) - counts)[key], [_size(length) for length in lengths[key]]
        pieces = {
            path: steps.slice_of(step, 0, _size(start), math.prod(sizes))
            for path, step in columns.items()
            if step.shape
        }
        return {path: self._unmerged(step, (), sizes).step for path, step in pieces.items()}

    def _unmerged(self, column: Step, leading: tuple[Size, ...], lengths: Sequence[Size]) -> Array:
        """With the ragged axes back in their places."""
        whole, first = new(steps.reshape(column, (*leading, *lengths, *column.shape[1:]))), len(leading)
        return moveaxis(whole, range(first, first + len(lengths)), [first + axis for axis in self._ragged])

    def _common_lengths(self, skipped: int = 0) -> list[Size]:
        if not self._ragged:
            return []
        lengths = new(self.columns.steps[LENGTHS])[:, skipped:]
        longest = lengths.max(0, initial=0)
        tracing().check((lengths == longest).all().step, ValueError, "the arrays in the list differ in shape")
        return [*map(_size, longest)]

    def stacked(self, dtype: Any = None) -> Array:
        """As ``np.array`` gives it. An empty list gets the type and the axes that its items would have."""
        columns = self._filled()
        if not columns:
            return new(steps.constant(np.array([], dtype)))
        builder = Builder(columns, columns, set())
        return self._stacked((), builder, columns, _settled_type(builder, columns) if dtype is None else dtype)

    def _stacked(self, path: Path, builder: Builder, columns: dict[Path, Step], dtype: Any) -> Array:
        whole: Any = None
        part: Any
        for kind in builder.kinds_at(path):
            place = (*path, kind)
            if kind.name == "record":
                members = [self._stacked((*place, at), builder, columns, dtype) for at in range(kind.key[1])]
                part = np.stack(members, 1)
            else:
                part = new(builder.step_at(place))
                part = (
                    self._unmerged(part.step, (self.columns.count,), self._common_lengths()) if self._ragged else part
                )
                part = part if dtype is None else _converted(part, dtype, kind.key is int)
            if whole is not None and (whole.dtype != part.dtype or whole.sizes != part.sizes):
                refuse("an array of a list whose items differ in type", "pass dtype=, or append items of one type")
            flag = steps.reshape(columns[place], (*columns[place].shape, *[1] * (part.ndim - 1)))
            whole = part if whole is None else np.where(new(flag), part, whole)
        return whole

    def joined(self, axis: int) -> Array:
        """As ``np.concatenate`` gives it."""
        if not self._ragged:
            whole = self.stacked()
            axis = shapes.one_axis(axis, whole.ndim - 1)
            shape = steps.with_size(whole.sizes[1:], axis, whole.sizes[0] * whole.sizes[axis + 1])
            return new(steps.reshape(moveaxis(whole, 0, axis).step, shape))
        columns = self._filled()
        builder = Builder(columns, columns, set())
        kind, *others = builder.kinds_at(())
        if others:
            refuse("an array of a list whose items differ in type", "append items of one type")
        if (axis := shapes.one_axis(axis, kind.key[1])) != self._ragged[0]:
            if tracing().lessons.joined_axis.setdefault(self.site, axis) != axis:
                refuse("joining one list of arrays of several shapes along two axes", "use a list for each")
            self._learn_ragged([axis, *self._ragged])
        tracing().lessons.joined_axis.setdefault(self.site, axis)
        column = builder.step_at((kind,))
        total = column.shape[0] if len(self._ragged) == 1 else _size(new(columns[LENGTHS])[:, 0].sum())
        return self._unmerged(column, (), [total, *self._common_lengths(1)] if self._ragged[1:] else [total])

    def __iter__(self) -> Items:
        columns = self.columns

        def item(position: Size) -> Any:
            return self[number_for(position)]

        def verify() -> None:
            if self.content.value is not columns:
                refuse("a change to a list while a loop runs over it", "loop with while and an index")

        return Items(columns.count, item, self, verify)

    def __reversed__(self) -> Items:
        return iter(self).backwards()

    def __len__(self) -> int:
        return operator.index(self.length)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(list, name):
            raise AttributeError(f"'list' object has no attribute {name!r}")
        refuse(f".{name} of a list that grows in a loop or a branch on the data", _AS_ARRAY)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return record_call(function, arguments, keywords)

    def _refuse(self, *unused: Any, **ignored: Any) -> NoReturn:
        refuse("this use of a list that grows in a loop or a branch on the data", _AS_ARRAY)

    __array__ = __delitem__ = __contains__ = __repr__ = _refuse
    __mul__ = __rmul__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def _refuse_changed_items() -> None:
    """The columns hold what an inner list had when it was appended, but Python's list would follow it."""
    for items, then in tracing().staging.appended:
        if len(items) != len(then) or not all(map(operator.is_, items, then)):
            refuse("a change to a list after it was appended to one that grows in a loop", "append list(row)")


def _settled_type(builder: Builder, columns: dict[Path, Step]) -> Any:
    """The type of the array, if the members that every item has decide it, as ``x`` does in ``(x, 0 if c else x)``."""
    types = {path[:-1]: builder.step_at(path[:-1]).dtype for path in columns if path[-1] == "value"}

    def is_in_every_item(place: Path) -> bool:
        return all(len(builder.kinds_at(place[:at])) == 1 for at in range(0, len(place), 2))

    certain = [dtype for place, dtype in types.items() if is_in_every_item(place)]
    common = np.result_type(*types.values())
    return common if certain and np.result_type(*certain) == common else None


def _capacity(columns: Columns) -> Size:
    return next(x.shape[0] for x in columns.steps.values() if x.shape) if columns.is_reserved else columns.count


def _size(length: Array) -> Size:
    return tracing().computed(length.step)


def _converted(column: Array, dtype: Any, is_python_int: bool) -> Array:
    converted = column.astype(dtype)
    if is_python_int and converted.dtype.kind in "iu" and converted.dtype != INT64:
        fits = (converted == column).all()
        tracing().check(fits.step, OverflowError, f"a Python integer is out of bounds for {converted.dtype}")
    return converted


@implements(np.ndarray.tolist)
def _tolist(x: Array) -> Any:
    if not x.sizes:
        return x.as_number()
    if x.ndim > 1 or (isinstance(x.sizes[0], int) and x.sizes[0] <= _LONGEST_LISTED):
        return [_tolist(row) for row in x]
    table, place = Table(), (Kind("number", type(x.dtype.type().item())),)
    table.add_step(place, x.in_python_type())
    return GrowingList(np.ndarray.tolist, Columns(x.sizes[0], {place: TRUE} | table.steps, Storage(TRUE)))


@implements(GrowingList)
def _call(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    items, *others = arguments or (None,)
    if isinstance(items, GrowingList) and function in _JOINING:
        tracing().require(at_least(items.columns.count, 1), ValueError, "need at least one array to join")
        return _join(function, items, *others, **keywords)
    if isinstance(items, GrowingList) and function in (np.array, np.asarray):
        dtype = others[0] if others else keywords.get("dtype")
        return record_call(function, (items.stacked(dtype).copy(), *others), keywords)
    lists = [leaf for leaf in leaves((arguments, keywords)) if isinstance(leaf, GrowingList)]
    given, named = mapped((arguments, dict(keywords)), lambda leaf: leaf.stacked() if leaf is lists[0] else leaf)
    return record_call(function, given, named)


def _join(function: Any, items: GrowingList, axis: Any = 0, **options: Any) -> Array:
    (kind, *_) = next(iter(items.columns.steps))
    rank = kind.key[1] if kind.name == "array" else items.stacked(options.get("dtype")).ndim - 1
    if axis is None:
        refuse("joining a list that grows in a loop with axis=None", "append flat arrays")
    if function is np.concatenate or (rank >= (1 if function is np.hstack else 2) and function is not np.stack):
        whole = items.joined({np.vstack: 0, np.hstack: min(rank - 1, 1), np.column_stack: 1}.get(function, axis))
    else:
        whole = items.stacked(options.get("dtype"))
        whole = whole[:, None] if rank == 0 and function in (np.vstack, np.column_stack) else whole
        whole = moveaxis(whole, 0, shapes.one_axis(1 if function is np.column_stack else axis, whole.ndim))
    return record_call(np.concatenate, ([whole],), options)
