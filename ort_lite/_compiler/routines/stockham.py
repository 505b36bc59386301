"""The complex FFT of a few signals at once, in Stockham's form, which needs no reordering.

A buffer holds all real parts and then all imaginary ones. Element ``i`` of signal ``s`` is at ``i * signals + s``.
A pass of radix 2 turns one signal of length 8 into two of length 4, in the same layout:

    x0 x1 x2 x3 x4 x5 x6 x7   ->   x0+x4  x0-x4   x1+x5  (x1-x5)w   x2+x6  (x2-x6)w^2   x3+x7  (x3-x7)w^3

The last pass leaves eight of length 1, which are the result. Vectors run across signals, so a single long one fills
them after a pass or two. Until then a store has spare lanes, which the next store overwrites.
A length with a large prime factor becomes a convolution of a longer, smooth length (Bluestein).
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ort_lite._base.element_types import DType
from ort_lite._compiler.kernels.resources import local, scratch
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.routines.control import Cell, for_loop, subroutine, when, while_loop
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.lanes import Number, full, through_libm, width
from ort_lite._compiler.vectors.vector import FLOAT64, INT64, Vector, fma, index, larger, smaller, where

# For a larger prime factor, a convolution is quicker.
_RADICES = (4, 2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61)
_USUAL_RADICES = (4, 2, 3, 5)
_LARGEST_UNROLLED = 7
_MOST_PASSES = 64
_PADDING = 80  # elements after each half of a buffer: room for a vector, and it staggers the halves in the cache


class Complex:
    """Two vectors, or two scalars."""

    def __init__(self, real: Any, imag: Any) -> None:
        self.real, self.imag = real, imag

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "Complex") -> "Complex":
        real = fma(self.real, other.real, -(self.imag * other.imag))
        return Complex(real, fma(self.real, other.imag, self.imag * other.real))

    def scaled(self, factor: Any, plus: "Complex | None" = None) -> "Complex":
        if plus is None:
            return Complex(self.real * factor, self.imag * factor)
        return Complex(fma(self.real, factor, plus.real), fma(self.imag, factor, plus.imag))

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def turned(self) -> "Complex":
        """Times -1j."""
        return Complex(self.imag, -self.real)


def new_buffer(count: Number, dtype: DType) -> Tensor:
    return scratch(2 * ((index(count) & -16) + _PADDING), dtype)


def half_of(buffer: Tensor) -> Vector:
    """Where its imaginary parts begin."""
    return buffer.size >> 1


def element(buffer: Tensor, at: Number) -> Complex:
    return Complex(*(buffer[start + at].astype(buffer.dtype) for start in (0, half_of(buffer))))


def load(buffer: Tensor, at: Number) -> Complex:
    return Complex(*(buffer.load(start + at, width(buffer)) for start in (0, half_of(buffer))))


def store(buffer: Tensor, at: Number, z: Complex) -> None:
    buffer.store(at, z.real)
    buffer.store(half_of(buffer) + at, z.imag)


def roots_of_unity(count: Number, order: Number, dtype: DType) -> Tensor:
    """``exp(-2j * pi * k / order)`` for each ``k < count``."""
    roots = new_buffer(count, dtype)
    _fill_roots(roots, index(count), index(order))
    return roots


@subroutine
def _fill_roots(roots: Tensor, count: Vector, order: Vector) -> None:
    """Each is a product, in float64, of one of the first few and one of every so many."""
    lanes = width(FLOAT64)
    block = (np.sqrt(count.astype(FLOAT64)).astype(INT64) + lanes) & -lanes
    first = new_buffer(block, FLOAT64)
    with for_loop(0, block) as k:
        store(first, k, _root(k, order))
    with for_loop(0, count, block) as start:
        base = _root(start, order)
        with for_loop(0, smaller(block, count - start), lanes) as k:
            store(roots, start + k, load(first, k) * base)


def _root(k: Vector, order: Vector) -> Complex:
    """Whole quarter turns are taken out first, exactly."""
    quarters = (8 * k + order) // (2 * order)
    angle = (4 * k - quarters * order).astype(FLOAT64) / order.astype(FLOAT64) * (math.pi / 2)
    z = Complex(through_libm("cos", angle), -through_libm("sin", angle))
    z = Complex(where(quarters & 1, z.imag, z.real), where(quarters & 1, -z.real, z.imag))
    return z.scaled(where(quarters & 2, -1.0, 1.0))


class Buffers:
    """Some signals, and the buffer that the next pass writes them to."""

    def __init__(self, current: Tensor, spare: Tensor) -> None:
        self._cells = Cell(current), Cell(spare)

    @property
    def current(self) -> Tensor:
        return self._cells[0].get()

    @property
    def spare(self) -> Tensor:
        return self._cells[1].get()

    def swap(self) -> None:
        for cell, buffer in zip(self._cells, (self.spare, self.current), strict=True):
            cell.set(buffer)

    @contextmanager
    def rewriting(self, count: Number) -> Iterator[tuple[Vector, Tensor, Tensor]]:
        """A loop over positions, from the current buffer to the other, which then takes its place."""
        with for_loop(0, count) as position:
            yield position, self.current, self.spare
        self.swap()


def new_buffers(count: Number, dtype: DType) -> Buffers:
    return Buffers(new_buffer(count, dtype), new_buffer(count, dtype))


class _Code(NamedTuple):
    """The passes that a kernel needs code for. One loop serves all the radices that are not unrolled."""

    unrolled: tuple[int, ...]
    has_loop: bool


class _Passes(NamedTuple):
    length: Vector
    radices: Tensor
    number: Vector
    roots: Tensor


class Plan(NamedTuple):
    """The passes are longer than ``length`` for a convolution."""

    length: Vector
    passes: _Passes
    code: _Code
    chirp: Tensor | None = None
    response: Tensor | None = None  # the transform of the chirp's conjugate


def plan_for(length: Number, dtype: DType) -> Plan:
    """Where the length is a Python integer, only the code that it needs is written."""
    code, may_convolve = _needs_of(length)
    length, radices, count = index(length), local(_MOST_PASSES, INT64), local(1, INT64)
    padded = Cell(length)
    _factorize(length, radices, count)
    if may_convolve:
        with when(count[0] < 0):
            padded.set(_smooth_length(2 * length - 1))
            _factorize(padded.get(), radices, count)
    passes = _Passes(padded.get(), radices, count[0], roots_of_unity(padded.get(), padded.get(), dtype))
    if not may_convolve:
        return Plan(length, passes, code)
    is_needed = passes.length != length
    chirp, work = new_buffer(where(is_needed, length, 0), dtype), new_buffers(where(is_needed, passes.length, 0), dtype)
    with when(is_needed):
        _fill_chirp(chirp, work.current, length, passes.length)
        _run(passes, code, work, index(1))
    return Plan(length, passes, code, chirp, work.current)


def _needs_of(length: Number) -> tuple[_Code, bool]:
    """Also whether it may be a convolution."""
    if not isinstance(length, int):
        return _Code(_USUAL_RADICES, True), True
    used: dict[int, None] = {}
    for radix in _RADICES:
        while length % radix == 0:
            used[radix], length = None, length // radix
    if length > 1:
        return _Code(_USUAL_RADICES, False), True
    unrolled = tuple(radix for radix in used if radix <= _LARGEST_UNROLLED)
    return _Code(unrolled, len(unrolled) < len(used)), False


@subroutine
def _factorize(length: Vector, radices: Tensor, passes: Tensor) -> None:
    """The count of passes is -1 if a large factor is left."""
    candidates = Tensor.over(trace.constant_bytes(np.array(_RADICES, INT64).tobytes()), len(_RADICES), INT64)
    rest, count = Cell(length), Cell(0)
    with for_loop(0, len(_RADICES)) as at, while_loop(lambda: rest.get() % candidates[at] == 0):
        radices[count.get()] = candidates[at]
        rest.set(rest.get() // candidates[at])
        count.add(1)
    passes[0] = where(rest.get() == 1, count.get(), -1)


def _smooth_length(least: Vector) -> Vector:
    """The first that is a power of two times 5, 6 or 8."""
    unit = Cell(1)
    with while_loop(lambda: 8 * unit.get() < least):
        unit.add(unit.get())
    return unit.get() * where(5 * unit.get() >= least, 5, where(6 * unit.get() >= least, 6, 8))


@subroutine
def _fill_chirp(chirp: Tensor, conjugate: Tensor, length: Vector, padded: Vector) -> None:
    """``exp(-1j * pi * k**2 / length)``. Its conjugate wraps around, and has the inverse transform's scale."""
    roots, square = roots_of_unity(2 * length, 2 * length, chirp.dtype), Cell(0)
    scale = (1 / padded.astype(FLOAT64)).astype(chirp.dtype)
    _clear(conjugate, index(0), padded)
    with for_loop(0, length) as k:
        z = element(roots, square.get())
        store(chirp, k, z)
        for at in (k, where(k == 0, 0, padded - k)):
            store(conjugate, at, z.conjugate().scaled(scale))
        square.set(_wrapped(square.get() + 2 * k + 1, 2 * length))


