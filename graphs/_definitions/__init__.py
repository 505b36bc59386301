"""The compiler's front end for ONNX nodes. A node's meaning is a short numpy function, which the tracer reads.

``table`` lists the meanings, ``nodes`` finds the one for a node, and ``regions`` runs a function's nodes in turn.
"""

from ort_lite.graphs._definitions.limits import MOST_CONSTANT_BYTES, MOST_NODES
from ort_lite.graphs._definitions.nodes import size_inputs, why_not
from ort_lite.graphs._definitions.regions import region_operator

__all__ = ["MOST_CONSTANT_BYTES", "MOST_NODES", "region_operator", "size_inputs", "why_not"]
