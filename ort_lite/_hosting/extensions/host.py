"""``host="extensions"``: the numpy bodies, run by onnxruntime-extensions.

That library has no optional or variadic slots, rounds float attributes, and aborts on an exception.
So each node is rewritten in memory to a generic operator, declared once for each combination of
types, that carries only the number of a body kept here. Every output then passes through a Reshape to
a shape that the operator also gives. On an exception that shape is a ticket number, which stops the run
at once and appears in the runtime's message, whichever thread or method ran it.
"""

import atexit
import collections
import functools
import itertools
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnxruntime_extensions

from ort_lite import _bridge
from ort_lite._base.element_types import STRING, code_of, name_of
from ort_lite._base.errors import LoadError
from ort_lite._base.source import graphs_in
from ort_lite._defining.declarations import HOSTED_DOMAIN
from ort_lite._hosting import lifecycle
from ort_lite._hosting.failures import describe, reraise_interrupt
from ort_lite._hosting.loading import BoundNode
from ort_lite._hosting.numpy_node import NumpyNode

_FIRST_TICKET = 7_000_000_000_000
_MOST_UNCLAIMED = 1024
_INT64 = code_of(np.dtype(np.int64))

_numbers = itertools.count(_FIRST_TICKET)
_bodies: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # a session keeps its own alive
_failures: collections.OrderedDict[int, str] = collections.OrderedDict()

# This runs before that library's own handler, which drops the hook that runs in flight still call.
atexit.register(lifecycle.close_extensions)


