"""``pytorch.export`` and ``pytorch.call``. An export takes a second or two, so each one serves many checks."""

import re
import runpy
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.typing import NDArray
from torching import MARKS, assert_matches, module_of, pytorch, torch  # noqa: F401

from ort_lite import InferenceSession, onnx_op, ops, register
from ort_lite.export import export_library
from support import ROOT, assert_same, python, quiet_options, stock

# ruff: noqa: F811
pytestmark = [*MARKS, pytest.mark.filterwarnings("ignore::FutureWarning", "error:output .* differs")]


@onnx_op("test.torch::Scale", elementwise=True)
def scale(x: NDArray[np.float32], *, by: float) -> NDArray[np.float32]:
    return x * by


@onnx_op("test.torch::Positives")
def positives(
    x: NDArray[np.float32], unused: NDArray[Any] | None = None
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    return x[x > 0], np.argwhere(x > 0)


@pytest.fixture(scope="module")
def custom(torch):
    Tensor = torch.Tensor

    @torch.library.custom_op("test::summary", mutates_args=())
    def summary(
        x: Tensor, others: list[Tensor], rows: int, weight: float, mode: str, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        assert rows == len(x) and mode == "sum" and bias is None
        return (x + sum(others)).double() * weight, x.argmax(-1), (x > 0).nonzero().int()

    @summary.register_fake
    def _(x, others, rows, weight, mode, bias=None):
        found = x.new_empty(torch.library.get_ctx().new_dynamic_size(), x.ndim, dtype=torch.int32)
        return torch.empty_like(x, dtype=torch.float64), x.new_empty(x.shape[:-1], dtype=torch.int64), found

    @torch.library.custom_op("test::scaled", mutates_args=())
    def scaled(x: Tensor, by: float, shift: float = 0.0) -> Tensor:
        return x * by + shift

    @torch.library.custom_op("test::bump", mutates_args=("x",))
    def bump(x: Tensor) -> None:
        x += 1

    @torch.library.custom_op("test::logged", mutates_args=())
    def logged(x: Tensor, path: str) -> Tensor:
        return x.clone()

    def mark(x: Tensor, limit: float) -> tuple[Tensor, Tensor, Tensor]:
        return x.clamp(max=limit), (x > limit).sum(-1), x > limit

    marked = torch.library.custom_op("test::marked", mark, mutates_args=())
    marked.register_fake(mark)
    scaled.register_fake(lambda x, by, shift=0.0: torch.empty_like(x))
    logged.register_fake(lambda x, path: torch.empty_like(x))
    return SimpleNamespace(summary=summary, marked=marked, scaled=scaled, bump=bump, logged=logged)


def batched(torch, *inputs):
    return {"dynamic_shapes": [tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs)]}


def test_untranslatable_operators_match_at_a_new_batch_size(torch, pytorch, custom, tmp_path):
    def function(x):
        inverse = torch.linalg.inv(x + 6 * torch.eye(4))
        values = torch.linalg.eigvalsh(x @ x.mT)
        chosen = torch.cond(x.sum() > 0, lambda x: torch.logcumsumexp(x, 1).cummax(2)[0], torch.lgamma, (x,))
        summary = custom.summary(x, [x * 2, -x], x.shape[0], 0.1, "sum")
        return inverse, torch.searchsorted(values, x[:, 0].contiguous(), side="right"), chosen, *summary

    path, x = tmp_path / "model.onnx", torch.randn(2, 4, 4)
    report = pytorch.export(module_of(function), (x,), path, input_names=["given"], **batched(torch, x))
    assert {"aten::linalg_inv", "aten::searchsorted.Tensor", "test::summary"} <= {
        use.operator for use in report.wrapped
    }
    assert report.largest_difference < 1e-5 and not report.replaced
    assert re.search(r"test::summary calls torch \(.*\.py:\d+ in forward\)", str(report))
    onnx.checker.check_model(path)
    session = InferenceSession(path)
    assert session.get_inputs()[0].name == "given" and session.get_outputs()[0].shape[1:] == [4, 4]
    for x in (torch.rand(5, 4, 4), -torch.rand(1, 4, 4)):
        assert_matches(session, function, x)
    x = torch.rand(3, 4, 4)
    assert_same(session.run(None, {"given": x.numpy()})[3], function(x)[3].numpy())  # 0.1 keeps all its digits
    assert_matches(InferenceSession(path, fuse=True), function, x)
    with pytest.raises(Exception, match="singular"):
        session.run(None, {"given": -6 * np.eye(4, dtype=np.float32)[None]})
    with pytest.warns(match="can serve it"), pytest.raises(Exception, match="InferenceSession can serve it"):
        onnxruntime.InferenceSession(path, register(quiet_options()))
    with pytest.raises(ValueError, match="InferenceSession can serve it"):
        export_library(path, tmp_path / "library.so")


def test_replaced_operators_run_on_a_stock_runtime(torch, pytorch, custom, tmp_path):
    @onnx_op("test.torch::Marked", compiled=True)
    def marked(
        x: NDArray[np.float32], *, limit: float
    ) -> tuple[NDArray[np.float32], NDArray[np.int64], NDArray[np.bool_]]:
        return np.minimum(x, limit), (x > limit).sum(-1), x > limit

    def function(x):
        return custom.marked(pytorch.call(scale, x, by=0.5) + torch.neg(x * x), -0.25)

    path, x = tmp_path / "model.onnx", torch.randn(2, 9)
    replace = {custom.marked: marked, torch.neg: lambda graph, x: graph.call(scale, x, by=-1), torch.linalg.inv: scale}
    with pytest.warns(match="nothing was replaced for .*linalg_inv"):
        report = pytorch.export(module_of(function), x, path, replace=replace, **batched(torch, x))
    assert not report.wrapped
    assert [use.replacement for use in report.replaced] == ["test.torch::Scale", "test.torch::Marked"]
    export_library(path, tmp_path / "library.so", cpu="native")
    assert_matches(stock(path, tmp_path / "library.so"), function, torch.randn(6, 9))


def test_bfloat16_a_translation_passed_over_and_an_operator_kept_whole(torch, pytorch, tmp_path):
    def function(x):
        return torch.nn.functional.avg_pool2d(x, 2, divisor_override=3).cumprod(1)

    x, replace = 3 * torch.randint(3, (1, 4, 4)).bfloat16(), {torch.ops.aten.avg_pool2d: None}
    report = pytorch.export(module_of(function), x, tmp_path / "model.onnx", replace=replace, export_params=False)
    assert [use.operator for use in report.wrapped] == ["aten::avg_pool2d", "aten::cumprod"]
    assert report.largest_difference == 0


def test_keywords_state_and_random_draws(torch, pytorch, tmp_path):
    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.full([300], 50.0))
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x, count, *, extra):
            self.calls += 1
            rates = x.add_(extra["shift"]) * count + self.weight
            return {"first": torch.poisson(rates), "second": torch.poisson(rates)}

    module, x, path = Module().eval(), torch.zeros(300), tmp_path / "model.onnx"
    with pytest.warns(match="differs from the module's"):
        report = pytorch.export(module, (x, 2), path, kwargs={"extra": {"shift": torch.ones(1)}})
    assert report.largest_difference >= 1 and module.calls == 0 and not x.any()
    session = InferenceSession(path)
    first, second = session.run(None, {x.name: np.full(x.shape, 9, np.float32) for x in session.get_inputs()})[-2:]
    assert (first != second).any()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("complex", "aten::linalg_eig .*no complex tensors"),
        ("mutation", "test::bump .*it mutates its arguments"),
        ("file", "test::logged .*'path' could name a file"),
        ("attribute", "test::scaled .*its argument 'shift' is 1.0, and test.torch::Scale has no such attribute"),
    ],
)
def test_a_refusal_names_the_line_and_leaves_no_file(torch, pytorch, custom, tmp_path, case, message):
    class Module(torch.nn.Module):
        def forward(self, x):
            x = x + 1
            x = steps[case](x)
            return x * 2

    steps = {
        "complex": lambda x: torch.linalg.eigvals(x).real,
        "mutation": lambda x: custom.bump(x) or x,
        "file": lambda x: custom.logged(x, "log"),
        "attribute": lambda x: custom.scaled(x, 2.0, 1.0),
    }
    with pytest.raises(ValueError, match=message) as raised:
        pytorch.export(Module().eval(), torch.eye(3), tmp_path / "model.onnx", replace={custom.scaled: scale})
    assert f"{__file__}:{Module.forward.__code__.co_firstlineno + 2} in forward" in str(raised.value)
    assert not list(tmp_path.iterdir())


