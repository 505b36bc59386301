"""What a server pays before its first answer, and in memory. Each start is measured in a new process."""

import json
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ort_lite._base.signals import scratch_folder
from ort_lite._cli.contenders import Contender
from ort_lite._cli.display import duration_text, print_table

_SCRIPT = Path(__file__).with_name("fresh_process.py")


class Start(NamedTuple):
    """The times are in seconds, and the memory in bytes."""

    imports: float
    opening: float
    first_run: float
    peak_memory: int


def measure_start(contender: Contender, feeds: Any, operators: Sequence[str]) -> Start:
    with scratch_folder() as folder:
        (folder / "feeds.pickle").write_bytes(pickle.dumps(feeds))
        job = contender._asdict() | {"operators": operators, "path": sys.path, "started": time.monotonic()}
        (folder / "job.json").write_text(json.dumps(job))
        status, errors = _run([sys.executable, "-P", str(_SCRIPT), str(folder)])
        if status:
            reason = errors.strip().rpartition("\n")[2] or f"its status is {status}"
            raise ChildProcessError(f"a new process could not run {contender.model}: {reason}")
        return Start(*json.loads((folder / "costs.json").read_text()))


def _run(command: Sequence[str]) -> tuple[int, str]:
    """Ctrl-C reaches it once, from here and not from the terminal, and its operators get to clean up."""
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=subprocess.PIPE, process_group=0) as process:
        try:
            errors = process.communicate()[1]
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            process.communicate()
            raise
    return process.returncode, errors.decode(errors="replace")


def print_starts(starts: Mapping[str, Start]) -> None:
    rows = [
        (label, *map(duration_text, [*durations, sum(durations)]), f"{memory / 1e6:.0f} MB")
        for label, (*durations, memory) in starts.items()
    ]
    headings = ["model", "imports", "opening", "first run", "to the first result", "peak memory"]
    print_table("Starting, in a new process", headings, rows)
