"""Layers that run together in bands, against numpy in float64."""

import numpy as np
import pytest
from compiling import assert_like_numpy, check, operator_for, run_on, session_of
from numpy.lib.stride_tricks import sliding_window_view

from support import IS_SOAK, normal


def weights(*shape):
    return normal(*shape, seed=shape) / np.float32(4)


EXPAND, FILTERS, PROJECT, STEM = weights(4, 64), weights(64, 3, 3), weights(64, 4), weights(4, 3, 3, 64)


def windows(x, taps=3, stride=1, dilation=1, pads=(1, 1), fill=0):
    rank = x.ndim - 2
    padded = np.pad(x, [(0, 0), *[pads] * rank, (0, 0)], constant_values=fill)
    every = sliding_window_view(padded, [(taps - 1) * dilation + 1] * rank, tuple(range(1, rank + 1)))
    return every[:, *[slice(None, None, stride)] * rank, :, *[slice(None, None, dilation)] * rank]


def expanded(x):
    return np.clip(x @ EXPAND + 0.5, 0, 6)


def filtered(x, **geometry):
    return np.maximum((windows(x, **geometry) * FILTERS).sum((-2, -1)), 0)


def inverted_residual(x):
    return x + filtered(expanded(x)) @ PROJECT


def strided_and_dilated(x):
    return filtered(filtered(expanded(x), stride=2, pads=(0, 1)), dilation=2, pads=(3, 2)) @ PROJECT


def stem_and_pool(x):
    return windows(np.einsum("nhwcij,cijo->nhwo", windows(x, stride=2), STEM), stride=2, fill=-np.inf).max((-2, -1))


def mostly_padding(x):
    return filtered(expanded(x), stride=5, pads=(40, 70))


def along_one_axis(x):
    return windows(expanded(x.reshape(len(x), x.shape[1] * x.shape[2], 4)), 7, pads=(6, 0)).sum(-1) @ PROJECT


def pointwise_only(x):
    return expanded(x) @ PROJECT


def squeezed_and_excited(x):
    wide = expanded(x)
    return wide * np.tanh(wide.max((1, 2), keepdims=True)) @ PROJECT


def shuffled(x):
    return filtered(np.stack([(wide := expanded(x))[..., 32:], -wide[..., :32]], -1).reshape(*x.shape[:3], 64))


def read_twice(x):
    return filtered(wide := expanded(x)) + wide


def also_an_output(x):
    return filtered(wide := expanded(x)), wide


CHAINS = [inverted_residual, strided_and_dilated, stem_and_pool, mostly_padding, along_one_axis, pointwise_only]
CHAINS += [squeezed_and_excited, shuffled]
SHAPES = (3, 67, 58, 4), (1, 101, 97, 4), (9, 5, 70, 4), (2, 9, 8, 4), (1, 700, 30, 4), (0, 9, 8, 4)


def is_chained(body):
    x = normal(*SHAPES[0])
    return "a chain" in operator_for(body, [x]).explain(x)


def check_chain(body, shapes, declared, kernels):
    assert is_chained(body)
    first = normal(*shapes[0])
    one, three = (session_of(body, first, shapes=declared, kernels=kernels, threads=threads) for threads in (1, 3))
    for shape in shapes:
        (found,) = run_on(one, x := normal(*shape))
        assert_like_numpy([found], [body(x.astype(np.float64)).astype(np.float32)])
        np.testing.assert_array_equal(run_on(three, x)[0], found)


@pytest.mark.parametrize("body", [pytest.param(x, marks=pytest.mark.sweep if x in CHAINS[1:] else ()) for x in CHAINS])
def test_a_chain_matches_numpy_on_any_count_of_threads(body):
    check_chain(body, SHAPES[:1], "static", "compiled")


@pytest.mark.sweep
@pytest.mark.parametrize("body", CHAINS if IS_SOAK else CHAINS[:1])
def test_bands_of_any_size_stay_inside_their_buffers(body):
    check_chain(body, SHAPES, "dynamic", "checked")


@pytest.mark.parametrize(
    ("body", "dtype", "channels"),
    [
        (lambda x: filtered(x.astype(np.float32) / 255), np.uint8, 64),
        pytest.param(
            lambda x: filtered(x @ np.rint(8 * EXPAND) / np.float64(3)), np.float32, 4, marks=pytest.mark.sweep
        ),
    ],
    ids=["from bytes", "to float64"],
)
def test_the_links_of_a_chain_may_differ_in_type(body, dtype, channels):
    x = np.rint(abs(normal(1, 5, 6, channels)) * 40).astype(dtype)
    assert "a chain" in operator_for(body, [x]).explain(x)
    check(body, x, shapes=["static"])


@pytest.mark.parametrize("body", [read_twice, also_an_output])
def test_a_result_that_others_need_is_stored_whole(body):
    assert not is_chained(body)
