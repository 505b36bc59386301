"""Single layers, fused, beside the stock runtime, and as a share of the processor's peak.

Each is a model of its own with ONNX's layout, so both sides pay for reordering its input and its result. For that
reason a layer that fuses inside a network may not fuse alone. The share counts a direct convolution's arithmetic, so
Winograd's algorithm can pass 100%.
"""

import functools
import math
import tempfile
from argparse import Namespace
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from benchmarks import fusion, peers, report
from benchmarks.measuring import check, interleave
from benchmarks.peers import BUILT_IN, OURS, Peer
from ort_lite import InferenceSession, graphs, kernels, onnx_op, simd

_PEAK = "peak"
_SUMS, _TURNS = 12, 1 << 17  # enough independent sums to fill the pipelines, and few enough for 16 registers


class Conv(NamedTuple):
    """Padded by half of its window, with a bias and a ReLU."""

    outputs: int
    taps: int = 1
    stride: int = 1
    groups: int = 1
    dilation: int = 1


class Product(NamedTuple):
    columns: int


class Layers(NamedTuple):
    shape: tuple[int, ...]  # of the input
    layers: tuple[Conv | Product, ...]
    is_residual: bool = False


def _of(shape: tuple[int, ...], layer: Conv | Product) -> Layers:
    return Layers(shape, (layer,))


CASES = {
    "3x3, 64 channels, 56x56": _of((1, 64, 56, 56), Conv(64, 3)),
    "Inverted residual, 24-144-24, 56x56": Layers(
        (1, 24, 56, 56), (Conv(144), Conv(144, 3, groups=144), Conv(24)), is_residual=True
    ),
    "1-D, 7 taps, 32 channels": _of((1, 32, 16000), Conv(32, 7)),
    "1-D, 11 taps, dilated by 5, 128 channels": _of((1, 128, 2000), Conv(128, 11, dilation=5)),
    "1-D, 7 taps, 32 channels to 1": _of((1, 32, 16000), Conv(1, 7)),
    "3x3, 256 channels, 14x14": _of((1, 256, 14, 14), Conv(256, 3)),
    "3x3, 512 channels, 7x7": _of((1, 512, 7, 7), Conv(512, 3)),
    "3x3, stride 2, 64 to 128 channels, 56x56": _of((1, 64, 56, 56), Conv(128, 3, stride=2)),
    "3x3, groups of 4, 128 channels, 56x56": _of((1, 128, 56, 56), Conv(128, 3, groups=32)),
    "3x3, depthwise, 58 channels, 28x28": _of((1, 58, 28, 28), Conv(58, 3, groups=58)),
    "7x7 stem, stride 2, 3 to 64 channels": _of((1, 3, 224, 224), Conv(64, 7, stride=2)),
    "1x1, 16 to 96 channels, 112x112": _of((1, 16, 112, 112), Conv(96)),
    "1x1, 116 channels, 14x14": _of((1, 116, 14, 14), Conv(116)),
    "1x1, 1024 to 256 channels, 14x14": _of((1, 1024, 14, 14), Conv(256)),
    "1x1, 512 to 2048 channels, 7x7": _of((1, 512, 7, 7), Conv(2048)),
    "3x3x3, 16 channels, 32x32x32": _of((1, 16, 32, 32, 32), Conv(16, 3)),
    **{f"Product of {rows}x768 and 768x3072": _of((rows, 768), Product(3072)) for rows in (1, 4, 32, 197)},
    "Product of 1x576 and 576x49152": _of((1, 576), Product(49152)),
}


@onnx_op("benchmark::MultiplyAdds")
def multiply_adds(x: NDArray[np.float32]) -> NDArray[np.float32]:
    """For each element, a task that does nothing but multiply and add in registers. It gives how many times."""
    raise NotImplementedError("only its kernel can tell")


@multiply_adds.kernel
def _multiply_adds(x: kernels.Tensor, out: kernels.Output) -> None:
    kernels.parallel(_spin, x.size, _TURNS, x, out.allocate(x.shape))


def _spin(start: int, stop: int, x: kernels.Tensor, y: kernels.Tensor) -> None:
    for task in range(start, stop):
        one = simd.full(simd.width(x), x[task], x.dtype)
        sums = _distinct(one)
        for _ in range(_TURNS):
            sums = _advanced(sums, one)
        y[task] = _gained(sums, one)


