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

import ort_lite.pytorch  # noqa: F401  defines the nodes
from benchmarks import peers
from benchmarks.measuring import Timing, interleave, shown
from ort_lite import graphs

Row = dict[str, str]
Step = Callable[[graphs.Graph, Any], Any]
_LAYERS = 4


def _wrapped(name: str, **arguments: Any) -> Step:
    written = json.dumps({"self": {"input": 0}, **arguments})
    attributes = {"operator": f"aten::{name}", "arguments": written, "types": [onnx.TensorProto.FLOAT]}
    return lambda graph, x: graph.call("ort_lite.pytorch::Call", x, **attributes)[0]


def _aten(name: str, **arguments: Any) -> Step:
    return lambda graph, x: graph.call("org.pytorch.aten::ATen", x, operator=name, outputs=1, **arguments)[0]


def _session(steps: list[Step], x: Any) -> peers.Peer:
    graph = graphs.Graph()
    graph.output(
        "y", functools.reduce(lambda value, step: step(graph, value), steps, graph.input("x", x.dtype, x.shape))
    )
    opened = peers.ours(graph.model(), {"x": x}, "auto")

    def open_peer(threads: int) -> peers.Call:
        torch.set_num_threads(threads)
        return opened(threads)

    return open_peer


def _eager(function: Callable[..., Any], x: Any) -> peers.Peer:
    def open_peer(threads: int) -> peers.Call:
        torch.set_num_threads(threads)
        return functools.partial(function, torch.from_numpy(x))

    return open_peer


def _rounds(timing: Timing) -> Any:
    return np.array(timing.rounds)


def _cost(options: Namespace) -> Iterator[Row]:
    """An empty run is taken off, since a model pays for that once, whatever its nodes."""
    for size in (16, 2**16, 2**20):
        x = np.ones((size // 16, 16), np.float32)
        contenders = {
            "Wrapped": _session([_wrapped("cumsum", dim=1)], x),
            "ATen": _session([_aten("cumsum", dim=1)], x),
            "torch": _eager(functools.partial(torch.cumsum, dim=1), x),
            "copy": lambda threads, x=x: x.copy,
            "empty": peers.empty_run(),
        }
        timings = interleave(contenders, 1, options.rounds, patient=True)
        allowed = _rounds(timings["torch"]) + 2 * _rounds(timings["copy"]) + _rounds(timings["empty"])
        for form in ("Wrapped", "ATen"):
            extra = statistics.median(_rounds(timings[form]) - allowed) * 1e6
            yield {
                "Measure": f"{form} cumsum of {size} floats, beyond torch's time and one copy each way",
                "Figure": f"{extra:.1f} µs of {timings[form].seconds * 1e6:.0f}",
                "Target": "at most 30 µs",
            }


def _threads(options: Namespace) -> Iterator[Row]:
    """Layers of the runtime's MatMul and torch's erfinv, both of which use every thread, against each kind alone."""
    for rows in (256, 2048):
        generator = np.random.default_rng(0)
        x, weights = generator.random((rows, 512), np.float32), generator.random((512, 512), np.float32) / 256
        product: Step = lambda graph, value, weights=weights: graph.call("MatMul", value, weights)  # noqa: E731
        contenders = {
            "mixed": _session([product, _wrapped("erfinv")] * _LAYERS, x),
            "runtime": _session([product] * _LAYERS, x),
            "torch": _eager(torch.erfinv, x),
        }
        for threads in options.threads:
            timings = interleave(contenders, threads, options.rounds, patient=True)
            apart = _rounds(timings["runtime"]) + _LAYERS * _rounds(timings["torch"])
            ratio = statistics.median(_rounds(timings["mixed"]) / apart)
            yield {
                "Measure": f"MatMul and torch in turn over their times apart, {rows} rows, threads={threads}",
                "Figure": f"{ratio:.2f} ({timings['mixed'].seconds * 1e3:.1f} ms)",
                "Target": "about the same on two threads as on one",
            }


def pytorch(options: Namespace) -> list[Row]:
    parts = [part for part in (_cost, _threads) if options.only in part.__name__]
    return [row for part in shown(parts, "PyTorch") for row in part(options)]