def _wrapped(position: Vector, period: Vector) -> Vector:
    return where(position >= period, position - period, position)


def _clear(buffer: Tensor, start: Vector, stop: Vector) -> None:
    with for_loop(start, stop) as at:
        buffer[at] = buffer[half_of(buffer) + at] = 0


def transform(plan: Plan, work: Buffers, signals: Vector) -> None:
    """Forward, and not scaled. There is at most one signal for each lane of a vector."""

    def directly() -> None:
        _run(plan.passes, plan.code, work, signals)

    def convolved() -> None:
        _convolve(
            work.current, work.spare, signals, plan.length, plan.chirp, plan.response, *plan.passes, code=plan.code
        )
        work.swap()

    if plan.chirp is None:
        directly()
    else:
        trace.branch(plan.passes.length == plan.length, directly, convolved)


@subroutine
def _convolve(
    first: Tensor, second: Tensor, signals: Vector, length: Vector, chirp: Tensor, response: Tensor, *rest: Any,
    code: _Code,
) -> None:  # fmt: skip
    """It rewrites the signals an odd number of times, so they end in the second buffer."""
    work, passes = Buffers(first, second), _Passes(*rest)
    with work.rewriting(length) as (k, source, target):
        store(target, k * signals, load(source, k * signals) * element(chirp, k))
    _clear(work.current, length * signals, passes.length * signals)
    _run(passes, code, work, signals)
    with work.rewriting(passes.length) as (k, source, target):
        store(target, k * signals, load(source, k * signals) * element(response, k))
    _run(passes, code, work, signals)
    with work.rewriting(length) as (k, source, target):  # read backward, a forward transform is the inverse
        mirrored = where(k == 0, 0, passes.length - k)
        store(target, k * signals, load(source, mirrored * signals) * element(chirp, k))


