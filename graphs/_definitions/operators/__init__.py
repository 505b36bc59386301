"""The definitions, one family a module. Importing a module adds its definitions to the table."""

from ort_lite.graphs._definitions.operators import (  # noqa: F401
    activations,
    arithmetic,
    blocked,
    classical,
    convolutions,
    creation,
    fourier,
    gathers,
    layout,
    normalizations,
    pools,
    products,
    quantized,
    recurrent,
    reductions,
    resizing,
    sampling,
    sorting,
)
from ort_lite.graphs._definitions.table import DEFINITIONS

__all__ = ["DEFINITIONS"]
