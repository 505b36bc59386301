"""The opsets of ONNX's default domain that ort-lite knows, and that domain's two spellings."""

OLDEST_OPSET = 7  # for which the runtime has every kernel
OLDEST_WRITTEN_OPSET = 11  # for which ort-lite makes nodes: built graphs, standard forms and regions
NEWEST_OPSET = 29  # whose changes the definitions, the upgrades and the downgrades account for
FIRST_OPSET_WITH_SLICE_INPUTS = 10
FIRST_IR_WITH_FUNCTIONS = 8


def canonical_domain(spelling: str) -> str:
    return "" if spelling == "ai.onnx" else spelling
