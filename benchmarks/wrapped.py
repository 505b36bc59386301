"""What a node that calls torch costs beyond torch's own time, and whether torch's threads and the session's fight."""

import functools
import json
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import torch

from benchmarks import peers
from benchmarks.measuring import Timing, interleave, shown
from ort_lite import graphs
from ort_lite.pytorch import _invocation

Row = dict[str, str]
Step = Callable[[graphs.Graph, Any], Any]
_LAYERS = 4
_TURN_SECONDS = 0.15  # malloc takes a dozen runs to stop giving torch fresh pages for a large output


def _wrapped(name: str, **arguments: Any) -> Step:
    written = json.dumps({"self": {"input": 0}, **arguments})
    attributes = {"operator": f"aten::{name}", "arguments": written, "types": [onnx.TensorProto.FLOAT]}
    return lambda graph, x: graph.call("ort_lite.pytorch::Call", x, **attributes)[0]


def _aten(name: str, **arguments: Any) -> Step:
    return lambda graph, x: graph.call("org.pytorch.aten::ATen", x, operator=name, outputs=1, **arguments)[0]


def _session(steps: list[Step], x: Any, with_torchs_pool: bool = False) -> peers.Peer:
    graph = graphs.Graph()
    value = graph.input("x", x.dtype, x.shape)
    graph.output("y", functools.reduce(lambda value, step: step(graph, value), steps, value))
    opened = peers.ours(graph.model(), {"x": x}, "auto")

    def open_peer(threads: int) -> peers.Call:
        torch.set_num_threads(2)  # as a program has it, so that each node pays for changing it
        _invocation.THREADS = threads if with_torchs_pool else 1
        return opened(threads)

    return open_peer


def _eager(function: Callable[..., Any], x: Any) -> peers.Peer:
    """On one thread, as in a node."""

    def open_peer(threads: int) -> peers.Call:
        torch.set_num_threads(1)
        return functools.partial(function, torch.from_numpy(x))

    return open_peer


def _between_copies(function: Callable[..., Any], x: Any) -> peers.Peer:
    """Timed together, since the copies and the operator share the processor's cache."""
    given, private, output = torch.from_numpy(x), torch.empty(x.shape), torch.empty(x.shape)
    return _eager(lambda unused: output.copy_(function(private.copy_(given))), x)


def _rounds(timing: Timing) -> Any:
    return np.array(timing.rounds)


def _cost(options: Namespace) -> Iterator[Row]:
    """An empty run is taken off, since a model pays for that once, whatever its nodes."""
    for size in (16, 2**16, 2**20):
        x = np.ones((size // 16, 16), np.float32)
        contenders = {
            "Wrapped": _session([_wrapped("cumsum", dim=1)], x),
            "ATen": _session([_aten("cumsum", dim=1)], x),
            "torch": _between_copies(functools.partial(torch.cumsum, dim=1), x),
            "empty": peers.empty_run(),
        }
        timings = interleave(contenders, 1, options.rounds, patient=True, turn_seconds=_TURN_SECONDS)
        allowed = _rounds(timings["torch"]) + _rounds(timings["empty"])
        for form in ("Wrapped", "ATen"):
            extra = statistics.median(_rounds(timings[form]) - allowed) * 1e6
            yield {
                "Measure": f"{form} cumsum of {size} floats, beyond torch's time and one copy each way",
                "Figure": f"{extra:.1f} µs of {timings[form].seconds * 1e6:.0f}",
                "Target": "at most 30 µs",
            }


def _product(weights: Any) -> Step:
    return lambda graph, x: graph.call("MatMul", x, weights)


def _threads(options: Namespace) -> Iterator[Row]:
    """Layers of the runtime's MatMul and torch's erfinv, both of which can use every thread."""
    for rows in (256, 2048):
        generator = np.random.default_rng(0)
        x, product = generator.random((rows, 512), np.float32), _product(generator.random((512, 512), np.float32) / 256)
        layers = [product, _wrapped("erfinv")] * _LAYERS
        contenders = {
            "default": _session(layers, x),
            "two pools": _session(layers, x, with_torchs_pool=True),
            "runtime": _session([product] * _LAYERS, x),
            "torch": _eager(torch.erfinv, x),
        }
        timings = interleave(contenders, 2, options.rounds, patient=True)
        apart = _rounds(timings["runtime"]) + _LAYERS * _rounds(timings["torch"])
        for name, setting, target in [("default", "", "about 1"), ("two pools", ", ORT_LITE_TORCH_THREADS=2", "")]:
            ratio = statistics.median(_rounds(timings[name]) / apart)
            yield {
                "Measure": f"MatMul and torch in turn over their times apart, {rows} rows, two threads{setting}",
                "Figure": f"{ratio:.2f} ({timings[name].seconds * 1e3:.1f} ms)",
                "Target": target,
            }


def pytorch(options: Namespace) -> list[Row]:
    parts = [part for part in (_cost, _threads) if options.only in part.__name__]
    return [row for part in shown(parts, "PyTorch") for row in part(options)]
