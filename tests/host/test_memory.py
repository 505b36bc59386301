"""Leaks and limits. `make soak` runs the long forms."""

import numpy as np
import pytest
from authoring import run

from ort_lite import ops
from support import IS_SOAK, f32, python

MEASURE = """
    import contextlib, gc, mmap, sys, numpy as np, onnxruntime
    from authoring import session_for
    from ort_lite import ops
    onnxruntime.set_default_logger_severity(4)
    onnxruntime.disable_telemetry_events()  # it queues megabytes of events about failures, which would hide a leak
    kernels, activity, count = sys.argv[1], sys.argv[2], int(sys.argv[3])

    def open_session():
        return session_for(ops.gather, np.ones((4, 4), "f"), np.array([1]), kernels=kernels)

    def fail():
        with contextlib.suppress(Exception):
            session.run(None, feeds | {"x1": np.array([9])})
            sys.exit("it did not fail")

    def resident(repeats):
        for _ in range(repeats):
            {"runs": lambda: session.run(None, feeds), "failures": fail, "sessions": open_session}[activity]()
        gc.collect()
        return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

    session, feeds = open_session()
    before = resident(100)
    print(resident(count) - before)
"""


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("kernels", ["compiled", "numpy"])
@pytest.mark.parametrize(("activity", "count"), [("runs", 1_000_000), ("failures", 100_000), ("sessions", 5000)])
def test_resident_memory_does_not_grow(kernels, activity, count):
    share = 1 if IS_SOAK else 5
    growth = int(python(MEASURE, kernels, activity, count // share, timeout=1800).stdout)
    print(f"{count // share} {activity}, {kernels}: {growth / 1e6:.2f} MB")
    assert growth < 10e6 / share


@pytest.mark.sweep
@pytest.mark.parametrize("kernels", ["compiled", "numpy"])
def test_an_output_too_large_is_an_error_under_a_memory_cap(kernels):
    python(
        """
        import resource, sys, numpy as np, pytest
        from authoring import session_for
        from ort_lite import ops

        features, box = np.ones((1, 2, 2, 4), "f"), np.zeros((1, 5), "f")
        pooling = [
            session_for(ops.roi_pooling, features, box, attributes=bins, kernels=sys.argv[1])
            for bins in ({"pooled_h": 2**17, "pooled_w": 2**17}, {"pooled_h": 2**40, "pooled_w": 2**40})
        ]
        session, feeds = session_for(ops.pow_fusion, np.ones((10**6, 1), "f"), np.ones(10**6, "f"), kernels=sys.argv[1])
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        for large, its_feeds in [*pooling, (session, feeds)]:
            with pytest.raises(Exception, match="node 'the_node'.*(MemoryError|too big)"):
                large.run(None, its_feeds)
        assert session.run(None, {"x0": np.full((1, 1), 3, "f"), "x1": np.full(1, 2, "f")})[0] == 9
        """,
        kernels,
        timeout=120,
    )


PAST = 2**32 + 38


@pytest.mark.parametrize("kernels", ["compiled", "numpy"])
def test_an_offset_past_32_bits(kernels):
    data = np.zeros(PAST, np.uint8)  # untouched pages take no memory
    data[-2:] = 7, 9
    assert run(ops.gather, data, np.array([PAST - 2, -1, 36]), kernels=kernels).tolist() == [7, 9, 0]
    features = np.zeros((2, 2**15, 2**16 + 1, 1), np.float16)
    features[1, -1, -1] = 5
    if kernels == "compiled" or IS_SOAK:
        attributes = {"pooled_h": 1, "pooled_w": 1, "scale": 4.0}
        box = np.array([[1, 8188, 16376, 8192, 16384]], np.float16)
        assert run(ops.roi_pooling, features, box, attributes=attributes, kernels=kernels).item() == 5


@pytest.mark.skipif(not IS_SOAK, reason="it writes 9 GB; `make soak` runs it")
def test_outputs_past_32_bits():
    x = np.zeros((PAST // 2, 2), np.float16)
    x[-1] = 3, 3
    assert [plane[-2:].tolist() for plane in run(ops.unstack, x, outputs=2, attributes={"axis": 1}, threads=2)] == [
        [0, 3]
    ] * 2
    assert run(ops.gather, x.reshape(1, -1), np.array(0), threads=2)[-3:].tolist() == [0, 3, 3]
    assert run(ops.pow_fusion, x, f32(2), threads=2)[-2:].tolist() == [[0, 0], [9, 9]]
    np.testing.assert_allclose(
        run(ops.log_softmax, x.ravel(), threads=2)[-3:], np.array([0, 3, 3]) - np.log(PAST), 1e-3
    )
