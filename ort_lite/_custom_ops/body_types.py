"""The rules of types that a compiled body follows. They wrap the body itself, so they hold on the numpy path too."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_lite._base.element_types import DType
from ort_lite._base.schema import Schema


def with_compiled_types(body: Callable[..., Any], schema: Schema, is_elementwise: bool) -> Callable[..., Any]:
    """float16 computes in float32. An elementwise body's results also get the common shape and the declared type."""

    @functools.cache
    def declared_types(*dtypes: DType | None) -> tuple[DType, ...] | None:
        try:
            return tuple(schema.output_dtypes(dtypes))
        except TypeError:  # a direct call, with types that no node could have
            return None

    @functools.wraps(body)
    def on_arrays(*inputs: Any, **attributes: Any) -> Any:
        inputs += tuple(
            attributes.pop(slot.name, None) for slot in schema.inputs[len(inputs) : schema.fixed_input_count]
        )
        arrays = [x for x in inputs if x is not None]
        if not all(isinstance(x, np.ndarray) for x in arrays):  # numbers, or the vectors of a hand-written kernel
            return body(*inputs, **attributes)
        widened = [x.astype(np.float32) if x is not None and x.dtype == np.float16 else x for x in inputs]
        returned = body(*widened, **attributes)
        is_several = isinstance(returned, tuple | list)
        results = list(returned) if is_several else [returned]
        if declared := declared_types(*(None if x is None else x.dtype for x in inputs)):
            wanted = declared + declared[-1:] * len(results)
            results = [_as_declared(*pair, is_elementwise) for pair in zip(results, wanted, strict=False)]
        if is_elementwise and all(isinstance(result, np.ndarray | np.generic) for result in results):
            results = list(np.broadcast_arrays(*results, *arrays)[: len(results)])
        if not is_several:
            return results[0]
        return results if isinstance(returned, list) and not is_elementwise else tuple(results)

    return on_arrays


def _as_declared(result: Any, declared: DType, is_elementwise: bool) -> Any:
    if is_elementwise and type(result) in (bool, int, float):  # computed from attributes alone
        result = np.asarray(result)
    if not isinstance(result, np.ndarray | np.generic) or result.dtype == declared:
        return result
    was_widened = result.dtype == np.float32 and declared == np.float16
    is_wider = np.can_cast(declared, result.dtype) and declared.kind != "b"
    is_half = result.dtype == np.float16 and declared == np.float32  # as numpy gives for np.exp of uint8
    return result.astype(declared) if was_widened or (is_elementwise and (is_wider or is_half)) else result
