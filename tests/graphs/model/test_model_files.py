"""The forms in which the graph tools read and write a model, and its external data."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node as node

from ort_lite import InferenceSession, LoadError, graphs
from ort_lite.export import export_library
from support import declared, f32, model_of, stock

MODEL = model_of(
    [node("Add", ["x", "w"], ["y"])], {"x": f32([1, 2])}, [declared("y", np.float32, [2])], {"w": f32([10, 20])}
)
POINTER = b"version https://git-lfs.github.com/spec/v1\n"


def result_of(model):
    return stock(model).run(None, {"x": f32([1, 2])})[0].tolist()


@pytest.mark.parametrize("form", ["json", "textproto", "onnxtxt", "protobuf"])
def test_each_of_onnxs_forms_is_read_whatever_the_suffix(tmp_path, form):
    for path in (tmp_path / "model.onnx", tmp_path / "model.json"):
        onnx.save(MODEL, path, form)
        assert result_of(graphs.optimize(path).model) == result_of(graphs.lower(path.read_bytes()).model) == [11, 22]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("form", ["json", "textproto", "onnxtxt"])
def test_a_text_form_may_have_a_byte_order_mark_and_windows_line_ends(tmp_path, form, encoding):
    onnx.save(MODEL, path := tmp_path / "model.txt", form)
    path.write_text("\ufeff" + path.read_text(), encoding, newline="\r\n")
    assert result_of(graphs.optimize(path).model) == [11, 22]
    assert InferenceSession(path).run(None, {"x": f32([1, 2])})[0].tolist() == [11, 22]


@pytest.mark.parametrize("form", ["json", "textproto", "onnxtxt"])
def test_a_mistake_in_a_text_form_is_the_parsers_to_tell(tmp_path, form):
    onnx.save(MODEL, path := tmp_path / "model.txt", form)
    path.write_bytes(path.read_bytes().replace(b"ir_version", b"ir_version ? "))
    with pytest.raises(LoadError, match=r"model.txt is in onnx's .* form, but does not parse: \S"):
        graphs.inspect(path)


@pytest.mark.parametrize("name", ["out.json", "out.txtpb", "out.pb", "out"])
def test_a_model_is_saved_in_the_form_that_its_suffix_names(tmp_path, name):
    graphs.optimize(MODEL).save(tmp_path / name)
    assert result_of(onnx.load(tmp_path / name)) == [11, 22]


@pytest.mark.parametrize(("name", "message"), [("a.ort", "own format"), ("a.ORT", "own format"), ("a.onnxtxt", "text")])
def test_a_suffix_that_cannot_be_honoured_is_refused(tmp_path, name, message):
    with pytest.raises(ValueError, match=message):
        graphs.optimize(MODEL).save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def with_external_weight(folder, content, data_type, size, **place):
    (folder / "weights").write_bytes(content)
    nodes = [node("DequantizeLinear", ["w", "one"], ["y"]) if data_type == TensorProto.INT4 else node("Abs", "w", "y")]
    model = model_of(nodes, {}, ["y"], {"one": f32(1)})
    weight = model.graph.initializer.add(name="w", data_type=data_type, dims=[size], data_location=TensorProto.EXTERNAL)
    for key, value in {"location": "weights", **place}.items():
        weight.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("size", [100, 5000])
@pytest.mark.parametrize(
    ("place", "message"),
    [({}, "truncated, or is a Git LFS pointer"), ({"length": 40}, "has 40 bytes"), ({"offset": "far"}, "not valid")],
)
def test_external_data_must_have_the_size_of_its_tensor(tmp_path, size, place, message):
    with pytest.raises(LoadError, match=message):
        graphs.optimize(with_external_weight(tmp_path, POINTER, TensorProto.FLOAT, size, **place))


@pytest.mark.parametrize("size", [5, 5001])
def test_packed_external_data_with_no_length_ends_where_its_tensor_does(tmp_path, size):
    content = b"\x77" + b"\xf1" * (size // 2) + b"\x01" + b"\x77" * size
    result = graphs.optimize(with_external_weight(tmp_path, content, TensorProto.INT4, size, offset=1))
    result.save(tmp_path / "out.onnx")
    for model in (result.model, tmp_path / "out.onnx"):
        np.testing.assert_array_equal(stock(model).run(None, {})[0], np.resize([1, -1], size))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_the_external_data_of_a_model_with_a_byte_order_mark_is_protected(tmp_path, encoding):
    model = onnx.load(with_external_weight(tmp_path, bytes(8), TensorProto.FLOAT, 2), load_external_data=False)
    onnx.save(model, path := tmp_path / "model.json")
    path.write_text("\ufeff" + path.read_text(), encoding)
    with pytest.raises(ValueError, match="would overwrite the model's external data"):
        export_library(path, tmp_path / "weights")


def test_a_model_saved_over_itself_leaves_the_weights_that_a_copy_of_it_reads(tmp_path):
    weights = {"small": f32([100]), "first": np.full(5000, 1, np.float32), "second": np.full(5000, 20, np.float32)}
    model = model_of([node("Sum", list(weights), ["y"])], {}, ["y"], weights)
    path, backup, data = (tmp_path / name for name in ("model.onnx", "backup.onnx", "model.onnx.data"))
    onnx.save(model, path, save_as_external_data=True, location=data.name, size_threshold=0)
    backup.write_bytes(path.read_bytes())
    before = data.read_bytes()
    graphs.optimize(path).save(path)
    assert data.read_bytes() == before
    for found in (path, backup):
        np.testing.assert_array_equal(stock(found).run(None, {})[0], np.full(5000, 121))


def test_a_model_saved_over_itself_keeps_its_weights_although_their_file_was_replaced(tmp_path):
    path, data = tmp_path / "model.onnx", tmp_path / "model.onnx.data"
    model = model_of([node("Neg", ["w"], ["y"])], {}, ["y"], {"w": np.ones(5000, np.float32)})
    onnx.save(model, path, save_as_external_data=True, location=data.name)
    result = graphs.optimize(path)
    data.unlink()
    data.write_bytes(bytes(20000))
    result.save(path)
    np.testing.assert_array_equal(stock(path).run(None, {})[0], np.full(5000, -1))