class HostedNode:
    def __init__(self, bound: BoundNode, name: str) -> None:
        schema = bound.operator.schema
        self.label = f"node '{name}' ({schema.title})"
        self._run = NumpyNode(bound.operator, bound.dtypes, bound.attributes, bound.output_count)
        self._present = [dtype is not None for dtype in bound.dtypes]
        self._is_writable = bound.operator._copy_inputs
        self.input_dtypes = [dtype for dtype in bound.dtypes if dtype is not None]
        self.takes_strings = STRING in self.input_dtypes
        self.output_dtypes = self._run.output_dtypes
        for dtype in self.input_dtypes + self.output_dtypes:
            if dtype == np.float16 or dtype.isbuiltin != 1:
                raise LoadError(f"{self.label}: onnxruntime-extensions has no {name_of(dtype)}; use host='bridge'")
        self.number = next(_numbers)
        _bodies[self.number] = self

    def __call__(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        try:
            if lifecycle.hosted_bodies_fail:
                raise RuntimeError("the interpreter is exiting")
            for array in arrays:
                array.flags.writeable = self._is_writable
            remaining = iter(arrays)
            results = self._run(*(next(remaining) if present else None for present in self._present))
            results = [_as_text(result) if result.dtype == STRING else result for result in results]
            return (*results, *(np.array(result.shape, np.int64) for result in results))
        except BaseException as error:
            ticket = next(_numbers)
            _failures[ticket] = f"{self.label}: {describe(error)}"
            if len(_failures) > _MOST_UNCLAIMED:
                _failures.popitem(last=False)
            placeholders = (np.full(1, "" if dtype == STRING else 0, dtype) for dtype in self.output_dtypes)
            return (*placeholders, *[np.array([ticket])] * len(self.output_dtypes))


def _as_text(strings: Any) -> Any:
    """The library aborts on invalid UTF-8 and cuts a string at a NUL, so find those first."""
    items = [(item if isinstance(item, bytes) else item.encode()).decode() for item in strings.flat]
    if any("\0" in item for item in items):
        raise ValueError("onnxruntime-extensions cannot pass a string that holds a NUL")
    return np.array(items, STRING).reshape(strings.shape)


def _refuse_bad_strings(graph: onnx.GraphProto) -> None:
    attributes = [found for node in graph.node if node.op_type == "Constant" for found in node.attribute]
    strings = [
        text for tensor in (*graph.initializer, *(found.t for found in attributes)) for text in tensor.string_data
    ]
    try:
        _as_text(np.array([*strings, *(text for found in attributes for text in (found.s, *found.strings))], STRING))
    except ValueError as error:
        raise LoadError(f"a string constant is not plain text ({error}); use host='bridge'") from None


def refuse_bad_feeds(feeds: Mapping[str, Any]) -> None:
    for name, feed in feeds.items():
        if isinstance(feed, np.ndarray | list) and (strings := np.asarray(feed)).dtype.kind in "OSU":
            try:
                _as_text(np.array([item for item in strings.flat if isinstance(item, str | bytes)], STRING))
            except ValueError as error:
                raise ValueError(f"input {name!r} is not plain text ({error}); use host='bridge'") from None


def reraise(error: Exception) -> None:
    """Raise the body's failure in place of that of the Reshape which carried its ticket."""
    for ticket in re.findall(r"\b7\d{12}\b", str(error)):
        if message := _failures.pop(int(ticket), None):
            reraise_interrupt(failure := type(error)(message))
            raise failure from None


@functools.cache
def _declare(input_codes: tuple[int, ...], output_codes: tuple[int, ...]) -> str:
    """The library keeps a domain's operators in a vector that moves as it grows, so each gets its own domain."""
    domain = f"{HOSTED_DOMAIN}.{next(_numbers)}"
    outputs = [*output_codes, *[_INT64] * len(output_codes)]
    declare = onnxruntime_extensions.onnx_op(
        op_type=f"{domain}::Call", inputs=list(input_codes), outputs=outputs, attrs={"body": _INT64}
    )
    declare(lambda *arrays, body: _bridge.call_or_wait_for_exit(_bodies[body], arrays))
    return domain


def adapt(
    model: onnx.ModelProto, served: set[tuple[str, str]], bind: Callable[[onnx.ModelProto], list[BoundNode]]
) -> tuple[onnx.ModelProto, list[Any]]:
    """``bind`` opens a model on the bridge, which checks its nodes and finds their types.

    Returns the new model, and for each of its nodes the record and the body that the session must keep.
    """
    kept = [function for function in model.functions if (function.domain, function.name) not in served]
    model.ClearField("functions")
    model.functions.extend(kept)
    model = onnx.inliner.inline_local_functions(model) if kept else model
    graphs, names = list(graphs_in(model)), dict[str, str]()
    uses = collections.Counter(node.name or node.output[0] for graph in graphs for node in graph.node if node.output)
    for node in (node for graph in graphs for node in graph.node if (node.domain, node.op_type) in served):
        label = node.name or node.output[0]
        node.name = label if uses[label] == 1 else f"{label} #{len(names)}"  # subgraphs may share names
        names[node.name] = label
    bound = {node.record.name: node for node in bind(model)}
    hosted = {name: HostedNode(node, names[name]) for name, node in bound.items()}
    domains, takes_strings = set(), any(node.takes_strings for node in hosted.values())
    for graph in reversed(graphs):  # inner graphs first, since rewriting a graph copies them
        if takes_strings:
            _refuse_bad_strings(graph)
        nodes = [
            made
            for node in graph.node
            for made in (_rewritten(node, hosted[node.name]) if node.name in hosted else [node])
        ]
        domains |= {node.domain for node in nodes}
        graph.ClearField("node")
        graph.node.extend(nodes)
    for domain in domains - {found.domain for found in model.opset_import}:
        model.opset_import.add(domain=domain, version=1 if domain else 13)
    return model, [(bound[name].record, names[name], hosted[name]) for name in bound]


def _rewritten(node: onnx.NodeProto, hosted: HostedNode) -> list[onnx.NodeProto]:
    codes = (tuple(code_of(dtype) for dtype in dtypes) for dtypes in (hosted.input_dtypes, hosted.output_dtypes))
    raw, shapes = ([f"{name}/{part} {hosted.number}" for name in node.output] for part in ("raw", "shape"))
    inputs = [name for name in node.input if name]
    call = onnx.helper.make_node("Call", inputs, raw + shapes, node.name, domain=_declare(*codes), body=hosted.number)
    return [
        call,
        *(
            onnx.helper.make_node("Reshape", [data, shape], [name])
            for data, shape, name in zip(raw, shapes, node.output, strict=True)
        ),
    ]
