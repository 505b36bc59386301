"""Writes skeletons of unknown operators. Whatever the model says enters the source only through ``repr``."""

import keyword
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from ort_lite.graphs._diagnosing.inspect import NodeReport

_HEADER = '''"""Operators that the model needs. Write each body, then pass this file to --ops, or import it."""

from typing import Any, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ort_lite import onnx_op
'''
_RESERVED = {
    "Any",
    "TypeVar",
    "ml_dtypes",
    "np",
    "NDArray",
    "onnx_op",
    "int",
    "float",
    "str",
    "list",
    "tuple",
    "NotImplementedError",
}
_ANNOTATIONS = {
    "int": "int",
    "float": "float",
    "string": "str",
    "ints": "list[int]",
    "floats": "list[float]",
    "strings": "list[str]",
    "tensor": "NDArray[Any]",
}


def write(nodes: Sequence["NodeReport"]) -> str:
    groups: dict[tuple[str, str], list[NodeReport]] = {}
    for node in nodes:
        groups.setdefault((node.domain, node.op_type), []).append(node)
    taken = set(_RESERVED)
    source = "\n\n".join([_HEADER, *(_stub(group, taken) for group in groups.values())])
    return source if "ml_dtypes." in source else source.replace("import ml_dtypes\n", "")


def _identifier(text: str, taken: set[str]) -> str:
    name = re.sub(r"[^0-9A-Za-z]+", "_", text).strip("_")
    name = name if name[:1].isalpha() else f"name_{name}"
    while keyword.iskeyword(name) or name in taken:
        name += "_"
    taken.add(name)
    return name


def _scalar(type_name: str | None) -> str:
    if type_name in ("string", "bool"):
        return "np.str_" if type_name == "string" else "np.bool_"
    if type_name in ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"):
        return f"ml_dtypes.{type_name}"
    return (
        f"np.{type_name}"
        if type_name and type_name in np.sctypeDict and "complex" not in type_name and hasattr(np, type_name)
        else "Any"
    )


def _column(rows: list[list[str | None]], position: int) -> list[str | None]:
    return [row[position] if position < len(row) else "" for row in rows]


def _stub(nodes: list["NodeReport"], taken: set[str]) -> str:
    first = nodes[0]
    if not first.op_type or "::" in f":{first.op_type}" or "\0" in first.domain + first.op_type:
        return f"# No operator can have the name {first.op_type!a}; rename it in the model.\n"
    function = _identifier(re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", first.op_type).lower(), taken)
    inputs, outputs = [node.input_types for node in nodes], [node.output_types for node in nodes]
    preamble, variables, parameters, local_names = [], {}, [], set(_RESERVED)
    for position in range(max(map(len, inputs))):
        column = _column(inputs, position)
        scalars = sorted({_scalar(name) for name in column if name != ""})
        element = "Any" if "Any" in scalars or not scalars else " | ".join(scalars)
        if element != "Any" and len(scalars) > 1 and "" not in column:
            if tuple(column) not in variables:
                variables[tuple(column)] = variable = _identifier("Element", taken)
                preamble.append(f"{variable} = TypeVar({variable!r}, {', '.join(scalars)})\n\n\n")
            element = variables[tuple(column)]
        parameters.append(
            f"{_identifier(f'x{position}', local_names)}: NDArray[{element}]" + (" | None" if "" in column else "")
        )
    attributes, renamed = _attributes(nodes, local_names)
    results, guesses = [], []
    for position in range(max(map(len, outputs))):
        column = _column(outputs, position)
        known = sorted({_scalar(name) for name in column if name} - {"Any"})
        results.append(f"NDArray[{variables.get(tuple(column)) or (known or ['np.float32'])[0]}]")
        if tuple(column) not in variables and len(known) != 1:
            guesses.append(f"    # The model does not settle the type of output {position}: check the annotation.\n")
    is_variadic = len(set(map(len, outputs))) > 1 or not results
    returned = (
        f"list[{(results or ['NDArray[np.float32]'])[0]}]"
        if is_variadic
        else results[0]
        if len(results) == 1
        else f"tuple[{', '.join(results)}]"
    )
    title = f"{first.domain}::{first.op_type}"
    signature = "".join(f"    {parameter},\n" for parameter in parameters + ["*"] * bool(attributes) + attributes)
    return (
        f"{''.join(preamble)}@onnx_op({title!a}{f', attribute_names={renamed!a}' if renamed else ''})\n"
        f"def {function}(\n{signature}) -> {returned}:\n{''.join(guesses)}"
        f"    raise NotImplementedError({f'write the body of {title}'!a})\n"
    )


def _attributes(nodes: list["NodeReport"], taken: set[str]) -> tuple[list[str], dict[str, str]]:
    kinds = {name: kind for node in nodes for name, kind in node.attributes.items() if kind in _ANNOTATIONS}
    parameters, renamed = [], dict[str, str]()
    for name, kind in kinds.items():
        parameter = _identifier(name, taken)
        optional = "" if all(name in node.attributes for node in nodes) else " | None = None"
        parameters.append(f"{parameter}: {_ANNOTATIONS[kind]}{optional}")
        renamed |= {} if parameter == name else {parameter: name}
    return parameters, renamed
