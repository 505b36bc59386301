"""Builds a model by calling operators on values."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from ort_lite import TensorSpec
from ort_lite._base.opsets import OLDEST_WRITTEN_OPSET
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite.graphs._builder.called_model import CalledModel, agree, check_input
from ort_lite.graphs._builder.emitter import Emitter, Kind
from ort_lite.graphs._builder.portable import attach_functions
from ort_lite.graphs._builder.standard_forms import Bodies
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.catalog import Catalog
from ort_lite.graphs._model.reader import ModelLike
from ort_lite.graphs._model.values import declare, spec_of

_DEFAULT_OPSET = 21  # the last in which the runtime has MaxRoiPool

Dims = Sequence[int | str | None]


class Graph(Emitter):
    """A model under construction. A mistake raises at the call that makes it, and adds nothing.

    >>> from ort_lite import ops
    >>> graph = Graph()
    >>> x = graph.input("x", np.float32, ["batch", 1000])
    >>> graph.output("y", graph.call(ops.log_softmax, graph.call("Relu", x), axis=1))
    >>> [node.op_type for node in graph.model().graph.node]
    ['Relu', 'LogSoftmax']
    """

    def __init__(self, name: str = "main", *, opset: int = _DEFAULT_OPSET) -> None:
        if opset < OLDEST_WRITTEN_OPSET or runtime.usable_opset("", opset) != opset:
            newest = runtime.usable_opset("", max(opset, onnx.defs.onnx_opset_version()))
            raise ValueError(f"opset is {opset}, but must be from {OLDEST_WRITTEN_OPSET} to {newest} for this runtime")
        super().__init__(opset)
        self._name = name
        self._inputs: list[ir.Value] = []
        self._outputs: dict[ir.Value, None] = {}  # an ordered set
        self._own: set[ir.Value] = set()
        self._taken: set[str] = set()
        self._named: dict[str | None, ir.Node] = {}  # also those that a mistake took back
        self._versions: dict[str, int] = {}  # of the domains that a called model brought

    def input(self, name: str, dtype: DTypeLike, shape: Dims | None) -> ir.Value:
        """A dimension is a size, a name, or None if it is unknown."""
        value = declare(ir.Value(name=name), TensorSpec(dtype, _checked_dims(name, shape)))
        self._claim(name)
        self._inputs.append(value)
        self._own.add(value)
        return value

    def call(self, operator: AnyOperator | str | ModelLike, /, *inputs: Any, **attributes: Any) -> Any:
        """Add a node, or all the nodes of a model, and return the output, or a list if there are several.

        ``operator`` is one made with ``onnx_op``, or a name such as ``"Relu"`` or ``"com.microsoft::Gelu"``.
        An input is a value, an array, a number or None. Besides the operator's attributes, ``name=``
        names the node, and ``outputs=`` gives the count of outputs where nothing else does.

        A model is a path, bytes or a ``ModelProto``. It takes its inputs by position or by name, and ``name=``
        begins the names of its nodes.
        """
        given: Any = operator
        if not _is_a_model(given):
            return super().call(given, *inputs, **attributes)
        with self._one_call("the model" if isinstance(given, onnx.ModelProto | bytes) else os.fspath(given)):
            outputs = self._call_model(CalledModel(given), inputs, attributes)
        return outputs if len(outputs) > 1 else outputs[0]

    def _call_model(self, model: CalledModel, inputs: Sequence[Any], named: dict[str, Any]) -> list[ir.Value]:
        stem = f"model_{next(self._numbers)}"
        node_stem = (None if "name" in model.inputs else named.pop("name", None)) or stem
        names = [*list(model.inputs)[: len(inputs)], *named]
        given = dict(zip(names, [*inputs, *named.values()], strict=False))
        if len(inputs) > len(model.inputs) or sorted(names) != sorted(model.inputs):
            raise TypeError(
                f"give each of its inputs once, by position or by name: {', '.join(model.inputs) or 'none'}"
            )
        values = [self._as_input(given[name], name, model.declared(name), node_stem) for name in model.inputs]
        model.specialize([spec_of(value) for value in values])
        versions = model.move_to(self._imports())
        nodes, outputs = model.take_nodes(values, stem, node_stem)
        for node in nodes:
            self._require_free(node.name)
        self._nodes += nodes
        self._named |= {node.name: node for node in nodes}
        self._own.update(outputs)
        self._versions |= versions
        return outputs

    def _as_input(self, given: Any, name: str, declared: TensorSpec | None, stem: str) -> ir.Value:
        """A model may rely on the sizes that it declares. So where those are open here, a run checks them."""
        value: Any = self._as_value(given, declared and declared.dtype)
        self._check_values([value])
        spec = spec_of(value)
        check_input(name, spec, declared)
        if declared is None or declared.dims is None:
            return value
        known = spec.dims if spec and spec.dims is not None else None
        if known is None:
            known, order = (None,) * len(declared.dims), {"perm": list(range(len(declared.dims)))}
            title = f"{stem}/{name} must have rank {len(known)}"
            value = self.call("Transpose", value, name=title, **(order if known else {}))
            declare(value, TensorSpec(declared.dtype, known))
        for axis, (size, wanted) in enumerate(zip(known, declared.dims, strict=True)):
            if isinstance(wanted, int) and size != wanted:
                title = f"{stem}/{name} must have size {wanted} on axis {axis}"
                sizes, attribute = ([[wanted]], {}) if self.opset >= 13 else ([], {"split": [wanted]})
                value = self.call("Split", value, *sizes, axis=axis, name=title, **attribute)
        return value

    def output(self, name: str, value: ir.Value, shape: Dims | None = None) -> None:
        """``shape`` declares one that cannot be inferred: ``onnx.checker`` wants every output's rank."""
        self._check_values([value])
        if shape is not None and value.shape is not None and not agree(shape, list(value.shape)):
            raise ValueError(f"output {name!r} has the shape {value.shape}, not {list(shape)}")
        dims = _checked_dims(name, shape)
        self._claim(name)
        producer = value.producer()
        if producer is None or producer.op_type == "Constant" or value in self._outputs:
            value = self.call("Identity", value)
        value.name, value.shape = name, value.shape if dims is None else ir.Shape(dims)
        self._outputs[value] = None

    def model(self) -> onnx.ModelProto:
        """The model so far. It carries standard forms, so it also runs where ort-lite is absent."""
        if not self._outputs:
            raise ValueError("the graph has no output; call .output(name, value)")
        imports = self._imports()
        graph = ir.Graph(self._inputs, list(self._outputs), nodes=self._nodes, opset_imports=imports, name=self._name)
        needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", self.opset)])
        model = ir.Model(graph, ir_version=runtime.usable_ir_version(needed), producer_name="ort-lite")
        try:
            catalog = Catalog()
            for title in attach_functions(model, catalog, Bodies(self.opset), catalog.by_name):
                message = f"the model needs the library: the nodes of {title} cannot share one standard form"
                warnings.warn(message, stacklevel=2)
            return _with_initializers(ir.serde.serialize_model(model))
        finally:  # the nodes may be given to another graph later
            graph.outputs.clear()
            graph.inputs.clear()
            graph.remove(self._nodes)

    def _opsets(self, domain: str) -> dict[str, int]:
        return {name: self._versions.get(name, usual) for name, usual in super()._opsets(domain).items()}

    def _imports(self) -> dict[str, int]:
        own = {domain: opset for node in self._nodes for domain, opset in self._opsets(node.domain).items()}
        return {**own, **self._versions, "": self.opset}

    def _require_free(self, name: str | None) -> None:
        if name and name in self._named and self._named[name] in self._nodes:
            raise ValueError(f"another node is already named {name!r}")

    def _claim(self, name: str) -> None:
        if not name or not isinstance(name, str) or name in self._taken:
            raise ValueError(f"{name!r} cannot name an input or output: each needs a distinct, non-empty name")
        self._taken.add(name)

    def _check_values(self, values: Sequence[Any]) -> None:
        for value in values:
            if not isinstance(value, ir.Value) or value not in self._own:
                raise ValueError(f"{getattr(value, 'name', value)!r} is not one value of this graph")

    def _parameter(self, kind: Kind) -> ir.Value:
        self._own.add(value := super()._parameter(kind))
        return value

    def _add(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[Any],
        attributes: Sequence[ir.Attr],
        count: int,
        name: str | None,
    ) -> ir.Node:
        self._check_values([value for value in inputs if value is not None])
        self._require_free(name)
        node = super()._add(domain, op_type, inputs, attributes, count, name)
        self._own.update(node.outputs)
        self._named[node.name] = node
        return node


