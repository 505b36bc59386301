"""Building, examining and rewriting models. docs/models.md is the guide.

A function that takes a model takes a path, bytes or an ``onnx.ModelProto``, and leaves it unchanged.
"""

from ort_lite.graphs._building.builder import Graph, one_node_model
from ort_lite.graphs._diagnosing.inspect import Inspection, inspect
from ort_lite.graphs._diagnosing.repair import repair
from ort_lite.graphs._repairing.declaring import declare_types
from ort_lite.graphs._rewriting.lower import lower
from ort_lite.graphs._rewriting.optimize import move_to_domain, optimize
from ort_lite.graphs._rewriting.rewrite import Rewrite

__all__ = [
    "Graph",
    "Inspection",
    "Rewrite",
    "declare_types",
    "inspect",
    "lower",
    "move_to_domain",
    "one_node_model",
    "optimize",
    "repair",
]
