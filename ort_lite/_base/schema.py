"""What an operator takes and gives."""

import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_lite._base import element_types
from ort_lite._base.element_types import DType

ANY_NAME = "*"  # the name of an operator that serves its whole domain

_ACCEPTED: dict[type, Any] = {
    bool: (numbers.Integral, np.bool_),
    int: numbers.Integral,
    float: numbers.Real,
    str: str,
}


@dataclass(frozen=True)
class Slot:
    """An input or an output. Slots with the same ``variable`` share their type."""

    name: str
    codes: tuple[int, ...]  # of the types that it allows
    variable: str | None = None
    optional: bool = False
    variadic: bool = False
    wants_unicode: bool = False
    selects: bool = False  # its one type picks among several operators of the same name

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return tuple(map(element_types.from_code, self.codes))

    @property
    def first_dtype(self) -> DType:
        return element_types.from_code(self.codes[0])

    def allows(self, dtype: DType) -> bool:
        return element_types.code_of(dtype) in self.codes


@dataclass(frozen=True, eq=False)
class Attribute:
    """``kind`` is bool, int, float, str or np.ndarray, whose ``choices`` are dtypes."""

    name: str
    kind: type
    is_list: bool = False
    choices: tuple[Any, ...] = ()
    required: bool = True
    default: Any = None
    alias: str | None = None
    container: type = list

    @property
    def stored_as(self) -> str:
        """Its name in a model."""
        return self.alias or self.name

    def convert(self, value: Any) -> Any:
        """The value as a body gets it, or an error that says what is allowed."""
        if self.kind is np.ndarray:
            return self._convert_tensor(value)
        if isinstance(value, np.ndarray):
            value = value.tolist()
        # Exporters write an item and a list of one for each other.
        items = value if isinstance(value, list | tuple) else [value]
        if self.is_list:
            return self.container(map(self._convert_item, items))
        return self._convert_item(items[0] if len(items) == 1 else value)

    def _convert_item(self, value: Any) -> Any:
        if not isinstance(value, _ACCEPTED[self.kind]):
            raise TypeError(f"attribute '{self.name}' is {value!r}, but must be of type {self.kind.__name__}")
        self._check_choice(value, (0, 1) if self.kind is bool else self.choices)
        return self.kind(value)

    def _convert_tensor(self, value: Any) -> Any:
        only_dtype = self.choices[0] if len(self.choices) == 1 and not isinstance(value, np.ndarray) else None
        array = np.array(value, only_dtype)
        self._check_choice(
            element_types.name_of(element_types.canonical(array.dtype)), [*map(element_types.name_of, self.choices)]
        )
        array.flags.writeable = False
        return array

    def _check_choice(self, value: Any, choices: Sequence[Any]) -> None:
        if choices and value not in choices:
            allowed = ", ".join(f"'{choice}'" for choice in choices)
            raise ValueError(f"attribute '{self.name}' is '{value}', but must be one of {allowed}")


@dataclass(frozen=True, eq=False)
class Schema:
    domain: str
    op_type: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    attributes: tuple[Attribute, ...]
    returns_sequence: bool
    outputs_vary: bool = False  # from node to node, so a rule gives their types
    takes_any_attribute: bool = False
    shown_domain: str | None = None  # for messages, where ``domain`` is a private one

    @property
    def key(self) -> tuple[str, str]:
        """What a node names it by."""
        return self.domain, self.op_type

    @property
    def title(self) -> str:
        return f"{self.domain if self.shown_domain is None else self.shown_domain}::{self.op_type}"

    @property
    def fixed_input_count(self) -> int:
        return sum(not slot.variadic for slot in self.inputs)

    def input_slot(self, position: int) -> Slot:
        return self.inputs[min(position, len(self.inputs) - 1)]

    def padded(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs, with None for trailing ones that were left out."""
        if len(inputs) > len(self.inputs) == self.fixed_input_count:
            raise TypeError(
                f"{len(inputs)} inputs are given, but it takes at most {len(self.inputs)}; attributes go by name"
            )
        return [*inputs, *[None] * (self.fixed_input_count - len(inputs))]

    def listed(self, outputs: list[Any], count: int | None) -> list[Any]:
        """The outputs of a node that lists ``count``, which may leave out optional ones."""
        leaves_out = count is not None and count < len(self.outputs) and self.outputs[count].optional
        return outputs[:count] if leaves_out else outputs

    def type_combinations(self) -> Iterator[list[DType | None]]:
        """Every way to type the input slots, with None for an optional one left out."""
        groups = {slot.variable or slot: slot.dtypes for slot in self.inputs}
        for chosen in itertools.product(*groups.values()):
            bound = dict(zip(groups, chosen, strict=True))
            options = ([bound[slot.variable or slot], *[None] * slot.optional] for slot in self.inputs)
            yield from map(list, itertools.product(*options))

    def output_dtypes(self, input_dtypes: Sequence[DType | None]) -> list[DType]:
        """One type for each output slot. Raises if the inputs' types do not fit."""
        bound: dict[str, tuple[Slot, DType]] = {}
        for position, dtype in enumerate(self.padded(input_dtypes)):
            slot = self.input_slot(position)
            if dtype is None:
                if not slot.optional:
                    raise TypeError(f"input '{slot.name}' is missing")
                continue
            problem = f"input '{slot.name}' is {element_types.name_of(dtype)}, but must"
            if not slot.allows(dtype):
                raise TypeError(f"{problem} be {element_types.listed(slot.dtypes)}")
            if slot.variable:
                first, expected = bound.setdefault(slot.variable, (slot, dtype))
                if dtype != expected:
                    raise TypeError(f"{problem} have the type of '{first.name}', {element_types.name_of(expected)}")
        if unbound := [slot for slot in self.outputs if slot.variable and slot.variable not in bound]:
            raise TypeError(f"no input gives the type {unbound[0].variable}")
        return [bound[slot.variable][1] if slot.variable else slot.first_dtype for slot in self.outputs]

    def complete_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute, converted, with defaults filled in. Raises if one is wrong or unknown."""
        known = [attribute.name for attribute in self.attributes]
        unknown = sorted(given.keys() - {*known, *(attribute.alias for attribute in self.attributes)})
        if unknown and not self.takes_any_attribute:
            raise TypeError(f"there is no attribute '{unknown[0]}'; it has {', '.join(known) or 'none'}")
        complete = {name: given[name] for name in unknown}
        for attribute in self.attributes:
            value = given.get(attribute.stored_as, given.get(attribute.name))
            if value is None and attribute.required:
                raise TypeError(f"attribute '{attribute.name}' is required")
            complete[attribute.name] = attribute.default if value is None else attribute.convert(value)
        return complete
