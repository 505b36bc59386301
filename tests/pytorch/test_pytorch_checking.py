"""How ``pytorch.export`` finds a wrong model, spares a right one, and explains what it cannot capture."""

import numpy as np
import pytest
from numpy.typing import NDArray
from torching import MARKS, assert_matches, module_of, pytorch, torch  # noqa: F401

from ort_lite import InferenceSession, onnx_op

# ruff: noqa: F811
pytestmark = [*MARKS, pytest.mark.filterwarnings("ignore::FutureWarning", "error:output .* differs")]


@onnx_op("test.torch::Jitter")
def jitter(x: NDArray[np.float32]) -> NDArray[np.float32]:
    return x + np.random.default_rng().random(x.shape, np.float32)


def test_a_translation_that_is_wrong_for_other_signs_goes_to_torch(torch, pytorch, tmp_path):
    def function(x):
        return torch.ops.aten.elu(x, 1.0, 1.0, 2.0).cumsum(0)  # onnxscript scales the positive values too

    report = pytorch.export(module_of(function), -torch.rand(9), tmp_path / "model.onnx")
    assert [use.operator for use in report.wrapped] == ["aten::elu"]
    assert_matches(InferenceSession(tmp_path / "model.onnx"), function, torch.randn(9))


def test_a_replacement_that_is_wrong_for_repeated_indices_is_named(torch, pytorch, tmp_path):
    module = module_of(lambda x, group: x.scatter_add(0, group, x))
    replace = {torch.scatter_add: lambda graph, x, dim, group, rest: graph.call("Add", x, rest)}
    with pytest.warns(match=r"differs from the module's .* in place of aten.scatter_add"):
        pytorch.export(module, (torch.rand(4), torch.arange(4)), tmp_path / "model.onnx", replace=replace)


def test_another_path_at_another_size_is_refused_unless_the_axis_is_bounded(torch, pytorch, tmp_path):
    module, path = module_of(lambda x: x * 2 if x.shape[0] > 4 else -x), tmp_path / "model.onnx"
    with pytest.raises(ValueError, match=r"wrong on inputs of the shapes \[4\].*bound the axis"):
        pytorch.export(module, torch.rand(6), path, dynamic_shapes=[({0: torch.export.Dim.DYNAMIC},)])
    assert not pytorch.export(
        module, torch.rand(6), path, dynamic_shapes=[({0: torch.export.Dim("n", min=5)},)]
    ).wrapped


def test_ill_conditioned_and_partial_functions_are_spared(torch, pytorch, tmp_path):
    table = torch.randn(3, 2)

    def function(x, row):
        chaos = (x.exp().log() * 1e6).sin()
        return chaos, (x.sigmoid() * 1e6).floor().long(), x.log().max(), torch.nn.functional.embedding(row, table)

    report = pytorch.export(module_of(function), (torch.rand(500), torch.arange(3)), tmp_path / "model.onnx")
    assert not report.wrapped and report.largest_difference > 0.01


def test_keywords_that_dynamic_axes_reorders_and_attributes_that_a_run_sets(torch, pytorch, tmp_path):
    class Masked(torch.nn.Module):
        def forward(self, ids, mask):
            self.last_length = len(ids) if not torch.compiler.is_exporting() else None
            return ids - mask, mask

    module, given = Masked().eval(), {"mask": torch.rand(3, 4), "ids": torch.ones(3, 4, dtype=torch.int64)}
    axes = {"input_names": ["ids", "mask"], "output_names": ["rest", "same"], "dynamic_axes": {"ids": [0], "mask": [0]}}
    with pytest.warns(match="dynamic_axes"):
        assert pytorch.export(module, (), tmp_path / "model.onnx", kwargs=given, **axes).largest_difference == 0
    assert getattr(module, "last_length", None) is None
    session = InferenceSession(tmp_path / "model.onnx")
    assert [found.name for found in (*session.get_inputs(), *session.get_outputs())] == ["ids", "mask", "rest", "same"]


def test_equal_calls_of_a_random_operator_stay_apart(torch, pytorch, tmp_path):
    module, x = module_of(lambda x: pytorch.call(jitter, x) - pytorch.call(jitter, x)), torch.zeros(20)
    with pytest.warns(match="the module is random"):
        pytorch.export(module, x, tmp_path / "ours.onnx")
    torch.onnx.export(module, (x,), tmp_path / "torchs.onnx", verbose=False)
    for name in ("ours.onnx", "torchs.onnx"):
        assert InferenceSession(tmp_path / name).run(None, {"inputs_0": x.numpy()})[0].any()


def test_what_torch_cannot_capture_and_the_ways_out(torch, pytorch, tmp_path):
    rnn, layer = torch.nn.utils.rnn, torch.nn.GRU(2, 2, batch_first=True).requires_grad_(False)
    edges, weights = torch.tensor([[0, 1, 1], [1, 0, 1]]), torch.randn(3)

    def branch(x, lengths):
        return x + 1 if x.sum() > 0 else x - 1

    def packed(x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        sequence = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(layer(sequence)[0], batch_first=True, total_length=3)[0].contiguous()

    def sparse(x, lengths):
        return torch.sparse.mm(torch.sparse_coo_tensor(edges, weights, (2, 2), check_invariants=True), x[:, 0])

    path, example = tmp_path / "model.onnx", (torch.rand(2, 3, 2), torch.tensor([3, 2]))
    for function, advice in [(branch, "torch.cond"), (packed, "mask its output"), (sparse, "index_add")]:
        line = function.__code__.co_firstlineno + 1
        with pytest.raises(ValueError, match=rf"^{__file__}:{line} in {function.__name__}: .*{advice}") as raised:
            pytorch.export(module_of(function), example, path)
        assert len(str(raised.value)) < len(__file__) + 250

    as_one = torch.library.custom_op("test::packed", packed, mutates_args=())
    as_one.register_fake(lambda x, lengths: torch.empty_like(x))

    def mended(x, lengths):
        return (
            torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,)),
            layer(x)[0] * (torch.arange(3) < lengths[:, None])[..., None],
            as_one(x, lengths),
            torch.zeros(2, 2).index_add(0, edges[0], weights[:, None] * x[:, 0][edges[1]]),
        )

    module = module_of(mended)
    module.layer = layer
    assert [use.operator for use in pytorch.export(module, example, path).wrapped] == ["test::packed"]
    originals = (branch, packed, packed, sparse)
    others = -torch.rand(2, 3, 2), torch.tensor([1, 2])
    assert_matches(InferenceSession(path), lambda *x: [function(*x) for function in originals], *others)


@pytest.mark.parametrize("replacement", [None, lambda graph, fx_node: None])
def test_a_moved_private_function_of_torch_is_named(torch, pytorch, tmp_path, monkeypatch, replacement):
    name = "torch.onnx._internal.exporter._core._handle_call_function_node_with_lowering"
    if replacement:
        monkeypatch.setattr(name, replacement)
    else:
        monkeypatch.delattr(name)
    with pytest.raises(ImportError, match=f"needs {name}, which torch .* has moved or changed"):
        pytorch.export(module_of(torch.neg), torch.ones(2), tmp_path / "model.onnx")
