"""An array whose numpy functions make standard nodes. Only those that an output needs reach the graph."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray

from ort_lite._base.element_types import DType
from ort_lite._compiler.program.program import function_name

Form = TypeVar("Form", bound=Callable[..., Any])
Kind = tuple[DType, int]  # with a rank

BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("?", "i4", "i8", "f4", "f8"))
_OUTPUT = "output"  # in place of an operator
FORMS: dict[Any, Callable[..., Any]] = {}


class GraphBuilder(Protocol):
    opset: int

    def call(self, operator: Any, /, *inputs: Any, **attributes: Any) -> Any: ...
    def constant(self, value: Any, dtype: DTypeLike | None = None) -> Any: ...
    def _subgraph(self, parameters: Sequence[Kind], build: Callable[[list[Any]], list[tuple[Any, Kind]]]) -> Any: ...
    def _control_flow(self, op_type: str, inputs: Sequence[Any], results: Sequence[Kind], **graphs: Any) -> Any: ...


def implements(*functions: Any) -> Callable[[Form], Form]:
    def register(form: Form) -> Form:
        FORMS.update(dict.fromkeys(functions, form))
        return form

    return register


class Value(NDArrayOperatorsMixin):
    """The result of a node, an input, or a constant, which alone has an ``array``. It does not know its shape."""

    def __init__(self, nodes: "Nodes", dtype: DType, op_type: str, inputs: Sequence["Value"], **attributes: Any):
        self.nodes, self.dtype, self.op_type, self.inputs, self.attributes = nodes, dtype, op_type, inputs, attributes
        self.array: NDArray[Any] | None = None
        self.in_graph: Any = None
        self.needs = inputs  # all that is written before it

    @property
    def opset(self) -> int:
        return self.nodes.graph.opset

    @property
    def number(self) -> Any:
        """A constant of rank 0 as a Python number, and None for anything else."""
        return self.array.item() if self.array is not None and self.array.ndim == 0 else None

    def like(self, number: Any) -> "Value":
        return self.nodes.constant(number, self.dtype)

    def call(self, op_type: str, *others: Any, dtype: DType | None = None, **attributes: Any) -> "Value":
        """A node with this as its first input, and of the same type unless another is given."""
        return self.nodes.call(op_type, [self, *others], self.dtype if dtype is None else dtype, **attributes)

    def call_on_axes(self, op_type: str, axes: Iterable[int], input_since: int, **attributes: Any) -> "Value":
        """The axes are an attribute before the opset ``input_since``."""
        if self.opset >= input_since:
            return self.call(op_type, list(axes), **attributes)
        return self.call(op_type, axes=list(axes), **attributes)

    def cast(self, dtype: DTypeLike) -> "Value":
        """One Cast: an integer wraps, and a float must fit the integer type."""
        dtype = np.dtype(dtype)
        if self.dtype == dtype:
            return self
        if self.array is not None:
            return self.nodes.constant(self.array.astype(dtype))
        return self.call("Cast", dtype=dtype, to=dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return applied(ufunc, *inputs)

    def __bool__(self) -> bool:
        raise TypeError("a node's result has no value before a run")


def applied(function: Any, *operands: Any) -> Any:
    """A Python number takes the type of the first value among the operands."""
    first = next(x for x in operands if isinstance(x, Value))
    values = [x if isinstance(x, Value) else first.like(x) for x in operands]
    if isinstance(function, np.ufunc) and all(x.array is not None for x in values):
        return first.nodes.constant(function(*(x.array for x in values)))
    if function not in FORMS:
        raise NotImplementedError(f"standard ONNX has nothing for {function_name(function)}")
    return FORMS[function](*values)


def larger(one: Value, other: Any) -> Any:
    return applied(np.maximum, one, other)


def where(condition: Value, chosen: Any, other: Any) -> Any:
    like = chosen if isinstance(chosen, Value) else other
    return applied(np.where, condition, *(x if isinstance(x, Value) else like.like(x) for x in (chosen, other)))


@dataclass(frozen=True, eq=False, repr=False)
class Subgraph:
    """Each parameter and each result comes with its rank."""

    parameters: Sequence[tuple[Value, int]]
    results: Sequence[tuple[Value, int]]


def _kinds(ranked: Iterable[tuple[Value, int]]) -> list[Kind]:
    return [(value.dtype, rank) for value, rank in ranked]


class Nodes:
    """Makes each distinct node once."""

    def __init__(self, graph: GraphBuilder) -> None:
        self.graph = graph
        self._made: dict[Any, Value] = {}
        self._in_scope: list[Value] = []  # those that have been written, in order

    def input(self, in_graph: Any, dtype: DType) -> Value:
        value = Value(self, dtype, "", ())
        value.in_graph = in_graph
        return value

    def constant(self, given: Any, dtype: DTypeLike | None = None) -> Value:
        array = np.asarray(given, dtype)
        value = Value(self, array.dtype, "Constant", ())
        value.array = array
        return self._made.setdefault((array.dtype, array.shape, array.tobytes()), value)

    def call(self, op_type: str, inputs: Sequence[Any], dtype: DType, **attributes: Any) -> Value:
        """An input that is no value is an int64 constant, such as a list of axes."""
        values = [x if isinstance(x, Value) else self.constant(x, INT64) for x in inputs]
        key = op_type, *map(id, values), repr(attributes)
        return self._made.setdefault(key, Value(self, dtype, op_type, values, **attributes))

    def output(self, node: Value, position: int, dtype: DType) -> Value:
        """One of the results of a node that has several."""
        return self._made.setdefault((id(node), position), Value(self, dtype, _OUTPUT, [node], position=position))

    def control_flow(
        self,
        op_type: str,
        inputs: Sequence[Value],
        captured: Sequence[Value],
        kinds: Sequence[Kind],
        **graphs: Subgraph,
    ) -> list[Value]:
        """A Loop or an If. What it captures is computed before it, and anything else where it is first needed."""
        node = Value(self, BOOL, op_type, inputs, kinds=kinds, graphs=graphs)
        node.needs = [*inputs, *captured]
        return [self.output(node, position, dtype) for position, (dtype, _) in enumerate(kinds)]

    def written(self, result: Value) -> Any:
        """Add it to the graph after all that it needs, with no recursion, since a body may be a long chain."""
        pending = [result]
        while pending:
            value = pending[-1]
            if missing := [x for x in value.needs if x.in_graph is None]:
                pending += reversed(missing)
                continue
            pending.pop()
            if value.in_graph is None:
                value.in_graph = self._added(value, [x.in_graph for x in value.inputs])
                self._in_scope.append(value)
        return result.in_graph

    def _added(self, value: Value, inputs: list[Any]) -> Any:
        if value.array is not None:
            return self.graph.constant(value.array)
        if value.op_type == _OUTPUT:
            return inputs[0][value.attributes["position"]]
        if "graphs" not in value.attributes:
            return self.graph.call(value.op_type, *inputs, **value.attributes)
        graphs = {
            name: self.graph._subgraph(_kinds(inner.parameters), functools.partial(self._written_inside, inner))
            for name, inner in value.attributes["graphs"].items()
        }
        return self.graph._control_flow(value.op_type, inputs, value.attributes["kinds"], **graphs)

    def _written_inside(self, inner: Subgraph, parameters: list[Any]) -> list[tuple[Any, Kind]]:
        """No node outside can read these, so one that needs the same value has it written again."""
        outer = len(self._in_scope)
        for (parameter, _), given in zip(inner.parameters, parameters, strict=True):
            parameter.in_graph = given
        results = [(self.written(value), (value.dtype, rank)) for value, rank in inner.results]
        while len(self._in_scope) > outer:
            self._in_scope.pop().in_graph = None
        return results
