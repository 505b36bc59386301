"""Makes checked, typed nodes. The builder and the standard forms share it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from ort_lite import Operator, TensorSpec
from ort_lite._base.dependencies import EXTENSION_DOMAINS
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite.graphs._builder import conventions
from ort_lite.graphs._builder.literals import as_attribute, as_tensor, operator_attribute, other_attribute
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.catalog import Catalog
from ort_lite.graphs._model.inference import infer_node
from ort_lite.graphs._model.values import constant_of, declare, spec_of, type_of

_HINT_ON_TYPES = "; an array keeps its type, and a Python number takes its neighbour's"
IS_BLOCK = "ort_lite.is_block"  # in the meta of a subgraph that was made here
_SINGLE = onnx.defs.OpSchema.FormalParameterOption.Single

Kind = tuple[Any, int]  # a type and a rank


class Emitter:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self._nodes: list[ir.Node] = []
        self._numbers = itertools.count()

    def __getattr__(self, name: str) -> NoReturn:
        hint = f"; write graph.call({name!r}, ...)" if name[:1].isupper() else ""
        raise AttributeError(f"the graph has no {name!r}{hint}")

    def constant(self, value: Any, dtype: DTypeLike | None = None) -> ir.Value:
        """An array as a value. A Python float is float32 unless ``dtype`` says otherwise."""
        tensor = as_tensor(value, dtype)
        (output,) = self._add("", "Constant", [], [ir.AttrTensor("value", tensor)], 1, None).outputs
        output.type, output.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        return output

    def spec(self, value: ir.Value) -> TensorSpec:
        """A value's type and shape, and its array if it is a small constant."""
        spec = spec_of(value)
        if spec is None:
            raise NotImplementedError(f"the type of {value.name!r} is not known")
        return spec

    def call(self, operator: AnyOperator | str, /, *inputs: Any, **attributes: Any) -> Any:
        """Add a node, and return its output, or a list of them if it can have several.

        ``operator`` is one made with ``onnx_op``, or a name such as ``"Relu"`` or ``"com.microsoft::Gelu"``.
        An input is a value, an array, a number or None. Besides the operator's attributes, ``name=``
        names the node, and ``outputs=`` gives the count of outputs where nothing else does.
        """
        title = operator.schema.title if isinstance(operator, Operator) else operator
        if not isinstance(title, str):
            raise TypeError(f"{operator!r} is not an operator; decorate it with onnx_op, or give a name such as 'Relu'")
        with self._one_call(title):
            return self._dispatch(operator, list(inputs), attributes)

    @contextlib.contextmanager
    def _one_call(self, title: str) -> Iterator[None]:
        """After a mistake it takes back the nodes that were added, and names what was called."""
        first_new = len(self._nodes)
        try:
            yield
        except Exception as error:
            del self._nodes[first_new:]
            if isinstance(error, onnx.checker.ValidationError | onnx.shape_inference.InferenceError):
                hint = _HINT_ON_TYPES if "inconsistent type" in str(error) else ""
                raise ValueError(f"{title}: {str(error).splitlines()[0]}{hint}") from None
            if type(error) in (TypeError, ValueError):
                error.args = (f"{title}: {error}",)
            raise

    def _subgraph(self, parameters: Sequence[Kind], build: Callable[[list[Any]], list[tuple[Any, Kind]]]) -> ir.Graph:
        """Of the nodes that ``build`` adds, given the parameters. They may read any value from before."""
        first_new, inputs = len(self._nodes), [*map(self._parameter, parameters)]
        try:
            outputs = [_of_kind(self.call("Identity", value), kind) for value, kind in build(inputs)]
            graph = ir.Graph(inputs, outputs, nodes=self._nodes[first_new:], name=f"block_{next(self._numbers)}")
        finally:
            del self._nodes[first_new:]
        graph.meta[IS_BLOCK] = True
        return graph

    def _parameter(self, kind: Kind) -> ir.Value:
        return _of_kind(ir.Value(name=f"parameter_{next(self._numbers)}"), kind)

    def _control_flow(self, op_type: str, inputs: Sequence[Any], results: Sequence[Kind], **graphs: Any) -> Any:
        """A Loop or an If, whose types cannot be inferred from the node alone."""
        attributes = [ir.AttrGraph(name, graph) for name, graph in graphs.items()]
        return list(map(_of_kind, self._add("", op_type, inputs, attributes, len(results), None).outputs, results))

    def _dispatch(self, operator: AnyOperator | str, inputs: list[Any], attributes: dict[str, Any]) -> Any:
        if isinstance(operator, Operator):
            return self._call_custom(operator, inputs, attributes)
        domain, _, op_type = operator.rpartition("::")
        if schema := runtime.standard_schema(domain, op_type, self._opsets(domain)):
            return self._call_standard(schema, inputs, attributes)
        catalog, named = Catalog(), SimpleNamespace(domain=domain, op_type=op_type)
        if named in catalog:
            specs = [spec_of(value) if isinstance(value, ir.Value) else None for value in inputs]
            return self._call_custom(catalog.find(named, specs), inputs, attributes)
        if (domain, op_type) in runtime.known_operators() or domain in EXTENSION_DOMAINS:
            return self._call_foreign(domain, op_type, inputs, attributes)
        if onnx.defs.has(op_type, domain):
            raise ValueError(f"it does not exist at opset {self.opset}; pass a later one to Graph(opset=...)")
        raise ValueError(f"there is no such operator{catalog.suggestion(domain, op_type, runtime.may_have_kernel)}")

    def _opsets(self, domain: str) -> dict[str, int]:
        return {domain: 3 if domain == "ai.onnx.ml" else 1, "": self.opset}

    def _as_value(self, given: Any, dtype: Any) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        if isinstance(given, np.ndarray | np.generic):
            return self.constant(given)
        if isinstance(given, list | tuple) and any(isinstance(item, ir.Value) for item in given):
            raise TypeError("an input is a list of values; pass them one by one, as in *values")
        fits = dtype is not None and np.can_cast(np.asarray(given).dtype, dtype, "same_kind")
        is_count = dtype is not None and np.asarray(given).dtype.kind == "i" and dtype.kind == "u"
        return self.constant(given, dtype if fits or is_count else None)

    def _as_values(
        self, inputs: Sequence[Any], groups: Sequence[Any], defaults: Sequence[Any]
    ) -> list[ir.Value | None]:
        """A Python number takes the type of a value that must share its type, as it would in numpy."""
        specs = (spec_of(given) if isinstance(given, ir.Value) else None for given in inputs)
        shared = {group: spec.dtype for group, spec in zip(groups, specs, strict=True) if group and spec}
        values = [
            self._as_value(given, shared.get(group, default))
            for given, group, default in zip(inputs, groups, defaults, strict=True)
        ]
        while values and values[-1] is None:
            values.pop()
        return values

    def _add(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[Any],
        attributes: Sequence[ir.Attr],
        count: int,
        name: str | None,
    ) -> ir.Node:
        made_up = f"{op_type}_{next(self._numbers)}"
        node = ir.Node(domain, op_type, inputs, attributes, num_outputs=count, name=name or made_up)
        for position, value in enumerate(node.outputs):
            value.name = f"{made_up}:{position}"
        self._nodes.append(node)
        return node

    def _call_custom(self, operator: AnyOperator, inputs: list[Any], attributes: dict[str, Any]) -> Any:
        schema = operator.schema
        own = {found.name for found in schema.attributes} | {slot.name for slot in schema.inputs}
        name = None if "name" in own else attributes.pop("name", None)
        count = None if "outputs" in own else attributes.pop("outputs", None)
        inputs += [attributes.pop(slot.name, None) for slot in schema.inputs[len(inputs) :] if not slot.variadic]
        slots = [schema.input_slot(position) for position in range(len(schema.padded(inputs)))]
        values = self._as_values(
            inputs,
            [slot.variable for slot in slots],
            [slot.first_dtype if len(slot.codes) == 1 else None for slot in slots],
        )
        conventions.check_named(operator, attributes)
        specs = operator.infer([self.spec(value) if value else None for value in values], attributes, count)
        if not specs:
            raise ValueError("the count of its outputs is not known here; pass outputs=N")
        attributes |= conventions.implied_attributes(operator, len(specs))
        outputs = self._add_custom(operator, values, attributes, specs, name)
        return outputs if schema.returns_sequence else outputs[0]

    def _add_custom(
        self,
        operator: AnyOperator,
        values: list[Any],
        attributes: Mapping[str, Any],
        specs: list[TensorSpec],
        name: str | None,
    ) -> list[ir.Value]:
        schema = operator.schema
        written = [
            operator_attribute(found, given)
            for found in schema.attributes
            if (given := attributes.get(found.name, attributes.get(found.stored_as))) is not None
        ]
        if schema.takes_any_attribute:
            named = {name for found in schema.attributes for name in (found.name, found.stored_as)}
            written += [other_attribute(word, value) for word, value in attributes.items() if word not in named]
        node = self._add(schema.domain, schema.op_type, values, written, len(specs), name)
        return list(map(declare, node.outputs, specs))

    def _call_standard(self, schema: Any, inputs: list[Any], attributes: dict[str, Any]) -> Any:
        name, count = attributes.pop("name", None), attributes.pop("outputs", None)
        if len(inputs) > schema.max_input:
            raise TypeError(f"{len(inputs)} inputs are given, but it takes at most {schema.max_input}")
        if unknown := [word for word in attributes if word not in schema.attributes]:
            known = ", ".join(schema.attributes) or "none"
            raise TypeError(f"there is no attribute '{unknown[0]}' at opset {self.opset}; it has {known}")
        groups = [schema.inputs[min(position, len(schema.inputs) - 1)].type_str for position in range(len(inputs))]
        values = self._as_values(inputs, groups, [None] * len(inputs))
        written = [as_attribute(word, schema.attributes[word].type.name, value) for word, value in attributes.items()]
        required = sum(slot.option == _SINGLE for slot in schema.outputs)
        outputs = count or attributes.get("num_outputs") or max(1, required)
        node = self._add(schema.domain, schema.name, values, written, outputs, name)
        self._infer(node)
        return list(node.outputs) if count or outputs > 1 else node.outputs[0]

    def _call_foreign(self, domain: str, op_type: str, inputs: list[Any], attributes: dict[str, Any]) -> Any:
        """An operator of the runtime's or of onnxruntime-extensions' own, for which onnx has no schema."""
        name, count = attributes.pop("name", None), attributes.pop("outputs", None)
        values = self._as_values(inputs, [None] * len(inputs), [None] * len(inputs))
        node = self._add(domain, op_type, values, ir.convenience.convert_attributes(attributes), count or 1, name)
        self._infer(node)
        return list(node.outputs) if count else node.outputs[0]

    def _infer(self, node: ir.Node) -> None:
        types, constants = [*map(type_of, node.inputs)], [*map(constant_of, node.inputs)]
        prober = runtime.Prober(self._opsets(node.domain))
        inferred = infer_node(ir.serde.serialize_node(node), types, constants, prober, strict=True)
        for value, found in zip(node.outputs, inferred, strict=True):
            if found:
                value.type = ir.serde.deserialize_type_proto_for_type(found)
                value.shape = ir.serde.deserialize_type_proto_for_shape(found)


def _of_kind(value: ir.Value, kind: Kind) -> ir.Value:
    dtype, rank = kind
    return declare(value, TensorSpec(dtype, [None] * rank))
