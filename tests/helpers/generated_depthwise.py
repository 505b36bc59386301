"""Random depthwise layers and pools, as bodies on channels-last arrays."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


@dataclass(frozen=True)
class Layer:
    kind: str
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]
    channels: int
    multiplier: int = 1

    @property
    def spans(self):
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(self.taps, self.dilations, strict=True)]

    def body(self, x, w):
        rank = len(self.taps)
        fill = {"max": -np.inf, "min": 0.5}.get(self.kind, 0)
        padded = np.pad(x, [(0, 0), *self.pads, (0, 0)], constant_values=fill)
        every = sliding_window_view(padded, self.spans, tuple(range(1, rank + 1)))
        windows = every[:, *(slice(None, None, step) for step in (*self.strides, 1, *self.dilations))]
        taps, w = tuple(range(-rank, 0)), w.reshape(len(w), *self.taps, self.multiplier)
        if self.kind == "einsum":
            return np.einsum(f"...c{'ijk'[:rank]},c{'ijk'[:rank]}m->...cm", windows, w)
        return (windows * w[..., 0]).sum(taps) if self.kind == "weighted" else getattr(windows, self.kind)(taps)

    def inputs(self, random, channels=None, dtype=np.float32):
        channels, longest = channels or self.channels, (150, 30, 9)[len(self.taps) - 1]
        least = [max(span - sum(pads), 1) for span, pads in zip(self.spans, self.pads, strict=True)]
        sizes = [size + stride + random.integers(longest) for size, stride in zip(least, self.strides, strict=True)]
        shapes = (random.integers(1, 3), *sizes, channels), (channels, *self.taps, self.multiplier)
        return [random.standard_normal(shape).astype(dtype) for shape in shapes]

    def expected(self, *inputs):
        with np.errstate(invalid="ignore"):
            return self.body(*(x.astype(np.float64) for x in inputs)).astype(inputs[0].dtype)


def generate(seed):
    """A layer, how to declare its shapes, and inputs for it. Open shapes take longer to compile, so they are rarer."""
    random = np.random.default_rng(seed)
    rank, kind = seed % 3 + 1, str(random.choice(["einsum", "einsum", "weighted", "max", "min", "sum"]))

    def each(*choices):
        return tuple(random.choice(choices, rank).tolist())

    taps = each(*[(2, 3, 7, 9, 13, 31), (2, 3, 3, 5, 7), (2, 3)][rank - 1])
    pads = tuple(zip(each(0, 1, 1, 2, 4), each(1, 1, 3) if math.prod(taps) <= 4 else each(0, 1, 1, 3), strict=True))
    channels = int(random.choice([8, 9, 24, 58, 116, 193, 232, 384] if rank < 3 else [8, 17, 40]))
    multiplier = int(random.choice([1, 1, 2, 3, 5, 8])) if kind == "einsum" else 1
    layer = Layer(kind, taps, each(1, 1, 2, 3), each(1, 1, 1, 2, 11 if rank == 1 else 3), pads, channels, multiplier)
    if seed % 4 != 3:
        return layer, "static", [layer.inputs(random)]
    return layer, "dynamic", [layer.inputs(random, count) for count in (None, None, 3, 201 if rank < 3 else 1)]
