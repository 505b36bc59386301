"""The cases that sample a map: deformable convolution, grid_sampler, RoiAlign, and GatherTopk."""

from typing import Any

import numpy as np

from benchmarks.foreign_case import ForeignCase

_random = np.random.default_rng(0)


def _normal(*shape: int) -> Any:
    return _random.standard_normal(shape, np.float32)


def _deformable(label: str, shape: tuple[int, ...], filters: int, stride: int = 1, groups: int = 1) -> ForeignCase:
    """``groups`` counts both kinds."""
    count, channels, *sizes = shape
    output = [(size - 1) // stride + 1 for size in sizes]

    def inputs() -> list[Any]:
        offset, mask = 2 * _normal(count, 18 * groups, *output), abs(_normal(count, 9 * groups, *output))
        weight = _normal(filters, channels // groups, 3, 3) / (9 * channels)
        return [_normal(*shape), offset, mask, weight, _normal(filters)]

    def with_torch(x: Any, offset: Any, mask: Any, weight: Any, bias: Any) -> Any:
        import torchvision

        return torchvision.ops.deform_conv2d(x, offset, weight, bias, stride, 1, mask=mask)

    attributes = {"stride": [stride] * 2, "padding": [1, 1], "dilation": [1, 1]}
    return ForeignCase(
        f"Deformable convolution, {label}",
        "mmdeploy::MMCVModulatedDeformConv2d",
        inputs,
        {**attributes, "groups": groups, "deform_groups": groups},
        with_torch,
        target=2,
        standard_target=1,
        constants=2,
    )


def _grid(
    label: str, shape: tuple[int, ...], points: tuple[int, int], mode: str, padding: str = "zeros"
) -> ForeignCase:
    """A grid of the map's own size is a smooth warp, and any other is scattered."""

    def inputs() -> list[Any]:
        if points != shape[2:]:
            return [_normal(*shape), _random.uniform(-1.05, 1.05, (shape[0], *points, 2)).astype(np.float32)]
        even = np.stack(np.meshgrid(*(np.linspace(-1, 1, size, dtype=np.float32) for size in points[::-1])), -1)
        return [_normal(*shape), even + _normal(shape[0], *points, 2) / points[0]]

    def with_torch(x: Any, grid: Any) -> Any:
        import torch

        return torch.nn.functional.grid_sample(x, grid, mode, padding, align_corners=False)

    attributes = {
        "interpolation_mode": ["bilinear", "nearest", "bicubic"].index(mode),
        "padding_mode": ["zeros", "border", "reflection"].index(padding),
        "align_corners": 0,
    }
    return ForeignCase(f"grid_sampler, {label}", "mmdeploy::grid_sampler", inputs, attributes, with_torch)


def _roi_align(label: str, shape: tuple[int, ...], boxes: int, side: int, sampling_ratio: int) -> ForeignCase:
    def inputs() -> list[Any]:
        corner = _random.uniform(0, [shape[3] - 20, shape[2] - 20], (boxes, 2))
        rois = np.column_stack(
            [np.arange(boxes) * shape[0] // boxes, corner, corner + _random.uniform(8, 28, (boxes, 2))]
        )
        return [_normal(*shape), rois.astype(np.float32)]

    def with_torch(x: Any, rois: Any) -> Any:
        import torchvision

        return torchvision.ops.roi_align(x, rois, side, 1.0, sampling_ratio, aligned=True)

    attributes = {"output_height": side, "output_width": side, "sampling_ratio": sampling_ratio}
    return ForeignCase(f"MMCVRoiAlign, {label}", "mmcv::MMCVRoiAlign", inputs, attributes, with_torch)


def _gather_topk(label: str, shape: tuple[int, ...], kept: int) -> ForeignCase:
    def inputs() -> list[Any]:
        return [_normal(*shape), _random.integers(shape[1], size=(shape[0], kept))]

    def with_torch(x: Any, indices: Any) -> Any:
        return x.gather(1, indices[..., None].expand(-1, -1, shape[2]))

    return ForeignCase(f"GatherTopk, {label}", "mmdeploy::GatherTopk", inputs, {}, with_torch)


CASES = [
    _deformable("64 to 64 at 128x128", (1, 64, 128, 128), 64),
    _deformable("256 to 256 at 38x50", (1, 256, 38, 50), 256),
    _deformable("512 to 256 at 16x16", (1, 512, 16, 16), 256),
    _deformable("2 images, 128 to 128 at 50x67, stride 2, 4 groups", (2, 128, 50, 67), 128, stride=2, groups=4),
    _deformable("3 to 16 at 120x160", (1, 3, 120, 160), 16),
    _grid("3x480x640", (1, 3, 480, 640), (480, 640), "bilinear"),
    _grid("3x240x320, bicubic, reflected", (1, 3, 240, 320), (240, 320), "bicubic", "reflection"),
    _grid("21x128x128, nearest", (1, 21, 128, 128), (128, 128), "nearest", "border"),
    _grid("64x96x128", (1, 64, 96, 128), (96, 128), "bilinear"),
    _grid("8 heads of 32x50x67, 3,600 points", (8, 32, 50, 67), (900, 4), "bilinear"),
    _grid("256x100x134, 784 points", (1, 256, 100, 134), (784, 1), "bilinear"),
    _roi_align("300 boxes on 256x50x68", (1, 256, 50, 68), 300, 7, 0),
    _roi_align("100 boxes on 2x256x100x136, to 14x14", (2, 256, 100, 136), 100, 14, 2),
    _roi_align("10 boxes on 256x200x272", (1, 256, 200, 272), 10, 7, 2),
    _roi_align("100 boxes on 1x200x272, to 28x28", (1, 1, 200, 272), 100, 28, 2),
    _gather_topk("1,000 of 8,400 rows of 80", (2, 8400, 80), 1000),
    _gather_topk("5,000 of 25,200 rows of 4", (2, 25200, 4), 5000),
]
