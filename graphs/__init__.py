"""Building, examining and rewriting models. docs/models.md is the guide.

A function that takes a model takes a path, bytes or an ``onnx.ModelProto``, and leaves it unchanged.
"""

from ort_lite._model_tools.inspect import Inspection, inspect
from ort_lite._model_tools.optimize import move_to_domain, optimize
from ort_lite.graphs._builder.graph import Graph, one_node_model
from ort_lite.graphs._repair.declarations import declare_types
from ort_lite.graphs._repair.repair import repair
from ort_lite.graphs._rewrites.lower import lower
from ort_lite.graphs._rewrites.rewrite import Rewrite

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
