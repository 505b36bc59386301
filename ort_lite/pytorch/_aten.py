"""The ATen nodes that torch's older exporter writes, in their three forms.

The model does not hold their outputs' types, so torch is asked, on made-up inputs.
"""

import contextlib
import itertools
import math
import pickle
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ort_lite import TensorSpec, onnx_op
from ort_lite._base.element_types import STRING, DType
from ort_lite.pytorch._invocation import Invocation, flattened
from ort_lite.pytorch._overloads import gives_a_list, invocation_for
from ort_lite.pytorch._tensors import numpy_dtype

_RANKS = (2, 1, 3, 4, 5, 0)
_MOST_SHAPES = 150
_LARGEST_REAL_INPUT = 1 << 22

Shapes = list[tuple[int, ...]]

_invocations: dict[Any, tuple[Invocation, int | None]] = {}


def _types(
    specs: Sequence[TensorSpec | None], name: str, overload_name: str, count: int | None, attributes: Mapping[str, Any]
) -> list[DType]:
    kinds = [(spec.dtype, None if spec.dims is None else len(spec.dims)) if spec else None for spec in specs]
    invocation = invocation_for(name, overload_name, kinds, attributes, count)
    dtypes = _output_dtypes(invocation, specs, count)
    if gives_a_list(invocation.overload) and count:  # whose length may depend on sizes that were made up
        dtypes += dtypes[-1:] * count
    return dtypes[:count]


def _run(
    inputs: Sequence[NDArray[Any] | None], name: str, overload_name: str, count: int, attributes: Mapping[str, Any]
) -> list[NDArray[Any]]:
    kinds = tuple([None if x is None else (x.dtype, x.ndim) for x in inputs])
    key = name, overload_name, kinds, count, pickle.dumps(attributes) if attributes else b""
    if key not in _invocations:
        invocation = invocation_for(name, overload_name, kinds, attributes, count)
        # Some operators have gained outputs since a model was written. A list must have the node's length.
        _invocations[key] = invocation, None if gives_a_list(invocation.overload) else count
    invocation, kept = _invocations[key]
    return invocation(inputs)[:kept]


def _types_by_attribute(
    *specs: TensorSpec | None, operator: str, overload_name: str, output_count: int | None, **attributes: Any
) -> list[DType]:
    return _types(specs, operator, overload_name, output_count, attributes)


def _types_by_name(*specs: TensorSpec | None, op_type: str, output_count: int | None, **attributes: Any) -> list[DType]:
    return _types(specs, op_type, "", output_count, attributes)


def aten(
    *inputs: NDArray[Any] | None, operator: str, overload_name: str = "", output_count: int, **attributes: Any
) -> list[NDArray[Any]]:
    """``torch.ops.aten.<operator>``. Its arguments are the attributes, by name, and the inputs, in order."""
    return _run(inputs, operator, overload_name, output_count, attributes)


def aten_by_name(
    *inputs: NDArray[Any] | None, op_type: str, output_count: int, **attributes: Any
) -> list[NDArray[Any]]:
    """The function in ``torch.ops.aten`` that has the node's name."""
    return _run(inputs, op_type, "", output_count, attributes)


def _output_dtypes(invocation: Invocation, specs: Sequence[TensorSpec | None], count: int | None) -> list[DType]:
    """If no trial works, each output is taken to have the first input's type. Every run checks that."""
    with warnings.catch_warnings(action="ignore"):
        # A meta tensor has no data, so it costs nothing, and no matrix is singular. Some operators need data.
        for trial, shapes in itertools.product((_on_meta_tensors, _on_data), _likely_shapes(specs)):
            returned = None
            with contextlib.suppress(Exception):  # these shapes do not suit it
                returned = flattened(trial(invocation, specs, shapes))
            if returned is not None:
                return [numpy_dtype(tensor.dtype) for tensor in returned]
    first = next((spec.dtype for spec in specs if spec and spec.dtype != STRING), np.dtype(np.float32))
    return [first] * (count or len(invocation.overload._schema.returns))


def _likely_shapes(specs: Sequence[TensorSpec | None]) -> Iterator[Shapes]:
    """Unknown sizes are all one size that occurs elsewhere in the node, and unknown ranks are tried in turn."""
    declared = [spec.dims if spec else () for spec in specs]
    known = [size for dims in declared for size in dims or () if isinstance(size, int) and size > 1]
    sizes = list(dict.fromkeys([*known, 4]))
    is_open = any(dims is None or not all(isinstance(size, int) for size in dims) for dims in declared)
    choices = itertools.product(*[_RANKS if dims is None else [len(dims)] for dims in declared])
    alike_first = sorted(itertools.islice(choices, len(_RANKS) ** 3), key=lambda ranks: len(set(ranks)))
    for ranks, size in itertools.islice(itertools.product(alike_first, sizes if is_open else [1]), _MOST_SHAPES):
        yield [
            tuple(found if isinstance(found, int) else size for found in dims or [None] * rank)
            for dims, rank in zip(declared, ranks, strict=True)
        ]


def _on_meta_tensors(invocation: Invocation, specs: Sequence[TensorSpec | None], shapes: Shapes) -> Any:
    arguments = invocation.arguments([_stand_in(spec, shape) for spec, shape in zip(specs, shapes, strict=True)])
    return invocation.overload(**torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), arguments))


def _on_data(invocation: Invocation, specs: Sequence[TensorSpec | None], shapes: Shapes) -> Any:
    if max(map(math.prod, shapes), default=0) > _LARGEST_REAL_INPUT:
        shapes = [tuple(min(size, 16) for size in shape) for shape in shapes]
    stand_ins = [_stand_in(spec, shape) for spec, shape in zip(specs, shapes, strict=True)]
    with torch.random.fork_rng(devices=[]):
        return invocation.overload(**invocation.arguments([x if x is None else x.copy() for x in stand_ins]))


def _stand_in(spec: TensorSpec | None, shape: tuple[int, ...]) -> Any:
    """One number in every place. A short list of integers may be sizes, which 1 suits; a long one may be indices."""
    if spec is None or spec.value is not None:
        return spec and np.array(spec.value)
    number = np.array(0 if spec.dtype.kind in "iu" and math.prod(shape) > 8 else 1, spec.dtype)
    return np.lib.stride_tricks.as_strided(number, shape, [0] * len(shape))


onnx_op("::ATen", output_types=_types_by_attribute)(aten)
onnx_op("org.pytorch.aten::ATen", output_types=_types_by_attribute)(aten)
onnx_op("org.pytorch.aten::*", output_types=_types_by_name)(aten_by_name)
