"""The front end for numpy bodies: it calls one on stand-ins for arrays, which record a program."""

from ort_lite._compiler.tracing import creation, elementwise, formulas, indexing, joining, products, reductions, views

# Each adds its functions to the table.
__all__ = ["creation", "elementwise", "formulas", "indexing", "joining", "products", "reductions", "views"]
