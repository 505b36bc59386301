"""Runs numpy bodies inside onnxruntime-extensions.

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
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from ort_lite import _bridge
from ort_lite._base import runtime_errors
from ort_lite._base.dependencies import import_extensions
from ort_lite._base.element_types import STRING, code_of, name_of
from ort_lite._base.errors import InvalidNode
from ort_lite._custom_ops.declarations import HOSTED_DOMAIN
from ort_lite._host import failures, lifecycle
from ort_lite._host.extensions.strings import as_text
from ort_lite._host.host import BoundNode
from ort_lite._host.numpy_node import NumpyNode

_FIRST_TICKET = 7_000_000_000_000
_MOST_UNCLAIMED = 1024
_INT64 = code_of(np.dtype(np.int64))

_extensions = import_extensions("host='extensions'")
_numbers = itertools.count(_FIRST_TICKET)
_bodies: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # a session keeps its own alive
_failures: collections.OrderedDict[int, str] = collections.OrderedDict()
_runs_fail = threading.Event()

gate = lifecycle.Gate(
    _runs_fail.set, "the interpreter is exiting, and onnxruntime-extensions can no longer call Python"
)
# This runs before that library's own handler, which drops the hook that runs in flight still call.
atexit.register(lifecycle.close, gate)


class HostedBody:
    def __init__(self, bound: BoundNode) -> None:
        self._label = failures.node_label(bound.record.name, bound.operator.schema.title)
        self._run = NumpyNode(bound.operator, bound.dtypes, bound.attributes, bound.output_count)
        self._present = [dtype is not None for dtype in bound.dtypes]
        self._is_writable = bound.operator._copy_inputs
        self._input_dtypes = [dtype for dtype in bound.dtypes if dtype is not None]
        self._output_dtypes = self._run.output_dtypes
        self.takes_strings = STRING in self._input_dtypes
        for dtype in self._input_dtypes + self._output_dtypes:
            if dtype == np.float16 or dtype.isbuiltin != 1:
                raise InvalidNode(f"{self._label}: onnxruntime-extensions has no {name_of(dtype)}; use host='bridge'")
        self._number = next(_numbers)
        _bodies[self._number] = self

    def __call__(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        try:
            if _runs_fail.is_set():
                raise RuntimeError("the interpreter is exiting")
            for array in arrays:
                array.flags.writeable = self._is_writable
            remaining = iter(arrays)
            results = self._run(*(next(remaining) if present else None for present in self._present))
            results = [as_text(result) if result.dtype == STRING else result for result in results]
            return (*results, *(np.array(result.shape, np.int64) for result in results))
        except BaseException as error:
            ticket = next(_numbers)
            _failures[ticket] = f"{self._label}: {failures.describe(error)}"
            if len(_failures) > _MOST_UNCLAIMED:
                _failures.popitem(last=False)
            placeholders = (np.full(1, "" if dtype == STRING else 0, dtype) for dtype in self._output_dtypes)
            return (*placeholders, *[np.array([ticket])] * len(self._output_dtypes))

    def nodes_for(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """The nodes that call this body in the place of ``node``."""
        domain = _declare(tuple(map(code_of, self._input_dtypes)), tuple(map(code_of, self._output_dtypes)))
        positions = range(len(self._output_dtypes))
        raw = [f"ort_lite/{self._number}/raw {position}" for position in positions]
        shapes = [f"ort_lite/{self._number}/shape {position}" for position in positions]
        inputs = [name for name in node.input if name]
        nodes = [onnx.helper.make_node("Call", inputs, raw + shapes, node.name, domain=domain, body=self._number)]
        for data, shape, name in itertools.zip_longest(raw, shapes, node.output):
            nodes.append(onnx.helper.make_node("Reshape", [data, shape], [name or f"{data} unused"]))
        return nodes


def reraise(error: Exception) -> None:
    """Raise the body's failure in place of that of the Reshape which carried its ticket."""
    for ticket in runtime_errors.numbers_in(error):
        if message := _failures.pop(ticket, None):
            failures.reraise_interrupt(failure := type(error)(message))
            raise failure from None


@functools.cache
def _declare(input_codes: tuple[int, ...], output_codes: tuple[int, ...]) -> str:
    """The library keeps a domain's operators in a vector that moves as it grows, so each gets its own domain."""
    domain = f"{HOSTED_DOMAIN}.{next(_numbers)}"
    outputs = [*output_codes, *[_INT64] * len(output_codes)]
    declare = _extensions.onnx_op(
        op_type=f"{domain}::Call", inputs=list(input_codes), outputs=outputs, attrs={"body": _INT64}
    )
    declare(lambda *arrays, body: _bridge.call_or_wait_for_exit(_bodies[body], arrays))
    return domain
