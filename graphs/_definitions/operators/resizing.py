"""Nearest and linear Resize, one axis at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_lite._base.element_types import DType
from ort_lite.graphs._definitions.arrays import arange, order_in_memory, require, take_clipped, tensor
from ort_lite.graphs._definitions.operators.layout import axes_of
from ort_lite.graphs._definitions.sizes import numbers_in, whole_ratio
from ort_lite.graphs._definitions.table import Size, Tensor, means, one_of

_LARGEST_FACTOR = 8  # that open sizes are tested for, since each needs a kernel of its own
_TIE = 1e-6  # a coordinate this near to a half is taken to be one, as in the runtime
_TRANSFORMS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
)  # fmt: skip
_OBJECTIONS = (
    one_of("mode", "nearest", "linear"),
    one_of("coordinate_transformation_mode", *_TRANSFORMS),
    one_of("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    one_of("keep_aspect_ratio_policy", "stretch"),
    one_of("antialias", 0),
    one_of("exclude_outside", 0),
)


@dataclass(frozen=True)
class Sampling:
    is_linear: bool
    transform: str
    rounding: str

    def resized(self, x: Tensor, axis: int, count: Size, scale: float | None = None) -> Tensor:
        """Without a scale, the sizes give it."""
        size = x.shape[axis]
        if scale is None:
            factor = whole_ratio(count, size, largest=1 if self.is_linear else _LARGEST_FACTOR)
        else:
            factor = int(scale) if scale % 1 == 0 else None
        if factor == 1:
            return x
        require((size > 0) | (count == 0), f"the empty axis {axis} cannot be resized to {{}}", count)
        if factor and not self.is_linear and self._only_repeats(factor):
            return np.repeat(x, factor, axis)
        return self._by_gathering(x, axis, count, scale)

    def _only_repeats(self, factor: int) -> bool:
        """Whether the first and the last of an element's results are both nearest to it."""
        ends = self._coordinates(np.array([0, factor - 1], np.float32), np.float32(factor), 1, factor)
        return self.transform != "align_corners" and not self._nearest(ends).any()

    def _by_gathering(self, x: Tensor, axis: int, count: Size, scale: float | None) -> Tensor:
        old, new = tensor(x.shape[axis], np.float32), tensor(count, np.float32)
        ratio = new / old if scale is None else tensor(scale, np.float32)
        places = arange(count).astype(np.float32)
        coordinates = np.where(ratio == 1, places, self._coordinates(places, ratio, old, new))
        if not self.is_linear:
            return take_clipped(x, self._nearest(coordinates), axis)
        coordinates = np.clip(coordinates, 0, old - 1)
        lower = np.floor(coordinates)
        share = (coordinates - lower).reshape(count, *[1] * (x.ndim - 1 - axis))
        return take_clipped(x, lower, axis) * (1 - share) + take_clipped(x, lower + 1, axis) * share

    def _coordinates(self, places: Tensor, scale: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """Where each result lies in the input. They are float32, since the runtime's rounding can pick an element."""
        match self.transform:
            case "asymmetric":
                return places / scale
            case "tf_half_pixel_for_nn":
                return (places + 0.5) / scale
            case "align_corners":
                return places * (old - 1) / np.maximum(new - 1, 1)
            case "pytorch_half_pixel":
                return np.where(new > 1, (places + 0.5) / scale - 0.5, 0)
            case "half_pixel_symmetric":
                offset = old / 2 * (1 - new / (scale * old))
                return (offset + (places.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32)
        return (places + 0.5) / scale - 0.5

    def _nearest(self, coordinates: Tensor) -> Tensor:
        if self.rounding == "ceil":
            return np.ceil(coordinates)
        lower = np.floor(coordinates)
        if self.rounding == "floor":
            return lower
        past_half = coordinates - lower - 0.5
        return lower + (past_half > _TIE if self.rounding == "round_prefer_floor" else past_half >= -_TIE)


def _objection(dtypes: Sequence[DType | None], attributes: Mapping[str, Any]) -> str | None:
    if attributes.get("mode") == "linear" and np.dtype(dtypes[0]).kind != "f":
        return "it is linear, and fuses so only for floats"
    return next(filter(None, (objection(dtypes, attributes) for objection in _OBJECTIONS)), None)


@means("Resize", sizes=(2, 3), unless=_objection)
def _resize(
    x: Tensor,
    roi: Tensor = None,
    scales: list[Size] | None = None,
    sizes: list[Size] | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    exclude_outside: int = 0,
    cubic_coeff_a: float = -0.75,
    extrapolation_value: float = 0.0,
) -> Tensor:
    chosen = axes_of(axes or range(x.ndim), x.ndim)
    if bool(scales) == bool(sizes) or len(scales or sizes or ()) != len(chosen):
        raise ValueError(f"a Resize needs scales or sizes, not both, with one for each of its {len(chosen)} axes")
    targets: dict[int, tuple[Size, float | None]]
    if sizes:
        for axis, size in zip(chosen, sizes, strict=True):
            require((size > 0) | (size == x.shape[axis]), "the sizes {} must be positive", tuple(sizes))
        targets = {axis: (size, None) for axis, size in zip(chosen, sizes, strict=True)}
    else:
        factors = dict(zip(chosen, map(float, scales or ()), strict=True))
        targets = {axis: (_scaled_size(x.shape[axis], factor), factor) for axis, factor in factors.items()}
        may_keep_shape = all(1 <= factor < 2 for factor in factors.values())
        if may_keep_shape and all(count == x.shape[axis] for axis, (count, _) in targets.items()):
            return x  # as the runtime does, whatever the scales are
    sampling = Sampling(mode == "linear", coordinate_transformation_mode, nearest_mode)
    # Partial results stay in the input's layout. Its last axis is the slowest, so that goes while they are smallest.
    order = order_in_memory(x)
    stored = np.transpose(x, order)
    for position, axis in reversed(list(enumerate(order))):
        if axis in targets:
            stored = sampling.resized(stored, position, *targets[axis])
    return np.transpose(stored, np.argsort(order).tolist())


@means("Upsample", sizes=(1,), unless=_objection)
def _upsample(
    x: Tensor, listed: list[Size] | None = None, *, scales: Sequence[float] = (), mode: str = "nearest"
) -> Tensor:
    """Before opset 9 the scales are an attribute."""
    factors = list(listed or scales)
    if min(map(float, factors), default=1) < 1:
        raise ValueError(f"the scales {factors} must be at least 1")
    return _resize(x, None, factors, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _scaled_size(size: Size, scale: float) -> Size:
    if not 0 < scale < 2**31:
        raise ValueError(f"the scale {scale} must be above 0, and below 2**31")
    if scale % 1 == 0:
        return size * int(scale)
    return numbers_in((tensor(size, np.float32) * scale).astype(np.int64))[0]
