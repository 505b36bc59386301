"""An operator whose outputs' count and types differ from node to node.

The runtime wants one schema for each name. So a session moves each node to a domain that spells its signature, and
registers an ordinary operator with fixed slots there.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ort_lite._base.domains import ABSENT, ATTRIBUTE_KINDS, NodeSignature
from ort_lite._base.element_types import ALL_CODES, DType, canonical, from_code, listed, name_of
from ort_lite._base.schema import ANY_NAME, Attribute, Schema, Slot
from ort_lite._custom_ops.dimension import NotKnownYet
from ort_lite._custom_ops.operator import AnyOperator, Attachment, Operator
from ort_lite._custom_ops.shapes import TensorSpec, dtypes_of

NEEDS_A_SESSION = "its outputs differ from node to node, so only ort_lite.InferenceSession can serve it"


class PerNodeOperator(Operator[..., Any]):
    def __init__(
        self, body: Callable[..., Any], schema: Schema, rule: Callable[..., Any], *, copy_inputs: bool = False
    ) -> None:
        super().__init__(body, _with_node_facts(schema, schema.op_type, None), copy_inputs=copy_inputs)
        self._type_rule = Attachment(rule, self.schema, 0, "rule for output types")

    def kernel(self, *unused: Any, **also_unused: Any) -> Any:
        raise TypeError(f"{self.schema.title} has output_types, so it cannot have a compiled kernel")

    def infer(
        self, inputs: Sequence[TensorSpec | None], attributes: Mapping[str, Any], output_count: int | None = None
    ) -> list[TensorSpec]:
        schema = _with_node_facts(self.schema, self.schema.op_type, output_count)
        inputs = schema.padded(inputs)
        schema.output_dtypes(dtypes_of(inputs))  # checks the inputs
        complete = schema.complete_attributes(attributes)
        dtypes = self._output_dtypes(inputs, complete, output_count)
        shapes = self._apply_rule(inputs, complete, len(dtypes)) or [None] * len(dtypes)
        if len(shapes) != len(dtypes):
            raise ValueError(f"the shape rule gave {len(shapes)} shapes for {len(dtypes)} outputs")
        return [TensorSpec(dtype, shape) for dtype, shape in zip(dtypes, shapes, strict=True)]

    def _output_dtypes(
        self, inputs: Sequence[TensorSpec | None], attributes: Mapping[str, Any], output_count: int | None
    ) -> list[DType]:
        try:
            given = self._type_rule(inputs, attributes, output_count)
        except NotKnownYet:
            raise ValueError("the rule for output types needs a size or a rank that the model does not show") from None
        if self.schema.returns_sequence and not isinstance(given, list | tuple):
            raise TypeError(f"the rule for output types gave {given!r}, but must give a list of types")
        types = given if self.schema.returns_sequence else [given]
        if any(found is None for found in types):  # which numpy would take for float64
            raise TypeError("the rule for output types gave None, but must give a type")
        dtypes = [canonical(np.dtype(found)) for found in types]
        slots = self.schema.outputs * len(dtypes) if self.schema.outputs[-1].variadic else self.schema.outputs
        if len(dtypes) != len(slots):
            raise ValueError(f"the rule for output types gave {len(dtypes)} types for {len(slots)} outputs")
        if output_count not in (None, len(dtypes)):
            raise ValueError(f"the node has {output_count} outputs, but the operator gives {len(dtypes)}")
        for position, (slot, dtype) in enumerate(zip(slots, dtypes, strict=True)):
            if not slot.allows(dtype):
                raise TypeError(f"output {position} would be {name_of(dtype)}, but must be {listed(slot.dtypes)}")
        return dtypes

    def _how_to_compile(self, *unused: Any) -> str:
        return f"replace it with a compiled operator: {NEEDS_A_SESSION}"

    def serves(self, domain: str, op_type: str) -> bool:
        return domain == self.schema.domain and self.schema.op_type in (op_type, ANY_NAME)

    def named(self, op_type: str) -> AnyOperator:
        """For one that serves a whole domain: the operator of one name there."""
        named = self._renamed(self.schema.domain, op_type)
        named.schema = _with_node_facts(self.schema, op_type, None)
        return named

    def with_fixed_slots(self, signature: NodeSignature) -> AnyOperator:
        """It keeps this one's title, for messages, and must be registered under the signature's domain."""
        schema = _with_node_facts(self.schema, signature.op_type, len(signature.outputs))
        inputs = [self._fixed_input(position, code) for position, code in enumerate(schema.padded(signature.inputs))]
        outputs = [Slot(f"output {position}", (code,)) for position, code in enumerate(signature.outputs)]
        others = [_other_attribute(name, kind) for name, kind in signature.attributes]
        fixed = Schema(
            signature.as_domain(),
            signature.op_type,
            tuple(inputs),
            tuple(outputs),
            (*schema.attributes, *others),
            schema.returns_sequence,
            shown_domain=schema.domain,
        )
        operator: AnyOperator = Operator(self._body, fixed, copy_inputs=self._copy_inputs)
        operator._shape_rule = self._shape_rule
        return operator

    def _fixed_input(self, position: int, code: int | None) -> Slot:
        slot = self.schema.input_slot(position)
        name = f"{slot.name} {position - self.schema.fixed_input_count}" if slot.variadic else slot.name
        if code is None or code == ABSENT:
            return Slot(name, slot.codes, optional=True)
        # With its type in the schema, the runtime cannot hand it float32 for float16.
        return Slot(name, (code,), wants_unicode=slot.wants_unicode, selects=True)


def _other_attribute(name: str, kind: str) -> Attribute:
    item, is_list = ATTRIBUTE_KINDS[kind]
    return Attribute(name, item, is_list, choices=tuple(map(from_code, ALL_CODES)) if item is np.ndarray else ())


def _with_node_facts(schema: Schema, op_type: str, output_count: int | None) -> Schema:
    """A body gets these two as it gets attributes, if it names them."""
    facts = {"op_type": op_type, "output_count": output_count}
    attributes = tuple(
        dataclasses.replace(found, required=False, default=facts[found.name]) if found.name in facts else found
        for found in schema.attributes
    )
    return dataclasses.replace(schema, op_type=op_type, attributes=attributes)
