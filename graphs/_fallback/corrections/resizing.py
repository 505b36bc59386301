"""Resize and Upsample. onnx's own rounds sizes and coordinates unlike the runtime, and lacks the versions before 11."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_lite.graphs._fallback.corrections.arithmetic import from_axis
from ort_lite.graphs._fallback.corrections.table import corrects
from ort_lite.graphs._fallback.node import Array, Node

_TIE = 1e-6  # a coordinate this near to a half is taken to be one, as in the runtime


@dataclass(frozen=True)
class Axis:
    index: int
    old: int
    new: int
    scale: float
    crop: Sequence[float]  # as fractions of the axis

    def coordinates(self, transform: str, real: Any) -> Array:
        """Where each result lies in the input, computed in the type ``real``."""
        places, scale, last = np.arange(self.new, dtype=real), real(self.scale), real(self.old - 1)
        match transform:
            case "asymmetric":
                return places / scale
            case "tf_half_pixel_for_nn":
                return (places + 0.5) / scale
            case "align_corners":
                return places * last / max(self.new - 1, 1)
            case "half_pixel":
                return (places + 0.5) / scale - 0.5
            case "pytorch_half_pixel":
                return (places + 0.5) / scale - 0.5 if self.new > 1 else places
            case "half_pixel_symmetric":
                offset = real(self.old / 2) * (1 - self.new / (scale * self.old))
                return (offset + (places.astype(np.float64) + 0.5) / scale - 0.5).astype(real)
            case "tf_crop_and_resize":
                start, end = map(real, self.crop)
                if self.new == 1:
                    return places + (start + end) / 2 * last
                return start * last + places * (end - start) * last / (self.new - 1)
        raise ValueError(f"ONNX has no coordinate_transformation_mode {transform!r}")


@corrects("Resize", "Upsample")
def _resize(node: Node, x: Array, *settings: Array | None) -> Array:
    if node.op_type == "Resize" and node.version >= 11:
        axes = _axes(node, x, *(None if found is None or not found.size else found for found in settings))
    else:
        axes = _axes(node, x, scales=settings[0] if settings else np.array(node["scales"], np.float32))
    transform = node.get("coordinate_transformation_mode", "asymmetric")
    if transform != "tf_crop_and_resize" and all(axis.new == axis.old for axis in axes):
        return x  # as the runtime does, whatever the scales are
    is_outside = np.array(False)
    for axis in axes:
        if axis.scale == 1 and tuple(axis.crop) == (0, 1):
            continue
        rounded = axis.coordinates(transform, np.float32)  # where a choice depends on rounding, it is the runtime's
        if node["mode"] == "nearest":
            x = x.take(_nearest(node, axis, rounded).astype(np.int64), axis.index, mode="clip")
        else:
            x = _interpolated(node, x, axis, axis.coordinates(transform, np.float64))
        if transform == "tf_crop_and_resize":
            is_outside = is_outside | from_axis((rounded < 0) | (rounded > axis.old - 1), axis.index, x.ndim)
    return np.where(is_outside, np.array(node.get("extrapolation_value", 0)).astype(x.dtype), x)


def _axes(
    node: Node, x: Array, roi: Array | None = None, scales: Array | None = None, sizes: Array | None = None
) -> list[Axis]:
    indices = node.get("axes") or range(x.ndim)
    old = np.array([x.shape[index] for index in indices])
    policy = node.get("keep_aspect_ratio_policy", "stretch")
    if scales is not None and sizes is None and (scales > 0).all():
        sizes = np.floor(old.astype(np.float32) * scales)
    elif scales is not None or sizes is None:
        raise ValueError("it needs either scales above 0 or sizes")
    elif policy == "stretch":
        scales = np.where(sizes == old, 1, sizes / old)
    else:
        scales = np.full(len(old), {"not_larger": min, "not_smaller": max}[policy](sizes / old))
        sizes = np.floor(old.astype(np.float32) * scales.astype(np.float32) + 0.5)
    is_cropped = roi is not None and node["coordinate_transformation_mode"] == "tf_crop_and_resize"
    crops: Any = np.reshape(np.asarray(roi), (2, -1)).T if is_cropped else [(0, 1)] * len(old)
    return [
        Axis(index % x.ndim, int(before), int(after), float(scale), crop)
        for index, before, after, scale, crop in zip(indices, old, sizes, scales, crops, strict=True)
    ]


def _nearest(node: Node, axis: Axis, coordinates: Array) -> Array:
    lower = np.floor(coordinates)
    match node.get("nearest_mode", "ceil" if axis.scale < 1 else "floor"):  # before opset 11 the scale decides
        case "floor":
            return lower
        case "ceil":
            return np.ceil(coordinates)
        case "round_prefer_floor":
            return lower + (coordinates - lower - 0.5 > _TIE)
        case "round_prefer_ceil":
            return lower + (coordinates - lower - 0.5 >= -_TIE)
    raise ValueError(f"ONNX has no nearest_mode {node['nearest_mode']!r}")


def _interpolated(node: Node, x: Array, axis: Axis, coordinates: Array) -> Array:
    narrowing = min(axis.scale, 1) if node.get("antialias") else 1
    reach = int(np.ceil((2 if node["mode"] == "cubic" else 1) / narrowing))
    places = np.floor(coordinates).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    weights = _filter(node, abs(places - coordinates) * narrowing)
    if node.get("exclude_outside"):
        weights *= (places >= 0) & (places < axis.old)
    weights /= np.where(weights.any(0), weights.sum(0), 1)
    terms = (
        np.where(weight == 0, 0, x.take(place, axis.index, mode="clip") * weight)  # infinity times 0 is no number
        for place, weight in zip(places, (from_axis(row, axis.index, x.ndim) for row in weights), strict=True)
    )
    return sum(terms, np.array(0.0))


def _filter(node: Node, distance: Array) -> Array:
    if node["mode"] not in ("linear", "cubic"):
        raise ValueError(f"ONNX has no mode {node['mode']!r}")
    return np.maximum(1 - distance, 0) if node["mode"] == "linear" else cubic(distance, node["cubic_coeff_a"])


def cubic(distance: Array, a: float) -> Array:
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, a * (distance - 1) * (distance - 2) ** 2
    return np.select([distance < 1, distance < 2], [near, far])
