"""Each operator of the fallback against the runtime's kernel, on generated nodes of every version and type."""

import collections
import zlib

import numpy as np
import pytest
from onnx import helper
from reference_cases import RECIPES, Draw
from reference_cases.running import (
    FLOAT64,
    TYPES,
    VERSIONS,
    NoAnswer,
    assert_agrees,
    is_float,
    known_to,
    node_of,
    on_the_fallback,
    on_the_runtime,
)

from ort_lite.graphs._definitions.operators import DEFINITIONS
from ort_lite.graphs._fallback.coverage import CHECKED
from support import IS_SOAK, RUNTIME

# The runtime has neither a kernel nor a function for these. test_node_cases_in_sessions.py runs ONNX's cases.
BY_NODE_CASES = {"Adagrad", "Adam", "DequantizePacked", "FlexAttention", "ImageDecoder", "Momentum", "Pack", "Unpack"}
# tests/graphs/fallback/test_reference_corrections.py checks their distributions.
RANDOM = {"Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def drawn(schema, dtype, seed):
    recipe, _ = RECIPES[schema.name]
    case = recipe(Draw([seed, schema.since_version, zlib.crc32(dtype.name.encode())], schema, dtype))
    return case, *node_of(schema, case, known_to(schema, case))


def compare(schema, dtype, seed):
    """Returns "agrees", "refused", or why the runtime has no answer."""
    case, node, inputs = drawn(schema, dtype, seed)
    if not (run := on_the_fallback(schema, node, inputs)):
        return "refused"
    try:
        if case.expected:
            expected = [case.expected(*(x.astype(float) if is_float(x.dtype) else x for x in inputs))]
        else:
            expected = on_the_runtime(schema, case, dtype, RECIPES[schema.name][1])
    except NoAnswer as error:
        return str(error)
    try:
        for pair in zip(run(), expected, strict=True):
            assert_agrees(*pair)
    except Exception as error:
        given = [None if x is None else x.tolist() if x.size < 9 else x.shape for x in inputs]
        error.add_note(
            f"version {schema.since_version}, {dtype}, seed {seed}: {helper.printable_node(node)} on {given}"
        )
        raise
    return "agrees"


def types_of(schema):
    """With float64 first, which the runtime lacks most often."""
    allowed = schema.inputs[RECIPES[schema.name][1]].types
    return sorted((dtype for name, dtype in TYPES.items() if name in allowed), key=lambda dtype: dtype != FLOAT64)


def test_every_operator_that_is_served_has_a_check():
    served = {op_type for _, op_type in CHECKED}
    assert served == RECIPES.keys() | BY_NODE_CASES | RANDOM | {"Constant"}  # which the runtime never refuses


@pytest.mark.sweep
@pytest.mark.skipif(RUNTIME < (1, 32), reason="older kernels have faults of their own")
@pytest.mark.parametrize("op_type", sorted(RECIPES))
def test_it_agrees_with_the_runtime(op_type):
    """The short form has every version in its first type, and the other types in the newest version."""
    outcomes = collections.Counter()
    for schema in filter(types_of, VERSIONS[op_type]):
        first, *others = types_of(schema)
        draws = dict.fromkeys(others, 4 if IS_SOAK else int(schema is VERSIONS[op_type][-1]))
        draws[first] = (6 if (schema.domain, op_type) in DEFINITIONS else 2) * (10 if IS_SOAK else 1)
        found = collections.Counter(compare(schema, dtype, seed) for dtype in draws for seed in range(draws[dtype]))
        assert found["agrees"] or set(found) == {"refused"}, found
        outcomes += found
    assert outcomes["agrees"] >= 0.8 * (outcomes.total() - outcomes["refused"]) > 0, outcomes


@pytest.mark.sweep
def test_float64_does_not_pass_through_float32():
    """A result that a coarse change of an input moves must also move with one that float32 cannot hold."""
    deaf, count = set(), 0
    for op_type in sorted(RECIPES):
        schema = VERSIONS[op_type][-1]
        for seed in range(3 * (types_of(schema)[0] == FLOAT64)):
            _, node, inputs = drawn(schema, FLOAT64, seed)
            varies, results = RECIPES[op_type][1], []
            for change in (0, 2**-36, 2**-18):
                changed = [*inputs[:varies], np.asarray(inputs[varies] * (1 + change)), *inputs[varies + 1 :]]
                results.append(on_the_fallback(schema, node, changed)()[0])
            same, fine, coarse = results
            if same.dtype == FLOAT64 and same.shape == coarse.shape and not np.allclose(same, coarse, 1e-9, 0, True):
                count += 1
                deaf |= {op_type} if np.array_equal(same, fine, equal_nan=True) else set()
    assert not deaf
    assert count > 250
