"""Which nodes the reference serves. ``test_reference.py`` checks each operator that is listed here."""

from collections.abc import Callable, Mapping, Sequence

import onnx
import onnx_ir as ir

from ort_lite._base.element_types import DType, name_of
from ort_lite.graphs._fallback.node import UNUSED, Node
from ort_lite.graphs._model.runtime import as_in_schemas

Types = Sequence[DType | None]
Objection = Callable[[Node, Types], str | None]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They move or convert elements. The others compute float16 and bfloat16 in float32, and round once.
IN_THEIR_OWN_TYPES = _names("""
    BitCast Cast CastLike CenterCropPad Compress Concat ConstantOfShape DepthToSpace Expand Flatten Gather
    GatherElements GatherND Identity OptionalGetElement OptionalHasElement Pad QuantizeLinear Reshape ReverseSequence
    Shape Size Slice SpaceToDepth Split Squeeze TensorScatter Tile Transpose Trilu Unsqueeze Where
""")
_COMPUTING = _names("""
    Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool BatchNormalization
    Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow CausalConvWithState Ceil Celu Clip
    Col2Im Conv ConvInteger ConvTranspose Cos Cosh CumProd CumSum DFT DeformConv DequantizeLinear DequantizePacked Det
    Div Dropout Einsum Elu Equal Erf Exp Expm1 EyeLike Floor GRU GeGLU Gelu Gemm GlobalAveragePool GlobalLpPool
    GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization GroupedMatMul HammingWindow HannWindow
    HardSigmoid HardSwish Hardmax ImageDecoder InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu
    Less LessOrEqual LinearAttention Log Log1p LogCumSumExp LogSoftmax LpNormalization LpPool MatMul MatMulInteger Max
    MaxPool MaxUnpool Mean MeanVarianceNormalization MelWeightMatrix Min Mish Mod Mul Neg NegativeLogLikelihoodLoss
    NonZero Not OneHot Or PRelu Pack Pow QLinearConv QLinearMatMul RMSNormalization RNN RandomNormal RandomNormalLike
    RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Resize RoiAlign RotaryEmbedding Round STFT
    ScatterElements ScatterND Selu Shrink Sigmoid Sign Sin Sinh Softmax SoftmaxCrossEntropyLoss Softplus Softsign Sqrt
    Sub Sum SwiGLU Swish Tan Tanh ThresholdedRelu TopK Unique Unpack Upsample Xor
""")
CHECKED = {
    "": IN_THEIR_OWN_TYPES | _COMPUTING,
    "ai.onnx.ml": _names("""
        Binarizer Imputer LabelEncoder LinearRegressor OneHotEncoder SVMRegressor TreeEnsembleRegressor
    """),
    "ai.onnx.preview": _names("FlexAttention"),
    "ai.onnx.preview.training": _names("Adagrad Adam Momentum"),
}
# An operator that a later onnx changes is refused at that version, until it has been checked.
NEWEST_CHECKED = {"": 29, "ai.onnx.ml": 4, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
# Earlier versions have other inputs or attributes, and no kernel to compare with.
_OLDEST_CHECKED = {"Cast": 6, "GRU": 3, "LabelEncoder": 2, "Reshape": 5, "Split": 2, "Tile": 6, "Upsample": 7}


def why_not(node: ir.Node, dtypes: Types, opsets: Mapping[str, int]) -> str | None:
    """Why the reference will not serve a node, or None. ``dtypes`` has None for an input that is left out."""
    return objection_to(Node(ir.serde.serialize_node(node), opsets), dtypes)


def objection_to(node: Node, dtypes: Types) -> str | None:
    if node.schema is None:
        return "onnx.reference does not have it either"
    if node.op_type not in CHECKED.get(node.domain, ()):
        return f"the fallback has no checked {node.op_type}"
    if not _OLDEST_CHECKED.get(node.op_type, 1) <= node.version <= NEWEST_CHECKED[node.domain]:
        return f"the fallback has not been checked for version {node.version} of {node.op_type}"
    for objection in (_breaks_its_schema, *_OBJECTIONS.get(node.op_type, ())):
        if what := objection(node, dtypes):
            return f"the fallback does not compute {node.op_type} {what}"
    return None


def _breaks_its_schema(node: Node, dtypes: Types) -> str | None:
    slots, attributes = node.schema.inputs, node.schema.attributes
    if not node.schema.min_input <= len(dtypes) <= node.schema.max_input:
        return f"with {len(dtypes)} inputs"
    for position, dtype in enumerate(dtypes):
        if dtype is not None and as_in_schemas(dtype) not in slots[min(position, len(slots) - 1)].types:
            return f"with {name_of(dtype)} as input {position}, which its version {node.version} does not take"
    for name, given in node.given.items():
        if name not in attributes:
            return f"with the attribute {name}, which its version {node.version} does not have"
        if given.type != attributes[name].type:
            return f"with an attribute {name} that is not of the type {attributes[name].type.name.lower()}"
    missing = [name for name, found in attributes.items() if found.required and name not in (*node.given, *UNUSED)]
    return f"without the attribute {missing[0]}" if missing else None


def _is_float(dtype: DType) -> bool:
    return "float" in dtype.name


def _floats_only(node: Node, dtypes: Types) -> str | None:
    if dtypes[0] is None or _is_float(dtypes[0]):
        return None
    return f"on {name_of(dtypes[0])}, since ONNX does not say how to round the result"


def _not_on(*prefixes: str) -> Objection:
    """The objection to an input whose type has a name that starts so."""

    def objection(node: Node, dtypes: Types) -> str | None:
        names = [name_of(dtype) for dtype in dtypes if dtype is not None]
        return next((f"on {name}" for name in names if name.startswith(prefixes)), None)

    return objection


def _only(name: str, *choices: object) -> Objection:
    """The objection to any other value of this attribute."""
    return lambda node, _: None if node.get(name, choices[0]) in choices else f"with {name}={node[name]!r}"


def _interpolates_no_floats(node: Node, dtypes: Types) -> str | None:
    if node["mode"] == "nearest" or not (what := _floats_only(node, dtypes)):
        return None
    return f"in {node['mode']} mode {what}"


def _scales_integers(node: Node, dtypes: Types) -> str | None:
    if node["alpha"].is_integer() and node["beta"].is_integer():
        return None
    return (what := _floats_only(node, dtypes)) and f"with a fractional alpha or beta {what}"


def _trains_in_an_old_version(node: Node, dtypes: Types) -> str | None:
    has_statistics = node.op_type == "BatchNormalization" and node.version < 14 and node.output_count > 1
    return f"in training mode at version {node.version}" if has_statistics or not node.get("is_test", 1) else None


def _writes_strings(node: Node, dtypes: Types) -> str | None:
    return "to strings, whose form ONNX leaves open" if node["to"] == onnx.TensorProto.STRING else None


def _has_float64_trees(node: Node, dtypes: Types) -> str | None:
    return next((f"with the attribute {name}" for name in node.given if name.endswith("_as_tensor")), None)


def _has_a_subgraph(node: Node, dtypes: Types) -> str | None:
    """onnx.reference would run its nodes with no corrections."""
    return "with a subgraph" if any(found.type == found.GRAPH for found in node.given.values()) else None


_OBJECTIONS: dict[str, tuple[Objection, ...]] = {
    "BatchNormalization": (_trains_in_an_old_version,),
    "Cast": (_not_on("string"), _writes_strings),
    "CastLike": (_not_on("string"),),
    "Col2Im": (_not_on("bool", "string"),),
    "Dropout": (_trains_in_an_old_version,),
    "Erf": (_floats_only,),
    "FlexAttention": (_has_a_subgraph,),
    "Gemm": (_scales_integers,),
    "GridSample": (_interpolates_no_floats,),
    "LayerNormalization": (_only("stash_type", 1),),
    "LinearRegressor": (_only("post_transform", "NONE"),),
    "QLinearMatMul": (_not_on("float8"),),
    "RMSNormalization": (_only("stash_type", 1),),
    "ReduceLogSum": (_floats_only,),
    "ReduceLogSumExp": (_floats_only,),
    "Resize": (_interpolates_no_floats, _not_on("string")),
    "SVMRegressor": (_only("post_transform", "NONE"),),
    "TreeEnsembleRegressor": (_has_float64_trees, _only("post_transform", "NONE")),
    "Upsample": (_interpolates_no_floats,),
}
