"""The front end for numpy bodies: it calls one on stand-ins for arrays, which record a program."""

# Each adds its functions to the table.
from ort_lite._compiler.tracing import (  # noqa: F401
    bits,
    concatenation,
    creation,
    elementwise,
    formulas,
    indexing,
    products,
    reductions,
    scatters,
    searches,
    statistics,
    views,
    windows,
)
