"""One node on the runtime's own kernel, for inputs that its definition rejects.

The runtime accepts more than ONNX does: Concat skips an empty input of any shape, and GatherND shares data whose
batch size is 1. Models rely on that, as a decoder does with its first, empty cache.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from ort_lite.graphs._definitions.table import Tensor
from ort_lite.graphs._model import runtime

_MAY_TRAP = ("Div", "Mod")  # an integer divided by zero ends the process in some runtimes


class RuntimeNode:
    def __init__(self, node: onnx.NodeProto, opsets: Mapping[str, int]) -> None:
        self._node, self._opsets = node, opsets
        self._session: onnxruntime.InferenceSession | None = None

    def results(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """None if the runtime rejects the inputs too."""
        if self._node.op_type in _MAY_TRAP:
            return None
        feeds = {name: np.array(x, order="C") for name, x in zip(self._node.input, inputs, strict=True) if name}
        try:
            self._session = self._session or self._open(feeds)
            results = iter(self._session.run(None, feeds))
        except Exception:
            return None
        return [next(results) if name else None for name in self._node.output]

    def _open(self, feeds: Mapping[str, Tensor]) -> onnxruntime.InferenceSession:
        types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feeds.items()}
        inputs = [helper.make_tensor_value_info(name, code, None) for name, code in types.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in self._node.output if name]
        imports = [helper.make_opsetid(*pair) for pair in self._opsets.items()]
        graph = helper.make_graph([self._node], "node", inputs, outputs)
        return runtime.open_unoptimized(helper.make_model(graph, opset_imports=imports, ir_version=8))
