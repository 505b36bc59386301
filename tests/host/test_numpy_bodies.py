"""Whatever a body does, the host survives."""

import ctypes
import functools
import logging
import os
import re
import signal
import sys
import time
from importlib.util import find_spec

import numpy as np
import pytest
import scipy.special
from authoring import F32, run, session_for, unary
from onnx.helper import make_node as node

from ort_lite import InferenceSession, onnx_op, ops
from support import assert_same, f32, model_of, normal, python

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
    with pytest.raises(
        Exception, match=rf"node 'the_node' \(test::Unary\): {shown} \(.*test_numpy_bodies.py:\d+ in body\)"
    ):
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


def add_one_at(x):
    np.add.at(x, [0, 1], 1)


def add_one_in_torch(x):
    import torch

    torch.from_numpy(x).add_(1)


class AddsOne:
    def __call__(self, x):
        add_one_at(x)


def add_one_by_address(x):
    (ctypes.c_float * 2).from_address(x.ctypes.data)[:] = (x + 1).tolist()


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize(
    "write",
    [
        add_one_at,
        AddsOne(),
        AddsOne().__call__,
        functools.partial(lambda at, x: at(x, [0, 1], 1), np.add.at),
        add_one_by_address,
        pytest.param(add_one_in_torch, marks=pytest.mark.skipif(not find_spec("torch"), reason="it needs torch")),
    ],
)
def test_a_write_past_the_read_only_flag_is_seen_by_no_other_node(write):
    steps = {}

    @onnx_op("test::Next")
    def following(x: F32) -> F32:
        steps["write"](x)
        return x.copy()

    nodes = [node("Neg", "x", "a"), node("Next", "a", "b", domain="test"), node("Sub", "ba", "y")]
    session = InferenceSession(model_of(nodes, {"x": f32([5, 7])}, ["y"]))
    steps["write"] = write
    assert session.run(None, {"x": f32([5, 7])})[0].tolist() == [1, 1]


def test_a_body_that_calls_a_ufunc_of_scipy_still_gets_views():
    addresses = []
    run(unary(lambda x: addresses.append(x.ctypes.data) or scipy.special.erf(x)), X)
    assert addresses == [X.ctypes.data]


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


@HOSTS
def test_an_exception_shows_each_call_that_led_to_it_and_its_cause(host):
    def inner():
        try:
            return {}["key"]
        except KeyError as error:
            raise ValueError("too deep") from error

    def middle(x):
        return inner()

    with pytest.raises(Exception, match="too deep") as caught:
        run(unary(middle), X, host=host)
    lines = [re.sub(r"/\S*/", "", line) for line in str(caught.value).splitlines()]
    first = inner.__code__.co_firstlineno
    assert lines[0].endswith(f"ValueError: too deep (test_numpy_bodies.py:{first + 4} in inner)")
    assert lines[1] == f"  called from test_numpy_bodies.py:{first + 7} in middle"
    assert re.fullmatch(r"  called from authoring.py:\d+ in operator", lines[2])
    assert lines[3:] == [f"  caused by KeyError: 'key' (test_numpy_bodies.py:{first + 2} in inner)"]


def test_a_very_deep_traceback_keeps_both_ends():
    def descend(depth):
        return descend(depth - 1) if depth else 1 // 0

    with pytest.raises(Exception, match=r"(?s)ZeroDivisionError.* in descend\).*\.\.\. 90 more.* in operator$"):
        run(unary(lambda x: descend(100)), X)


def test_the_place_of_an_error_is_in_a_built_in_operator_but_never_in_numpy_or_the_core():
    with pytest.raises(Exception, match=r"index 5 .*\(.*/ops/\w+\.py:\d+ in \w+\)") as caught:
        run(ops.gather, X, np.array(5), kernels="numpy")
    assert all("/ops/" in line for line in str(caught.value).splitlines())
    with pytest.raises(Exception, match=r"LinAlgError: .* \(.*authoring.py:\d+ in operator\)$"):
        run(unary(np.linalg.inv), X)


def test_a_body_goes_on_after_a_breakpoint(tmp_path):
    result = python(
        """
        import io, sys
        from authoring import run, unary
        from support import f32

        def helper(part):
            breakpoint()
            return part * 2

        for commands in ("c", "p part\\nview = part[::-1]\\nup\\nc", "n\\nn\\nn\\nc"):
            sys.stdin = io.StringIO(commands + "\\n")
            print(run(unary(lambda x: helper(x[1:])), f32([1, 2])), file=sys.stderr)
        """,
        PYTHONBREAKPOINT="pdb.set_trace",
        HOME=tmp_path,
    )
    assert result.stderr == "[4.]\n" * 3


def test_a_logged_exception_is_not_a_kept_input(caplog):
    def body(x):
        try:
            return x[5]
        except IndexError:
            logging.exception("carrying on")
            return x + 1

    assert run(unary(body), f32(1)) == 2
    assert caplog.records[0].exc_info[0] is IndexError
