"""The key of a compiled model, with real files and options."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from ort_lite import _bridge, register
from ort_lite._base.source import Source
from ort_lite._custom_ops import registry
from ort_lite._host.options import read_with
from ort_lite._session.cache_key import key_of
from ort_lite._session.option_probes import faulty_model
from ort_lite._session.outline import Outline
from support import DOMAIN, model_of, node_model, normal, python, quiet_options

WEIGHTS = normal(4, 4)
VALUE, OTHER_VALUE = (onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in (WEIGHTS, -WEIGHTS))


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [helper.make_node("Neg", ["w"], ["folded"]), helper.make_node("MatMul", ["x", "folded"], ["y"])]
    made = model_of(nodes, {"x": (np.float32, ["batch", None, 4])}, ["y"], {"w": WEIGHTS})
    made.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_TIME"
    os.mkdir("a")
    onnx.save(made, "a/model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    return made


def key(model="a/model.onnx", given=None, *more, **keywords):
    source = model if isinstance(model, Source) else Source.of(model)
    return key_of(source, Outline(source), given, *more, **keywords)


def key_with(name, *arguments):
    """After a call to a method of the options, or with a value for an attribute."""
    options = quiet_options()
    getattr(options, name)(*arguments) if name.startswith("add_") else setattr(options, name, *arguments)
    return key(given=options)


def test_files_count_by_their_content(model):
    first = key()
    shutil.copytree("a", "b")
    assert first and key("b/model.onnx") == key(Source(model.SerializeToString(), "b")) == first
    np.memmap("b/weights", mode="r+")[5] ^= 1
    assert key("b/model.onnx") == key(Source("a/model.onnx", "b")) != first
    model.graph.node[0].op_type = "Abs"
    assert key(Source(model.SerializeToString(), "a")) not in (first, None)


def test_data_is_found_as_the_runtime_finds_it(model, monkeypatch):
    first = key()
    os.mkdir("a/inner"), os.symlink("a/inner", "link"), Path("weights").write_bytes(bytes(64))
    assert key("link/../model.onnx") == first != key(model)
    monkeypatch.chdir("a")
    assert key(model) == key("model.onnx") == first


@pytest.mark.parametrize("location", ["absent", "../a/weights", os.devnull, "", "a\0b"])
def test_data_that_the_runtime_would_refuse_gives_no_key(model, location):
    model.graph.initializer[0].external_data[0].value = location
    assert key(Source(model.SerializeToString(), "a")) is None


@pytest.mark.parametrize("place", ["branch", "overload", "sparse indices"])
def test_external_data_counts_wherever_it_is(model, place):
    tensor = model.graph.initializer[0]
    constant = helper.make_node("Constant", [], ["y"], value=tensor)
    functions = [helper.make_function("own", "F", [], ["y"], nodes, []) for nodes in ([constant], [])]
    sparse = helper.make_sparse_tensor(onnx.numpy_helper.from_array(WEIGHTS), tensor, [99])
    nodes = {
        "branch": [helper.make_node("If", ["c"], ["y"], then_branch=helper.make_graph([], "g", [], [], [tensor]))],
        "sparse indices": [helper.make_node("Constant", [], ["y"], sparse_value=sparse)],
    }
    made = model_of(nodes.get(place, []), {}, ["y"], functions=functions * (place == "overload"))
    first = key(source := Source(made.SerializeToString(), "a"))
    Path("a/weights").write_bytes(bytes(64))
    assert key(source) != first


def test_each_option_that_matters_gives_another_key():
    settings = [
        ("graph_optimization_level", onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC),
        ("execution_order", onnxruntime.ExecutionOrder.PRIORITY_BASED),
        ("use_deterministic_compute", True),
        *(("add_session_config_entry", name, value) for name in ("session.x", "mlas.y") for value in ("", "0", "1")),
        *(("add_free_dimension_override_by_name", "batch", size) for size in (0, 1, 2)),
        *(("add_free_dimension_override_by_denotation", "data_time", size) for size in (1, 2)),
        *(("add_initializer", name, VALUE) for name in ("w", "folded")),
    ]
    keys = [key_with(*setting) for setting in settings]
    assert len({key(), None, *keys}) == len(settings) + 2
    assert keys[-2] == key_with("add_initializer", "w", OTHER_VALUE)


def test_other_options_give_the_same_key_and_are_left_as_they_were(capfd):
    settings = [
        ("intra_op_num_threads", 3),
        ("log_severity_level", 0),
        ("enable_profiling", True),
        ("optimized_model_filepath", "saved.onnx"),
        ("add_free_dimension_override_by_name", "unused", 3),
        ("add_initializer", "unused", VALUE),
    ]
    assert {key_with(*setting) for setting in settings} == {key()}
    key(given=(options := quiet_options()))
    assert _bridge.config_entries(options) == [(b"session.intra_op.allow_spinning", b"0")]
    assert os.listdir() == ["a"] and not capfd.readouterr().err


def test_what_cannot_be_hashed_gives_no_key():
    assert key_with("add_external_initializers", ["w"], [VALUE]) is None
    assert key_with("add_external_initializers_from_files_in_memory", ["weights"], [WEIGHTS.tobytes()], [64]) is None
    assert key("a/model.onnx", None, object()) is None and key(b"not a model") is None


def test_the_surroundings_count(monkeypatch):
    monkeypatch.delenv("ORT_LITE_CPU", raising=False)
    keys = [key(), key("a/model.onnx", None, {"batch": 3})]
    for name, value in (("ORT_LITE_CPU", "baseline"), ("ORT_LOAD_CONFIG_FROM_MODEL", "0")):
        monkeypatch.setenv(name, value)
        keys.append(key())
    monkeypatch.setattr(onnxruntime, "__version__", "9.0")
    assert len({*keys, key()}) == 5


def test_a_library_counts_if_the_model_uses_an_operator_of_it(monkeypatch):
    # With another test's operator in the default domain, register would turn an optimizer off.
    built_in = [operator for operator in registry.operators() if operator.schema.domain == DOMAIN]
    monkeypatch.setattr(registry, "operators", lambda: built_in)
    custom, _ = node_model(f"{DOMAIN}::LogSoftmax", [WEIGHTS])
    register(options := quiet_options())
    assert key(given=options) == key() and key(custom, options) is None
    assert key(custom, options, registered={(DOMAIN, "LogSoftmax")}) == key(custom)


def test_looking_for_the_options_libraries_is_safe_with_every_operator():
    for schema in onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema():
        with pytest.raises(Exception, match="ONNXRuntimeError") as raised:
            read_with(quiet_options(), faulty_model(schema.domain, schema.name, {schema.domain: schema.since_version}))
        assert schema.name in str(raised.value) or "opset" in str(raised.value).lower()


def test_it_imports_no_onnx_and_is_the_same_in_another_process():
    script = """
        import sys, onnxruntime
        from ort_lite._session.cache_key import Outline, Source, key_of
        source, options = Source.of("a/model.onnx"), onnxruntime.SessionOptions()
        options.add_free_dimension_override_by_name("batch", 2)
        print(key_of(source, Outline(source), options), "onnx" in sys.modules)
    """
    assert python(script).stdout.split() == [key_with("add_free_dimension_override_by_name", "batch", 2), "False"]
