"""The memory that the bridge lends to kernels."""

import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from authoring import I64, session_for

from ort_lite import kernels, onnx_op

pytestmark = pytest.mark.bridge


def count_intact(counts, mark):
    """Fills two arrays, and counts the elements that still have their values."""
    first, second = kernels.scratch(counts[0], np.int64), kernels.scratch(counts[1], np.int64)
    for at in range(first.size):
        first[at] = mark
    for at in range(second.size):
        second[at] = -mark
    intact = 0
    for at in range(first.size):
        intact += first[at] == mark
    for at in range(second.size):
        intact += second[at] == -mark
    return intact


def in_tasks(start, stop, counts, y):
    for task in range(start, stop):
        y[task] = count_intact(counts, task + 2)


@pytest.fixture(scope="module")
def session():
    @onnx_op("test::Scratch")
    def operator(counts: I64) -> I64: ...

    @operator.kernel
    def resize(counts, out):
        y = out.allocate((counts[2] + 1,))
        y[counts[2]] = count_intact(counts, 1)
        kernels.parallel(in_tasks, counts[2], 1 << 20, counts, y)

    return session_for(operator, np.zeros(3, np.int64), threads=3)[0]


def test_no_two_requests_share_memory_whatever_their_sizes(session):
    sizes = [0, 200, 3000, 200_000, 300_000]
    requests = [np.array([first, second, 8]) for first in sizes for second in sizes]
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda counts: session.run(None, {"x0": counts})[0].tolist(), requests)
        assert list(results) == [[counts[:2].sum()] * 9 for counts in requests]


def test_a_run_does_not_fault_in_its_scratch_memory_again(session):
    feeds = {"x0": np.array([100_000, 5_000_000, 0])}  # 10,000 pages, which malloc would map anew
    for _ in range(2):
        session.run(None, feeds)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    session.run(None, feeds)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 10
