"""Private copies of a node's inputs. torch ignores the read-only flag, and some operators write unasked."""

import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# malloc hands blocks of these sizes back to the system, and the page faults then cost several times the copy.
_REUSED_BYTES = range(1 << 16, (1 << 25) + 1)
_MOST_BUFFERS = 4


class _Spare(threading.local):
    def __init__(self) -> None:
        self.buffers = [np.empty(0, np.uint8) for _ in range(_MOST_BUFFERS)]
        self.references_when_free = sys.getrefcount(self.buffers[0])


_spare = _Spare()


def private_copies(inputs: Sequence[NDArray[Any] | None]) -> list[NDArray[Any] | None]:
    return [x if x is None else _in_a_buffer(x) if x.nbytes in _REUSED_BYTES else x.copy() for x in inputs]


def _in_a_buffer(x: NDArray[Any]) -> NDArray[Any]:
    """Every view of a buffer refers to it, so one that an operator has kept is not used again."""
    buffers = _spare.buffers
    free = (at for at in range(_MOST_BUFFERS) if sys.getrefcount(buffers[at]) == _spare.references_when_free)
    if x.dtype.hasobject or (at := next(free, None)) is None:
        return x.copy()
    if len(buffers[at]) < x.nbytes:
        buffers[at] = np.empty(x.nbytes, np.uint8)
    copy: NDArray[Any] = np.ndarray(x.shape, x.dtype, buffers[at])
    copy[...] = x
    return copy