def test_call_in_eager_mode(torch, pytorch):
    x = torch.tensor([[1.0, -2], [-3, 4]]).T
    assert pytorch.call(scale, x, by=2).tolist() == [[2, -6], [-4, 8]]
    values, places = pytorch.call(positives, x=x)
    assert (values.tolist(), places.tolist(), places.dtype) == ([1, 4], [[0, 0], [1, 1]], torch.int64)
    first, _ = pytorch.call(ops.unstack, x, axis=0)
    first += 1
    assert first.tolist() == [2, -2] and x[0].tolist() == [1, -3]
    assert pytorch.call(ops.gather, x.bfloat16(), torch.tensor(1)).tolist() == [-2, 4]
    with pytest.raises(TypeError, match="input 'x' is float64"):
        pytorch.call(scale, x.double(), by=2)
    with pytest.raises(TypeError, match="input 'x' is list, but must be a tensor"):
        pytorch.call(scale, [1.0], by=2)
    with pytest.raises(TypeError, match="there is no attribute 'times'"):
        pytorch.call(scale, x, times=2)


def test_call_has_no_gradient(torch, pytorch):
    x = torch.ones(3, requires_grad=True)
    y = pytorch.call(scale, x, by=2) + x
    with pytest.raises(NotImplementedError, match="Scale has no gradient"):
        y.sum().backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="Scale has no gradient"):
        pytorch.call(scale, torch.autograd.forward_ad.make_dual(x.detach(), x.detach()), by=2)


