"""Which nodes the fallback serves. ``test_reference.py`` checks each of their operators."""

import onnx

from ort_lite._base.opsets import NEWEST_OPSET
from ort_lite.graphs._definitions.calls import DTypes, misfit
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.operators import DEFINITIONS
from ort_lite.graphs._definitions.table import CLASSICAL, Objection, not_on

# The operators that need no definition, because ``onnx.reference`` computes them rightly.
_ON_REFERENCE = {
    "": """
        BitCast BlackmanWindow CausalConvWithState CenterCropPad Col2Im Compress DequantizePacked Det EyeLike GeGLU
        GroupedMatMul HammingWindow HannWindow Hardmax ImageDecoder LRN LinearAttention LogCumSumExp MaxUnpool
        MelWeightMatrix NegativeLogLikelihoodLoss NonZero OptionalGetElement OptionalHasElement Pack ReverseSequence
        RoiAlign RotaryEmbedding SoftmaxCrossEntropyLoss SwiGLU TensorScatter Unpack
    """,
    CLASSICAL: "Binarizer Imputer OneHotEncoder",
    "ai.onnx.preview": "FlexAttention",
    "ai.onnx.preview.training": "Adagrad Adam Momentum",
}
CHECKED = frozenset(
    {(domain, op_type) for domain, names in _ON_REFERENCE.items() for op_type in names.split()}
    | {(domain, op_type) for domain, op_type in DEFINITIONS if onnx.defs.has(op_type, domain)}
)
# An operator that a later onnx changes is refused at that version, until it has been checked.
NEWEST_CHECKED = {"": NEWEST_OPSET, CLASSICAL: 4, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
# Earlier versions have other inputs or attributes, and no kernel to compare with.
_OLDEST_CHECKED = {"Cast": 6, "GRU": 3, "LabelEncoder": 2, "Reshape": 5, "Split": 2, "Tile": 6, "Upsample": 7}


def objection_to(node: Node, dtypes: DTypes) -> str | None:
    """Why the fallback will not serve a node, or None."""
    key = node.domain, node.op_type
    if node.schema is None:
        return "onnx.reference does not have it either"
    if key not in CHECKED:
        return f"the fallback has no checked {node.op_type}"
    if not _OLDEST_CHECKED.get(node.op_type, 1) <= node.version <= NEWEST_CHECKED[node.domain]:
        return f"the fallback has not been checked for version {node.version} of {node.op_type}"
    objection = DEFINITIONS[key].unless if key in DEFINITIONS else _OBJECTIONS.get(node.op_type)
    reason = misfit(node.call, dtypes) or (objection and objection(node, dtypes))
    return f"the fallback does not compute this {node.op_type}: {reason}" if reason else None


def _has_a_subgraph(node: Node, dtypes: DTypes) -> str | None:
    """onnx.reference would run its nodes without their definitions."""
    return "it has a subgraph" if any(found.type == found.GRAPH for found in node.given.values()) else None


_OBJECTIONS: dict[str, Objection] = {"Col2Im": not_on("bool", "string"), "FlexAttention": _has_a_subgraph}
