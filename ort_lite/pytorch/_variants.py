"""Inputs that are like an example, but have other values and other sizes on the open axes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_LARGEST_GROWTH = 4  # of the count of elements, unless it stays small
_SMALL = 1 << 16


class Variant(NamedTuple):
    title: str
    leaves: list[Any]
    is_resized: bool = False


def _drawn(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The example's own values, so that indices stay in range. Some repeat."""
    return x.reshape(-1)[torch.randint(x.numel(), tuple(shape))]


def _signed(x: Tensor, size: float = 1) -> Tensor:
    spread = x[x.isfinite()].abs().double().mean().nan_to_num().item() or 1
    return torch.where(x.isfinite(), (torch.randn(x.shape) * (spread * size)).to(x.dtype), x)


Maker = Callable[[Tensor], Tensor]
# How floats change, and how integers and bools do. Some change one kind only, since torch may reject the other.
_CHANGES: dict[str, tuple[Maker, Maker]] = {
    "other values": (lambda x: _drawn(x, x.shape), lambda x: _drawn(x, x.shape)),
    "values of either sign": (_signed, torch.clone),
    "larger values": (lambda x: _signed(x, 30 if x.itemsize > 2 else 3), torch.clone),
    "zeros and equal values": (lambda x: _signed(x).sign() * (torch.rand(x.shape) < 0.6), torch.clone),
    "repeated indices": (lambda x: _signed(x).abs(), lambda x: x.min().expand(x.shape).clone()),
    "other integers": (torch.clone, lambda x: torch.randint(x.min(), x.max().long() + 1, x.shape).to(x.dtype)),
    "negative integers": (torch.clone, lambda x: x * (1 - 2 * torch.randint(2, x.shape)).to(x.dtype)),
}


def variants(
    leaves: Sequence[Any], fakes: Sequence[Any], ranges: Mapping[Any, Any], may_leave: bool
) -> Iterator[Variant]:
    """``fakes`` have the symbolic sizes, and ``ranges`` their bounds. ``may_leave`` also tries sizes beyond those."""
    has_floats = any(_is_variable(x) and _is_float(x) for x in leaves)
    has_integers = any(_is_variable(x) and not _is_float(x) for x in leaves)
    for title, (of_floats, of_integers) in _CHANGES.items():
        if (has_floats and of_floats is not torch.clone) or (has_integers and of_integers is not torch.clone):
            yield Variant(title, [_changed(x, of_floats if _is_float(x) else of_integers) for x in leaves])
    count = sum(x.numel() for x in leaves if isinstance(x, Tensor))
    for sizes in _other_sizes(fakes, ranges, may_leave):
        shapes = [[_size(size, sizes) for size in getattr(fake, "shape", ())] for fake in fakes]
        if sum(torch.Size(shape).numel() for shape in shapes) <= max(_SMALL, _LARGEST_GROWTH * count):
            resized = [_resized(x, shape) for x, shape in zip(leaves, shapes, strict=True)]
            title = ", ".join(str(list(x.shape)) for x in resized if isinstance(x, Tensor))
            yield Variant(f"inputs of the shapes {title}", resized, is_resized=True)


def has_stated_ranges(dynamic_shapes: Any) -> bool:
    """Otherwise torch infers them, from the paths that the module takes on the example."""
    dims = pytree.tree_leaves(dynamic_shapes)
    return any(getattr(dim, bound, None) is not None for dim in dims for bound in ("min", "max"))


def _is_variable(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided and x.numel() > 0


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def _changed(x: Any, make: Maker) -> Any:
    if not _is_variable(x):
        return x
    plain = x.detach().cpu()
    try:
        made = torch.view_as_complex(make(torch.view_as_real(plain))) if x.is_complex() else make(plain)
        return _in_the_same_order(made, plain).to(x.device)
    except (RuntimeError, NotImplementedError):  # torch has few functions for some types
        return x


def _in_the_same_order(made: Tensor, x: Tensor) -> Tensor:
    """Offsets and the edges of bins must ascend, and offsets keep their start. torch does not always check."""
    if x.ndim == 0 or x.is_complex() or x.shape[-1] < (4 if x.is_floating_point() else 2) or 0 in made.shape:
        return made
    if not (x[..., 1:] >= x[..., :-1]).all() or (x[..., 0] == x[..., -1]).all():
        return made
    if x.is_floating_point() or x.ndim > 1:
        return made.sort().values
    return torch.cat([x[:1], made[1:].clamp(min=x[0]).sort().values])


def _resized(x: Any, shape: list[int]) -> Any:
    if not isinstance(x, Tensor) or list(x.shape) == shape:
        return x
    if not _is_variable(x):
        return torch.zeros(shape, dtype=x.dtype, device=x.device)
    made = x.detach()
    for axis, size in enumerate(shape):
        made = made.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
    if x.is_floating_point() and x.itemsize > 1:  # so that a row is not right by being the copy of another
        made = made * (1 + torch.rand(shape) / 4).to(x)
    return _in_the_same_order(made, x) if x.itemsize > 1 else made


def _size(size: Any, sizes: Mapping[Any, int]) -> int:
    if type(size) is int:
        return size
    substituted = size.node.expr.subs(sizes)
    return int(substituted if substituted.is_number else size.node.hint)


def _other_sizes(fakes: Sequence[Any], ranges: Mapping[Any, Any], may_leave: bool) -> list[dict[Any, int]]:
    """None is 0 or 1, for which torch's own rules of shapes differ."""
    example: dict[Any, int] = {}
    for size in (size for fake in fakes for size in getattr(fake, "shape", ()) if type(size) is not int):
        if size.node.expr.is_polynomial() and len(size.node.expr.free_symbols) == 1:  # a * symbol + b
            (symbol,) = size.node.expr.free_symbols
            offset, next_one = (int(size.node.expr.subs(symbol, value)) for value in (0, 1))
            example[symbol] = (size.node.hint - offset) // (next_one - offset)
    bounds = {
        symbol: (float(ranges[symbol].lower), float(ranges[symbol].upper)) if symbol in ranges else (size, size)
        for symbol, size in example.items()
    }

    def within(symbol: Any, size: int) -> int:
        return int(min(max(size, 2, bounds[symbol][0]), bounds[symbol][1]))

    choices = [
        {symbol: within(symbol, size + 1 + 2 * at) for at, (symbol, size) in enumerate(example.items())},
        {symbol: within(symbol, size // 2) for symbol, size in example.items()},
        {symbol: within(symbol, size * 2) for symbol, size in example.items()},
    ]
    if may_leave:
        for symbol, (lowest, highest) in bounds.items():
            choices += [example | {symbol: int(size)} for size in (lowest - 1, highest + 1) if 2 <= size <= _SMALL]
    return [sizes for at, sizes in enumerate(choices) if sizes not in [example, *choices[:at]]]
