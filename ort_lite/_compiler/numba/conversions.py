"""Traced objects as numba sees them, and the conversions between the two."""

import functools
import math
import operator
from types import MethodType
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.extending import models, register_model

from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.trace import Traced
from ort_lite._compiler.vectors.vector import BOOL, FLOAT64, INT64, Vector, constant, scalar


class RunTime(types.Type):
    """A traced object, or with ``method`` one of its bound methods."""

    def __init__(self, prototype: Traced, method: str | None = None) -> None:
        self.prototype, self.method = prototype.holding(None), method
        super().__init__(f"{prototype!r}.{method}" if method else repr(prototype))

    @functools.cached_property
    def key(self) -> Any:
        return repr(self.prototype.key), self.method


class CompileTime(types.Dummy):
    """Any Python object that is fixed when the kernel compiles: a function, a dtype, a string."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(getattr(value, "__name__", None) or repr(value))

    @property
    def key(self) -> Any:
        by_value = isinstance(self.value, str | np.dtype | MethodType)
        return (type(self.value), self.value) if by_value else id(self.value)


@register_model(RunTime)
class _RunTimeModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: RunTime) -> None:
        super().__init__(manager, numba_type, numba_type.prototype.llvm_type)


register_model(CompileTime)(models.OpaqueModel)


def is_ours(numba_type: Any) -> bool:
    return isinstance(numba_type, RunTime | CompileTime)


def type_of(item: Any, literal: bool = True) -> Any:
    if isinstance(item, Vector) and not item.lanes:
        return types.boolean if item.dtype == BOOL else getattr(types, item.dtype.name)
    if isinstance(item, Traced):
        return RunTime(item)
    if isinstance(item, MethodType) and isinstance(item.__self__, Traced):
        return RunTime(item.__self__, item.__name__)
    if isinstance(item, tuple):
        if hasattr(item, "_fields"):  # numba could not merge two records that hold different constants
            return types.BaseTuple.from_types([type_of(member, literal=False) for member in item], type(item))
        return types.BaseTuple.from_types([type_of(member, literal) for member in item])
    if isinstance(item, bool | int) and literal:
        return types.literal(item)
    if isinstance(item, bool | int | float | np.number | np.bool_):
        return type_of(Vector(_dtype_of_number(item), 0, None))
    return types.none if item is None else CompileTime(item)


def _dtype_of_number(number: Any) -> Any:
    plain = {bool: BOOL, int: INT64, float: FLOAT64}.get(type(number))
    return np.promote_types(number.dtype, np.float32 if number.dtype.kind == "f" else bool) if plain is None else plain


def to_numba(context: Any, item: Any, numba_type: Any) -> Any:
    """The LLVM value that stands for ``item`` as ``numba_type``, which is its own type or a wider one."""
    code = trace.builder()
    if isinstance(numba_type, types.BaseTuple):
        members = [to_numba(context, *pair) for pair in zip(item, numba_type, strict=True)]
        return context.make_tuple(code, numba_type, members)
    if isinstance(numba_type, types.Literal) and not isinstance(item, Traced):
        return context.get_constant(numba_type.literal_type, item)
    own_type = type_of(item, literal=False)
    if isinstance(own_type, types.Dummy):
        value = context.get_dummy_value()
    elif isinstance(item, Traced | MethodType):
        value = (item.__self__ if isinstance(item, MethodType) else item).value  # type: ignore[attr-defined]
    else:
        value = constant(item, _dtype_of_number(item)).value
    return context.cast(code, value, own_type, numba_type)


def from_numba(context: Any, value: Any, numba_type: Any) -> Any:
    if isinstance(numba_type, RunTime):
        item = numba_type.prototype.holding(value)
        return getattr(item, numba_type.method) if numba_type.method else item
    if isinstance(numba_type, types.SliceType):
        parts = context.make_helper(trace.builder(), numba_type, value)
        return slice(scalar(parts.start), scalar(parts.stop), scalar(parts.step) if numba_type.has_step else None)
    if isinstance(numba_type, types.BaseTuple):
        values = cgutils.unpack_tuple(trace.builder(), value, len(numba_type))
        members = tuple(from_numba(context, *pair) for pair in zip(values, numba_type, strict=True))
        return numba_type.instance_class._make(members) if isinstance(numba_type, types.BaseNamedTuple) else members
    if isinstance(numba_type, types.Literal):
        return numba_type.literal_value
    if isinstance(numba_type, types.Boolean | types.Integer | types.Float):
        return scalar(value, np.dtype(numba_type.name))
    return _compile_time_value(numba_type)


def _compile_time_value(numba_type: Any) -> Any:
    if isinstance(numba_type, CompileTime):
        return numba_type.value
    if isinstance(numba_type, types.NumberClass):
        return getattr(np, numba_type.instance_type.name)
    if isinstance(numba_type, types.NamedTupleClass):
        return numba_type.instance_class
    if isinstance(numba_type, types.Function):
        return numba_type.typing_key
    if numba_type == types.none:
        return None
    raise TypeError(
        f"a value of type {numba_type} cannot be used here; kernels have numbers, tuples, tensors and vectors"
    )


def _length(item: Any) -> Any:
    return item.length() if hasattr(item, "length") else len(item)


def _extreme(prefers: Any, *items: Any) -> Any:
    def choose(best: Any, candidate: Any) -> Any:
        is_better = prefers(candidate, best)
        return (
            np.where(is_better, candidate, best) if isinstance(is_better, Vector) else candidate if is_better else best
        )

    return functools.reduce(choose, items[0] if len(items) == 1 else items)


def _product(items: Any) -> Any:
    return items.product() if hasattr(items, "product") else functools.reduce(operator.mul, items, 1)


def substitute(function: Any) -> Any:
    """Python insists on real numbers from these built-ins, so tracing has its own."""

    function = np.int64 if function is int else np.float64 if function is float else function
    if isinstance(function, type) and issubclass(function, np.number | np.bool_):
        return trace.inline(lambda item: item.astype(function) if isinstance(item, Vector) else function(item))
    replacements: dict[Any, Any] = {
        len: _length,
        math.prod: _product,
        min: functools.partial(_extreme, operator.lt),
        max: functools.partial(_extreme, operator.gt),
    }
    found = next((replacement for known, replacement in replacements.items() if known is function), None)
    return function if found is None else functools.partial(found)
