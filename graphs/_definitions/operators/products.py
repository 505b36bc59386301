"""Matrix products, for attention."""

import numpy as np

from ort_lite.graphs._definitions.arrays import require_rank
from ort_lite.graphs._definitions.table import MICROSOFT, Tensor, means

means("MatMul")(lambda a, b: np.matmul(a, b))


@means("FusedMatMul", MICROSOFT)
def _fused_mat_mul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    if transBatchA or transBatchB:
        require_rank(a, 3)
        require_rank(b, a.ndim, a.ndim)
    product = np.matmul(_arranged(a, transA, transBatchA), _arranged(b, transB, transBatchB))
    return product if alpha == 1 else product * alpha


def _arranged(x: Tensor, transposes: int, has_rows_first: int) -> Tensor:
    x = np.moveaxis(x, 0, -2) if has_rows_first else x
    return np.swapaxes(x, -1, -2) if transposes and x.ndim > 1 else x