def _checked_dims(name: str, shape: Dims | None) -> list[Any] | None:
    if shape is None:
        return None
    dims = [int(size) if isinstance(size, np.integer) else size for size in shape]
    if isinstance(shape, str) or not all(
        size >= 0 if isinstance(size, int) else isinstance(size, str | None) for size in dims
    ):
        raise ValueError(
            f"the shape of {name!r} is {shape!r}, but must list sizes, names, and None for an unknown size"
        )
    return dims


def _is_a_model(operator: object) -> bool:
    """An operator's name has no dot or slash, except in its domain."""
    if isinstance(operator, str):
        return "::" not in operator and ("." in operator or os.sep in operator)
    return isinstance(operator, onnx.ModelProto | bytes | os.PathLike)


def _with_initializers(model: onnx.ModelProto) -> onnx.ModelProto:
    """Tools such as the quantizer look for weights among the initializers."""
    nodes = model.graph.node
    for position in reversed(range(len(nodes))):
        node = nodes[position]
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            model.graph.initializer.append(node.attribute[0].t)
            model.graph.initializer[-1].name = node.output[0]
            del nodes[position]
    return model


def one_node_model(
    operator: AnyOperator, /, *inputs: NDArray[Any] | TensorSpec | None, **attributes: Any
) -> onnx.ModelProto:
    """A model of one node, for inputs like these. An array fixes a shape, and a ``TensorSpec`` can leave it open.

    Its inputs are named as the operator's parameters, with a position added to variadic ones. Its
    outputs are ``output``, or ``output_0`` and so on.
    """
    graph, schema = Graph(operator.schema.op_type), operator.schema
    values: list[ir.Value | None] = []
    for position, given in enumerate(schema.padded(inputs)):
        slot = schema.input_slot(position)
        name = f"{slot.name}_{position - schema.fixed_input_count}" if slot.variadic else slot.name
        if given is None:
            values.append(None)
        elif isinstance(given, TensorSpec):
            values.append(graph.input(name, given.dtype, given.dims))
        else:
            values.append(graph.input(name, np.asarray(given).dtype, np.shape(given)))
    outputs = graph.call(operator, *values, **attributes)
    for position, value in enumerate(outputs if schema.returns_sequence else [outputs]):
        graph.output(f"output_{position}" if schema.returns_sequence else "output", value)
    return graph.model()
