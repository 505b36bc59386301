"""What a process imports to open a model whose kernels are in the cache, and that those are never stale."""

import onnx
import pytest

from support import python

pytestmark = pytest.mark.slow
HEAVY = (
    *("onnx", "onnx_ir", "ort_lite._compiler.language", "llvmlite.binding", "rich", "ml_dtypes", "ort_lite.graphs"),
    *(f"ort_lite._compiler.{stage}" for stage in ("tracing", "program", "scheduling", "codegen", "standard_form")),
)
MAIN = f"""
import os, sys, numpy as np, ort_lite
from numpy.typing import NDArray

F32 = NDArray[np.float32]
GAIN = {{"all": float(os.environ.get("GAIN", 2))}}

@ort_lite.onnx_op("test::Scale", compiled=True)
def scale(x: F32, bias: F32) -> F32:
    ort_lite.require(x.ndim == 2, "x must be a matrix")
    return x * GAIN["all"] + bias

@ort_lite.onnx_op("test::Negate", elementwise=True)
def negate(x: F32) -> F32:
    return -x

session = ort_lite.InferenceSession("model.onnx", kernels="compiled")
feeds = {{"x": np.ones((1, 2), "f"), "bias": np.ones(1, "f")}}
GAIN["all"] = 100.0
session.set_providers(["CPUExecutionProvider"])  # which loads the model again
print(session.run(None, feeds)[0].tolist(), session.get_outputs()[0].shape[0])
print(*(name for name in {HEAVY!r} if name in sys.modules))
"""
MODEL = """
<ir_version: 10, opset_import: ["" : 21, "test" : 1]>
model (float[n, m] x, float[k] bias) => (float[?, ?] y) {
    scaled = test.Scale(x, bias)
    y = test.Negate(scaled)
}
"""


def test_a_warm_start_imports_no_compiler_and_sees_changed_globals(tmp_path):

    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")

    def launch(**environment):
        return python(MAIN, cwd=tmp_path, ORT_LITE_CACHE=tmp_path / "cache", **environment).stdout.splitlines()

    (cold, imported), warm = launch(), launch()
    assert cold == "[[-3.0, -3.0]] n" and "tracing" in imported
    assert warm == [cold, ""]
    assert launch(GAIN=3)[0] == "[[-4.0, -4.0]] n"
