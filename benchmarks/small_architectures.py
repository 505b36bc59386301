"""Architectures of common kinds, written in PyTorch alone."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn import functional


def _convolution(before: int, after: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(after)]


def _with_silu(before: int, after: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    return nn.Sequential(*_convolution(before, after, kernel, stride), nn.SiLU())


def _classifier(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]


def small_cnn() -> nn.Module:
    """A classifier of thumbnails, in which each node takes microseconds."""
    layers: list[nn.Module] = []
    for before, after in pairwise([3, 16, 32, 64]):
        layers += [*_convolution(before, after, 3), nn.SiLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10), nn.Softmax(1))


class _ShuffleUnit(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        half = after // 2
        self.shortcut = None
        if stride > 1:
            depthwise = _convolution(before, before, 3, stride, before)
            self.shortcut = nn.Sequential(*depthwise, *_convolution(before, half), nn.ReLU())
        self.branch = nn.Sequential(
            *_convolution(before if stride > 1 else half, half),
            nn.ReLU(),
            *_convolution(half, half, 3, stride, half),
            *_convolution(half, half),
            nn.ReLU(),
        )

    def forward(self, x: Any) -> Any:
        kept, changed = x.chunk(2, 1) if self.shortcut is None else (self.shortcut(x), x)
        joined = torch.cat([kept, self.branch(changed)], 1)
        batch, channels, height, width = joined.size()
        shuffled = joined.view(batch, 2, channels // 2, height, width).transpose(1, 2).contiguous()
        return shuffled.view(batch, channels, height, width)


def shufflenet() -> nn.Module:
    """ShuffleNetV2 at width 1.0."""
    layers = [*_convolution(3, 24, 3, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for (before, after), count in zip(pairwise([24, 116, 232, 464]), [4, 8, 4], strict=True):
        layers += [_ShuffleUnit(before, after, 2), *(_ShuffleUnit(after, after, 1) for _ in range(count - 1))]
    return nn.Sequential(*layers, *_convolution(464, 1024), nn.ReLU(), *_classifier(1024))


class _Residual(nn.Module):
    def __init__(self, branch: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), nn.Sequential(*shortcut)

    def forward(self, x: Any) -> Any:
        return self.branch(x) + self.shortcut(x)


def _basic_block(before: int, after: int, stride: int) -> list[nn.Module]:
    return [*_convolution(before, after, 3, stride), nn.ReLU(), *_convolution(after, after, 3)]


def _bottleneck(before: int, after: int, stride: int) -> list[nn.Module]:
    width = after // 4
    layers = [*_convolution(before, width), nn.ReLU(), *_convolution(width, width, 3, stride), nn.ReLU()]
    return [*layers, *_convolution(width, after)]


def _resnet(block: Callable[[int, int, int], list[nn.Module]], widths: list[int], depths: list[int]) -> nn.Module:
    layers, before = [*_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for after, depth, first_stride in zip(widths, depths, [1, 2, 2, 2], strict=True):
        for stride in [first_stride] + [1] * (depth - 1):
            shortcut = _convolution(before, after, 1, stride) if before != after else []
            layers += [_Residual(block(before, after, stride), shortcut), nn.ReLU()]
            before = after
    return nn.Sequential(*layers, *_classifier(before))


def resnet18() -> nn.Module:
    return _resnet(_basic_block, [64, 128, 256, 512], [2, 2, 2, 2])


def resnet50() -> nn.Module:
    return _resnet(_bottleneck, [256, 512, 1024, 2048], [3, 4, 6, 3])


def _inverted_residual(before: int, after: int, stride: int, expansion: int = 6) -> nn.Module:
    wide = before * expansion
    layers = [*_convolution(before, wide), nn.ReLU6()] if expansion > 1 else []
    layers += [*_convolution(wide, wide, 3, stride, wide), nn.ReLU6(), *_convolution(wide, after)]
    return _Residual(layers, []) if before == after else nn.Sequential(*layers)


def mobilenet() -> nn.Module:
    """MobileNetV2 at width 1.0."""
    layers = [*_convolution(3, 32, 3, 2), nn.ReLU6(), _inverted_residual(32, 16, 1, expansion=1)]
    stages = zip(pairwise([16, 24, 32, 64, 96, 160, 320]), [2, 3, 4, 3, 3, 1], [2, 2, 2, 1, 2, 1], strict=True)
    for (before, after), depth, stride in stages:
        layers.append(_inverted_residual(before, after, stride))
        layers += [_inverted_residual(after, after, 1) for _ in range(depth - 1)]
    return nn.Sequential(*layers, *_convolution(320, 1280), nn.ReLU6(), *_classifier(1280))


class _CrossStage(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        half = after // 2
        self.first, self.last = _with_silu(before, after), _with_silu(3 * half, after)
        self.bottleneck = nn.Sequential(_with_silu(half, half, 3), _with_silu(half, half, 3))

    def forward(self, x: Any) -> Any:
        kept, changed = self.first(x).split(self.last[0].out_channels // 2, 1)
        return self.last(torch.cat([kept, changed, changed + self.bottleneck(changed)], 1))


class Detector(nn.Module):
    """In the manner of YOLOv8n: three scales, and a head that decodes its boxes from distributions."""

    BINS, CLASSES, STRIDES = 16, 80, (8, 16, 32)

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_with_silu(3, 16, 3, 2), _with_silu(16, 32, 3, 2), _CrossStage(32, 32))
        self.down = nn.ModuleList(
            nn.Sequential(_with_silu(before, after, 3, 2), _CrossStage(after, after))
            for before, after in pairwise([32, 64, 128, 256])
        )
        self.up = nn.ModuleList([_CrossStage(256 + 128, 128), _CrossStage(128 + 64, 64)])
        self.heads = nn.ModuleList(
            nn.Sequential(_with_silu(channels, 64, 3), nn.Conv2d(64, 4 * self.BINS + self.CLASSES, 1))
            for channels in (64, 128, 256)
        )

    def forward(self, x: Any) -> Any:
        x, maps = self.stem(x), []
        for stage in self.down:
            x = stage(x)
            maps.append(x)
        for level, stage in zip((1, 0), self.up, strict=True):
            maps[level] = stage(torch.cat([functional.interpolate(maps[level + 1], scale_factor=2.0), maps[level]], 1))
        return self._decoded([head(found) for head, found in zip(self.heads, maps, strict=True)])

    def _decoded(self, maps: list[Any]) -> Any:
        centres, strides = [], []
        for found, stride in zip(maps, self.STRIDES, strict=True):
            height, width = found.shape[2:]
            rows, columns = torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij")
            centres.append(torch.stack([columns, rows], -1).view(-1, 2))
            strides.append(torch.full((height * width, 1), float(stride)))
        joined = torch.cat([found.flatten(2) for found in maps], 2)
        bins, scores = joined.split([4 * self.BINS, self.CLASSES], 1)
        weights = bins.view(joined.shape[0], 4, self.BINS, joined.shape[2]).softmax(2)
        before, after = (weights * torch.arange(float(self.BINS))[:, None]).sum(2).split(2, 1)
        low, high = torch.cat(centres).T - before, torch.cat(centres).T + after
        boxes = torch.cat([(low + high) / 2, high - low], 1) * torch.cat(strides).T
        return torch.cat([boxes, scores.sigmoid()], 1)


def _double_convolution(before: int, after: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (before, after):
        layers += [nn.Conv2d(channels, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(_double_convolution(*pair) for pair in pairwise([3, 16, 32, 64]))
        self.up = nn.ModuleList([_double_convolution(64 + 32, 32), _double_convolution(32 + 16, 16)])
        self.head = nn.Conv2d(16, 4, 1)

    def forward(self, x: Any) -> Any:
        skipped: list[Any] = []
        for stage in self.down:
            x = stage(functional.max_pool2d(x, 2) if skipped else x)
            skipped.append(x)
        for stage, skip in zip(self.up, skipped[-2::-1], strict=True):
            x = stage(torch.cat([functional.interpolate(x, scale_factor=2.0, mode="bilinear"), skip], 1))
        return self.head(x).softmax(1)


def _double_convolution_3d(before: int, after: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (before, after):
        layers += [nn.Conv3d(channels, after, 3, padding=1, bias=False), nn.BatchNorm3d(after), nn.ReLU()]
    return nn.Sequential(*layers)


class VolumeSegmenter(nn.Module):
    """In the manner of 3D U-Net, with transposed convolutions on the way up."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(_double_convolution_3d(*pair) for pair in pairwise([1, 16, 32, 64]))
        self.enlarge = nn.ModuleList(nn.ConvTranspose3d(2 * width, width, 2, 2) for width in (32, 16))
        self.up = nn.ModuleList(_double_convolution_3d(2 * width, width) for width in (32, 16))
        self.head = nn.Conv3d(16, 4, 1)

    def forward(self, x: Any) -> Any:
        skipped: list[Any] = []
        for stage in self.down:
            x = stage(functional.max_pool3d(x, 2) if skipped else x)
            skipped.append(x)
        for enlarge, stage, skip in zip(self.enlarge, self.up, skipped[-2::-1], strict=True):
            x = stage(torch.cat([enlarge(x), skip], 1))
        return self.head(x).softmax(1)


