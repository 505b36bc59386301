"""A session reads its model's outline without onnx, and leaves alone a model that has no fault."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from ort_lite import _bridge
from ort_lite._base.source import Source
from ort_lite._session.fault_screen import risks_in
from ort_lite._session.outline import Outline

ORDINARY = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 20]>
    g (float[n, 1, 8, 8] x, int64[n] ids, string[n] names, double[1] clock, bool c) => (float[] y, string[] name)
    <float[1, 1, 3, 3] w = {1, 2, 3, 4, 5, 6, 7, 8, 9}, float[4] scales = {1, 1, 2, 2}, float[2, 1] table = {1, 2},
     int64[3] rows = {0, -1, 1}, float[1, 4, 1] gates = {1, 2, 3, 4}, int64[3] wider = {1, 1, 2}, int64 zero = {0}> {
        a = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(x, w)
        b = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[2, 2], strides=[2, 2]>(a)
        d = Resize<mode="linear">(b, , scales)
        e = Reshape(d, rows)
        f = LSTM<hidden_size=1>(e, gates, gates)
        shape = Shape(f)
        length = Gather(shape, zero)
        first = Gather(f, zero)
        looked_up = Gather(table, ids)
        name = Gather(names, zero)
        wide = Expand(first, wider)
        y = If(c) <then_branch = t () => (float[] h) { h = ReduceMax(wide) },
                   else_branch = u () => (float[] i) { i = Gather(wide, zero) }>
    }""")


def test_an_ordinary_model_imports_no_onnx(tmp_path):
    onnx.save(ORDINARY, tmp_path / "m.onnx")
    program = "import sys, ort_lite; assert not ort_lite.InferenceSession('m.onnx').custom_nodes(); "
    subprocess.run([sys.executable, "-c", program + "assert 'onnx' not in sys.modules"], cwd=tmp_path, check=True)


def test_an_ordinary_model_keeps_every_optimizer():
    assert not risks_in(Outline(Source.of(ORDINARY), set()), []).harmful_optimizers


@pytest.mark.bridge
def test_fields_are_read_as_protobuf_reads_them():
    layout = {1: ("dims", int, True), 7: ("int64_data", int, True), 8: ("name", str, False), 9: ("raw", bytes, False)}
    tensor = onnx.TensorProto(dims=[2, 300], int64_data=[-1, 2**62], name="é", raw_data=b"\0a", doc_string="skipped")
    expected = {"dims": [2, 300], "int64_data": [-1, 2**62], "name": "é", "raw": b"\0a"}
    assert _bridge.read_message(tensor.SerializeToString(), layout) == expected
    weights = onnx.TensorProto(int64_data=range(1000), raw_data=bytes(1000))
    assert _bridge.read_message(weights.SerializeToString(), layout) == {}


@pytest.mark.bridge
def test_a_damaged_model_is_screened_without_an_error():
    """The runtime then says what is wrong with it."""
    rng, whole, readable = np.random.default_rng(0), ORDINARY.SerializeToString(), 0
    for _ in range(1000):
        damaged = bytearray(whole)
        for position in rng.integers(len(whole), size=rng.integers(1, 4)):
            damaged[position] = rng.integers(256)
        length = len(whole) if rng.random() < 0.9 else rng.integers(len(whole))
        readable += bool(risks_in(Outline(Source(bytes(damaged[:length])), set()), []).op_types)
    assert 100 < readable < 1000
