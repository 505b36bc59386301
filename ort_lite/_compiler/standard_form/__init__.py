"""From a program to standard ONNX nodes that give numpy's results on a stock runtime.

    >>> import numpy as np
    >>> from ort_lite._compiler.standard_form.values import Nodes
    >>> class Printer:
    ...     opset = 18
    ...     def call(self, operator, *inputs, **attributes): return f"{operator}({', '.join(inputs)})"
    ...     def constant(self, value, dtype=None): return str(value)
    >>> nodes = Nodes(Printer())
    >>> x = nodes.input("x", np.dtype(np.float32))
    >>> nodes.written(1 / (1 + np.exp(-x)))
    'Div(1.0, Add(1.0, Exp(Neg(x))))'

``values`` is that array, whose numpy functions make nodes. ``arithmetic``, ``integers`` and ``floats`` say which
nodes, and importing this package fills their table. ``translation`` goes through a program's steps, with
``layout``, ``reductions``, ``updates``, ``sorting``, ``fourier`` and ``sizes``. Whatever cannot be right
raises NotImplementedError.
"""

from ort_lite._compiler.standard_form import arithmetic, floats, fourier, integers, sorting

__all__ = ["arithmetic", "floats", "fourier", "integers", "sorting"]
