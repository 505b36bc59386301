"""What ``pytorch.export`` writes is right on a stock runtime, on data that is unlike the example."""

import math

import numpy as np
import onnxruntime
import pytest
from torching import MARKS, assert_matches, module_of, pytorch, torch  # noqa: F401

from ort_lite import InferenceSession
from support import IS_SOAK

# ruff: noqa: F811
pytestmark = [*MARKS, pytest.mark.filterwarnings("ignore::FutureWarning", "error:output .* differs")]

in_a_soak = pytest.mark.skipif(not IS_SOAK, reason="an export takes seconds")


def on_stock(torch, pytorch, function, example, folder, open_axis=0):
    shapes = [tuple({open_axis: torch.export.Dim.DYNAMIC} for _ in example)]
    report = pytorch.export(module_of(function), example, folder / "model.onnx", dynamic_shapes=shapes)
    assert not report.wrapped
    return onnxruntime.InferenceSession(folder / "model.onnx")


def test_functions_keep_their_digits_at_the_extremes(torch, pytorch, tmp_path):
    def function(x, y):
        return (
            *(torch.log1p(x), torch.expm1(x), torch.logaddexp(x, y), torch.logaddexp2(x, y)),
            *(torch.nn.functional.logsigmoid(x), torch.erfc(x), torch.special.erfcx(x), torch.signbit(x)),
            *(torch.atan2(x, y), x % y, x // y, x / (x.abs() + 1e-8)),
        )

    session = on_stock(torch, pytorch, function, (torch.rand(3), torch.rand(3)), tmp_path)
    sizes = torch.tensor([0, 1e-20, 1e-7, 1e-4, 0.1, 0.3, 1.5, 2.1, 3, 6, 120, 1000, math.inf])
    x, y = torch.cartesian_prod(*2 * [torch.cat([sizes, -sizes, torch.tensor([math.nan])])]).T.contiguous()
    found = session.run(None, {"inputs_0": x.numpy(), "inputs_1": y.numpy()})
    for position, (ours, theirs) in enumerate(zip(found, function(x, y), strict=True)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-37, err_msg=f"output {position}")


def test_repeated_indices_large_integers_and_empty_selections(torch, pytorch, tmp_path):
    def function(x, group, count):
        start = torch.tensor([5.0, 6, 7])
        return (
            *(start.scatter_reduce(0, group, x, "mean", include_self=own) for own in (False, True)),
            start.long().scatter_reduce(0, group, count, "mean"),
            start.index_put([group.int()], x, accumulate=True),
            *(torch.div(count, -7, rounding_mode=mode) for mode in ("floor", "trunc")),
            (x[x > 100] > 0).any(),
            x.index_add(0, group, x),
            torch.hamming_window(8) + x[0],
            torch.where(x > 0, x > 3, count > 0),
        )

    session = on_stock(torch, pytorch, function, (torch.rand(3), torch.arange(3), torch.arange(3)), tmp_path)
    x, group, count = torch.tensor([2.0, 4, 9, -3]), torch.tensor([0, 0, 2, 2]), torch.tensor([2**40 + 9, -8, 14, -30])
    assert_matches(session, function, x, group, count, tolerance=1e-6)
    found = session.run(None, {"inputs_0": x.numpy(), "inputs_1": group.numpy(), "inputs_2": count.numpy()})
    assert found[0].tolist() == [3, 6, 3]
    assert found[4].tolist() == [number // -7 for number in count.tolist()]


def test_complex_constants_and_ffts_of_open_size(torch, pytorch, tmp_path):
    def function(x, angle):
        z = x * torch.exp(1j * angle) + (2 - 0.5j)
        filtered = torch.zeros_like(z)
        filtered[:, 1:3] = z[:, :2].conj() / (1j + x[:, :2])
        return (
            torch.fft.irfft(torch.fft.rfft(x) * 2, n=x.shape[-1]),
            torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho") * 1j, s=x.shape),
            torch.fft.irfft(z),
            torch.view_as_real(torch.fft.ifft(torch.where(x > 0, z**2, 1 - z)) + filtered),
            (z @ z.mH).imag,
        )

    session = on_stock(torch, pytorch, function, (torch.randn(3, 12), torch.randn(3, 12)), tmp_path, open_axis=1)
    for length in (7, 10, 16):
        assert_matches(session, function, torch.randn(3, length), torch.randn(3, length), tolerance=1e-4)


@in_a_soak
def test_an_inverse_stft(torch, pytorch, tmp_path):
    def function(real, imaginary):
        return torch.istft(torch.complex(real, imaginary), 16, 4, window=torch.hann_window(16))

    session = on_stock(torch, pytorch, function, (torch.randn(2, 9, 6), torch.randn(2, 9, 6)), tmp_path)
    assert_matches(session, function, torch.randn(3, 9, 6), torch.randn(3, 9, 6))


@in_a_soak
def test_attention_to_nothing_gives_zeros(torch, pytorch, tmp_path):
    def function(x, mask):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)

    session = on_stock(torch, pytorch, function, (torch.randn(2, 2, 3, 4), torch.zeros(2, 1, 3, 3)), tmp_path)
    mask = torch.full([3, 1, 3, 3], -math.inf).triu()
    assert_matches(session, function, torch.randn(3, 2, 3, 4), mask)


def test_what_has_no_right_translation_goes_to_torch(torch, pytorch, tmp_path):
    def function(x):
        layers = torch.nn.functional
        smoothed = layers.cross_entropy(x.tanh(), torch.arange(3), label_smoothing=0.1)
        pooled = layers.avg_pool2d(x[None], 2, divisor_override=3)
        resized = layers.interpolate(x[None, None].tanh(), scale_factor=0.7, mode="bilinear", antialias=True)
        drawn = torch.multinomial(x[0].abs() + 1, 3).sort().values, torch.bernoulli((x > 0).float())
        return x[0].logcumsumexp(0), (x @ x.T).logdet(), x.double().erf(), smoothed, pooled, resized, *drawn

    report = pytorch.export(module_of(function), torch.eye(3), tmp_path / "model.onnx")
    assert {"aten::logcumsumexp", "aten::logdet"} <= {use.operator for use in report.wrapped}
    x = torch.diag(torch.tensor([-1e10, 1e10, 1e10]))
    assert_matches(InferenceSession(tmp_path / "model.onnx"), function, x)
