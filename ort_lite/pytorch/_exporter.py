"""All that leans on the private parts of torch's exporter.

Its public table of translations must name each operator in advance, and shows a translation neither the fake tensors
nor the user's line. So while ``export`` runs, the exporter's choice of a translation passes through us.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir
import torch
from torch.onnx._internal.exporter import _core, _dispatching
from torch.onnx._internal.exporter._torchlib import _torchlib_registry

from ort_lite.graphs._building.emitter import Emitter

Translation = Callable[..., Any]
Chooser = Callable[[torch.fx.Node, Translation | None], Translation]

_lock = threading.RLock()


@contextlib.contextmanager
def choosing_with(choose: Chooser) -> Iterator[None]:
    """``choose`` gets each node of torch's graph with the exporter's own translation, if it has one."""
    with _lock:
        original, thread = _core._handle_call_function_node_with_lowering, threading.current_thread()

        def translate_node(model: ir.Model, node: torch.fx.Node, *others: Any, registry: Any, **keywords: Any) -> None:
            if threading.current_thread() is thread:
                registry = _registry_of(choose(node, _dispatching.dispatch(node, registry)[0]))
            original(model, node, *others, registry=registry, **keywords)

        _core._handle_call_function_node_with_lowering = translate_node
        try:
            yield
        finally:
            _core._handle_call_function_node_with_lowering = original


def _registry_of(translation: Translation) -> Any:
    """One that answers with this for any operator."""
    entries = [SimpleNamespace(onnx_function=translation, is_complex=is_complex) for is_complex in (False, True)]
    return SimpleNamespace(get_decomps=lambda target: entries)


def always_translate(overload: Any, translation: Translation) -> None:
    """In every export from now on, ``torch.onnx.export``'s too."""
    _torchlib_registry.onnx_impl(overload, no_compile=True)(translation)


class Recorder(Emitter):
    """Makes the nodes of one translation. They enter the exporter's graph only when it is finished."""

    def __init__(self) -> None:
        super().__init__(_core.current_tracer.opset.version)

    def finish(self, outputs: Sequence[ir.Value]) -> list[ir.Value]:
        for node in self._nodes:
            node.name, node.version = None, 1 if node.domain else None
            for value in node.outputs:
                value.name = None  # the exporter gives names that are unique in its graph
        _core.current_tracer.nodes.extend(self._nodes)
        return list(outputs)
