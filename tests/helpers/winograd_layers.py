"""Convolutions that are large enough for Winograd's algorithm, as bodies and as fused models."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx.helper import make_node

import ort_lite
from support import model_of, normal, quiet_options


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
        return x, normal(self.channels, *self.taps, self.groups * self.outputs, seed=1)

    def convolved(self, x, w):
        rank, spans = len(self.taps), [(taps - 1) * self.dilation + 1 for taps in self.taps]
        padded = np.pad(x, [(0, 0), *[(self.padding, self.padding)] * rank, (0, 0)])
        windows = sliding_window_view(padded, spans, axis=tuple(range(1, rank + 1)))
        windows = windows[:, *[np.s_[:: self.stride]] * rank, :, *[np.s_[:: self.dilation]] * rank]
        places, taps = "dhw"[:rank], "ijk"[:rank]
        pairs = [(windows, w)]
        if self.groups > 1:
            pairs = zip(np.split(windows, self.groups, rank + 1), np.split(w, self.groups, -1), strict=True)
        return np.concatenate(
            [np.einsum(f"n{places}c{taps},c{taps}o->n{places}o", *x, optimize=True) for x in pairs], -1
        )

    def session(self, shape, w, threads=1, kernels="checked"):
        """Of a Conv whose input and output are channels-last."""
        rank = len(self.taps)
        window = {
            "dilations": [self.dilation] * rank,
            "strides": [self.stride] * rank,
            "pads": [self.padding] * 2 * rank,
        }
        nodes = [
            make_node("Transpose", ["x0"], ["a"], perm=[0, rank + 1, *range(1, rank + 1)]),
            make_node("Conv", ["a", "w"], ["b"], group=self.groups, **window),
            make_node("Transpose", ["b"], ["y0"], perm=[0, *range(2, rank + 2), 1]),
        ]
        model = model_of(nodes, {"x0": (np.float32, shape)}, ["y0"], {"w": np.moveaxis(w, -1, 0)})
        session = ort_lite.InferenceSession(model, quiet_options(threads), fuse=True, kernels=kernels)
        assert session.custom_nodes()
        return session

    def exactly(self, x, w):
        with np.errstate(all="ignore"):
            return self.convolved(x.astype(np.float64), w.astype(np.float64))


CASES = {
    "image": Case((37, 41), (3, 3), 19, 30),
    "two parts": Case((3001,), (11,), 40, 32, dilation=3, padding=15),
    "few tiles": Case((13, 14), (3, 3), 136, 140),
    "strided": Case((49, 58), (3, 3), 64, 128, stride=2),
    "five by five": Case((35, 38), (5, 5), groups=2, dilation=2, padding=7),
    "one column": Case((70, 21), (7, 1), 48, 48, padding=0),
    "volume": Case((11, 18, 21), (3, 3, 3), 32, 32),
}
