"""All that leans on the private parts of torch's exporter.

Its public table of translations must name each operator in advance, and shows a translation neither the fake tensors
nor the user's line. So while ``export`` runs, the exporter's choice of a translation passes through us, and so does
its table of decompositions.
"""

import contextlib
import inspect
import pkgutil
import threading
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir
import torch

from ort_lite.graphs._builder.emitter import Emitter

Translation = Callable[..., Any]
Chooser = Callable[[torch.fx.Node, Translation | None], Translation]
Decompositions = dict[Any, Callable[..., Any]]

_lock = threading.RLock()


def _private(name: str, *parameters: str) -> Any:
    """A part of the exporter. A function must still have these parameters."""
    title = f"torch.onnx._internal.exporter.{name}"
    with contextlib.suppress(ImportError, AttributeError):
        found = pkgutil.resolve_name(title)
        if all(parameter in inspect.signature(found).parameters for parameter in parameters):
            return found
    raise ImportError(
        f"ort_lite.pytorch needs {title}, which torch {torch.__version__} has moved or changed; "
        "install torch 2.13 or 2.14, or a newer ort-lite"
    )


@contextlib.contextmanager
def _intercepting(name: str, parameters: Sequence[str], interceptor: Callable[..., Any]) -> Iterator[None]:
    """In this thread, calls of the function go to ``interceptor``, with the function as the first argument."""
    module_name, _, function = name.rpartition(".")
    module, original, thread = _private(module_name), _private(name, *parameters), threading.current_thread()

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is thread:
            return interceptor(original, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(module, function, intercepted)
    try:
        yield
    finally:
        setattr(module, function, original)


@contextlib.contextmanager
def choosing_with(choose: Chooser, amend: Callable[[Decompositions], Decompositions]) -> Iterator[None]:
    """``choose`` gets each node of torch's graph with the exporter's own translation, if it has one.

    ``amend`` gets the exporter's decompositions, and returns those to use.
    """
    dispatch = _private("_dispatching.dispatch", "node", "registry")
    _private("_core.current_tracer")

    def translate(original: Any, model: Any, node: torch.fx.Node, *others: Any, registry: Any, **keywords: Any) -> None:
        original(model, node, *others, registry=_registry_of(choose(node, dispatch(node, registry)[0])), **keywords)

    def decompositions(original: Any, *args: Any, **kwargs: Any) -> Decompositions:
        return amend(original(*args, **kwargs))

    with (
        _lock,
        _intercepting("_core._handle_call_function_node_with_lowering", ["model", "node", "registry"], translate),
        _intercepting("_decomp.create_onnx_friendly_decomposition_table", [], decompositions),
    ):
        yield


def _registry_of(translation: Translation) -> Any:
    """One that answers with this for any operator."""
    entries = [SimpleNamespace(onnx_function=translation, is_complex=is_complex) for is_complex in (False, True)]
    return SimpleNamespace(get_decomps=lambda target: entries)


def always_translate(overload: Any, translation: Translation) -> None:
    """In every export from now on, ``torch.onnx.export``'s too."""
    _private("_torchlib._torchlib_registry.onnx_impl", "no_compile")(overload, no_compile=True)(translation)


class Recorder(Emitter):
    """Makes the nodes of one translation. They enter the exporter's graph only when it is finished."""

    def __init__(self) -> None:
        self._tracer = _private("_core.current_tracer")
        super().__init__(self._tracer.opset.version)

    def finish(self, outputs: Sequence[ir.Value]) -> list[ir.Value]:
        for node in self._nodes:
            node.name, node.version = None, 1 if node.domain else None
            for value in node.outputs:
                value.name = None  # the exporter gives names that are unique in its graph
        self._tracer.nodes.extend(self._nodes)
        return list(outputs)
