"""``x[mask]``, whose length depends on the data. It compiles where it is reduced, or goes back under that mask."""

import functools
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ort_lite._compiler.program.steps import Step, identity_of
from ort_lite._compiler.tracing.array import Array, as_array, call, new
from ort_lite._compiler.tracing.assumptions import assumptions, refuse
from ort_lite._compiler.tracing.dispatch import Recorded
from ort_lite._compiler.tracing.elementwise import common_type

_TOTALS = (np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all)
_EXTREMES: dict[Any, np.ufunc] = {np.max: np.maximum, np.min: np.minimum}


def refuse_selection() -> NoReturn:
    refuse(
        "this use of x[mask]",
        "its shape depends on the data, so after elementwise functions it must be reduced to one number or assigned "
        "under the same mask; use np.where(mask, x, 0) to keep the shape",
    )


class Selection(Recorded, NDArrayOperatorsMixin):
    """``whole`` has a value at every position, and ``mask`` says which of them count."""

    def __init__(self, whole: Array, mask: Step, trailing_rank: int) -> None:
        self.whole, self.mask, self.trailing_rank = whole, mask, trailing_rank

    @property
    def real_type(self) -> type:
        return np.ndarray

    @property
    def dtype(self) -> Any:
        return self.whole.dtype

    def unwrapped(self, operand: Any) -> Any:
        """An operand as it applies to the whole array."""
        if isinstance(operand, Selection):
            is_alike = operand.mask is self.mask and len(operand.whole.sizes) == len(self.whole.sizes)
            return operand.whole if is_alike else refuse_selection()
        return operand if operand is None or len(as_array(operand).sizes) <= self.trailing_rank else refuse_selection()

    def _applied(self, function: Any, operands: Any, keywords: Any) -> "Selection":
        target, *_ = keywords.get("out") or (None,)
        if set(keywords) - {"out"} or not (target is None or isinstance(target, Selection)):
            refuse_selection()
        wholes = [*map(self.unwrapped, operands)]
        if function is np.power:
            wholes[1] = self._harmless_exponent(*wholes)
        whole = call(function, wholes, {} if target is None else {"out": target.whole})
        return Selection(whole, self.mask, self.trailing_rank) if target is None else target

    def _harmless_exponent(self, base: Any, exponent: Any) -> Any:
        """A negative power of an integer is an error, but not where the mask leaves it out."""
        dtype = common_type(base, exponent)
        if dtype.kind != "i" or (type(exponent) is int and exponent >= 0):
            return exponent
        return np.where(new(self.mask), exponent, dtype.type(0))

    def _reduced(self, function: Any, *arguments: Any, **keywords: Any) -> Any:
        if arguments or set(keywords) - {"dtype", "ddof"}:
            refuse_selection()
        is_chosen = np.broadcast_to(new(self.mask), self.whole.shape)
        if function in _EXTREMES:
            assumptions().check(as_array(is_chosen.any()).step, ValueError, "x[mask] is empty, so it has no extreme")
            keywords["initial"] = identity_of(_EXTREMES[function], self.dtype)
        return function(self.whole, where=is_chosen, **keywords)

    def astype(self, dtype: Any) -> "Selection":
        return Selection(self.whole.astype(dtype), self.mask, self.trailing_rank)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        is_elementwise = method == "__call__" and ufunc.signature is None and ufunc.nout == 1
        return self._applied(ufunc, inputs, keywords) if is_elementwise else refuse_selection()

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function in (*_TOTALS, *_EXTREMES) and arguments and arguments[0] is self:
            return self._reduced(function, *arguments[1:], **keywords)
        return self._applied(function, arguments, keywords) if function in (np.where, np.clip) else refuse_selection()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in [function.__name__ for function in (*_TOTALS, *_EXTREMES)]:
            return functools.partial(self._reduced, getattr(np, name))
        refuse_selection()

    def _refuse(self, *unused: Any, **ignored: Any) -> NoReturn:
        refuse_selection()

    __array__ = __bool__ = __len__ = __getitem__ = __setitem__ = __float__ = __index__ = _refuse
