"""The table of definitions: at most one for each operator.

A definition takes the node's inputs by position, with None for one that is left out, and the attributes that it needs
by name. One that the node lacks has its schema's default, or else the function's. It may also ask for ``node``, which
has them all. It returns one tensor or several, and must not write to its inputs.
"""

import functools
import inspect
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, TypeVar

from ort_lite._base.element_types import name_of
from ort_lite.graphs._definitions.calls import DTypes
from ort_lite.graphs._definitions.node import Node

Function = TypeVar("Function", bound=Callable[..., Any])
Tensor = Any  # a numpy array, or the tracer's stand-in for one
Size = Any  # an integer, or the tracer's stand-in for one
Objection = Callable[[Node, DTypes], str | None]  # gives a reason against a node with inputs of those types

CLASSICAL, MICROSOFT, BLOCKED = "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc"
UPGRADED_OPSET = 21  # the last that changed the form of a node


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    unless: Objection | None = None  # why it would be wrong for a node, which is then refused
    compiles: bool = True  # whether the tracer can read it. If not, it serves only the fallback.
    compiles_unless: Objection | None = None  # why only the fallback can use it for a node
    since: int = UPGRADED_OPSET  # an older node is upgraded to this opset first
    sizes: tuple[int, ...] = ()  # the positions of the inputs whose values are sizes, axes or settings
    lists_sizes: bool = True  # whether it takes each of those as a list of numbers, or as a tensor
    widens: bool = True  # whether 16-bit floats reach it as float32. Its results are then rounded.
    types: Objection | None = None  # for an operator with no schema. By default all inputs have one floating type.
    outputs: Container[int] = (0,)  # the positions of those that it gives in a region

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @functools.cached_property
    def keywords(self) -> frozenset[str]:
        return frozenset(name for name, found in self.signature.parameters.items() if found.kind is found.KEYWORD_ONLY)


DEFINITIONS: dict[tuple[str, str], Definition] = {}  # by domain and operator


def defines(op_type: str, domain: str = "", **fields: Any) -> Callable[[Function], Function]:
    """Record a function as an operator's definition, with these other fields of ``Definition``."""

    def record(function: Function) -> Function:
        assert (domain, op_type) not in DEFINITIONS, f"{op_type} has a definition already"
        DEFINITIONS[domain, op_type] = Definition(function, **fields)
        return function

    return record


def any_of(*objections: Objection | None) -> Objection:
    """The first of these objections that holds."""
    return lambda node, dtypes: next(filter(None, (found and found(node, dtypes) for found in objections)), None)


def one_of(name: str, *choices: Any) -> Objection:
    """The objection to any other value of this attribute."""
    return lambda node, _: None if node.get(name, choices[0]) in choices else f"its {name} is {node[name]!r}"


def not_on(*prefixes: str) -> Objection:
    """The objection to an input whose type has a name that starts so."""

    def objection(node: Node, dtypes: DTypes) -> str | None:
        names = [name_of(dtype) for dtype in dtypes if dtype is not None]
        return next((f"an input is {name}" for name in names if name.startswith(prefixes)), None)

    return objection


def only_floats(node: Node, dtypes: DTypes) -> str | None:
    if dtypes[0] is None or "float" in dtypes[0].name:
        return None
    return f"it gives {name_of(dtypes[0])}, and ONNX does not say how to round the result"
