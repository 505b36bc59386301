"""What the tests of ort_lite.pytorch share. torch is imported only when one of them runs, since that takes seconds."""

import functools

import numpy as np
import pytest

import ort_lite
from ort_lite._custom_ops import registry

MARKS = [pytest.mark.sweep, pytest.mark.xdist_group("pytorch")]


@functools.cache
def _import():
    """Returns the operators that it defines, and leaves them out of the registry."""
    pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    ort_lite.operators()
    before = set(registry._registry)
    from ort_lite import pytorch

    return pytorch, {key: registry._registry.pop(key) for key in registry._registry.keys() - before}


@pytest.fixture(scope="module")
def pytorch():
    """Other tests in this process must still find that ATen nodes do not load."""
    module, operators = _import()
    with pytest.MonkeyPatch.context() as patch:
        for key, found in operators.items():
            patch.setitem(registry._registry, key, found)
        yield module


@pytest.fixture(scope="module")
def torch(pytorch):
    import torch

    torch.manual_seed(0)
    return torch


def module_of(function):
    import torch

    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    return Module().eval()


def assert_matches(session, function, *inputs, tolerance=1e-5):
    """Types and shapes too."""
    feeds = {declared.name: x.numpy() for declared, x in zip(session.get_inputs(), inputs, strict=True)}
    expected = function(*inputs)
    expected = expected if isinstance(expected, tuple | list) else [expected]
    for found, wanted in zip(session.run(None, feeds), expected, strict=True):
        np.testing.assert_allclose(found, wanted.detach().numpy(), tolerance, tolerance, strict=True)
