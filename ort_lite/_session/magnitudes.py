"""Bounds a model's integers from its outline, since some of the runtime's int64 kernels are wrong only on large ones.

In ``Max(Add(ids, 1), Cast(Less(a, b)))`` the second operand is at most 1, and the first is at most 1 more than the
input ``ids``. So the node keeps its kernel, and each run checks that ``ids`` is within a limit.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ort_lite._session.outline import Message, Outline, Value, array_in, attribute_of, code_in, domain_of, inputs_of

Limits = dict[str, int]  # for some of the graph's inputs, the largest magnitude that the runtime's kernels may get

_SIZE = 2.0**14  # stands for any dimension, in arithmetic on sizes
_LIMITS = (2**20, 2**8, 1)  # for an input, tried in order; token ids fit the first, and masks the last
_ORDERED, _SUMMED, _EXACT_IN_FLOAT64 = 2.0**31, 2.0**22, 2.0**53  # the second leaves room for 2^31 terms
INTEGER_CODES = (6, 7)  # of the inputs that a run can check
_BOOL = 9
# By type: uint8, int8, uint16, int16, bool, and uint32 and uint64, which wrap a small negative number to a large one.
_WHOLE_RANGE = {2: 2.0**8, 3: 2.0**7, 4: 2.0**16, 5: 2.0**15, _BOOL: 1.0, 12: math.inf, 13: math.inf}
_TINY = 2.0**-64


class _Bound(NamedTuple):
    magnitude: float
    inputs: frozenset[str] = frozenset()  # that must be within the limit


def _power(base: float, exponent: float) -> float:
    if base <= 1:
        return 1.0
    return base**exponent if math.log2(base) * exponent < 64 else math.inf


def _product(x: float) -> float:
    """A product of sizes is the size of a tensor."""
    return _SIZE**2 if _SIZE <= x <= _SIZE**2 else _power(x, math.inf)


_SELECT = """
    Abs Cast CastLike Ceil Compress Expand Flatten Floor Gather GatherElements GatherND Identity Neg ReduceMax
    ReduceMean ReduceMin Relu Reshape Round Slice Split Sqrt Squeeze Tile Transpose Trilu Unsqueeze
