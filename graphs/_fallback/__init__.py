"""The last resort for a standard node: ``onnx.reference``, where it has been checked against the runtime.

``coverage`` says which nodes it serves, ``corrections`` computes those that it gets wrong, ``evaluation`` runs a
node, and ``stand_ins`` makes that an operator which a session can load.
"""

from ort_lite.graphs._fallback.coverage import why_not
from ort_lite.graphs._fallback.stand_ins import DOMAIN, Reference, named_in, stand_in_for

__all__ = ["DOMAIN", "Reference", "named_in", "stand_in_for", "why_not"]