def test_call_exports_through_torchs_own_function(torch, pytorch):
    def function(x):
        values, places = pytorch.call(positives, pytorch.call(scale, x, by=-1.5))
        _, column, _ = pytorch.call(ops.unstack, x, axis=1)
        return values / values.shape[0], places + 1, column

    x = torch.randn(2, 3)
    model = torch.onnx.export(module_of(function), (x,), verbose=False, **batched(torch, x)).model_proto
    assert sorted(node.op_type for node in model.graph.node if node.domain) == ["Positives", "Scale", "Unstack"]
    assert_matches(InferenceSession(model), function, torch.randn(7, 3))


def test_torchvisions_operators_get_ours(torch, pytorch, tmp_path):
    vision = pytest.importorskip("torchvision.ops")
    weight, bias = torch.randn(6, 2, 3, 2), torch.randn(6)
    settings = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}

    def function(x, offset, mask, rois):
        plain = vision.deform_conv2d(x, offset, weight, bias, **settings)
        modulated = vision.deform_conv2d(x, offset, weight, mask=mask, **settings)
        inverse = torch.linalg.inv(modulated[:, :, :4, :4] + 30 * torch.eye(4))
        pooled, wide = (vision.roi_pool(x.to(dtype), rois.to(dtype), (3, 2), 0.5) for dtype in (x.dtype, torch.float64))
        return plain, modulated, inverse, torch.searchsorted(torch.linspace(-1, 1, 5), x), pooled, wide

    def inputs(batch, boxes):
        corners = torch.randint(-6, 26, (boxes, 4)).float()  # halves to round, and boxes outside or upside down
        rois = torch.cat([torch.randint(batch, (boxes, 1)), corners], 1)
        return torch.randn(batch, 4, 9, 8), torch.randn(batch, 24, 5, 10) * 2, torch.rand(batch, 12, 5, 10), rois

    path, example = tmp_path / "model.onnx", inputs(2, 4)
    report = pytorch.export(module_of(function), example, path, **batched(torch, *example))
    assert [use.operator for use in report.replaced] == [*["torchvision::deform_conv2d"] * 2, "torchvision::roi_pool"]
    assert "torchvision::roi_pool" in [use.operator for use in report.wrapped]
    assert_matches(InferenceSession(path), function, *inputs(3, 500), tolerance=1e-4)


def test_the_guide_and_the_example(pytorch, tmp_path, monkeypatch, capsys):
    page = tmp_path / "page.py"
    page.write_text("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.DOTALL)))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(page))
    runpy.run_path(str(ROOT / "examples/from_pytorch.py"), run_name="__main__")
    assert "matches eager PyTorch" in capsys.readouterr().out
    np.save("x.npy", np.eye(4, dtype=np.float32)[None])
    python("-m", "ort_lite", "run", "head.onnx", "--input", "x.npy", "--ops", "ort_lite.pytorch")
