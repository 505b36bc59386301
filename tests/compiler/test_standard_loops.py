"""Loops and branches on the data, as ONNX's Loop and If on a stock runtime."""

import re

import generated_control_flow as generated
import numpy as np
import onnx
import pytest
from compiling import assert_like_numpy, operator_for, run_on, with_numpy
from lowering import lowered, stock_session

from ort_lite import graphs
from support import IS_SOAK

rng = np.random.default_rng(0)


def numbers(*shape):
    return rng.integers(-9, 10, shape).astype(np.float32)


def smoothed(x):
    y = np.zeros_like(x)
    for t in range(1, len(x)):
        y[t] = x[t] + y[t - 1] / 2
    return y


def running_totals(x):
    total, totals = x.sum(0), []
    for row in x:
        total = total - row
        totals.append(total)
    return np.stack(totals), total


def halved_until_small(x):
    count = 0
    while abs(x).sum() > 3:
        x, count = x / 2, count + 1
    return x, np.int64(count)


def shrinking(x):
    rest, kept = x.ravel(), []
    while rest.size:
        kept.append(rest[0])
        rest = rest[abs(rest - rest[0]) > 2]
    return np.array(kept, np.float32)


def first_large(x):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            if x[i, j] < 0:
                continue
            if x[i, j] > 7:
                return np.array([i, j])
    return np.array([-1, -1])


def chosen(x):
    scale = x.sum(1, keepdims=True)
    if x.sum() > 0:
        return (x * scale)[:1]
    return x + scale


def each_selection(x):
    positive, total = x[x > 0], np.float32(0)
    for t in range(len(positive)):
        total += positive[: t + 1].max()
    return total


BODIES = [smoothed, running_totals, halved_until_small, shrinking, first_large, chosen, each_selection]


@pytest.mark.parametrize("opset", [21, pytest.param(11, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("body", BODIES)
def test_one_model_serves_every_size(body, opset):
    model = lowered(body, [numbers(4, 6)], is_open=True, opset=opset)
    onnx.checker.check_model(model, full_check=True)
    assert {"Loop", "If"} & {node.op_type for node in model.graph.node}
    session = stock_session(model)
    for shape in [(4, 6), (9, 5), (7, 2), (1, 1), (2, 1), (3, 0), *[(0, 4)] * (body is not running_totals)]:
        x = numbers(*shape)
        assert_like_numpy(run_on(session, x), with_numpy(body, x))


def test_two_nodes_each_get_a_loop_and_share_a_function():
    x, graph = numbers(5, 3), graphs.Graph()
    operator = operator_for(smoothed, [x])
    (once,) = graph.call(operator, graph.input("x0", np.float32, [None, 3]))
    graph.output("y", graph.call(operator, once)[0])
    for model in (graph.model(), graphs.lower(graph.model()).model):
        assert_like_numpy(run_on(stock_session(model), x), [smoothed(smoothed(x))])


def test_an_index_is_checked_only_in_the_turns_that_run():
    def body(x):
        at = 0
        while x[at] > 0:
            at += 1
        return x[at]

    session = stock_session(lowered(body, [np.float32([1, -1])], is_open=True))
    assert run_on(session, np.float32([1, 2, -3]))[0] == -3
    with pytest.raises(Exception, match="out of data bounds"):
        run_on(session, np.float32([1, 2, 3]))


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(300) if IS_SOAK else [16, 18, 37])
def test_random_bodies(seed):
    """The standard form need not fail where numpy does."""
    source, body = generated.generate(seed)
    cases = list(generated.inputs_for(seed))
    print(source)
    try:
        session = stock_session(lowered(body, cases[0], is_open=True, results=generated.TYPES))
    except (TypeError, ValueError) as error:
        assert re.search("may be another array too|may be an input|sizes that are open|branches on a size", str(error))
        pytest.skip("the body is rightly refused")
    for inputs in cases:
        try:
            expected = with_numpy(body, *inputs)
        except (ArithmeticError, IndexError, ValueError):
            continue
        assert_like_numpy(run_on(session, *inputs), expected, tolerance=0)
