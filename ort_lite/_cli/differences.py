"""How far one array is from another."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_lite._cli.display import shape_text


@dataclass(frozen=True)
class Difference:
    """``share`` is the largest difference over the largest finite value, or infinite where that makes no sense."""

    share: float
    text: str


def holds_nan(array: NDArray[Any]) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).any())


def difference(first: NDArray[Any], second: NDArray[Any]) -> Difference:
    """A NaN equals a NaN. Floats may have different widths. Other values are equal or not, with no tolerance."""
    if first.shape != second.shape:
        return Difference(np.inf, f"the shapes are {shape_text(first.shape)} and {shape_text(second.shape)}")
    if first.dtype.kind != second.dtype.kind:
        return Difference(np.inf, f"the types are {first.dtype} and {second.dtype}")
    unequal = first != second
    if first.dtype.kind == "f":
        unequal &= ~(np.isnan(first) & np.isnan(second))
    count = np.count_nonzero(unequal)
    if not count:
        return Difference(0, "none")
    if first.dtype.kind != "f":
        return Difference(np.inf, f"{count} of {first.size} values")
    if special := np.count_nonzero(unequal & ~(np.isfinite(first) & np.isfinite(second))):
        return Difference(np.inf, f"a NaN or an infinity in {special} of {first.size} values")
    with np.errstate(over="ignore"):
        largest = float(np.abs(np.subtract(first[unequal], second[unequal], dtype=np.float64)).max())
    peak = max(float(np.abs(array).max(where=np.isfinite(array), initial=0)) for array in (first, second))
    return Difference(largest / peak, f"at most {largest:.2g}, or {largest / peak:.1e} of the largest value")
