"""``python -m benchmarks.fresh_process MODEL PATH stock|ours THREADS``: opens and runs it, and prints the costs."""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import zoo


def _open(peer: str, path: str, threads: int) -> Any:
    """Each imports what it needs here, so that the imports count."""
    if peer == "ours":
        import ort_lite

        return ort_lite.InferenceSession(path, threads=threads, fuse=True)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options)


def _take_peak_megabytes() -> float:
    """The most resident memory since the last call."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    Path("/proc/self/clear_refs").write_text("5")
    return int(kilobytes) * 1024 / 1e6


def main(name: str, path: str, peer: str, threads: str) -> None:
    feeds = zoo.BY_NAME[name].inputs()
    start = time.perf_counter()
    session = _open(peer, path, int(threads))
    opened = time.perf_counter()
    peak_opening = _take_peak_megabytes()
    session.run(None, feeds)
    ran_once = time.perf_counter()
    session.run(None, feeds)
    first_run, second_run = ran_once - opened, time.perf_counter() - ran_once
    # A kernel may be compiled only when the first run shows its sizes.
    seconds = opened - start + max(first_run - second_run, 0)
    print(json.dumps({"seconds": seconds, "peak_opening": peak_opening, "peak_running": _take_peak_megabytes()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