def _run(passes: _Passes, code: _Code, work: Buffers, signals: Vector) -> None:
    _each_pass(work.current, work.spare, signals, *passes, code=code)
    with when(passes.number & 1):
        work.swap()


class _Pass(NamedTuple):
    """Each of ``signals`` has ``radix * rest`` elements, and its roots are ``spacing`` apart in the table."""

    source: Tensor
    target: Tensor
    roots: Tensor
    signals: Vector
    rest: Vector
    spacing: Vector

    @contextmanager
    def vectors(self) -> Iterator[Vector]:
        """The last may overlap the one before it."""
        lanes = width(self.source)
        with for_loop(0, self.signals, lanes) as start:
            yield smaller(start, larger(self.signals - lanes, 0))


@subroutine
def _each_pass(
    first: Tensor, second: Tensor, signals: Vector, length: Vector, radices: Tensor, count: Vector, roots: Tensor,
    *, code: _Code,
) -> None:  # fmt: skip
    source, target, done = Cell(first), Cell(second), Cell(1)
    with for_loop(0, count) as number:
        radix, spacing = radices[number], done.get()
        this = _Pass(source.get(), target.get(), roots, signals * spacing, length // (spacing * radix), spacing)
        for fixed in code.unrolled:
            with when(radix == fixed):
                _unrolled_pass(this, fixed)
        if code.has_loop:
            with when(radix > max((*_USUAL_RADICES, *code.unrolled))):
                _looped_pass(this, radix, length)
        source.set(this.target)
        target.set(this.source)
        done.set(spacing * radix)


def _unrolled_pass(this: _Pass, radix: int) -> None:
    with for_loop(0, this.rest) as p:
        twiddles = [element(this.roots, p * this.spacing * k) for k in range(1, radix)]
        with this.vectors() as q:
            first, *others = _butterfly(
                [load(this.source, (p + j * this.rest) * this.signals + q) for j in range(radix)]
            )
            for k, z in enumerate([first, *(z * twiddle for z, twiddle in zip(others, twiddles, strict=True))]):
                store(this.target, (radix * p + k) * this.signals + q, z)


def _butterfly(x: Sequence[Complex]) -> list[Complex]:
    """The transform of 2, 4 or an odd count of values."""
    radix = len(x)
    if radix == 2:
        return [x[0] + x[1], x[0] - x[1]]
    if radix == 4:
        even, odd = _butterfly(x[::2]), _butterfly(x[1::2])
        return [even[0] + odd[0], even[1] + odd[1].turned(), even[0] - odd[0], even[1] - odd[1].turned()]
    half = range(1, radix // 2 + 1)
    sums, differences = [x[j] + x[-j] for j in half], [x[j] - x[-j] for j in half]
    results = [sum(sums, x[0])] * radix
    for k in half:
        cosines, sines = x[0], None
        for j, total, difference in zip(half, sums, differences, strict=True):
            angle = 2 * math.pi * math.remainder(j * k, radix) / radix
            cosines, sines = total.scaled(math.cos(angle), cosines), difference.scaled(math.sin(angle), sines)
        assert sines is not None
        results[k], results[-k] = cosines + sines.turned(), cosines - sines.turned()
    return results


def _looped_pass(this: _Pass, radix: Vector, length: Vector) -> None:
    """The odd butterfly again, with its values in memory."""
    lanes, half = width(this.source), radix >> 1
    folded, results = (local(2 * max(_RADICES) * lanes, this.source.dtype) for _ in range(2))
    with for_loop(0, this.rest) as p, this.vectors() as q:
        first = load(this.source, p * this.signals + q)
        with for_loop(1, half + 1) as j:
            one, other = (load(this.source, (p + at * this.rest) * this.signals + q) for at in (j, radix - j))
            store(folded, j * lanes, one + other)
            store(folded, (radix - j) * lanes, one - other)
        with for_loop(0, half + 1) as k:
            cosines, sines, place = _Total(first), _Total(Complex(*[full(lanes, 0, folded.dtype)] * 2)), Cell(0)
            with for_loop(1, half + 1) as j:
                place.set(_wrapped(place.get() + k * this.rest * this.spacing, length))
                root = element(this.roots, place.get())
                cosines.add(load(folded, j * lanes), root.real)
                sines.add(load(folded, (radix - j) * lanes), root.imag)
            store(results, where(k == 0, 0, radix - k) * lanes, cosines.get() + sines.get().turned())
            store(results, k * lanes, cosines.get() - sines.get().turned())
        with for_loop(0, radix) as k:
            z = load(results, k * lanes) * element(this.roots, p * this.spacing * k)
            store(this.target, (radix * p + k) * this.signals + q, z)


class _Total:
    def __init__(self, first: Complex) -> None:
        self._real, self._imag = Cell(first.real), Cell(first.imag)

    def get(self) -> Complex:
        return Complex(self._real.get(), self._imag.get())

    def add(self, term: Complex, factor: Vector) -> None:
        total = term.scaled(factor, self.get())
        self._real.set(total.real)
        self._imag.set(total.imag)
