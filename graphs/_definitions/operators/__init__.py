"""The meanings, one family a module. Importing a module adds its meanings to the table."""

from ort_lite.graphs._definitions.operators import (
    activations,
    arithmetic,
    blocked,
    creation,
    gathers,
    layout,
    normalizations,
    products,
    reductions,
    resizing,
)
from ort_lite.graphs._definitions.table import MEANINGS

__all__ = [
    "MEANINGS",
    "activations",
    "arithmetic",
    "blocked",
    "creation",
    "gathers",
    "layout",
    "normalizations",
    "products",
    "reductions",
    "resizing",
]