@kernels.inline
def _distinct(one: simd.Vector) -> tuple[simd.Vector, ...]:
    return tuple(one * number for number in range(_SUMS))


@kernels.inline
def _advanced(sums: tuple[simd.Vector, ...], one: simd.Vector) -> tuple[simd.Vector, ...]:
    return tuple(simd.fma(total, one, one) for total in sums)


@kernels.inline
def _gained(sums: tuple[simd.Vector, ...], one: simd.Vector) -> Any:
    return sum(simd.total(total - first) for total, first in zip(sums, _distinct(one), strict=True))


def _model_of(case: Layers) -> tuple[onnx.ModelProto, int]:
    """With its count of multiply-adds."""
    graph, random, shape, work = graphs.Graph(), np.random.default_rng(0), case.shape, 0
    x = y = graph.input("x", np.float32, shape)

    def weights(*sizes: int) -> NDArray[np.float32]:
        return random.standard_normal(sizes, np.float32) * np.float32(math.prod(sizes[1:]) ** -0.5)

    for layer in case.layers:
        if isinstance(layer, Product):
            y, work = graph.call("MatMul", y, weights(shape[1], layer.columns)), work + math.prod(shape) * layer.columns
            y, shape = graph.call("Add", y, weights(layer.columns)), (shape[0], layer.columns)
        else:
            rank = len(shape) - 2
            filters = weights(layer.outputs, shape[1] // layer.groups, *[layer.taps] * rank)
            steps = {"strides": [layer.stride] * rank, "dilations": [layer.dilation] * rank}
            pads = [layer.taps // 2 * layer.dilation] * 2 * rank
            y = graph.call("Conv", y, filters, weights(layer.outputs), group=layer.groups, pads=pads, **steps)
            shape = shape[0], layer.outputs, *(math.ceil(size / layer.stride) for size in shape[2:])
            work += math.prod(shape) * filters[0].size
        y = graph.call("Add", x, y) if case.is_residual and layer is case.layers[-1] else graph.call("Relu", y)
    graph.output("y", y)
    return graph.model(), work


def _opened_once(opener: fusion.Opener, feeds: dict[str, Any]) -> Peer:
    return functools.cache(lambda threads: functools.partial(opener(threads), feeds))


def _row(title: str, path: str, threads: int, rounds: int) -> dict[str, str]:
    model, work = _model_of(CASES[title])
    onnx.save(model, path)
    feeds = {"x": np.random.default_rng(1).standard_normal(CASES[title].shape, np.float32)}
    tasks = np.ones(4 * threads, np.float32)
    contenders = {
        OURS: _opened_once(fusion.ours(path), feeds),
        BUILT_IN: _opened_once(fusion.stock(path), feeds),
        _PEAK: peers.ours(graphs.one_node_model(multiply_adds, tasks), {"x": tasks}),
    }
    check(OURS, contenders[OURS](threads)(), contenders[BUILT_IN](threads)())
    timings, spun = interleave(contenders, threads, rounds), float(contenders[_PEAK](threads)()[0].sum())
    ours, stock, peak = timings[OURS], timings[BUILT_IN], timings[_PEAK]
    return {
        "Layer": title,
        "Threads": str(threads),
        "Fused": "yes" if InferenceSession(path, threads=threads, fuse=True).custom_nodes() else "no",
        "Ours, µs": f"{ours.seconds * 1e6:.0f} ± {ours.spread:.0%}",
        "Stock's time over ours": f"{stock.over(ours):.2f}",
        "Our share of the peak": f"{work / spun * peak.over(ours):.0%}",
        "Stock's share": f"{work / spun * peak.over(stock):.0%}",
        "Peak, GFLOP/s": f"{2 * spun / peak.seconds / 1e9:.0f}",
    }


def layers(options: Namespace) -> list[dict[str, str]]:
    rows = []
    for threads in options.threads:
        for title in (title for title in CASES if options.only in title):
            with tempfile.TemporaryDirectory() as folder:
                rows.append(_row(title, f"{folder}/layer.onnx", threads, options.rounds))
            report.print_last(rows)
    return rows
