"""Tells a wrong result from one that rounding explains."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ort_lite.pytorch._runners import Arrays, Nudge

_SUSPECT = 1e-3  # of an output's largest value
_NUDGES = (4e-6, 1e-4)  # relative, and at least a unit in the last place
_MARGIN = 4  # how many times a nudge's effect is still put down to rounding


class Expectation:
    """What torch computes. ``compute`` takes None, or a function to apply to its tensors first.

    With ``ignores_nan``, any value may stand where torch gives NaN.
    """

    def __init__(self, compute: Callable[[Nudge | None], Arrays], ignores_nan: bool) -> None:
        self._compute, self._ignores_nan = compute, ignores_nan
        before = torch.get_rng_state()
        self.arrays = compute(None)
        self._draws = not torch.equal(before, torch.get_rng_state())

    @functools.cached_property
    def is_random(self) -> bool:
        return self._draws or any(map(largest_gap, self._compute(None), self.arrays))

    def first_wrong(self, found: Arrays, by_element: bool = True) -> int | None:
        """The position of an array that is further off than a slight change to the inputs would move it."""
        for position, (ours, theirs) in enumerate(zip(found, self.arrays, strict=True)):
            if ours.shape != theirs.shape:
                return position
            excess = _gaps(ours, theirs) - _tolerance(theirs)
            if self._ignores_nan:
                excess = np.where(theirs == theirs, excess, 0)
            if (excess > 0).any():
                sway = self._sways[position]
                if (excess > _MARGIN * (sway if by_element else sway.max())).any():
                    return position
        return None

    @functools.cached_property
    def _sways(self) -> Arrays:
        """Each nudge is made both ways, so that one of the two crosses a near threshold or tie."""
        sways = [np.zeros(array.shape) for array in self.arrays]
        if self.is_random:  # every run moves it, which would excuse anything
            return sways
        for (seed, size), sign in itertools.product(enumerate(2 * _NUDGES), (1, -1)):
            nudge = functools.partial(_nudged, torch.Generator().manual_seed(seed), size, sign)
            with contextlib.suppress(Exception):  # torch may reject the nudged inputs
                for position, (moved, array) in enumerate(zip(self._compute(nudge), self.arrays, strict=True)):
                    sways[position] = np.maximum(sways[position], _gaps(moved, array))
        return sways


def _nudged(generator: torch.Generator, size: float, sign: int, x: torch.Tensor) -> torch.Tensor:
    if not (x.is_floating_point() or x.is_complex()) or x.layout != torch.strided:
        return x.clone()
    noise = torch.randn(x.shape, generator=generator).to(x.device) * (sign * max(size, torch.finfo(x.dtype).eps))
    return (x * (1 + noise)).to(x.dtype)


def largest_gap(ours: NDArray[Any], theirs: NDArray[Any]) -> float:
    return float(_gaps(ours, theirs).max(initial=0))


def _gaps(ours: NDArray[Any], theirs: NDArray[Any]) -> NDArray[np.float64]:
    """Infinite where only one of them is NaN, and for another shape."""
    if ours.shape != theirs.shape:
        return np.full(theirs.shape, np.inf)
    wide = np.longdouble if theirs.dtype.kind in "iu" else np.float64  # which holds every int64
    with np.errstate(all="ignore"):
        differ = (ours != theirs) & ((ours == ours) | (theirs == theirs))
        gaps = np.abs(ours.astype(wide) - theirs.astype(wide)).astype(np.float64)
    return np.where(differ, np.where(np.isnan(gaps), np.inf, gaps), 0)


def _tolerance(expected: NDArray[Any]) -> float:
    if expected.dtype.kind in "biu":
        return 0
    values = np.abs(expected.astype(np.float64))
    return float(values[np.isfinite(values)].max(initial=1e-2)) * _SUSPECT * (1 if expected.itemsize > 2 else 30)
