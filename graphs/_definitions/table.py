"""The nodes that have a meaning.

A meaning takes the node's inputs by position, with None for one that is left out, and its attributes by name.
It may also ask for ``opset`` and ``output_count``. It must not write to its inputs.
"""

import functools
import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ort_lite._base.element_types import DType

Function = TypeVar("Function", bound=Callable[..., Any])
Tensor = Any  # a numpy array, or the tracer's stand-in for one
Size = Any  # an integer, or the tracer's stand-in for one
Objection = Callable[[Sequence[DType | None], Mapping[str, Any]], str | None]

MICROSOFT, BLOCKED = "com.microsoft", "com.microsoft.nchwc"


@dataclass(frozen=True)
class Meaning:
    function: Callable[..., Any]
    size_inputs: tuple[int, ...]
    lists_sizes: bool
    widens: bool
    outputs: Container[int]
    objection: Objection | None

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)


MEANINGS: dict[tuple[str, str], Meaning] = {}


def means(
    op_type: str,
    domain: str = "",
    *,
    sizes: tuple[int, ...] = (),
    lists_sizes: bool = True,
    widens: bool = True,
    outputs: Container[int] = (0,),
    unless: Objection | None = None,
) -> Callable[[Function], Function]:
    """Record a meaning.

    Args:
        sizes: The positions of the inputs whose values are sizes, axes or settings.
        lists_sizes: Whether it takes each of those as a list of numbers, or as a tensor.
        widens: Whether float16 computes in float32. Each float32 result is then rounded, if the first input is float16.
        outputs: The positions of those that it gives.
        unless: Takes the inputs' types and the attributes, and says why the meaning would be wrong for them.
    """

    def record(function: Function) -> Function:
        MEANINGS[domain, op_type] = Meaning(function, sizes, lists_sizes, widens, outputs, unless)
        return function

    return record


def one_of(name: str, *choices: Any) -> Objection:
    """The objection to any other value of this attribute."""
    return lambda _, given: None if given.get(name, choices[0]) in choices else f"its {name} is {given[name]!r}"
