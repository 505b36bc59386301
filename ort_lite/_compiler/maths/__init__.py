"""numpy's elementwise functions, on vectors. Importing this package fills ``OVERLOADS``.

Each function serves its whole range, with numpy's NaN, infinities and signed zeros. docs/performance.md gives each
one's worst error.
"""

from ort_lite._compiler.maths import arithmetic, division, exponentials, logarithms, operators, power, trigonometry
from ort_lite._compiler.maths.functions import erf, erfc, expit

__all__ = [
    "arithmetic",
    "division",
    "erf",
    "erfc",
    "expit",
    "exponentials",
    "logarithms",
    "operators",
    "power",
    "trigonometry",
]
