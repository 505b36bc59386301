"""The body of a loop: one element's value, as a function of the loop's indices."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_lite._base.element_types import DType
from ort_lite._compiler.program.expressions import (
    Atom,
    Index,
    Size,
    Variable,
    atoms_of,
    computed,
    nested_atoms,
    terms_of,
    variables_of,
)
from ort_lite._compiler.program.interning import Interning
from ort_lite._compiler.program.sizes import is_nonnegative, quotient
from ort_lite._compiler.program.steps import Special

_ONE_INSTRUCTION = {
    *(np.add, np.subtract, np.multiply, np.negative, np.positive, np.absolute, np.fabs, np.square, np.where),
    *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal, np.isnan, np.isinf, np.isfinite),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.left_shift, np.right_shift, np.copysign),
    *(np.logical_and, np.logical_or, np.logical_xor, np.logical_not, np.maximum, np.minimum, np.sign),
    *(np.floor, np.ceil, np.trunc, np.rint, Special.CAST, Special.BITS),
}


def cost_of(function: Any) -> int:
    """Roughly, in additions."""
    if function in _ONE_INSTRUCTION:
        return 1
    return {Special.POSITION: 4, np.true_divide: 8, np.reciprocal: 8, np.sqrt: 12}.get(function, 20)


@dataclass(frozen=True, eq=False, repr=False)
class Value(metaclass=Interning):
    dtype: DType
    operands: tuple["Value", ...]
    sizes: tuple[Size, ...]
    detail: Any

    @functools.cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset().union(*map(variables_of, self.sizes), *(operand.variables for operand in self.operands))

    @functools.cached_property
    def parts(self) -> tuple["Value", ...]:
        """Its operands, and the values behind its indirect indices."""
        return *self.operands, *(atom.value for atom in nested_atoms(*self.sizes) if isinstance(atom, IndirectIndex))


class Literal(Value):
    """``detail`` is a ``Constant`` of rank 0."""


class Position(Value):
    """``sizes[0]`` as an int64."""


class Load(Value):
    """An element of the array ``detail``. ``sizes`` is its index, and in the end one flat offset."""

    @property
    def offset(self) -> Size:
        (offset,) = self.sizes
        return offset


class Apply(Value):
    """``detail`` is the function."""


class Choice(Value):
    """``operands[0] if sizes[0] >= 0 else operands[1]``. Only the chosen one is read.

    ``detail`` says that the first is nearly always chosen, as the inside of a padded array is.
    """


def choice(margin: Size, chosen: Value, otherwise: Value, is_usual: bool) -> Value:
    margin = _coarsest(margin)
    if is_nonnegative(margin) or chosen is otherwise:
        return chosen
    return otherwise if is_nonnegative(-1 - margin) else Choice(chosen.dtype, (chosen, otherwise), (margin,), is_usual)


def _coarsest(margin: Size) -> Size:
    """A simpler margin of the same sign: with ``j < 16``, ``16 * i + j - 32`` becomes ``i - 2``."""
    strides = {abs(factor) for monomial, factor in terms_of(margin).items() if any(x.variables for x in monomial)}
    for stride in sorted(strides - {1}, reverse=True):
        if atoms_of(coarse := quotient(margin, stride)) < atoms_of(margin):
            return coarse
    return margin


class IndirectIndex(Index):
    """An index that comes from the data. The tracer has clamped it to the axis, or proved it to be inside."""

    def __init__(self, value: Value, extent: Size) -> None:
        super().__init__(f"<position {id(value):x} in {extent}>", extent)
        self.value, self.variables = value, value.variables


def walk(values: Iterable[Value]) -> list[Value]:
    """Each value that these need, once."""
    found = dict.fromkeys(values)
    pending = list(found)
    for value in pending:
        for part in value.parts:
            if part not in found:
                found[part] = None
                pending.append(part)
    return pending


class Rewriter:
    """Replaces atoms throughout values, and simplifies what that settles. ``finish`` may then change each value."""

    def __init__(self, replacements: Mapping[Any, Size], finish: Callable[[Value], Value] | None = None) -> None:
        self._atoms: dict[Atom, Size] = dict(replacements)
        self._values: dict[Value, Value] = {}
        self._finish = finish

    def size(self, size: Size) -> Size:
        return size if isinstance(size, int) else computed(size, self._atom)

    def _atom(self, atom: Atom) -> Size:
        if atom not in self._atoms:
            if isinstance(atom, IndirectIndex):
                self._atoms[atom] = IndirectIndex(self(atom.value), atom.extent).size
            else:
                self._atoms[atom] = atom.rebuilt(self.size)
        return self._atoms[atom]

    def __call__(self, value: Value) -> Value:
        if value not in self._values:
            operands, sizes = tuple(map(self, value.operands)), tuple(map(self.size, value.sizes))
            if isinstance(value, Choice):
                rebuilt = choice(sizes[0], operands[0], operands[1], value.detail)
            else:
                rebuilt = type(value)(value.dtype, operands, sizes, value.detail)
            # A choice that is settled becomes one of its operands, which is finished already.
            self._values[value] = self._finish(rebuilt) if self._finish and rebuilt not in operands else rebuilt
        return self._values[value]