class Denoiser(nn.Module):
    """Masks a few frames of a spectrum at a time. Each causal convolution keeps its last inputs as state."""

    BINS, CHANNELS, LAYERS, TAPS = 257, 128, 4, 5

    def __init__(self) -> None:
        super().__init__()
        width, layers = self.CHANNELS, range(self.LAYERS)
        self.first, self.last = nn.Linear(self.BINS, width), nn.Linear(width, self.BINS)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in layers)
        self.gates = nn.ModuleList(nn.Linear(width, 2 * width) for _ in layers)
        self.filters = nn.ModuleList(nn.Conv1d(width, width, self.TAPS, groups=width) for _ in layers)

    def forward(self, spectrum: Any, state: Any) -> Any:
        x, kept = self.first(torch.log(spectrum.square().sum(-1) + 1e-6)), []
        for norm, gate, convolve, past in zip(self.norms, self.gates, self.filters, state, strict=True):
            frames = torch.cat([past, functional.glu(gate(norm(x))).transpose(1, 2)], 2)
            kept.append(frames[:, :, 1 - self.TAPS :])
            x = x + functional.silu(convolve(frames)).transpose(1, 2)
        return spectrum * self.last(x).sigmoid()[..., None], torch.stack(kept)


class Tabular(nn.Module):
    """A deep and cross network, on 13 numbers and 8 categories."""

    def __init__(self) -> None:
        super().__init__()
        width = 13 + 8 * 16
        self.mean, self.deviation = nn.Parameter(torch.randn(13)), nn.Parameter(torch.rand(13) + 0.5)
        self.tables = nn.ModuleList(nn.Embedding(1000, 16) for _ in range(8))
        self.crosses = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.deep = nn.Sequential(nn.Linear(width, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 64), nn.ReLU())
        self.head = nn.Linear(width + 64, 1)

    def forward(self, numbers: Any, categories: Any) -> Any:
        scaled = (torch.log1p(numbers.clamp(min=0)) - self.mean) / self.deviation
        x = first = torch.cat([scaled, *(table(categories[:, at]) for at, table in enumerate(self.tables))], 1)
        for cross in self.crosses:
            x = first * cross(x) + x
        return self.head(torch.cat([x, self.deep(first)], 1)).sigmoid()
