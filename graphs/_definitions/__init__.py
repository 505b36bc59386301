"""What ONNX's operators compute, for fusion, repair and the fallback alike.

A definition is a short numpy function in ``operators``, which ``table`` lists. It knows the newest form of its node,
to which ``upgrades`` brings older ones. ``evaluation`` runs one node so, or on ``onnx.reference`` if it has no
definition. ``regions`` runs a function's nodes in turn, on arrays or under the tracer, which compiles them.
"""

from ort_lite.graphs._definitions.region_nodes import compiles, size_inputs, why_not
from ort_lite.graphs._definitions.regions import nodes_on_data, region_operator

__all__ = ["compiles", "nodes_on_data", "region_operator", "size_inputs", "why_not"]
