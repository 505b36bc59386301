"""What a traced body gets in place of the functions that would insist on real arrays and numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ort_lite._compiler import type_tests
from ort_lite._compiler.tracing.array import Array, call, mapped, result, with_numpy
from ort_lite._compiler.tracing.concatenation import Joiner
from ort_lite._compiler.tracing.creation import GridIndexer
from ort_lite._compiler.tracing.dispatch import ALWAYS_RECORDED, has_stand_in, implements
from ort_lite._compiler.tracing.elementwise import step_as
from ort_lite._compiler.tracing.python_builtins import BEHAVIOURS, for_each_option
from ort_lite._compiler.tracing.recorded import Proxy, Recorded


class FunctionProxy(Proxy):
    """It is called in place of ``original``, and otherwise passes for it."""

    def __init__(self, original: Any, behaviour: Callable[..., Any]) -> None:
        self.original, self._behaviour = original, behaviour

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._behaviour(*mapped(arguments, original_of), **mapped(keywords, original_of))

    def __getattr__(self, name: str) -> Any:
        if name == "dtype" and isinstance(self.original, type):  # by which numpy accepts it as a type
            return np.dtype(self.original)
        member = getattr(self.original, name)
        return for_numpy(member) if isinstance(self.original, np.ufunc) and callable(member) else member

    def __eq__(self, other: object) -> bool:
        return bool(self.original == original_of(other))

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self.original) or (
            isinstance(value, Recorded) and issubclass(value.real_type, self.original)
        )

    def __hash__(self) -> int:
        return hash(self.original)

    def __getitem__(self, parameters: Any) -> Any:
        """For the annotations of an inner function, such as ``NDArray[np.float32]``."""
        return self.original[mapped(parameters, original_of)]

    def __or__(self, other: Any) -> Any:
        return self.original | original_of(other)

    def __ror__(self, other: Any) -> Any:
        return other | self.original

    def __repr__(self) -> str:
        return repr(self.original)


def original_of(value: Any) -> Any:
    return value.original if isinstance(value, FunctionProxy) else value


def for_numpy(function: Any) -> FunctionProxy:
    """numpy's own protocols miss a call with no array among its arguments, as in ``np.zeros(x.shape)``."""

    def behaviour(*arguments: Any, **keywords: Any) -> Any:
        if function in ALWAYS_RECORDED or has_stand_in((arguments, keywords)):
            return call(function, arguments, keywords)
        return with_numpy(function, arguments, keywords)

    return FunctionProxy(function, behaviour)


def for_scalar_type(kind: type) -> FunctionProxy:
    def behaviour(*arguments: Any) -> Any:
        if not has_stand_in(arguments):
            return with_numpy(kind, arguments, {})
        return result(step_as(arguments[0], np.dtype(kind)))

    return FunctionProxy(kind, for_each_option(behaviour))


@implements(np.iterable)
def _iterable(y: Any) -> bool:
    return bool(y.sizes) if isinstance(y, Array) else not isinstance(y, Recorded) or y.real_type is np.ndarray


OF_PYTHON: dict[int, Any] = {
    id(original): FunctionProxy(original, behaviour) for original, behaviour in BEHAVIOURS.items()
}
OF_PYTHON |= type_tests.OF_BUILTINS
OF_BUILTINS = {x.__name__: OF_PYTHON[id(x)] for x in BEHAVIOURS if x.__module__ == "builtins"}
OF_INDEXERS: dict[int, Any] = {id(grid): GridIndexer(grid) for grid in (np.mgrid, np.ogrid)}
OF_INDEXERS |= {id(np.r_): Joiner(makes_columns=False), id(np.c_): Joiner(makes_columns=True)}
