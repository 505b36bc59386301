"""Products whose weights are float16, bytes or nibbles, in the ways that users widen them."""

import numpy as np
import pytest
from compiling import assert_like_numpy, operator_for, run_on, session_of, with_numpy

from support import normal


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def nibbles_of(packed):
    return np.stack([packed & 0x0F, packed >> 4], axis=-1)


def in_blocks(x, packed, scales):
    codes = nibbles_of(packed).reshape(len(packed), -1, 32)
    return x @ ((codes.astype(np.float32) - 8) * scales[:, :, None]).reshape(len(packed), -1).T


def with_zero_points(x, packed, scales, zeros):
    codes = nibbles_of(packed).reshape(len(packed), -1, 16).astype(np.int16) - zeros[..., None]
    weights = scales.astype(np.float32)[..., None] * codes.astype(np.float32)
    return np.tanh(np.einsum("mk,nk->mn", x, weights.reshape(len(packed), -1)[:, : x.shape[1]]) / 256)


def high_nibbles_first(x, packed, scales):
    return x @ (np.concatenate([packed >> 4, packed & 15]) * scales)


def with_a_scale_for_each_term(x, packed, scales):
    return x @ (nibbles_of(packed).reshape(scales.shape) * scales).T


BODIES = {
    in_blocks: (96, random_bytes(37, 48), normal(37, 3)),
    with_zero_points: (75, random_bytes(70, 40), normal(70, 5, dtype=np.float16), random_bytes(70, 5) % 16),
    high_nibbles_first: (42, random_bytes(21, 19), normal(19)),
    with_a_scale_for_each_term: (64, random_bytes(20, 32), normal(20, 64)),
}


def inputs_for(body, rows):
    depth, *weights = BODIES[body]
    return normal(rows, depth), *weights


@pytest.mark.parametrize("body", BODIES)
def test_nibbles_stay_narrow_if_a_block_shares_a_scale(body):
    inputs = inputs_for(body, 1)
    explanation = operator_for(body, inputs).explain(*inputs)
    assert ("narrow_product" in explanation) == (body is not with_a_scale_for_each_term)


@pytest.mark.parametrize("body", [pytest.param(x, marks=() if x is in_blocks else pytest.mark.sweep) for x in BODIES])
def test_any_count_of_rows_matches_numpy(body):
    session = session_of(body, *inputs_for(body, 1), shapes="dynamic", threads=2)
    for rows in (0, 1, 4, 5, 300):
        inputs = inputs_for(body, rows)
        assert_like_numpy(run_on(session, *inputs), with_numpy(body, *inputs))


def test_infinities_and_overflow_are_as_in_the_definition():
    x, packed, scales = inputs_for(in_blocks, 1)
    session = session_of(in_blocks, x, packed, scales, shapes="dynamic", threads=2)

    def changed(array, position, value):
        copy = array.copy()
        copy[position] = value
        return copy

    for inputs in [
        (changed(x, (0, 5), np.inf), packed, scales),
        (changed(x, (0, 95), np.nan), packed, scales),
        (changed(x, (0, 40), 3e38), packed, scales / 1024),
        (x, packed, changed(scales, (17, 1), np.inf)),
    ]:
        assert_like_numpy(run_on(session, *inputs), with_numpy(in_blocks, *inputs))


def test_a_weight_of_zero_hides_any_finite_activation():
    x, packed, scales = inputs_for(in_blocks, 1)
    x[0, :2], packed = 1e30, np.where(np.arange(48) == 0, np.uint8(0x88), packed)
    found = run_on(session_of(in_blocks, x, packed, scales, shapes="dynamic"), x, packed, scales)
    assert_like_numpy(found, with_numpy(in_blocks, x, packed, scales))
