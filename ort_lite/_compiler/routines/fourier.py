"""Fourier transforms along the middle axis of ``[outer, length, inner]``, with real and imaginary parts apart.

A task copies a vector's width of signals into ``stockham``'s layout, transforms them, and copies them out. A real
signal of even length is transformed as half as many complex numbers, ``z[j] = x[2j] + 1j * x[2j + 1]``. Then

    X[k] = (a + b) / 2 - 1j * w**k * (a - b) / 2,  where a = Z[k] and b = conj(Z[n / 2 - k])

and the same formula, with the two positions exchanged, prepares the way back. No result is scaled.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ort_lite._base.element_types import DType
from ort_lite._compiler.kernels.resources import parallel
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.routines import stockham
from ort_lite._compiler.routines.control import Cell, for_loop, subroutine, when
from ort_lite._compiler.routines.stockham import Buffers, Complex, Plan, element, half_of, load, store
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.lanes import Number, transpose, width
from ort_lite._compiler.vectors.vector import Vector, index, smaller, where

_LONGEST_GROUPED = 1 << 14  # longer rows go one at a time, to stay in the cache
_COST_OF_AN_ELEMENT = 16


class _Job(NamedTuple):
    """``halved`` is 1 if two real numbers make each complex one, and otherwise 0."""

    sources: tuple[Tensor, ...]
    targets: tuple[Tensor, ...]
    length: Number
    has_rows: bool  # whether the signals lie along the last axis
    side_by_side: Number  # the count of signals in a layer, which is cut into groups
    together: Number  # how many a group has, but for the last
    groups_in_a_layer: Vector
    plan: Plan
    halved: Number
    twiddles: Tensor | None


@trace.inline
def fft(real: Tensor, imag: Tensor, to_real: Tensor, to_imag: Tensor, *sizes: Number, working_type: str) -> None:
    _call("complex", working_type, real, imag, to_real, to_imag, *sizes)


@trace.inline
def rfft(x: Tensor, to_real: Tensor, to_imag: Tensor, *sizes: Number, working_type: str) -> None:
    _call("from real", working_type, x, to_real, to_imag, *sizes)


@trace.inline
def rfft_to_pairs(x: Tensor, pairs: Tensor, *sizes: Number, working_type: str) -> None:
    """Along the last axis. The two parts of each result lie side by side."""
    _call("from real", working_type, x, pairs, *sizes)


@trace.inline
def irfft(real: Tensor, imag: Tensor, y: Tensor, *sizes: Number, working_type: str) -> None:
    _call("to real", working_type, real, imag, y, *sizes)


def _call(kind: str, working_type: str, *arguments: Any) -> None:
    """A body's transforms share their code, unless they differ in kind or in what is fixed."""
    length, inner = (size if isinstance(size, int) else None for size in arguments[-2:])
    _transform(*arguments, kind=kind, dtype=np.dtype(working_type), fixed_length=length, has_rows=inner == 1)


@subroutine
def _transform(*arguments: Any, kind: str, dtype: DType, fixed_length: int | None, has_rows: bool) -> None:
    *tensors, outer, length, inner = arguments
    length, is_real = fixed_length or length, kind != "complex"
    source_count, group = {
        "complex": (2, _complex_group),
        "from real": (1, _from_real_group),
        "to real": (2, _to_real_group),
    }[kind]
    with when(outer * inner > 0):
        halved = 1 - (length & 1) if is_real else 0
        plan = stockham.plan_for(length >> halved, dtype)
        twiddles = stockham.roots_of_unity((plan.length + 1) * halved, length, dtype) if is_real else None
        together: Number = (
            where(plan.passes.length > _LONGEST_GROUPED, 1, index(width(dtype))) if has_rows else width(dtype)
        )
        side_by_side = outer if has_rows else inner
        in_a_layer = (side_by_side + together - 1) // together
        sources, targets = tuple(tensors[:source_count]), tuple(tensors[source_count:])
        job = _Job(sources, targets, length, has_rows, side_by_side, together, in_a_layer, plan, halved, twiddles)
        cost = plan.passes.length * together * _COST_OF_AN_ELEMENT
        parallel(_task, in_a_layer * (1 if has_rows else outer), cost, job, group=group)


class _Group:
    """The signals that are transformed together."""

    def __init__(self, job: _Job, number: Vector, work: Buffers) -> None:
        self._job, self.work = job, work
        self._layer = number // job.groups_in_a_layer
        self._first = (number - self._layer * job.groups_in_a_layer) * job.together
        self.signals = smaller(job.side_by_side - self._first, job.together)

    def copy(self, arrays: tuple[Tensor, ...], length: Number, is_reading: bool, are_pairs: bool = False) -> None:
        """Two arrays hold the parts of complex signals. One holds real signals, or pairs of parts."""
        job, buffer = self._job, self.work.current
        if job.has_rows:
            start, across, along = self._first * length, length, 1
        else:
            start, across, along = self._layer * length * job.side_by_side + self._first, 1, job.side_by_side
        halved = 1 if are_pairs else job.halved if len(arrays) == 1 else 0
        for array, offset in zip(arrays, (0, half_of(buffer)), strict=False):
            sizes = map(index, (start, across, along, length, offset, self.signals, halved))
            _copy(array, buffer, *sizes, has_rows=job.has_rows, is_reading=is_reading)

    def clear_imaginary(self, start: Number, stop: Number) -> None:
        buffer = self.work.current
        with for_loop(self.signals * start, self.signals * stop) as at:
            buffer[half_of(buffer) + at] = 0


