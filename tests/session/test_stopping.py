"""An endless compiled loop stops for ``RunOptions.terminate`` and for a signal."""

import signal
import threading

import numpy as np
import onnxruntime
import pytest
from compiling import operator_for, run_on, session_of

import ort_lite
from support import node_model, quiet_options

ENDING, ENDLESS = np.full(2000, 6), np.append(np.full(1999, 6), 0)


def collatz_steps(starts):
    """It never ends for 0. The threads share its turns, so the run's own thread may not be the one that is stuck."""
    counts = np.zeros_like(starts)
    for i in range(len(starts)):
        n = starts[i]
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            counts[i] += 1
    return counts


def halved_to_ones(x):
    while (x != 1).any():
        x = np.where(x > 1, x // 2, x)
    return x


def terminating_soon():
    options = onnxruntime.RunOptions()
    threading.Timer(0.02, setattr, (options, "terminate", True)).start()
    return options


@pytest.mark.parametrize(("function", "threads"), [(collatz_steps, 1), (collatz_steps, 4), (halved_to_ones, 1)])
def test_terminate(function, threads):
    session = session_of(function, ENDING, shapes="dynamic", threads=threads)
    for _ in range(threads):  # the pool's threads may start before the run's own does
        with pytest.raises(Exception, match="terminate flag"):
            session.run(None, {"x0": ENDLESS}, terminating_soon())
    np.testing.assert_array_equal(run_on(session, ENDING)[0], function(ENDING))


def test_terminate_in_the_parallel_mode():
    model, _ = node_model(operator_for(collatz_steps, [ENDING]).schema.title, [ENDING], 1, "dynamic")
    options = quiet_options(1)
    options.execution_mode, options.inter_op_num_threads = onnxruntime.ExecutionMode.ORT_PARALLEL, 2
    with pytest.raises(Exception, match="terminate flag"):
        ort_lite.InferenceSession(model, options).run(None, {"x0": ENDLESS}, terminating_soon())


@pytest.mark.parametrize("threads", [1, 4])
def test_ctrl_c(threads):
    session = session_of(collatz_steps, ENDING, shapes="dynamic", threads=threads)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.02, signal.raise_signal, (signal.SIGINT,))
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start() or run_on(session, ENDLESS)
    finally:
        signal.signal(signal.SIGINT, previous)
    np.testing.assert_array_equal(run_on(session, ENDING)[0], collatz_steps(ENDING))


@pytest.mark.sweep
def test_an_error_ends_the_endless_turns_after_it():
    def checked_steps(starts):
        counts = np.zeros_like(starts)
        for i in range(len(starts)):
            for _ in range(starts[i] * 2**22 * (i == 0)):  # so that other threads have begun
                counts[i] = counts[i] * 3 + 1
            ort_lite.require(starts[i] < 9, "too large")
            while starts[i] == 0:
                counts[i] += 1
        return counts

    session = session_of(checked_steps, ENDING[:0], results=[ENDING], shapes="dynamic", threads=4)
    with pytest.raises(Exception, match="ValueError: too large"):
        run_on(session, np.append(9, np.zeros(1999, np.int64)))
