"""A correction takes the node, then its inputs with None for one that is left out, and returns one or more arrays."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

CORRECTIONS: dict[str, Callable[..., Any]] = {}


def corrects(*op_types: str) -> Callable[[Function], Function]:
    def record(function: Function) -> Function:
        CORRECTIONS.update(dict.fromkeys(op_types, function))
        return function

    return record
