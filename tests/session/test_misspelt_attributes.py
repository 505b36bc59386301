"""A near miss of an attribute that the node leaves unset would silently give the default."""

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.typing import NDArray

from ort_lite import InferenceSession, LoadError, onnx_op, register
from ort_lite.export import export_library
from support import f32, stock

LIKELY = ["scal", "sacle", "scalle", "scales", "Scale", "zeroPoint", "zeropoint"]
UNLIKELY = ["scsle", "SCALE", "sca", "zerro_pont"]


@pytest.fixture(autouse=True)
def affine():
    @onnx_op("spelling::Affine", compiled=True)
    def affine(x: NDArray[np.float32], *, scale: float = 1.0, zero_point: float = 0.0) -> NDArray[np.float32]:
        return x * scale + zero_point


def model_with(attributes, is_in_a_function=False):
    imports, node = '"": 18, "spelling": 1, "local": 1', f"y = spelling.Affine<{attributes}>(x)"
    function = f'{{ y = local.F(x) }} <domain: "local", opset_import: [{imports}]> F (x) => (y)' * is_in_a_function
    graph = f"g (float[1] x) => (float[1] y) {function} {{ {node} }}"
    return onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]> {graph}")


@pytest.mark.parametrize("name", LIKELY + UNLIKELY)
def test_a_session_refuses_it(name):
    meant = "zero_point" if name[0] == "z" else "scale"
    for model in (model_with(f"{name}=5.0"), model_with(f"{name}=5.0", is_in_a_function=True)):
        with pytest.raises(LoadError, match=f"there is no attribute '{name}'; did you mean '{meant}'"):
            InferenceSession(model, fallback=False)


@pytest.mark.bridge
@pytest.mark.parametrize("name", LIKELY)
def test_registered_options_refuse_it(name):
    options = register(onnxruntime.SessionOptions(), kernels="numpy")
    with pytest.raises(Exception, match=f"there is no attribute '{name}'; did you mean"):
        onnxruntime.InferenceSession(model_with(f"{name}=5.0").SerializeToString(), options)


def test_register_refuses_any_in_a_model_that_it_is_given():
    with pytest.raises(LoadError, match="there is no attribute 'scsle'"):
        register(onnxruntime.SessionOptions(), model=model_with("scsle=5.0"))


def test_export_refuses_it(tmp_path):
    with pytest.raises(ValueError, match="there is no attribute 'scal'"):
        export_library(model_with("scal=5.0"), tmp_path / "ops.so")


@pytest.mark.slow
def test_an_exported_library_refuses_it(tmp_path):
    export_library(model_with("scale=5.0"), library := tmp_path / "ops.so", cpu="native")
    for name in LIKELY:
        with pytest.raises(Exception, match=f"there is no attribute '{name}'; did you mean"):
            stock(model_with(f"{name}=5.0"), library)
    assert stock(model_with("scale=5.0, scal=7.0, z=1"), library).run(None, {"x": f32([2])})[0].tolist() == [10]


@pytest.mark.parametrize("attributes", ["scale=5.0, scal=7.0", 'scale=5.0, plugin_version="1", z=1'])
def test_other_unknown_attributes_are_ignored(attributes):
    assert InferenceSession(model_with(attributes), kernels="numpy").run(None, {"x": f32([2])})[0].tolist() == [10]
