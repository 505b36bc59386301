"""Open sizes, computed from the inputs' shapes."""

import copy
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ort_lite._compiler.program.expressions import Atom, Size, Symbol, computed, sorted_terms
from ort_lite._compiler.program.magnitudes import SATURATION, Saturated
from ort_lite._compiler.program.program import Program
from ort_lite._compiler.program.sizes import Positive, Quotient, is_nonnegative
from ort_lite._compiler.standard_form.values import FLOAT64, INT64, Nodes, Value, applied, larger, where


class SizeNodes:
    def __init__(self, nodes: Nodes, program: Program, inputs: Sequence[Value | None]) -> None:
        self.nodes = nodes
        self._places = {
            symbol.text: (value, axis)
            for value, symbols in zip(inputs, program.dimensions, strict=True)
            if value is not None
            for axis, symbol in enumerate(symbols or ())
        }
        self._atoms: dict[tuple[Atom, int], Value] = {}

    def for_block(self) -> "SizeNodes":
        """What is bound in a loop or a branch ends with it."""
        inner = copy.copy(self)
        inner._atoms = dict(self._atoms)
        return inner

    def bind(self, size: Atom, value: Value) -> None:
        """Give a late size its value, which has rank 0."""
        self._atoms[size, 0], self._atoms[size, 1] = value, value.call("Reshape", [1])

    def scalar(self, size: Size) -> Value:
        return self._computed(size, 0)

    def listed(self, sizes: Sequence[Size]) -> Value:
        parts: list[Value] = []
        for is_fixed, group in itertools.groupby(sizes, lambda size: isinstance(size, int)):
            run = list(group)
            parts += [self.nodes.constant(run, INT64)] if is_fixed else [self._computed(size, 1) for size in run]
        if len(parts) > 1:
            return self.nodes.call("Concat", parts, INT64, axis=0)
        return parts[0] if parts else self.nodes.constant([], INT64)

    def counting(self, count: Size) -> Value:
        return self.nodes.call("Range", [0, self.scalar(count), 1], INT64)

    def _computed(self, size: Size, rank: int) -> Value:
        """With one element. Constants broadcast to the rank."""
        total = zero = self.nodes.constant(0, INT64)
        for monomial, factor in sorted(sorted_terms(size), key=lambda term: term[1] < 0):
            factors = [self._atom(atom, rank) for atom in monomial]
            if abs(factor) != 1 or not factors:
                factors.append(self.nodes.constant(abs(factor), INT64))
            term = functools.reduce(operator.mul, factors)
            combine = operator.add if factor > 0 else operator.sub
            total = term if total is zero and factor > 0 else combine(total, term)
        return total

    def _atom(self, atom: Atom, rank: int) -> Value:
        if (atom, rank) not in self._atoms:
            self._atoms[atom, rank] = self._new_atom(atom, rank)
        return self._atoms[atom, rank]

    def _new_atom(self, atom: Atom, rank: int) -> Any:
        if isinstance(atom, Positive):
            return larger(self._computed(atom.part, rank), 0)
        if isinstance(atom, Saturated):
            estimate = computed(atom.part, lambda factor: self._atom(factor, rank).cast(FLOAT64))
            exact = applied(np.minimum, self._computed(atom.part, rank), SATURATION)
            return where(estimate < 1.5 * SATURATION, exact, SATURATION)
        if isinstance(atom, Quotient):
            dividend, divisor = (self._computed(part, rank) for part in atom.parts)
            if not isinstance(atom.divisor, int):  # it may be 0 where the result is not used
                divisor = larger(divisor, 1)
            whole = dividend if is_nonnegative(atom.dividend) else dividend - dividend.call("Mod", divisor)
            if isinstance(atom.divisor, int):
                return whole.call("Div", divisor)
            return -(-whole).call("Div", divisor)  # the runtime would take 1 / x * y for y / x, of integers too
        assert isinstance(atom, Symbol)
        if atom.definition is not None:
            return self._computed(atom.definition, rank)
        value, axis = self._places[atom.text]
        return value.call("Shape", dtype=INT64).call("Gather", [axis] if rank else axis)
