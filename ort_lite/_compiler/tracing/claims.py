"""Statements about sizes, and what an equation among them says of one symbol."""

import functools
from dataclasses import dataclass

from ort_lite._compiler.program.expressions import (
    Size,
    Symbol,
    as_atom,
    atoms_of,
    exact_quotient,
    linear_in,
    nested_atoms,
    terms_of,
)
from ort_lite._compiler.program.sizes import Quotient, is_nonnegative, maximum, minimum, remainder

_lesser = functools.lru_cache(maxsize=1 << 12)(minimum)


@dataclass(frozen=True)
class Claim:
    """``margin >= 0``. If it is true, each of ``zeros`` is 0. If it is false, each of ``zeros_otherwise`` is."""

    margin: Size
    zeros: tuple[Size, ...] = ()
    zeros_otherwise: tuple[Size, ...] = ()

    def __invert__(self) -> "Claim":
        return Claim(-1 - self.margin, self.zeros_otherwise, self.zeros)

    def __and__(self, other: "Claim") -> "Claim":
        return Claim(_lesser(self.margin, other.margin), self.zeros + other.zeros)

    def __or__(self, other: "Claim") -> "Claim":
        return ~(~self & ~other)


def at_least(size: Size, bound: Size) -> Claim:
    return Claim(size - bound)


@functools.lru_cache(maxsize=1 << 12)
def equal(one: Size, other: Size) -> Claim:
    return Claim(-maximum(one - other, other - one), (one - other,))


def divisible(size: Size, divisor: Size) -> Claim:
    rest = remainder(size, divisor)
    return Claim(-rest, (rest,))


def solution(zero: Size) -> tuple[Symbol, Size] | None:
    """Solves ``zero == 0`` for one symbol. The value never contains that symbol, so substitution ends."""
    for atom in atoms_of(zero):
        if isinstance(atom, Quotient) and isinstance(symbol := as_atom(atom.dividend), Symbol):
            rest = remainder(atom.dividend, atom.divisor)
            if zero in (rest, -rest) and symbol not in nested_atoms(atom.divisor):
                return symbol, atom.divisor * Symbol(atom.text, min(symbol.least, 1), atom.size).size
    found = []
    for symbol in sorted((atom for atom in atoms_of(zero) if isinstance(atom, Symbol)), key=str, reverse=True):
        factor, rest = linear_in(zero, symbol) or (0, 0)
        value = exact_quotient(-rest, factor) if isinstance(factor, int) else None
        if value is not None and symbol not in nested_atoms(value):
            found.append((symbol, value))
    # Best is one that keeps what is known of the symbol's least value.
    return max(found, key=lambda pair: (is_nonnegative(pair[1] - pair[0].least), is_nonnegative(pair[1])), default=None)


def bound_on_symbol(margin: Size) -> tuple[Symbol, Size] | None:
    """A symbol, and what can stand for it where ``margin >= 0``: itself with a higher least value, or that value."""
    symbol, *others = atoms_of(margin)
    if others or not isinstance(symbol, Symbol) or not (line := linear_in(margin, symbol)):
        return None
    factor, rest = terms_of(line[0])[()], terms_of(line[1]).get((), 0)
    if factor > 0:
        return symbol, Symbol(symbol.text, -(rest // factor), symbol.definition).size
    return (symbol, symbol.least) if rest // -factor == symbol.least else None
