"""The table of cases. A new operator adds a row."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks import activations
from ort_lite import Operator, ops


@dataclass(frozen=True)
class Case:
    """``targets`` is the least ratio of the built-in's time to ours, on one thread and on two.

    ``torch_target`` is the same for PyTorch, on one thread. With ``charges_torch``, the time of an empty
    ``session.run`` is added to PyTorch's, for a case in which both only wait on memory.
    """

    label: str
    operator: Operator[..., Any]
    make_inputs: Callable[[], list[Any]]
    targets: tuple[float, float]
    attributes: dict[str, Any] = field(default_factory=dict)
    constants: int = 0  # so many trailing inputs are initializers, as they would be in a model
    with_numpy: Callable[..., Any] | None = None
    with_torch: Callable[..., Any] | None = None
    torch_target: float | None = None
    charges_torch: bool = False

    def against_torch(self, target: float, charged: bool = False) -> "Case":
        return dataclasses.replace(self, torch_target=target, charges_torch=charged)

    @property
    def title(self) -> str:
        return f"{self.operator.schema.op_type} {self.label}"

    @property
    def is_channels_last(self) -> bool:
        return self.attributes.get("layout") == "NHWC"


def _random() -> np.random.Generator:
    return np.random.default_rng(0)


def _normal(shape: tuple[int, ...], dtype: Any) -> Any:
    return _random().standard_normal(shape, np.float32).astype(dtype, copy=False)


def _label(shape: tuple[int, ...], dtype: Any, *details: str) -> str:
    return ", ".join(["x".join(map(str, shape)), *details, *([np.dtype(dtype).name] if dtype != np.float32 else [])])


def _both(target: float | tuple[float, float]) -> tuple[float, float]:
    return target if isinstance(target, tuple) else (target, target)


def log_softmax(shape: tuple[int, ...], axis: int, target: Any, dtype: Any = np.float32) -> Case:
    def with_numpy(x: Any) -> Any:
        below = x - x.max(axis, keepdims=True)
        return below - np.log(np.exp(below).sum(axis, keepdims=True))

    label = _label(shape, dtype, f"axis {axis}")
    return Case(
        label,
        ops.log_softmax,
        lambda: [_normal(shape, dtype) * 3],
        _both(target),
        {"axis": axis},
        0,
        with_numpy,
        lambda x: x.log_softmax(axis),
    )


def gather(shape: tuple[int, ...], axis: int, count: int, target: float, dtype: Any = np.float32) -> Case:
    def make_inputs() -> list[Any]:
        return [_normal(shape, dtype), _random().integers(0, shape[axis], count), np.array(axis)]

    label = _label(shape, dtype, f"{count} {'columns' if axis else 'rows'}")
    peers = (lambda x, at, _: x.take(at, axis)), (lambda x, at, _: x.index_select(axis, at))
    return Case(label, ops.gather, make_inputs, _both(target), {}, 1, *peers)


def unstack(shape: tuple[int, ...], axis: int, target: float, dtype: Any = np.float32) -> Case:
    peers = (
        (lambda x: [part.copy() for part in np.moveaxis(x, axis, 0)]),
        (lambda x: [part.contiguous() for part in x.unbind(axis)]),
    )
    return Case(
        _label(shape, dtype, f"axis {axis}"),
        ops.unstack,
        lambda: [_normal(shape, dtype)],
        _both(target),
        {"axis": axis},
        0,
        *peers,
    )


def power(size: int, exponent: float | None, target: float, dtype: Any = np.float32, affine: bool = False) -> Case:
    def make_inputs() -> list[Any]:
        x, each = (_random().uniform(0.01, 4, (2, size)) - [[0], [2]]).astype(dtype)
        return [x, each if exponent is None else np.array(exponent, dtype)]

    def directly(x: Any, given: Any) -> Any:
        return (x * 0.75 + 0.125 if affine else x) ** (given if exponent is None else exponent)

    label = _label((size,), dtype, f"exponent {exponent or 'each'}", *["scale and shift"] * affine)
    attributes = {"scale": 0.75, "shift": 0.125} if affine else {}
    return Case(
        label, ops.pow_fusion, make_inputs, _both(target), attributes, int(exponent is not None), directly, directly
    )


def roi_pooling(
    channels: int,
    layout: str,
    target: float,
    boxes: int = 300,
    dtype: Any = np.float32,
    scale: float = 1 / 16,
    image: tuple[int, int] = (608, 800),
) -> Case:
    cells = math.ceil(image[0] * scale), math.ceil(image[1] * scale)

    def make_inputs() -> list[Any]:
        sizes = _random().uniform(32, 400, (boxes, 2))
        corners = np.random.default_rng(1).uniform(0, 1, (boxes, 2)) * (image[::-1] - sizes)
        features = _normal((1, *cells, channels) if layout == "NHWC" else (1, channels, *cells), dtype)
        return [features, np.hstack([np.zeros((boxes, 1)), corners, corners + sizes]).astype(dtype)]

    attributes = {"pooled_h": 7, "pooled_w": 7, "scale": scale, "box_order": "xyxy", "layout": layout}
    return Case(
        _label((*cells, channels), dtype, f"{boxes} boxes", layout),
        ops.roi_pooling,
        make_inputs,
        _both(target),
        attributes,
    )


def _snake_inputs() -> list[Any]:
    return [_normal((1, 128, 8192), np.float32), _random().uniform(0.5, 2, (1, 128, 1)).astype(np.float32)]


def _torch_mish(x: Any) -> Any:
    import torch

    return torch.nn.functional.mish(x)


MAIN = [
    log_softmax((1, 16), -1, 0.9),
    log_softmax((64, 1000), -1, 1.15),
    log_softmax((48, 1001), -1, 1.15),
    log_softmax((32, 50257), -1, 1.15),
    log_softmax((1500, 32), -1, 1.3),
    log_softmax((1700, 29), -1, 1.3).against_torch(1.2),
    log_softmax((1, 262144), -1, (1.1, 1.6)),
    log_softmax((1, 21, 256, 256), 1, 10),
    log_softmax((1, 19, 250, 300), 1, 10).against_torch(1.5),
    log_softmax((2, 64, 56, 56), 1, 10),
    gather((30522, 384), 0, 512, 1.0),
    gather((20000, 320), 0, 600, 1.0).against_torch(0.95, charged=True),
    gather((1, 100_000), 0, 4, 1.0),
    gather((1024, 1024), 1, 256, 10),
    unstack((8, 197, 3, 768), 2, 2.5),
    unstack((720, 1280, 3), 2, 2.5),
    power(2**20, 2, 1.5),
    power(2**20, 3, 3),
    power(2**20, 2.2, 4),
    power(2**20, None, 3.5),
    power(2**20, 2.4, 4, affine=True),
    roi_pooling(512, "NHWC", 25),
    roi_pooling(480, "NHWC", 30, image=(640, 896)),
    roi_pooling(2, "NHWC", 1, boxes=20, scale=1),
    roi_pooling(512, "NCHW", 10),
    Case(
        "128x8192",
        activations.snake,
        _snake_inputs,
        (3, 3),
        {},
        1,
        activations.snake,
        lambda x, a: x + (a * x).sin() ** 2 / a,
    ),
    Case(
        "1048576",
        activations.mish,
        lambda: [_normal((2**20,), np.float32)],
        (5, 5),
        {},
        0,
        activations.mish,
        _torch_mish,
    ),
]

ODD = [
    log_softmax((64, 1001), -1, 1.15),
    log_softmax((31, 50021), -1, 1.15),
    log_softmax((1500, 29), -1, 1.3),
    log_softmax((1, 262147), -1, (1.1, 1.6)),
    log_softmax((1, 19, 255, 257), 1, 10),
    log_softmax((2, 61, 55, 57), 1, 10),
    gather((30521, 383), 0, 509, 1.0),
    gather((1021, 1027), 1, 251, 10),
    gather((3001, 1, 61), 1, 3, 1.0),
    gather((100_003, 4), 1, 2, 4),
    unstack((7, 199, 3, 761), 2, 2.5),
    unstack((719, 1277, 3), 2, 2.5),
    power(1_000_003, 2, 1.5),
    power(1_000_003, 3, 3),
    power(1_000_003, 2.2, 4),
    power(1_000_003, None, 3.5),
    power(1_000_003, 2.4, 4, affine=True),
    roi_pooling(480, "NHWC", 25),
    roi_pooling(3, "NHWC", 1, boxes=9, scale=0.25),
    roi_pooling(480, "NCHW", 10),
]

OTHER_TYPES = [
    case
    for dtype in (np.float16, np.float64)
    for case in (
        log_softmax((64, 1000), -1, 1, dtype),
        log_softmax((1500, 32), -1, 1, dtype),
        log_softmax((2, 64, 56, 56), 1, 1, dtype),
        gather((30522, 384), 0, 512, 1, dtype),
        gather((1024, 1024), 1, 256, 1, dtype),
        unstack((720, 1280, 3), 2, 1, dtype),
        power(2**20, 2, 1, dtype),
        power(2**20, 2.2, 1, dtype),
        roi_pooling(512, "NHWC", 1, dtype=dtype),
        roi_pooling(512, "NCHW", 1, dtype=dtype),
    )
]


def _rows(size: int, length: int) -> tuple[int, int]:
    return max(size // length, 1), min(size, length)


def _boxes(size: int, layout: str) -> Case:
    return roi_pooling(min(max(size // 49, 1), 256), layout, 0.9, max(size // (49 * 256), 1))


def _map(size: int, layout: str) -> Case:
    return roi_pooling(65, layout, 0.9, 4, scale=math.sqrt(size / (65 * 608 * 800)))


# Each gives a case of about so many elements: in the output, unless it says otherwise.
SWEEPS: dict[str, Callable[[int], Case]] = {
    "LogSoftmax, one row": lambda size: log_softmax((1, size), -1, 0.9),
    "LogSoftmax, rows of 1000": lambda size: log_softmax(_rows(size, 1000), -1, 0.9),
    "LogSoftmax, rows of 100": lambda size: log_softmax(_rows(size, 100), -1, 0.9),
    "LogSoftmax, rows of 3": lambda size: log_softmax(_rows(size, 3), -1, 0.9),
    "LogSoftmax, columns of 21": lambda size: log_softmax(_rows(size, 21)[::-1], 0, 0.9),
    "LogSoftmax, 2 columns": lambda size: log_softmax(_rows(size, 2), 0, 0.9),
    "LogSoftmax, slabs of 6x2": lambda size: log_softmax((max(size // 12, 1), 6, 2), 1, 0.9),
    "Gather, rows of 384": lambda size: gather((4096, min(size, 384)), 0, _rows(size, 384)[0], 0.9),
    "Gather, 256 columns": lambda size: gather((_rows(size, 256)[0], 300), 1, min(size, 256), 0.9),
    "Unstack, 3 planes": lambda size: unstack(_rows(size, 3), 1, 0.9),
    "Unstack, 2 halves": lambda size: unstack((2, max(size // 2, 1)), 0, 0.9),
    "PowFusion, exponent 2": functools.partial(power, exponent=2, target=0.9),
    "PowFusion, exponent 2.2": functools.partial(power, exponent=2.2, target=0.9),
    "PowFusion, exponent each": functools.partial(power, exponent=None, target=0.9),
    "ROIPooling, NHWC": functools.partial(_boxes, layout="NHWC"),
    "ROIPooling, NCHW": functools.partial(_boxes, layout="NCHW"),
    "ROIPooling, 4 boxes, by the map's size, NHWC": functools.partial(_map, layout="NHWC"),
    "ROIPooling, 4 boxes, by the map's size, NCHW": functools.partial(_map, layout="NCHW"),
}
