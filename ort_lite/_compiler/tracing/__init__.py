"""The front end for numpy bodies: it calls one on stand-ins for arrays, which record a program.

    >>> import numpy as np
    >>> from ort_lite._compiler.tracing.bodies import Body, Operand, programs
    >>> def run(arrays):
    ...     (x,) = arrays
    ...     return [(x - x.max()).step if x.shape[0] > 1 else x.step]
    >>> first, second = programs(Body(run, (Operand("x", np.dtype(np.float32), (None,)),)), "general")
    >>> print(first.text)
    input 0: float32[x.shape[0]]
    unless x.shape[0] >= 2: decline
    %0: float32[x.shape[0]] = input(position=0)
    %1: float32[1] = maximum.reduce(%0, axes=(0,))
    %2: float32[] = reshape(%1)
    %3: float32[x.shape[0]] = subtract(%0, %2)
    return %3

The ``if`` on an open size became a guard, and ``second`` is the program for its other side.

``array`` and ``numbers`` are the stand-ins, ``assumptions`` has the guards, and ``bodies`` runs the passes. A user's
function is first copied with all that it reaches (``_compiler/snapshot.py``), and gets stand-ins for its globals
(``rebinding``). Its loops and branches call ``control_flow``.
"""

# Each adds its functions to the table.
from ort_lite._compiler.tracing import (  # noqa: F401
    bits,
    complex_functions,
    complex_ufuncs,
    concatenation,
    creation,
    elementwise,
    formulas,
    fourier,
    histograms,
    indexing,
    linear_algebra,
    products,
    quantiles,
    reductions,
    scatters,
    searches,
    selection,
    sets,
    sorting,
    statistics,
    views,
    windows,
)
