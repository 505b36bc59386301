"""The array program: an immutable graph of a few kinds of step, whose sizes may stay open.

    >>> import numpy as np
    >>> from ort_lite._compiler.program import steps
    >>> from ort_lite._compiler.program.expressions import Symbol
    >>> from ort_lite._compiler.program.program import Program
    >>> n = Symbol("n")
    >>> x = steps.Input((), np.dtype(np.float32), (2 * n.size,), 0)
    >>> pairs = steps.reduce(np.add, steps.reshape(x, (n.size, 2)), [1])
    >>> print(Program((), (), (), (), (pairs,)).text)
    %0: float32[2 * n] = input(position=0)
    %1: float32[n, 2] = reshape(%0)
    %2: float32[n, 1] = add.reduce(%1, axes=(1,))
    return %2

Equal steps are one object, and steps simplify as they are made. So there is no pass for either:

    >>> steps.reshape(steps.reshape(x, (n.size, 2)), x.shape) is x
    True

A size is a polynomial (``expressions``). ``sizes`` divides them and proves their signs, and ``magnitudes`` bounds them.
``blocks`` has loops, branches and all else that runs in order.
"""
