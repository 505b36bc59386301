"""bfloat16 is the upper half of a float32. A compiled program holds its bits as uint16."""

import numpy as np

from ort_lite._base.element_types import DType
from ort_lite.graphs._definitions.arrays import is_tracing
from ort_lite.graphs._definitions.table import Tensor

_QUIET = 0x40  # the bit that keeps a NaN one, whatever is cut from it


def widened(x: Tensor) -> Tensor:
    """As float32, which holds every value."""
    return (x.view(np.uint16).astype(np.uint32) << 16).view(np.float32) if is_tracing() else x.astype(np.float32)


def rounded(x: Tensor, dtype: DType) -> Tensor:
    """From float32 to the nearest bfloat16, and from a tie to the even one."""
    if x.dtype != np.float32:
        raise TypeError(f"a bfloat16 output must be computed in float32, but is {x.dtype}")
    if not is_tracing():
        return x.astype(dtype)
    bits = x.view(np.uint32)
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(x), (bits >> 16) | _QUIET, nearest).astype(np.uint16)
