"""Every conformance test runs on each path.

With ORT_LITE_TEST_LIBRARY set, they run on that exported library, and with ORT_LITE_TEST_EMULATED too, under QEMU.
"""

import functools
import os
import sys

import numpy as np
import pytest
from emulation import EmulatedSession

from support import DOMAIN, assert_same, node_model, quiet_options, stock

LIBRARY = os.environ.get("ORT_LITE_TEST_LIBRARY")
IS_EMULATED = bool(os.environ.get("ORT_LITE_TEST_EMULATED"))
THREADS = (1, 2) if IS_EMULATED else (1, 2, 5)


def pytest_itemcollected(item):
    """One worker takes all of an operator's tests. Otherwise every worker would compile its kernels, side by side."""
    item.add_marker(pytest.mark.xdist_group(item.path.stem.removeprefix("test_")))
    given = getattr(item, "callspec", None) and item.callspec.params
    if given and given.get("run") == "compiled" and given.get("dtype") in (np.float16, np.float64):
        item.add_marker(pytest.mark.sweep)  # each type's kernel takes seconds to compile


@functools.lru_cache(maxsize=12)
def open_session(content, path, threads):
    if path == "exported":
        import onnx

        return (EmulatedSession if IS_EMULATED else stock)(onnx.load_model_from_string(content), LIBRARY, threads)
    import ort_lite

    keywords = {"host": "extensions"} if path == "extensions" else {"kernels": path}
    return ort_lite.InferenceSession(content, quiet_options(threads), **keywords)


class Runner:
    def __init__(self, path):
        self.path = path

    def has(self, *dtypes):
        lacking = {"extensions": np.float16, "exported": object, "compiled": object}.get(self.path)
        return lacking is None or all(np.dtype(dtype) != lacking for dtype in dtypes)

    def open(self, model, threads=1):
        return open_session(model.SerializeToString(), self.path, threads)

    def __call__(self, op_type, *inputs, outputs=None, shapes="dynamic", **attributes):
        """The outputs, which must be the same to the bit on every thread count."""
        model, feeds = node_model(f"{DOMAIN}::{op_type}", inputs, outputs or 1, shapes, **attributes)
        if not self.has(*(array.dtype for array in feeds.values())):
            pytest.skip(f"the {self.path} path does not have this type")
        first, *others = (
            self.open(model, threads).run(None, feeds) for threads in THREADS[: 1 if self.path == "extensions" else 3]
        )
        for results in others:
            for result, expected in zip(results, first, strict=True):
                assert_same(result, expected)
        return first if outputs else first[0]

    def refuses(self, message, op_type, *inputs, at_load=False, **keywords):
        """The error names the node and the operator. It comes at load where the model shows it."""
        pattern = rf"node 'the_node' \({DOMAIN}::{op_type}\): \w+Error: .*{message}"
        for shapes in ("unknown", "static"):
            with pytest.raises(Exception, match=pattern):
                self(op_type, *inputs, shapes=shapes, **keywords)
        if at_load and self.path != "exported":
            with pytest.raises(Exception, match=pattern):
                self.open(node_model(f"{DOMAIN}::{op_type}", inputs, shapes="static", **keywords)[0])


@pytest.fixture(scope="session", params=["exported"] if LIBRARY else ["compiled", "numpy", "extensions"])
def run(request):
    yield Runner(request.param)
    open_session.cache_clear()
    assert not (LIBRARY and "ort_lite" in sys.modules), "a conformance test must not import ort_lite"
