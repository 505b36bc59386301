"""A script that opens a model and runs it, as a server that has just started. See startup.py.

It imports ort-lite only if the model is to be opened with it, since that costs time and memory too.
"""

import json
import pickle
import re
import sys
import time
from pathlib import Path
from typing import Any


def _opener(job: dict[str, Any]) -> Any:
    """Does the imports."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    if job["keywords"] is not None:
        from ort_lite import InferenceSession

        if job["operators"]:
            from ort_lite._cli.user_operators import load_operators

            for source in job["operators"]:
                load_operators(source)
        return lambda: InferenceSession(job["model"], threads=job["threads"], **job["keywords"])

    def open_stock() -> Any:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = job["threads"] or 0
        if job["library"]:
            settings.register_custom_ops_library(job["library"])
        return onnxruntime.InferenceSession(job["model"], settings, ["CPUExecutionProvider"])

    return open_stock


def _measure(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    sys.path[:] = job["path"]
    open_session = _opener(job)
    imported = time.monotonic()
    session = open_session()
    opened = time.monotonic()
    with open(folder / "feeds.pickle", "rb") as file:
        feeds = pickle.load(file)
    fed = time.monotonic()
    session.run(None, feeds)
    first_run = time.monotonic() - fed
    session.run(None, feeds)  # the runtime allocates for its memory pattern in the second run
    # getrusage would count the parent's memory too.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    costs = imported - job["started"], opened - imported, first_run, int(kilobytes) * 1024
    (folder / "costs.json").write_text(json.dumps(costs))


if __name__ == "__main__":
    _measure(Path(sys.argv[1]))
