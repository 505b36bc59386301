"""The last resort for a standard node: its definition in numpy, or ``onnx.reference`` where that has been checked.

``coverage`` says which nodes it serves, ``stand_ins`` makes operators of them which a session can load, and
``substitution`` puts those in a model.
"""

from ort_lite.graphs._fallback.stand_ins import Reference, named_in, stand_in_for

__all__ = ["Reference", "named_in", "stand_in_for"]
