"""The front end for numpy bodies: it calls one on stand-ins for arrays, which record a program."""

from ort_lite._compiler.tracing import creation, elementwise, indexing, joining, products, reductions, views

__all__ = ["creation", "elementwise", "indexing", "joining", "products", "reductions", "views"]  # each adds functions
