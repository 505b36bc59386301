"""Sums with 1 that have functions of their own."""

import numpy as np
import pytest
from compiling import operator_for, run_on, session_of

from ort_lite import erf

SPECIAL = [0, -0.0, 1e-42, -1e-30, 88.72283, 88.72284, 89.5, -104, 3e38, -3e38, np.inf, -np.inf, np.nan]


def samples(limit):
    return np.array([*np.linspace(-limit, limit, 100_001), *SPECIAL], np.float32)


@pytest.fixture(params=["native", "baseline"], autouse=True)
def _level(request, monkeypatch):
    monkeypatch.setenv("ORT_LITE_CPU", request.param)


def result_of(body, x):
    return run_on(session_of(body, x), x)[0]


def test_one_plus_exp_has_the_bits_of_its_two_steps():
    x = samples(100)
    assert "one_plus_exp" in operator_for(lambda x: 1 + np.exp(x), [x]).explain(x)
    np.testing.assert_array_equal(result_of(lambda x: 1 + np.exp(x), x), 1 + result_of(np.exp, x))


def test_one_plus_erf_is_within_the_rounding_of_its_two_steps_and_saturates():
    x = samples(5)
    assert "one_plus_erf" in operator_for(lambda x: erf(x) + 1, [x]).explain(x)
    found = result_of(lambda x: erf(x) + 1, x)
    np.testing.assert_allclose(found, 1 + erf(x.astype(np.float64)), 0, 1.5 * np.finfo(np.float32).eps)
    is_exact = (abs(x) >= 4) | (abs(x) < 1e-20)
    np.testing.assert_array_equal(found[is_exact], 1 + erf(x[is_exact]))
