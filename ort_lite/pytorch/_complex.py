"""Operators on complex numbers, written on their real and imaginary parts.

The exporter holds a complex tensor as a real one with a last axis of 2. It translates few operators on them, and takes
a real operand or a Python number among complex ones for such a pair too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

aten = torch.ops.aten

Parts = tuple[Any, Any]  # tensors or numbers


def _is_complex(value: Any) -> bool:
    dtype = value.dtype if isinstance(value, Tensor) else value
    return isinstance(value, complex) or (isinstance(dtype, torch.dtype) and dtype.is_complex)


def _parts(value: Any, dtype: torch.dtype | None = None) -> Parts:
    """``dtype`` is the complex type that it is promoted to."""
    if not isinstance(value, Tensor):
        return (value.real, value.imag) if isinstance(value, complex) else (value, 0)
    real_dtype = (dtype or value.dtype).to_real()
    if not value.is_complex():
        return value.to(real_dtype), torch.zeros_like(value, dtype=real_dtype)
    pairs = torch.view_as_real(aten.clone(value) if value.is_conj() else value).to(real_dtype)
    return pairs.select(-1, 0), pairs.select(-1, 1)


def _joined(real: Any, imaginary: Any) -> Any:
    if isinstance(real, list | tuple):
        return list(map(_joined, real, imaginary))
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _operands(a: Any, b: Any) -> tuple[Parts, Parts]:
    dtype = torch.result_type(a, b)
    return _parts(a, dtype), _parts(b, dtype)


def _product(a: Parts, b: Parts, times: Callable[[Any, Any], Any] = lambda a, b: a * b) -> Parts:
    return times(a[0], b[0]) - times(a[1], b[1]), times(a[0], b[1]) + times(a[1], b[0])


def _add(a: Any, b: Any, alpha: Any = 1) -> Any:
    first, second = _operands(a, b if alpha == 1 else b * alpha)
    return _joined(first[0] + second[0], first[1] + second[1])


def _mul(a: Any, b: Any) -> Any:
    first, second = _operands(a, b)
    if not _is_complex(b):
        return _joined(first[0] * second[0], first[1] * second[0])
    return _joined(*_product(first, second))


def _div(a: Any, b: Any) -> Any:
    first, (real, imaginary) = _operands(a, b)
    if not _is_complex(b):
        return _joined(first[0] / real, first[1] / real)
    scale = abs(real) + abs(imaginary)  # so that no square overflows
    real, imaginary = real / scale, imaginary / scale
    divisor = (real * real + imaginary * imaginary) * scale
    return _joined(*[part / divisor for part in _product(first, (real, -imaginary))])


def _polar(size: Tensor, angle: Tensor) -> Any:
    return _joined(size * angle.cos(), size * angle.sin())


def _angle(z: Tensor) -> Tensor:
    real, imaginary = _parts(z)
    return torch.atan2(imaginary, real)


def _exp(z: Tensor) -> Any:
    real, imaginary = _parts(z)
    return _polar(real.exp(), imaginary)


def _pow(z: Tensor, exponent: Any) -> Any:
    if not z.is_complex() or not isinstance(exponent, int | float):
        return NotImplemented
    return _mul(z, z) if exponent == 2 else _polar(z.abs() ** exponent, _angle(z) * exponent)


def _bilinear(operator: Any, a: Tensor, b: Tensor) -> Any:
    return _joined(*_product(*_operands(a, b), operator))


def _einsum(equation: str, tensors: Sequence[Tensor], path: Any = None) -> Any:
    def term(parts: Sequence[Tensor], rest: Sequence[Tensor]) -> Parts:
        real, imaginary = _parts(rest[0])
        if len(rest) == 1:
            return torch.einsum(equation, *parts, real), torch.einsum(equation, *parts, imaginary)
        first, second = term([*parts, real], rest[1:]), term([*parts, imaginary], rest[1:])
        return first[0] - second[1], first[1] + second[0]

    return _joined(*term([], tensors))


def _to_copy(x: Tensor, *, dtype: torch.dtype | None = None, **placement: Any) -> Any:
    dtype = dtype or x.dtype
    if dtype.is_complex:
        return _joined(*_parts(x, dtype))
    real, imaginary = _parts(x)
    return (real != 0) | (imaginary != 0) if dtype == torch.bool else aten._to_copy(real, dtype=dtype)


def _full(size: Sequence[Any], value: Any, *, dtype: torch.dtype | None = None, **placement: Any) -> Any:
    dtype = (dtype or torch.get_default_dtype()).to_real()
    return _joined(*[torch.full(size, part, dtype=dtype) for part in _parts(value)])


def _full_like(x: Tensor, value: Any, *, dtype: torch.dtype | None = None, **placement: Any) -> Any:
    dtype = dtype or x.dtype
    return _full(x.shape, value, dtype=dtype) if dtype.is_complex else torch.full(x.shape, value, dtype=dtype)


def _on_each_part(operator: Any, positions: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    """For an operator that only moves or sums the numbers at these positions among its arguments."""
    data = pytree.tree_leaves([args[at] for at in positions if at < len(args)])
    dtypes = [x.dtype for x in data if isinstance(x, Tensor) and x.is_complex()]
    if not dtypes or kwargs.get("dtype"):
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, dtypes)

    def call(part: int) -> Any:
        taken = [
            pytree.tree_map(lambda x: _parts(x, dtype)[part], given) if at in positions else given
            for at, given in enumerate(args)
        ]
        return operator(*taken, **kwargs)

    return _joined(call(0), call(1))


def _fft_c2r(x: Tensor, dims: Sequence[int], normalization: int, length: Any) -> Tensor:
    """Mirrors the half spectrum. A one-sided inverse DFT fails on open sizes, and in older runtimes."""
    if len(dims) > 1:
        x = aten._fft_c2c(x, dims[:-1], normalization, False)
    bins, axis = torch.arange(length), dims[-1] % x.ndim
    mirrored = length - bins
    real, imaginary = (part.index_select(axis, torch.minimum(bins, mirrored)) for part in _parts(x))
    is_mirrored = (bins > mirrored).view(-1, *[1] * (x.ndim - 1 - axis))
    whole = _joined(real, torch.where(is_mirrored, -imaginary, imaginary))
    return _parts(aten._fft_c2c(whole, [axis], normalization, False))[0].clone(memory_format=torch.contiguous_format)


def _if_complex(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        has_complex = any(map(_is_complex, pytree.tree_leaves((args, kwargs))))
        return decomposition(*args, **kwargs) if has_complex else NotImplemented

    return decompose


_ON_THE_FIRST = (
    *(aten.alias.default, aten.detach.default, aten.lift_fresh_copy.default, aten.select.int, aten.expand.default),
    *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dims, aten.repeat.default, aten.unfold.default),
    *(aten.index.Tensor, aten.index_select.default, aten.gather.default, aten.diagonal.default, aten.cumsum.default),
    *(aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int, aten.cat.default, aten.stack.default),
    *(aten.tril.default, aten.triu.default),
)
# Where an operator has the numbers that it moves or sums.
_POSITIONS = {
    **dict.fromkeys(_ON_THE_FIRST, (0,)),
    **dict.fromkeys([aten.copy.default, aten.slice_scatter.default, aten.select_scatter.default], (0, 1)),
    **dict.fromkeys([aten.constant_pad_nd.default, aten.index_put.default, aten.masked_fill.Scalar], (0, 2)),
    aten.pad.default: (0,),
    aten.where.self: (1, 2),
}
_FORMULAS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([aten.add.Tensor, aten.add.Scalar], _add),
    **dict.fromkeys([aten.sub.Tensor, aten.sub.Scalar], lambda a, b, alpha=1: _add(a, b, -alpha)),
    **dict.fromkeys([aten.mul.Tensor, aten.mul.Scalar], _mul),
    **dict.fromkeys([aten.div.Tensor, aten.div.Scalar], _div),
    **{key: functools.partial(_bilinear, key) for key in (aten.mm.default, aten.bmm.default)},
    **{key: functools.partial(_on_each_part, key, positions) for key, positions in _POSITIONS.items()},
    aten.einsum.default: _einsum,
    aten.exp.default: _exp,
    aten.log.default: lambda z: _joined(z.abs().log(), _angle(z)),
    aten.sqrt.default: lambda z: _pow(z, 0.5),
    aten.pow.Tensor_Scalar: _pow,
    aten.angle.default: _angle,
    aten._to_copy.default: _to_copy,
    aten.scalar_tensor.default: functools.partial(_full, []),
    aten.full.default: _full,
    aten.zeros.default: functools.partial(_full, value=0),
    aten.ones.default: functools.partial(_full, value=1),
    aten.full_like.default: _full_like,
    aten.zeros_like.default: functools.partial(_full_like, value=0),
    aten.ones_like.default: functools.partial(_full_like, value=1),
    aten.new_zeros.default: lambda x, size, dtype=None, **placement: torch.zeros(size, dtype=dtype or x.dtype),
    aten._fft_c2r.default: _fft_c2r,
}
DECOMPOSITIONS = {key: _if_complex(formula) for key, formula in _FORMULAS.items()}
