"""Repairs of generated models against numpy, in a session and in a file. Old runtimes run the short form too."""

import warnings

import numpy as np
import pytest
from generated_repairs import INTEGERS, MIXING, ON_LARGE_INTEGERS, TYPES, in_every_order, mixture
from repairing import assert_close, one_node

from ort_lite import InferenceSession, LoadError, graphs
from support import IS_SOAK, quiet_options, stock


def session_of(model):
    with warnings.catch_warnings(action="ignore"):
        return InferenceSession(model, quiet_options())


def check(model, feeds, expected):
    assert_close(session_of(model).run(None, feeds), expected)
    rewrite = graphs.repair(model)
    assert not rewrite.left, rewrite.left
    assert_close(stock(rewrite.model).run(None, feeds), expected)


@pytest.mark.parametrize("part", range(4))
def test_mixed_types_with_stale_declarations_and_repeated_nodes(part):
    count = 500 if IS_SOAK else 8
    for seed in range(part * count, (part + 1) * count):
        try:
            check(*mixture(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


@pytest.mark.sweep
@pytest.mark.parametrize("op_type", MIXING if IS_SOAK else ["Concat", "Max", "Where"])
def test_every_pair_of_types_in_both_orders(op_type):
    for first in TYPES:
        check(*in_every_order(op_type, first))


def is_refused(model):
    try:
        stock(model)
    except Exception:
        return True
    return False


@pytest.mark.parametrize("name", ON_LARGE_INTEGERS)
def test_no_repair_leans_on_a_kernel_that_is_wrong_on_large_integers(name):
    """The opsets are too old or too new for the node, or lack its kernel. A repair may refuse, but never be wrong."""
    dtypes = [*INTEGERS, np.dtype(np.uint64)] if IS_SOAK else INTEGERS[-2:]
    answers = 0
    for dtype, opset in (
        (dtype, opset) for dtype in dtypes for opset in ((7, 8, 9, 11, 13, 17, 18) if IS_SOAK else (8, 18))
    ):
        for seed in range(8 if IS_SOAK else 2):
            op_type, inputs, attributes, expected = ON_LARGE_INTEGERS[name](np.random.default_rng([seed, opset]), dtype)
            model, feeds = one_node(op_type, inputs, opset, **attributes)
            if not is_refused(model):
                break
            try:
                runners = [session_of(model)]
            except LoadError:
                break
            rewrite = graphs.repair(model)
            for runner in runners + ([] if rewrite.left else [stock(rewrite.model)]):
                try:
                    assert_close(runner.run(None, feeds), [expected])
                except Exception as error:
                    error.add_note(f"{dtype} at opset {opset}, seed {seed}, in {type(runner)}: {rewrite.changed}")
                    raise
                answers += 1
    assert answers


@pytest.mark.parametrize(("op_type", "limit"), [("ReduceMax", -(2**63)), ("ReduceMin", 2**63 - 1), ("ReduceL1", 0)])
def test_an_exact_reduction_of_no_integers(op_type, limit):
    check(*one_node(op_type, [np.zeros((2, 0), np.int64)], 18, axes=[1], keepdims=0), [np.int64([limit] * 2)])
