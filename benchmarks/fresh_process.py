"""``python -m benchmarks.fresh_process stock|ours MODEL FEEDS.npz THREADS``: opens a model and runs it twice.

It prints the clock at the first result, and the peak of its resident memory in megabytes.
"""

import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np


def _open(peer: str, path: str, threads: int) -> Any:
    """Each imports what it needs here, so that the imports count."""
    if peer == "ours":
        import ort_lite

        return ort_lite.InferenceSession(path, threads=threads, fuse=True)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options)


def main(peer: str, path: str, feeds_path: str, threads: str) -> None:
    feeds = dict(np.load(feeds_path))
    session = _open(peer, path, int(threads))
    session.run(None, feeds)
    first_result = time.monotonic()
    session.run(None, feeds)  # the runtime plans its memory in the first run, and allocates it in the second
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(first_result, int(kilobytes) * 1024 / 1e6)


if __name__ == "__main__":
    main(*sys.argv[1:])
