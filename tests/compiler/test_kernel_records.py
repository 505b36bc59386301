"""NamedTuples in hand-written kernels, and in the key of their cache."""

from typing import NamedTuple

import numpy as np
import pytest
from authoring import run, unary

from ort_lite import kernels, simd
from ort_lite._compiler.machine.fingerprint import Opaque, fingerprint
from ort_lite.kernels import Tensor
from support import assert_same, normal


class Line(NamedTuple):
    slope: float
    offset: float


class Job(NamedTuple):
    source: Tensor
    target: Tensor
    line: Line
    shift: int


@kernels.inline
def applied(line, x):
    return x * line.slope + line.offset


def work(start, stop, job):
    source, target, line, _ = job
    for at in range(start, stop):
        target.store(at, applied(line, source.load((at + job.shift) % source.size, 1)))


def job_for(x, y):
    return Job(x, y, Line(2.0, 1.0), 1) if x.size % 2 else Job(x, y, line=Line(offset=3.0, slope=4.0), shift=2)


def test_a_record_passes_through_calls_branches_and_threads():
    @(operator := unary(None)).kernel
    def resize(x, out):
        kernels.parallel(work, x.size, 1000, job_for(x, out.allocate(x.shape)))

    odd, even = normal(1001), normal(1000)
    assert_same(run(operator, odd, kernels="checked", threads=2), np.roll(odd, -1) * 2 + 1)
    assert_same(run(operator, even, kernels="checked", threads=2), np.roll(even, -2) * 4 + 3)


def test_a_record_holds_vectors_through_a_loop():
    class Range(NamedTuple):
        low: simd.Vector
        high: simd.Vector

    @(operator := unary(None)).kernel
    def resize(x, out):
        seen = Range(x.load(0, 4), x.load(0, 4))
        for at in range(4, x.size, 4):
            seen = Range(np.minimum(seen.low, x.load(at, 4)), np.maximum(seen.high, x.load(at, 4)))
        out.allocate((4,)).store(0, seen.high - seen.low)

    x = normal(9, 4)
    assert_same(run(operator, x, kernels="checked"), np.ptp(x, axis=0))


def with_default(gain):
    class Settings(NamedTuple):
        scale: float = gain

    return Settings


def test_the_key_covers_a_records_fields_and_defaults():
    first, swapped = (NamedTuple("Pair", [(name, int) for name in names]) for names in ("ab", "ba"))
    assert fingerprint(first) != fingerprint(swapped)
    assert fingerprint(with_default(1.0)) == fingerprint(with_default(1.0)) != fingerprint(with_default(2.0))


def test_a_record_with_more_than_fields_is_not_cached():
    class WithMethod(NamedTuple):
        def gain(self):
            return 1

    class WithRepr(NamedTuple):
        def __repr__(self):
            return "1"

    class Derived(Line):
        pass

    class Imitation(tuple):
        _fields = ()

    (with_constant := with_default(1.0)).gain = 2
    for record in (WithMethod, WithRepr, Derived, Imitation, with_constant):
        with pytest.raises(Opaque):
            fingerprint(record)
