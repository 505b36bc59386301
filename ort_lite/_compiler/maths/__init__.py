"""numpy's elementwise functions, on vectors. Importing this package fills ``OVERLOADS``.

Most reduce their argument to a short interval, and there use a polynomial that is derived while compiling. ``exp``
writes ``x`` as ``k * log(2) + r`` with ``|r| <= log(2) / 2``, and gives ``2**k * p(r)``. Such a ``p`` is:

    >>> from ort_lite._compiler.maths.polynomials import fit
    >>> [round(coefficient, 3) for coefficient in fit(lambda r: r.exp(), -0.35, 0.35, 4)]
    [1.0, 1.0, 0.5, 0.168, 0.042]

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
