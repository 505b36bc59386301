"""What fusing a whole model costs in time to open and in memory, each measured in a new process."""

import json
import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

from benchmarks import zoo
from benchmarks.measuring import shown

Row = dict[str, str]


class _Costs(NamedTuple):
    seconds: float
    peak_opening: float
    peak_running: float


def _costs(model: zoo.Model, peer: str, options: Namespace, **environment: str) -> _Costs:
    arguments = [model.name, model.path(), peer, str(max(options.threads))]
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.fresh_process", *arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | environment,
    )
    return _Costs(**json.loads(printed))


def _against(figure: float, limit: float) -> str:
    return f"{limit:.1f}, {'met' if figure <= limit else 'missed'}"


def opening(options: Namespace) -> list[Row]:
    """The times include the imports, and whatever the first run takes beyond the second."""
    rows = []
    for model in shown(zoo.chosen(options.only), "Opening"):
        with tempfile.TemporaryDirectory() as cache:
            cold = _costs(model, "ours", options, ORT_LITE_CACHE=cache).seconds
            warm = _costs(model, "ours", options, ORT_LITE_CACHE=cache).seconds
        stock = _costs(model, "stock", options).seconds
        rows.append(
            {
                "Model": model.title,
                "Stock, s": f"{stock:.1f}",
                "Cold cache, s": f"{cold:.1f}",
                "Cold target": _against(cold, stock + (45 if model.name == "kokoro" else 15)),
                "Warm cache, s": f"{warm:.1f}",
                "Warm target": _against(warm, 2.5 * stock + 2),
            }
        )
    return rows


def memory(options: Namespace) -> list[Row]:
    """The peak resident memory of the whole process, with a warm cache."""
    rows = []
    for model in shown(zoo.chosen(options.only), "Memory"):
        _costs(model, "ours", options)  # fills the cache
        ours, stock = _costs(model, "ours", options), _costs(model, "stock", options)
        running = ours.peak_running / stock.peak_running
        rows.append(
            {
                "Model": model.title,
                "Stock running, MB": f"{stock.peak_running:.0f}",
                "Ours running, MB": f"{ours.peak_running:.0f}",
                "Ratio": f"{running:.2f}",
                "Target": _against(running, 1.1),
                "Ratio while opening": f"{ours.peak_opening / stock.peak_opening:.2f}",
            }
        )
    return rows
