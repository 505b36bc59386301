"""Nearest and linear Resize, one axis at a time. A whole factor needs only shifted slices, and any other gathers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_lite._base.element_types import DType
from ort_lite.graphs._meanings.arrays import along, arange, require, tensor, with_size
from ort_lite.graphs._meanings.operators.layout import axes_of
from ort_lite.graphs._meanings.sizes import numbers_in, whole_ratio
from ort_lite.graphs._meanings.table import Size, Tensor, means, one_of

_LARGEST_FACTOR = 1024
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
        factor = whole_ratio(count, size) if scale is None else int(scale) if scale % 1 == 0 else None
        if factor == 1:
            return x
        require((size > 0) | (count == 0), f"the empty axis {axis} cannot be resized to {{}}", count)
        if factor and factor <= _LARGEST_FACTOR and self.transform != "align_corners":
            return self._by_shifting(x, axis, factor)
        return self._by_gathering(x, axis, count, scale)

    def _by_shifting(self, x: Tensor, axis: int, factor: int) -> Tensor:
        """Each element gives ``factor`` results, which need only it and its two neighbours."""
        offsets = self._coordinates(np.arange(factor, dtype=np.float32), np.float32(factor), 1, factor)
        offsets = offsets if self.is_linear else self._nearest(offsets)
        if not offsets.any():
            return np.repeat(x, factor, axis)
        offsets = offsets.reshape(factor, *[1] * (x.ndim - 1 - axis))
        before = np.concatenate([x[along(axis, slice(1))], x[along(axis, slice(-1))]], axis)
        after = np.concatenate([x[along(axis, slice(1, None))], x[along(axis, slice(-1, None))]], axis)
        before, own, after = (np.expand_dims(part, axis + 1) for part in (before, x, after))
        neighbour = np.where(offsets < 0, before, after) if offsets.min() < 0 else after
        if self.is_linear:
            spread = own * (1 - abs(offsets)) + neighbour * abs(offsets)
        else:
            spread = np.where(offsets == 0, own, neighbour)
        return spread.reshape(with_size(x.shape, axis, x.shape[axis] * factor))

    def _by_gathering(self, x: Tensor, axis: int, count: Size, scale: float | None) -> Tensor:
        old, new = tensor(x.shape[axis], np.float32), tensor(count, np.float32)
        ratio = new / old if scale is None else tensor(scale, np.float32)
        places = arange(count).astype(np.float32)
        coordinates = np.where(ratio == 1, places, self._coordinates(places, ratio, old, new))
        if not self.is_linear:
            return _taken(x, self._nearest(coordinates), axis)
        coordinates = np.clip(coordinates, 0, old - 1)
        lower = np.floor(coordinates)
        share = (coordinates - lower).reshape(count, *[1] * (x.ndim - 1 - axis))
        return _taken(x, lower, axis) * (1 - share) + _taken(x, lower + 1, axis) * share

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


def _taken(x: Tensor, places: Tensor, axis: int) -> Tensor:
    return np.take(x, np.clip(places.astype(np.int64), 0, x.shape[axis] - 1), axis)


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
    for axis in sorted(targets, reverse=True):  # the last is the slowest, so it goes while the tensor is smallest
        x = sampling.resized(x, axis, *targets[axis])
    return x


def _scaled_size(size: Size, scale: float) -> Size:
    if not 0 < scale < 2**31:
        raise ValueError(f"the scale {scale} must be above 0, and below 2**31")
    if scale % 1 == 0:
        return size * int(scale)
    return numbers_in((tensor(size, np.float32) * scale).astype(np.int64))[0]
