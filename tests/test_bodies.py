"""Whatever a body does, the host survives."""

import os
import signal
import sys
import time

import numpy as np
import pytest
from authoring import F32, run, session_for, unary

from ort_lite import onnx_op, ops
from support import assert_same, f32, normal

pytestmark = pytest.mark.bridge
HOSTS = pytest.mark.parametrize("host", ["bridge", "extensions"])
X = normal(3, 4)


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@HOSTS
@pytest.mark.parametrize(
    ("error", "shown"),
    [
        (KeyError("né"), "KeyError: 'né'"),
        (SystemExit(3), "SystemExit: 3"),
        (MemoryError(), "MemoryError"),
        (ValueError("a\0b \udc80 %s"), r"ValueError: a\\0b .* %s"),
        (ValueError("é" * 9000), "ValueError: é+"),
        (Unprintable(), "Unprintable.*"),
    ],
)
def test_an_exception_names_the_node_the_type_the_message_and_the_place(host, error, shown):
    def body(x):
        if x.size:
            raise error
        return x

    session, feeds = session_for(unary(body), X, host=host)
    with pytest.raises(Exception, match=rf"node 'the_node' \(test::Unary\): {shown} \(.*test_bodies.py:\d+ in body\)"):
        session.run(None, feeds)
    assert session.run(None, {"x0": X[:0]})[0].shape == (0, 4)


@HOSTS
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x.astype(np.float64), "output 0 is float64, but is declared float32; convert it with .astype"),
        (lambda x: x.view(np.int32), "is int32"),
        (lambda x: None, "is NoneType"),
        (lambda x: 1.0, "is float, but must be a plain numpy array"),
        (lambda x: (x, x), "is tuple"),
        (lambda x: np.ma.masked_less(x.copy(), 0), "is MaskedArray"),
    ],
)
def test_a_wrong_result_is_never_cast(host, body, message):
    with pytest.raises(Exception, match=message):
        run(unary(body), X, host=host)


@HOSTS
def test_a_wrong_count_or_declared_shape(host):
    @onnx_op("test::Pair")
    def pair(x: F32) -> tuple[F32, F32]:
        return (x,) * len(x)

    with pytest.raises(Exception, match="the node has 2 outputs, but the body returned 3"):
        run(pair, X, outputs=2, host=host)
    turned = unary(np.transpose)
    turned.shape(lambda x: x.shape)
    with pytest.raises(Exception, match=r"has the shape \[4, 3\], but the shape rule gives \[3, 4\]"):
        run(turned, X, host=host)


@HOSTS
@pytest.mark.parametrize(
    "body",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[::-1, ::2],
        lambda x: np.broadcast_to(x[0], (5, 2, 4)),
        lambda x: x.max(),
        lambda x: x.astype(">f4"),
        lambda x: x[:0],
    ],
)
def test_views_and_scalars_come_out_right(host, body):
    assert_same(run(unary(body), X, host=host), np.asarray(body(X), np.float32))


def test_a_body_sees_the_callers_own_memory():
    addresses = []
    run(unary(lambda x: addresses.append(x.ctypes.data) or x), X)
    assert addresses == [X.ctypes.data]


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.fill(0),
        lambda x: x.__iadd__(1),
        lambda x: x.T.sort(),
        lambda x: x.setflags(write=True),
    ],
)
def test_writing_to_an_input_says_to_copy(write):
    def body(x):
        write(x)
        return x

    x = X.copy()
    with pytest.raises(Exception, match=r"write to a \.copy\(\), or pass copy_inputs=True"):
        run(unary(body), x)
    run(unary(body, copy_inputs=True), x)
    assert_same(x, X)


def test_ufunc_at_cannot_write_through_the_read_only_flag():
    @onnx_op("test::Scatter")
    def scatter(x: F32, *, copy: bool) -> F32:
        x = x.copy() if copy else x
        np.add.at(x, [0, 0], 1)
        return x

    x = f32([0, 0])
    with pytest.raises(Exception, match=r"write to a \.copy\(\)"):
        run(scatter, x, attributes={"copy": 0})
    assert (x.tolist(), run(scatter, x, attributes={"copy": 1}).tolist()) == ([0, 0], [2, 0])


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[1:].T, memoryview])
def test_keeping_a_view_says_to_copy(part):
    kept = []
    with pytest.raises(Exception, match=r"kept a view of input 'x'.*keep a \.copy\(\)"):
        run(unary(lambda x: kept.append(part(x)) or x), X)
    assert_same(run(unary(lambda x: kept.append(part(x)) or x, copy_inputs=True), X), X)


def test_a_kept_input_no_longer_points_at_the_runtimes_memory():
    kept, x = [], X.copy()
    with pytest.raises(Exception, match="kept a view"):
        run(unary(lambda x: kept.append(x) or x), x)
    x[:] = 0
    assert_same(kept[0], X)


def test_garbage_and_tracebacks_are_not_mistaken_for_keeping():
    def with_a_cycle(x):
        cycle = [x]
        cycle.append(cycle)
        return x

    def failing(x):
        try:
            return x.missing
        except AttributeError as error:
            raise ValueError(x) from error

    assert_same(run(unary(with_a_cycle), X), X)
    with pytest.raises(Exception, match="ValueError") as caught:
        run(unary(failing), X)
    assert "kept" not in str(caught.value)


@HOSTS
def test_ctrl_c_stops_the_run(host):
    def body(x):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(30)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        run(unary(body), X, host=host)
    signal.signal(signal.SIGINT, previous)


def test_a_body_may_run_another_session():
    assert_same(run(unary(lambda x: run(ops.pow_fusion, x, f32(2), threads=2)), X), X * X)


def test_endless_recursion_through_a_session_is_an_error():
    session, feeds = session_for(unary(lambda x: session.run(None, {"x0": x})[0]), X)
    limit = sys.getrecursionlimit()
    with pytest.raises(Exception, match="node 'the_node'"):
        session.run(None, feeds)
    assert sys.getrecursionlimit() == limit


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_body_may_call_torch():
    torch = pytest.importorskip("torch")
    assert_same(run(unary(lambda x: torch.from_numpy(x).flip(0).numpy()), X), X[::-1])


@pytest.mark.parametrize("rule", [lambda x: (len(x),), lambda x: x[0].shape], ids=["len", "index"])
def test_a_shape_rule_that_takes_its_input_for_an_array_is_told_so(rule):
    operator = unary(abs)
    operator.shape(rule)
    with pytest.raises(Exception, match="gets a TensorSpec, not an array"):
        session_for(operator, normal(2))
