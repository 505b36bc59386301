"""Finds the overload that an ATen node means. torch's exporter leaves ``overload_name`` empty, whichever it is."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ort_lite._base.element_types import DType, name_of
from ort_lite.pytorch import _permitted
from ort_lite.pytorch._invocation import Input, Invocation, required
from ort_lite.pytorch._permitted import Overload, item_type

InputKind = tuple[DType, int | None] | None  # a type and a rank, or None for an input that the node skips

# By a type in a schema, the kinds of numpy type that an input can give it in.
_FITTING = {"bool": "b", "int": "iu", "float": "fiu", "number": "fiub", "complex": "fiu", "str": "O", "Device": "O"}
_PYTHON_NUMBERS = (np.dtype(np.int64), np.dtype(np.float64), np.dtype(np.bool_))


def invocation_for(
    name: str, overload_name: str, kinds: Sequence[InputKind], attributes: Mapping[str, Any], output_count: int | None
) -> Invocation:
    title = name if name.startswith("aten::") else f"aten::{name}"
    overloads = [_permitted.find(title, overload_name)] if overload_name else _permitted.find_all(title)
    fitting, problems = [], []
    for overload in overloads:
        try:
            arguments = _arguments(overload, kinds, attributes)
            distance = _distance(overload, arguments, kinds, output_count)
            fitting.append((distance, Invocation(overload, arguments)))
        except TypeError as error:
            problems.append(f"{overload.name()}: {error}")
    if not fitting:
        raise TypeError(f"the node fits no overload: {'; '.join(problems)}")
    return min(fitting, key=lambda pair: pair[0])[1]


def gives_a_list(overload: Overload) -> bool:
    return any(isinstance(found.real_type, torch.ListType) for found in overload._schema.returns)


def _arguments(overload: Overload, kinds: Sequence[InputKind], attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs fill, in order, the parameters that no attribute names."""
    arguments = dict(attributes)
    parameters = [found for found in overload._schema.arguments if found.name not in attributes]
    waiting = list(range(len(kinds)))
    for at, parameter in enumerate(parameters):
        if not waiting:
            break
        kind = required(parameter.real_type)
        if isinstance(kind, torch.ListType) and item_type(kind) == "Tensor":
            # The old form spreads such a list over the inputs.
            later = sum(item_type(found.real_type) == "Tensor" for found in parameters[at + 1 :])
            taken = [waiting.pop(0) for _ in range(len(waiting) - later)]
            arguments[parameter.name] = [None if kinds[position] is None else Input(position) for position in taken]
        elif (given := kinds[position := waiting.pop(0)]) is not None:
            _check_fit(parameter.name, kind, *given)
            arguments[parameter.name] = Input(position)
        else:
            arguments[parameter.name] = None
    if waiting:
        raise TypeError(f"it takes at most {len(kinds) - len(waiting)} inputs")
    return arguments


def _check_fit(name: str, kind: Any, dtype: DType, rank: int | None) -> None:
    if item_type(kind) == "Tensor":
        fits = dtype.kind != "O"
    else:
        ranks = (None, 0, 1) if isinstance(kind, torch.ListType) else (None, 0)
        fits = dtype.kind in _FITTING.get(item_type(kind), "iu") and rank in ranks
    if not fits:
        raise TypeError(f"argument '{name}' is {kind}, but its input is {name_of(dtype)} of rank {rank}")


def _distance(
    overload: Overload, arguments: Mapping[str, Any], kinds: Sequence[InputKind], output_count: int | None
) -> tuple[int, int, int]:
    """How much the node differs from one that torch would write for this overload. The first that is least wins."""
    schema = overload._schema
    returns_list = gives_a_list(overload)
    if returns_list and output_count == 1:
        raise TypeError("it returns a list, so the node's one output is a sequence, which no operator can give")
    unused_outputs = 0 if returns_list or output_count is None else len(schema.returns) - output_count
    if unused_outputs < 0:
        raise TypeError(f"it has {len(schema.returns)} outputs, and the node {output_count}")
    left_out = len(schema.arguments) - len(arguments)
    unlike = 0
    for parameter in schema.arguments:
        if isinstance(given := arguments.get(parameter.name), Input) and (kind := kinds[given.position]):
            # torch writes a Python number as a tensor of rank 0, which has other rules of promotion.
            is_number = kind[1] == 0 and kind[0] in _PYTHON_NUMBERS
            wanted = required(parameter.real_type)
            is_list = isinstance(wanted, torch.ListType)
            unlike += (is_list and kind[1] == 0) or (not is_list and (str(wanted) == "Tensor") == is_number)
        elif isinstance(given, int | float):
            unlike += item_type(parameter.real_type) == "Tensor"
    return unused_outputs, left_out, unlike
