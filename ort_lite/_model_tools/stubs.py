"""Writes skeletons of unknown operators. Whatever the model says enters the source only through ``ascii``."""

import itertools
import keyword
import re
from collections.abc import Iterable, Sequence

import numpy as np

from ort_lite._base.domains import ATTRIBUTE_KINDS
from ort_lite._base.element_types import ML_CODES
from ort_lite.graphs._repair.reports import NodeReport

_HEADER = '''"""Operators that the model needs. Write each body, then pass this file to --ops, or import it."""

from typing import Any, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ort_lite import onnx_op
'''
_IMPORTED = ("Any", "TypeVar", "ml_dtypes", "np", "NDArray", "onnx_op")
_BUILT_IN = ("int", "float", "str", "list", "tuple", "NotImplementedError")
_ATTRIBUTE_ANNOTATIONS = {
    kind.lower(): f"list[{item.__name__}]" if is_list else item.__name__
    for kind, (item, is_list) in ATTRIBUTE_KINDS.items()
} | {"tensor": "NDArray[Any]"}
_SPELT_OTHERWISE = {"string": "np.str_", "bool": "np.bool_"}
_ABSENT = ""
_GUESSED_TYPE = "np.float32"

SlotTypes = tuple[str | None, ...]  # the type that each node has at one input or output, or None where it is unknown


def write(nodes: Sequence[NodeReport]) -> str:
    groups: dict[tuple[str, str], list[NodeReport]] = {}
    for node in nodes:
        groups.setdefault((node.domain, node.op_type), []).append(node)
    module_names = _Identifiers()
    source = "\n\n".join([_HEADER, *(_Stub(group, module_names).source() for group in groups.values())])
    return source if "ml_dtypes." in source else source.replace("import ml_dtypes\n", "")


class _Identifiers:
    """Those of one scope."""

    def __init__(self) -> None:
        self._taken = {*_IMPORTED, *_BUILT_IN}

    def like(self, text: str) -> str:
        name = re.sub(r"[^0-9A-Za-z]+", "_", text).strip("_")
        if not name[:1].isalpha():
            name = f"name_{name}"
        while keyword.iskeyword(name) or name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


class _Stub:
    """One operator, with a signature that fits all of its nodes."""

    def __init__(self, nodes: list[NodeReport], module_names: _Identifiers) -> None:
        self._nodes, self._module_names, self._parameter_names = nodes, module_names, _Identifiers()
        self._inputs = _by_slot(node.input_types for node in nodes)
        self._outputs = _by_slot(node.output_types for node in nodes)
        self._type_variables: dict[SlotTypes, str] = {}  # slots whose types vary together share one
        self._renamed_attributes: dict[str, str] = {}

    def source(self) -> str:
        domain, op_type = self._nodes[0].domain, self._nodes[0].op_type
        title = f"{domain}::{op_type}"
        if not op_type or title.rpartition("::")[2] != op_type or "\0" in title:
            return f"# No operator can have the name {op_type!a}; rename it in the model.\n"
        function = self._module_names.like(_snake_case(op_type))
        parameters = [self._input(position, types) for position, types in enumerate(self._inputs)]
        if attributes := self._attributes():
            parameters += ["*", *attributes]
        renaming = f", attribute_names={self._renamed_attributes!a}" if self._renamed_attributes else ""
        message = f"write the body of {title}"
        lines = [
            *(_type_variable(name, types) for types, name in self._type_variables.items()),
            f"@onnx_op({title!a}{renaming})",
            f"def {function}(",
            *(f"    {parameter}," for parameter in parameters),
            f") -> {self._returned()}:",
            *self._comments_on_guesses(),
            f"    raise NotImplementedError({message!a})",
        ]
        return "\n".join(lines) + "\n"

    def _input(self, position: int, types: SlotTypes) -> str:
        name, scalars = self._parameter_names.like(f"x{position}"), _scalars(types)
        is_optional = _ABSENT in types
        if not scalars or "Any" in scalars:
            element = "Any"
        elif len(scalars) == 1 or is_optional:
            element = " | ".join(scalars)
        else:
            if types not in self._type_variables:
                self._type_variables[types] = self._module_names.like("Element")
            element = self._type_variables[types]
        return f"{name}: NDArray[{element}] | None" if is_optional else f"{name}: NDArray[{element}]"

    def _attributes(self) -> list[str]:
        kinds = {
            name: kind
            for node in self._nodes
            for name, kind in node.attributes.items()
            if kind in _ATTRIBUTE_ANNOTATIONS
        }
        parameters = []
        for name, kind in kinds.items():
            parameter = self._parameter_names.like(name)
            if parameter != name:
                self._renamed_attributes[parameter] = name
            is_required = all(name in node.attributes for node in self._nodes)
            default = "" if is_required else " | None = None"
            parameters.append(f"{parameter}: {_ATTRIBUTE_ANNOTATIONS[kind]}{default}")
        return parameters

    def _returned(self) -> str:
        arrays = [f"NDArray[{self._output_element(types)}]" for types in self._outputs]
        if not arrays:
            return f"list[NDArray[{_GUESSED_TYPE}]]"
        if len({len(node.output_types) for node in self._nodes}) > 1:
            return f"list[{arrays[0]}]"
        return arrays[0] if len(arrays) == 1 else f"tuple[{', '.join(arrays)}]"

    def _output_element(self, types: SlotTypes) -> str:
        if types in self._type_variables:
            return self._type_variables[types]
        return next(iter(_known_scalars(types)), _GUESSED_TYPE)

    def _comments_on_guesses(self) -> list[str]:
        return [
            f"    # The model does not settle the type of output {position}: check the annotation."
            for position, types in enumerate(self._outputs)
            if types not in self._type_variables and len(_known_scalars(types)) != 1
        ]


def _by_slot(types_by_node: Iterable[list[str | None]]) -> list[SlotTypes]:
    return list(itertools.zip_longest(*types_by_node, fillvalue=_ABSENT))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def _type_variable(name: str, types: SlotTypes) -> str:
    return f"{name} = TypeVar({name!a}, {', '.join(_scalars(types))})\n\n"


def _scalars(types: SlotTypes) -> list[str]:
    return sorted({_scalar(name) for name in types if name != _ABSENT})


def _known_scalars(types: SlotTypes) -> list[str]:
    return [scalar for scalar in _scalars(types) if scalar != "Any"]


def _scalar(type_name: str | None) -> str:
    """How an annotation spells the type, or Any if operators cannot take it."""
    if type_name in _SPELT_OTHERWISE:
        return _SPELT_OTHERWISE[type_name]
    if type_name in ML_CODES:
        return f"ml_dtypes.{type_name}"
    if type_name and hasattr(np, type_name) and not type_name.startswith("complex"):
        return f"np.{type_name}"
    return "Any"
