"""From a program to standard ONNX nodes that give numpy's results on a stock runtime.

``values`` is an array whose numpy functions make nodes. ``arithmetic``, ``integers`` and ``floats`` say which
nodes, and importing this package fills their table. ``translation`` goes through a program's steps, with
``layout``, ``totals`` and ``sizes``. Whatever cannot be right raises NotImplementedError.
"""

from ort_lite._compiler.standard_form import arithmetic, floats, integers

__all__ = ["arithmetic", "floats", "integers"]
