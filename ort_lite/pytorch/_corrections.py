"""Operators whose translation in onnxscript is wrong for some data, however right it is on an example.

Most are written here in other operators of torch's, which translate well. The rest are left to torch.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _resizes_by_a_fraction(arguments: Mapping[str, Any]) -> bool:
    """The translation takes the ratio of the sizes for the scale. ``scale_factors`` it reads."""
    scales = [value for name, value in arguments.items() if name.startswith("scales") and value]
    return not arguments["align_corners"] and any(scale != int(scale) for scale in scales)


# By an operator's name, whether the translation is wrong for these arguments.
WRONG_FOR: dict[str, Callable[[Mapping[str, Any]], Any]] = {
    "aten::avg_pool2d": lambda arguments: arguments["divisor_override"],
    "aten::avg_pool3d": lambda arguments: arguments["divisor_override"],
    "aten::cross_entropy_loss": lambda arguments: arguments["label_smoothing"],
    "aten::multinomial": lambda arguments: not arguments["replacement"] and arguments["num_samples"] != 1,
    "aten::logcumsumexp": lambda arguments: True,  # -inf for values far below the largest
    "aten::logdet": lambda arguments: True,  # the determinant overflows
    **dict.fromkeys(
        [
            *(f"aten::upsample_{kind}" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
            *(f"aten::_upsample_{kind}_aa" for kind in ("bilinear2d", "bicubic2d")),
        ],
        _resizes_by_a_fraction,
    ),
}


def _promoted(operands: Sequence[Any]) -> list[Tensor]:
    dtype = torch.result_type(operands[0], operands[-1])
    return [x.to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype) for x in operands]


def _on_floats(formula: Callable[..., Tensor]) -> Callable[..., Any]:
    """As torch does, it takes integers for floats, and computes 16-bit floats in float32."""

    def decompose(*operands: Any) -> Any:
        dtype = torch.result_type(operands[0], operands[-1])
        if dtype.is_complex:
            return NotImplemented
        dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
        wide = torch.promote_types(dtype, torch.float32)
        return formula(*[x.to(wide) for x in _promoted(operands)]).to(dtype)

    return decompose


def _log1p(x: Tensor) -> Tensor:
    """The quotient undoes the rounding of the sum."""
    total = 1 + x
    return torch.where((total == 1) | (total == math.inf), x, total.log() * (x / (total - 1)))


def _expm1(x: Tensor) -> Tensor:
    half = torch.tanh(x / 2)
    series = x + x * x * (0.5 + x / 6)  # the runtime's tanh is coarse for tiny values
    return torch.where(x.abs() < 1e-5, series, torch.where(x.abs() < 0.5, 2 * half / (1 - half), x.exp() - 1))


def _logaddexp(a: Tensor, b: Tensor, unit: float = 1.0) -> Tensor:
    """``unit`` is the logarithm of the base."""
    gap = torch.where(a == b, 0, (a - b).abs())  # equal infinities have no difference
    return torch.maximum(a, b) + _log1p(torch.exp(gap * -unit)) / unit


def _log_sigmoid(x: Tensor) -> Tensor:
    return x.clamp(max=0) - _log1p(torch.exp(-x.abs()))


_ERFC_TAIL, _ERFC_TERMS = 2, 16


def _erfcx_tail(x: Tensor) -> Tensor:
    """Laplace's continued fraction, which serves where 1 - erf(x) has no digits left."""
    fraction = x
    for term in range(_ERFC_TERMS * x.itemsize // 4, 0, -1):
        fraction = x + (term / 2) / fraction
    return 1 / (fraction * math.sqrt(math.pi))


def _erfc(x: Tensor) -> Tensor:
    return torch.where(x > _ERFC_TAIL, _erfcx_tail(x) * torch.exp(-x * x), 1 - x.erf())


def _erfcx(x: Tensor) -> Tensor:
    return torch.where(x > _ERFC_TAIL, _erfcx_tail(x), (1 - x.erf()) * torch.exp(x * x))


def _signbit(x: Tensor) -> Any:
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else NotImplemented


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """The signs of zeros choose the quadrant."""
    slope = torch.where((y == 0) & (x == 0), 0, torch.where(y.abs() == x.abs(), 1, (y / x).abs()))
    angle = torch.where(_signbit(x), math.pi - slope.atan(), slope.atan())
    return torch.where(_signbit(y), -angle, angle)


def _divmod(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Python's. The floor of a rounded quotient can be one too large, as for 1 and 0.1."""
    rest = torch.fmod(a, b)
    quotient = ((a - rest) / b).round()
    is_over = (rest != 0) & ((rest < 0) != (b < 0))
    quotient = torch.where(b == 0, a / b, torch.where(is_over, quotient - 1, quotient))
    return quotient, torch.where(is_over, rest + b, rest)


def _divmod_part(a: Any, b: Any, part: int) -> Any:
    if not torch.result_type(a, b).is_floating_point:
        return NotImplemented
    return _on_floats(lambda a, b: _divmod(a, b)[part])(a, b)


_floor_divide = functools.partial(_divmod_part, part=0)
_remainder = functools.partial(_divmod_part, part=1)


def _div(a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    """The translation divides integers in float32."""
    if rounding_mode == "floor":
        return torch.floor_divide(*_promoted([a, b]))
    if rounding_mode is None or torch.result_type(a, b).is_floating_point:
        return NotImplemented
    a, b = _promoted([a, b])
    floor = torch.floor_divide(a, b)
    return floor + ((floor < 0) & (floor * b != a)).to(floor.dtype)


def _scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Any:
    """The translation of a mean keeps the last of the values."""
    if reduce != "mean":
        return NotImplemented
    for axis, size in enumerate(index.shape):
        source = aten.slice(source, axis, 0, size)
    total = (x if include_self else torch.zeros_like(x)).scatter_add(dim, index, source)
    count = torch.full_like(x, include_self, dtype=torch.int64).scatter_add(dim, index, torch.ones_like(index).long())
    divisor = count.clamp(min=1).to(x.dtype)
    return torch.where(count > 0, total / divisor if x.is_floating_point() else total // divisor, x)


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """The runtime's ScatterND adds on several threads, which lose sums where an index repeats."""
    if not accumulate or x.dtype == torch.bool or any(i is not None and i.dtype == torch.bool for i in indices):
        return NotImplemented
    numbered = torch.arange(math.prod(x.shape)).view(x.shape)  # an open numel() has no translation
    places = aten.index(numbered, [i if i is None else i.long() for i in indices])
    while values.ndim > places.ndim:
        values = values.squeeze(0)
    return x.reshape(-1).scatter_add(0, places.reshape(-1), values.expand(places.shape).reshape(-1)).view(x.shape)


def _any(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The translation is true for no elements."""
    if all(type(size) is int and size for size in x.shape) or x.dtype == torch.uint8:
        return NotImplemented
    return x.bool().long().sum(dim, keepdim) > 0


def _hamming_window(length: int, *, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    """ONNX's has other coefficients."""
    steps = torch.arange(length, dtype=dtype or torch.get_default_dtype())
    count = torch.full_like(steps, length)
    return torch.where(count == 1, 1, 0.54 - 0.46 * torch.cos(steps * (2 * math.pi) / count))


def _bernoulli(chance: Tensor, *, generator: Any = None) -> Tensor:
    """The runtime's Bernoulli inverts the chance, and the optimizer merges two draws."""
    return (torch.rand_like(chance, dtype=torch.float32) < chance).to(chance.dtype)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Any:
    """A query for which the mask adds -inf to every key gives zeros, and NaN in the translation."""
    if attn_mask is None or not attn_mask.is_floating_point():
        return NotImplemented
    attended = aten.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
    return attended.masked_fill(attn_mask.amax(-1, keepdim=True) == -math.inf, 0)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.log1p.default: _on_floats(_log1p),
    aten.expm1.default: _on_floats(_expm1),
    aten.special_expm1.default: _on_floats(_expm1),
    aten.logaddexp.default: _on_floats(_logaddexp),
    aten.logaddexp2.default: _on_floats(functools.partial(_logaddexp, unit=math.log(2))),
    aten.log_sigmoid.default: _on_floats(_log_sigmoid),
    aten.erfc.default: _on_floats(_erfc),
    aten.special_erfc.default: _on_floats(_erfc),
    aten.special_erfcx.default: _on_floats(_erfcx),
    aten.signbit.default: _signbit,
    aten.atan2.default: _on_floats(_atan2),
    aten.floor_divide.default: _floor_divide,
    **dict.fromkeys([aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor], _remainder),
    **dict.fromkeys([aten.div.Tensor_mode, aten.div.Scalar_mode], _div),
    aten.scatter_reduce.two: _scatter_reduce,
    **dict.fromkeys([aten.index_put.default, aten._unsafe_index_put.default], _index_put),
    **dict.fromkeys([aten.any.default, aten.any.dim, aten.any.dims], _any),
    aten.hamming_window.default: _hamming_window,
    aten.bernoulli.default: _bernoulli,
    aten.scaled_dot_product_attention.default: _attention,
}