"""
_COMPARE = "And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Sigmoid Sign Xor"
_COUNT = "ArgMax ArgMin NonMaxSuppression NonZero Shape"

# For an operator, the inputs that bound its result, and how they do.
_RULES: dict[str, tuple[slice, Callable[[Sequence[float]], float]]] = {
    **dict.fromkeys([*_SELECT.split(), "Div"], (slice(1), max)),
    **dict.fromkeys(_COMPARE.split(), (slice(0), lambda _: 1.0)),
    **dict.fromkeys(_COUNT.split(), (slice(0), lambda _: _SIZE)),
    **dict.fromkeys(("Clip", "Concat", "Max", "Min"), (slice(None), max)),
    **dict.fromkeys(("Add", "Sub"), (slice(None), sum)),
    **dict.fromkeys(("CumSum", "ReduceSum"), (slice(1), lambda x: x[0] * _SIZE)),
    "Log": (slice(0), lambda _: 745.0),
    "Mod": (slice(1, 2), max),
    "Mul": (slice(None), math.prod),
    "Pad": (slice(0, 3, 2), max),
    "Pow": (slice(2), lambda x: _power(*x)),
    "Range": (slice(2), max),
    "ReduceProd": (slice(1), lambda x: _product(x[0])),
    "Size": (slice(0), lambda _: _SIZE**2),
    "Where": (slice(1, 3), max),
}

# For a faulty kernel, whether it is right on operands of these magnitudes. The others order their operands.
_IS_EXACT: dict[str, Callable[[Sequence[float]], bool]] = {
    "Einsum": lambda x: math.prod(x) < _SUMMED,
    "Mod": lambda x: max(x) < _EXACT_IN_FLOAT64,
    "Pow": lambda x: _power(*x) < _EXACT_IN_FLOAT64,
    "ReduceL1": lambda x: x[0] < _SUMMED,
    "ReduceMean": lambda x: x[0] < _SUMMED,
    "ReduceProd": lambda x: _product(x[0]) < _EXACT_IN_FLOAT64,
    "ReduceSum": lambda x: x[0] < _SUMMED,
    "ReduceSumSquare": lambda x: x[0] * x[0] < _SUMMED,
}


def input_limits(outline: Outline, nodes: Iterable[tuple[str, list[Value]]]) -> Limits | None:
    """The limits within which these int64 nodes, each an ``op_type`` and its inputs, are right. None if none do."""
    analyses, limits = [_Bounds(outline, limit) for limit in _LIMITS], Limits()
    for op_type, operands in nodes:
        is_exact = _IS_EXACT.get(op_type, lambda x: max(x) < _ORDERED)
        for bounds in analyses:
            try:
                found = [bounds.of(value) for value in operands if not _is_open_end(op_type, value)]
                if is_exact([bound.magnitude for bound in found]) and not bounds.multiplies_inputs(op_type, found[0]):
                    break
            except (RecursionError, TypeError, ValueError, IndexError):  # a long chain, or a node that is not valid
                return None
        else:
            return None
        limits |= {name: min(bounds.limit, limits.get(name, bounds.limit)) for x in found for name in x.inputs}
    return limits


def _is_open_end(op_type: str, value: Value) -> bool:
    """Exporters write the limits of int64 for "no bound". Their upper halves are those of no small number."""
    array = array_in(value.definition) if op_type in ("Clip", "Max", "Min") else None
    return array is not None and bool(np.all(np.abs(array, dtype=np.float64) == 2.0**63))


class _Bounds:
    def __init__(self, outline: Outline, limit: int) -> None:
        self._outline, self.limit = outline, limit
        self._known: dict[Value, _Bound] = {}
        weights = {tensor.get("name") for tensor in outline.scopes[0].graph.get("initializer", ())}
        self._fed = {id(found) for found in outline.inputs if found.get("name") not in weights}

    def of(self, value: Value) -> _Bound:
        if value not in self._known:
            self._known[value] = self._compute(value)
        return self._known[value]

    def _compute(self, value: Value) -> _Bound:
        if sources := self._outline.sources_of(value):
            return self._combined(sources, max)
        definition = value.definition
        op_type = "" if domain_of(definition) else definition.get("op_type", "")
        if op_type == "ConstantOfShape":
            return self._given(attribute_of(definition, "value").get("t", {"data_type": _BOOL}))
        if op_type == "Cast" and (code := attribute_of(definition, "to").get("i")) in _WHOLE_RANGE:
            return _Bound(_WHOLE_RANGE[code])
        if op_type == "TopK":
            is_indices = value.name != definition["output"][0]
            return _Bound(_SIZE) if is_indices else self.of(inputs_of(definition, value.scope)[0])
        if op_type not in _RULES:
            return self._given(definition)
        positions, rule = _RULES[op_type]
        operands = inputs_of(definition, value.scope)
        bound = self._combined(operands[positions], rule)
        if op_type == "Div":
            return bound._replace(magnitude=bound.magnitude / self._least(operands[1]))
        return _Bound(math.inf) if self.multiplies_inputs(op_type, bound) else bound

    def multiplies_inputs(self, op_type: str, operand: _Bound) -> bool:
        """Their product has no bound, unlike one of sizes."""
        return op_type == "ReduceProd" and bool(operand.inputs) and self.limit > 1

    def _combined(self, values: Iterable[Value], rule: Callable[[Sequence[float]], float]) -> _Bound:
        bounds = [self.of(value) for value in values if value.name]
        inputs = frozenset[str]().union(*(bound.inputs for bound in bounds))
        return _Bound(rule([max(bound.magnitude, 1.0) for bound in bounds]), inputs)

    def _least(self, divisor: Value) -> float:
        """At most 1. A divisor that comes from sizes or integers is taken to be no less."""
        if (array := array_in(divisor.definition)) is not None:
            return np.abs(array, dtype=np.float64).min(initial=1).item() or _TINY
        return 1.0 if self.of(divisor).magnitude < math.inf else _TINY

    def _given(self, definition: Message) -> _Bound:
        """Of an input or a constant."""
        if (code := code_in(definition)) in _WHOLE_RANGE:
            return _Bound(_WHOLE_RANGE[code])
        if id(definition) in self._fed and code in INTEGER_CODES:
            return _Bound(self.limit, frozenset([definition.get("name", "")]))
        array = array_in(definition)
        if array is None or np.isnan(array).any():
            return _Bound(math.inf)
        return _Bound(np.abs(array, dtype=np.float64).max(initial=1).item())
