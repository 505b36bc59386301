"""GatherTopk, from mmdeploy."""

import numpy as np
from numpy.typing import NDArray

from ort_lite import onnx_op, require
from ort_lite.ops._shared import Element


@onnx_op("ort_lite.foreign::GatherTopk", compiled=True)
def gather_topk(x: NDArray[Element], indices: NDArray[np.int32 | np.int64]) -> NDArray[Element]:
    """``out[b, i] = x[b, indices[b, i]]``."""
    require(x.ndim >= 2, "x has the shape {}, but must be [batch, items, ...]", x.shape)
    is_table = indices.ndim == 2 and indices.shape[0] == x.shape[0]
    require(is_table, "indices has the shape {}, but must be [{}, k]", indices.shape, x.shape[0])
    return x[np.arange(x.shape[0])[:, None], indices]
