"""Wrote private_domains/, with the release installed, on ONNX Runtime 1.24. Never run it on later code.

Each model holds one kind of the domains that a session makes up. models/*/contrib-saved.* hold the ``moved`` kind.
"""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from cases import define_operators
from numpy.typing import NDArray

import ort_lite
from ort_lite import graphs

FOLDER = Path(__file__).parent / "private_domains"
BODIES = {
    "typed": "y = release.Halve(x)",
    "reference": "wide = Cast<to=11>(x) z = Hardmax(wide) y = Cast<to=1>(z)",
    "foreign": "at = Constant<value = int64[3, 1] {7, 0, 1999}>() y = mmdeploy.GatherTopk(x, at)",
    "fused": "a = Mul(x, x) b = Add(a, x) c = Sqrt(b) d = Mul(c, x) y = Add(d, b)",
}


def model_of(kind):
    imports = '<ir_version: 9, opset_import: ["": 20, "release": 1, "mmdeploy": 1]>'
    return onnx.parser.parse_model(f"{imports} g (float[rows, 2000] x) => (float[rows, ?] y) {{ {BODIES[kind]} }}")


@ort_lite.onnx_op("mmdeploy::Unused")  # once options have this domain, its other operators need an alias
def unused(x: NDArray[np.float32]) -> NDArray[np.float32]:
    return x


define_operators()
FOLDER.mkdir(exist_ok=True)
for kind in BODIES:
    for suffix in ("onnx", "ort"):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED  # for any processor
        options.optimized_model_filepath = str(FOLDER / f"{kind}-saved.{suffix}")
        ort_lite.InferenceSession(model_of(kind), options, fuse=kind == "fused")
graphs.optimize(model_of("fused"), fuse=True).save(FOLDER / "fused-optimized.onnx")
