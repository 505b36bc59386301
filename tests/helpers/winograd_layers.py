"""Convolutions that are large enough for Winograd's algorithm, also with weights that come at run time."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from support import normal


class Case(NamedTuple):
    sizes: tuple
    taps: tuple
    channels: int = 16
    outputs: int = 16
    dilation: int = 1
    stride: int = 1
    groups: int = 1
    padding: int = 1

    def inputs(self):
        x = normal(2, *self.sizes, self.groups * self.channels)
        return x, normal(self.groups, self.channels, *self.taps, self.outputs, seed=1)

    def convolved(self, x, w):
        rank, spans = len(self.taps), [(taps - 1) * self.dilation + 1 for taps in self.taps]
        padded = np.pad(x, [(0, 0), *[(self.padding, self.padding)] * rank, (0, 0)])
        windows = sliding_window_view(padded, spans, axis=tuple(range(1, rank + 1)))
        windows = windows[:, *[np.s_[:: self.stride]] * rank, :, *[np.s_[:: self.dilation]] * rank]
        grouped = windows.reshape(*windows.shape[: rank + 1], self.groups, x.shape[-1] // self.groups, *self.taps)
        places, taps = "dhw"[:rank], "ijk"[:rank]
        return np.einsum(f"n{places}gc{taps},gc{taps}o->n{places}go", grouped, w, optimize=self.groups == 1)

    def exactly(self, x, w):
        with np.errstate(all="ignore"):
            return self.convolved(x.astype(np.float64), w.astype(np.float64))


CASES = {
    "image": Case((37, 41), (3, 3), 19, 30),
    "two parts": Case((3001,), (11,), 40, 32, dilation=3, padding=15),
    "seven taps": Case((2000,), (7,), 32, 32, dilation=12, padding=0),
    "dilated image": Case((39, 42), (3, 3), 24, 32, dilation=2, padding=7),
    "five by five": Case((35, 38), (5, 5), groups=2),
    "one column": Case((70, 21), (7, 1), 48, 48, padding=0),
    "volume": Case((11, 18, 21), (3, 3, 3), 32, 32),
}
