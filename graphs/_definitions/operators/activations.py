"""Activations, ONNX's and the runtime's."""

import math

import numpy as np

from ort_lite import erf
from ort_lite.graphs._definitions.arrays import require_rank, require_shape
from ort_lite.graphs._definitions.table import MICROSOFT, Tensor, defines, one_of, only_floats

relu = defines("Relu")(lambda x: np.where(x < 0, 0, x))
leaky_relu = defines("LeakyRelu")(lambda x, *, alpha=0.01: np.where(x < 0, x * alpha, x))
thresholded_relu = defines("ThresholdedRelu")(lambda x, *, alpha=1.0: np.where(x > alpha, x, 0))
defines("PRelu")(lambda x, slope: np.where(x < 0, x * slope, x))
elu = defines("Elu")(lambda x, *, alpha=1.0: np.where(x < 0, alpha * np.expm1(x), x))
defines("Celu")(lambda x, *, alpha=1.0: np.maximum(x, 0) + np.minimum(alpha * np.expm1(x / alpha), 0))
softsign = defines("Softsign")(lambda x: x / (1 + abs(x)))
sigmoid = defines("Sigmoid")(lambda x: 1 / (1 + np.exp(-x)))


def _swish(x: Tensor, alpha: float) -> Tensor:
    return x / (1 + np.exp(x * -alpha))


def _biased(x: Tensor, bias: Tensor) -> Tensor:
    require_rank(x, 1)
    require_shape(bias, x.shape[-1:], "the bias")
    return x + bias


@defines("Selu")
def _selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return gamma * np.where(x > 0, x, alpha * np.expm1(x))


@defines("Softplus")
def softplus(x: Tensor) -> Tensor:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


@defines("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return np.clip(x * alpha + beta, 0, 1)


@defines("Shrink", compiles_unless=only_floats)
def _shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))


@defines("Gelu", unless=one_of("approximate", "none", "tanh"))
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
    # (1 + tanh(u)) / 2 is the sigmoid of 2u, which is quicker, and loses nothing where u is far below 0.
    factor = -2 * math.sqrt(2 / math.pi)
    return x / (1 + np.exp(x * (factor + factor * 0.044715 * (x * x))))


defines("Swish")(lambda x, *, alpha=1.0: _swish(x, alpha))
hard_swish = defines("HardSwish")(lambda x: x * hard_sigmoid(x, alpha=1 / 6))
defines("Mish")(lambda x: x * np.tanh(softplus(x)))
defines("QuickGelu", MICROSOFT)(lambda x, *, alpha=1.702: _swish(x, alpha))
defines("Gelu", MICROSOFT)(lambda x: _gelu(x))
defines("BiasGelu", MICROSOFT)(lambda x, bias: _gelu(_biased(x, bias)))
defines("FastGelu", MICROSOFT)(lambda x, bias=None: _gelu(x if bias is None else _biased(x, bias), approximate="tanh"))
