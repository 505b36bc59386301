"""numpy's elementwise functions, on vectors. Importing this package fills ``OVERLOADS``."""

from ort_lite._compiler.maths import arithmetic, functions, operators, power

__all__ = ["arithmetic", "functions", "operators", "power"]