@trace.inline
def _task(start: Vector, stop: Vector, job: _Job, *, group: Callable[[_Job, _Group], None]) -> None:
    passes = job.plan.passes
    work = stockham.new_buffers((passes.length + 1) * smaller(job.side_by_side, job.together), passes.roots.dtype)
    with for_loop(start, stop) as number:
        group(job, _Group(job, number, work))


def _complex_group(job: _Job, group: _Group) -> None:
    group.copy(job.sources, job.length, is_reading=True)
    stockham.transform(job.plan, group.work, group.signals)
    group.copy(job.targets, job.length, is_reading=False)


def _from_real_group(job: _Job, group: _Group) -> None:
    half, signals = job.length >> 1, group.signals
    group.copy(job.sources, job.length, is_reading=True)
    group.clear_imaginary(0, job.length * (1 - job.halved))
    stockham.transform(job.plan, group.work, signals)
    with when(job.halved), group.work.rewriting(half + 1) as (k, source, target):
        here, mirrored = where(k == half, 0, k), where(k == 0, 0, half - k)
        untangled = _untangled(job, k, load(source, here * signals), load(source, mirrored * signals))
        store(target, k * signals, untangled.scaled(0.5))
    _make_ends_real(job, group)
    are_pairs = len(job.targets) == 1
    group.copy(job.targets, (half + 1) * (1 + are_pairs), is_reading=False, are_pairs=are_pairs)


def _to_real_group(job: _Job, group: _Group) -> None:
    """It transforms the reversed spectrum forward."""
    half, signals = job.length >> 1, group.signals
    group.copy(job.sources, half + 1, is_reading=True)
    _make_ends_real(job, group)
    with when(job.halved), group.work.rewriting(half) as (k, source, target):
        store(target, k * signals, _untangled(job, k, load(source, (half - k) * signals), load(source, k * signals)))
    with when(1 - job.halved), group.work.rewriting(job.length) as (k, source, target):
        z = load(source, smaller(k, job.length - k) * signals)
        store(target, k * signals, Complex(z.real, where(k <= half, -z.imag, z.imag)))
    stockham.transform(job.plan, group.work, signals)
    group.copy(job.targets, job.length, is_reading=False)


def _untangled(job: _Job, k: Vector, one: Complex, other: Complex) -> Complex:
    assert job.twiddles is not None
    other = other.conjugate()
    return one + other + (one - other).turned() * element(job.twiddles, k)


def _make_ends_real(job: _Job, group: _Group) -> None:
    """Those of a real signal's spectrum have no imaginary part."""
    group.clear_imaginary(0, 1)
    group.clear_imaginary(job.length >> 1, (job.length >> 1) + job.halved)


@subroutine
def _copy(
    array: Tensor, buffer: Tensor, start: Vector, across: Vector, along: Vector, length: Vector, offset: Vector,
    signals: Vector, halved: Vector, *, has_rows: bool, is_reading: bool,
) -> None:  # fmt: skip
    """Element ``i`` of signal ``s`` is at ``start + s * across + i * along`` in the array."""
    lanes, done = width(buffer), Cell(0)

    def in_buffer(i: Vector) -> Vector:
        return offset + (i & halved) * half_of(buffer) + (i >> halved) * signals

    def move(array_places: list[Vector], buffer_places: list[Vector], change: Callable[[Any], Any]) -> None:
        sides = [(array, array_places), (buffer, buffer_places)]
        (source, reads), (target, writes) = sides if is_reading else reversed(sides)
        for at, values in zip(writes, change([source.load(at, lanes) for at in reads]), strict=True):
            target.store(at, values)

    with when(signals == lanes):
        done.set(length & -lanes if has_rows else length)
        with for_loop(0, done.get(), lanes if has_rows else 1) as i:
            if has_rows:
                first, next_but_one = in_buffer(i), in_buffer(index(2)) - offset
                places = [
                    first + (j >> 1) * next_but_one + (j & 1) * (in_buffer(index(1)) - offset) for j in range(lanes)
                ]
                move([start + s * across + i for s in range(lanes)], places, transpose)
            else:
                move([start + i * along], [in_buffer(i)], list)
    with for_loop(0, signals) as s, for_loop(done.get(), length) as i:
        if is_reading:
            buffer[in_buffer(i) + s] = array[start + s * across + i * along]
        else:
            array[start + s * across + i * along] = buffer[in_buffer(i) + s]
