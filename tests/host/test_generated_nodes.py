"""Nodes with wrong ranks, types, counts and attributes, and extreme values, from a seeded generator.

The two paths share no arithmetic, so each is the other's oracle: they agree, or both refuse cleanly.
"""

import random
import re

import numpy as np
import pytest

from ort_lite import InferenceSession, LoadError, ops
from support import IS_SOAK, node_model, quiet_options

pytestmark = pytest.mark.bridge
TYPES = ["f4", "f8", "f2", "i4", "i8", "u1", "u8", "?", "O"]
EXTREME_FLOATS = [0.0, -0.0, 1e-45, 3e38, -3e38, 2.0**29, 2.0**63, np.inf, -np.inf, np.nan]
EXTREME_INTS = [0, -1, 33, 2**31, -(2**31), 2**63 - 1, -(2**63)]
CLEAN = re.compile(
    r"node 'the_node' \(ai.ortlite::\w+\): (Value|Type|Memory|Index)Error|This is an invalid model|invalid node"
)


class Generator(random.Random):
    def rarely(self):
        return self.random() < 0.06

    def shape(self):
        return [self.choice([0, 1, 1, 2, 3, 3, 5, 17]) for _ in range(self.randint(0, 4))]

    def tensor(self, types, shape, low=-3, high=4):
        dtype, shape = (
            np.dtype(self.choice(TYPES if self.rarely() else types)),
            self.shape() if self.rarely() else shape,
        )
        values = np.random.default_rng(self.getrandbits(32)).uniform(low, high, shape)
        with np.errstate(all="ignore"):
            array = np.asarray(values).astype(str if dtype.kind == "O" else dtype).astype(dtype)
            if array.size and dtype.kind in "fiu" and self.random() < 0.25:
                extreme = np.array(self.choice(EXTREME_FLOATS if dtype.kind == "f" else EXTREME_INTS))
                array.flat[self.randrange(array.size)] = extreme.astype(dtype)
        return array

    def attributes(self, **usual):
        wrong = [*EXTREME_INTS, *EXTREME_FLOATS, "", "text", [1, 2], [0.5]]
        chosen = {name: self.choice(wrong if self.rarely() else values) for name, values in usual.items()}
        return {name: value for name, value in chosen.items() if value is not None}

    def log_softmax(self, shape):
        return [self.tensor(TYPES[:3], shape)], self.attributes(axis=[None, 0, 1, -1, -2]), 1

    def gather(self, shape):
        axis = self.choice([None, self.tensor(["i4", "i8"], [], -2, 2)])
        inputs = [self.tensor(TYPES, shape), self.tensor(["i4", "i8", "f4"], self.shape()[:2], -2, 2), axis]
        return inputs, self.attributes(out_of_range=[None, "zero"]), 1

    def unstack(self, shape):
        outputs = max([*shape[-1:], 1])
        return [self.tensor(TYPES, shape)], self.attributes(axis=[-1, -1, 0], num=[None, outputs]), outputs

    def pow_fusion(self, shape):
        inputs = [self.tensor(TYPES[:5], shape), self.tensor(TYPES[:7], shape[self.randint(0, 4) :])]
        return inputs, self.attributes(scale=[None, None, 0.5], shift=[None, None, 1.0]), 1

    def roi_pooling(self, shape):
        dtype, count = [self.choice(TYPES[:3])], self.choice([0, 1, 2, 3, 40])
        inputs = [self.tensor(dtype, [2, *[*shape, 3, 3, 3][:3]]), self.tensor(dtype, [count, 5], 0, 2)]
        return inputs, self.attributes(pooled_h=[1, 3], pooled_w=[1, 2], scale=[None, 3.0], layout=[None, "NCHW"]), 1

    def node(self):
        name = self.choice(ops.__all__)
        inputs, attributes, outputs = getattr(self, name)(self.shape())
        if self.rarely():
            inputs = self.choice([inputs[1:], inputs * 2, [None, *inputs[1:]]])
        shapes = self.choice(["static", "dynamic", "unknown"])
        return node_model(getattr(ops, name).schema.title, inputs, outputs + self.rarely(), shapes, **attributes)


def outcome(model, feeds, kernels):
    try:
        return InferenceSession(model, quiet_options(), kernels=kernels).run(None, feeds)
    except Exception as error:
        assert isinstance(error, LoadError) or CLEAN.search(str(error)), error
        return None


@pytest.mark.sweep
@pytest.mark.xdist_group("generated")  # the parts need the same kernels
@pytest.mark.parametrize("part", range(4))
def test_a_right_answer_or_a_clean_error(part):
    answers, count = 0, 25_000 if IS_SOAK else 120
    for seed in range(part * count, (part + 1) * count):
        model, feeds = Generator(seed).node()
        if any(found.i == 2**31 for found in model.graph.node[0].attribute if "pooled" in found.name):
            continue  # a valid node whose output takes gigabytes
        compiled, plain = (outcome(model, feeds, kernels) for kernels in ("auto", "numpy"))
        assert (compiled is None) == (plain is None), seed
        for found, expected in zip(compiled or (), plain or (), strict=True):
            if expected.dtype.kind == "f":
                relative, absolute = {2: (1e-3, 1e-7), 4: (1e-5, 1e-30), 8: (1e-13, 1e-300)}[expected.itemsize]
                np.testing.assert_allclose(found, expected, relative, absolute, strict=True, err_msg=str(seed))
            else:
                np.testing.assert_array_equal(found, expected, str(seed), strict=True)
        answers += compiled is not None
    assert count / 4 < answers < count * 3 / 4
