"""``ort-lite bench``."""

import json
import statistics
import tempfile
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from ort_lite import InferenceSession
from ort_lite._cli import arrays
from ort_lite._cli.display import duration_text, print_table, shape_text

_LEAST_RUNS, _PROFILED_RUNS = 5, 5


def time_calls(call: Callable[[], Any], seconds: float) -> list[float]:
    """The durations of as many calls as fit, after one to warm up."""
    call()
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(durations) < _LEAST_RUNS or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return durations


def bench(options: Namespace) -> None:
    session = InferenceSession(options.model, threads=options.threads)
    feeds = arrays.read_inputs(options.input, session)
    generated = _generate([found for found in session.get_inputs() if found.name not in feeds], options.dim)
    rows = [
        (name, array.dtype, shape_text(array.shape), "generated" if name in generated else "file")
        for name, array in (feeds | generated).items()
    ]
    print_table("Inputs", ["name", "type", "shape", "from"], rows)
    feeds |= generated
    low, median, high = statistics.quantiles(durations := time_calls(lambda: session.run(None, feeds), options.seconds))
    spread = f"half of {len(durations)} runs took {duration_text(low)} to {duration_text(high)}"
    print(f"Median {duration_text(median)} a run; {spread}.\n")
    paths = {(node.name, node.op_type): node.path for node in session.custom_nodes()}
    session = None  # type: ignore[assignment]  # an idle pool would spin beside the next session
    print_table(
        "Time by operator, under the runtime's profiler",
        ["operator", "path", "nodes", "time a run", "share"],
        _profile(options, feeds, paths),
    )


def _generate(inputs: list[Any], settings: list[str]) -> dict[str, Any]:
    names = {size for found in inputs for size in found.shape if isinstance(size, str)}
    sizes = {}
    for setting in settings:
        name, _, size = setting.rpartition("=")
        if name not in names or not size.isdecimal():
            raise ValueError(f"--dim {setting}: give NAME=N, with a name among ({', '.join(sorted(names))})")
        sizes[name] = int(size)
    generator, feeds = np.random.default_rng(0), {}
    for found in inputs:
        dtype, shape = (
            arrays.dtype_of(found),
            [size if isinstance(size, int) else sizes.get(size, 1) for size in found.shape],
        )
        # Integers are usually indices or lengths, for which 1 is the safest guess.
        values = generator.random(shape) if dtype.kind == "f" else np.full(shape, "text" if dtype.kind == "O" else 1)
        feeds[found.name] = np.asarray(values, dtype)
    return feeds


def _profile(options: Namespace, feeds: dict[str, Any], paths: dict[tuple[str, str], Any]) -> list[tuple[Any, ...]]:
    with tempfile.TemporaryDirectory() as folder:
        settings = onnxruntime.SessionOptions()
        settings.enable_profiling, settings.profile_file_prefix = True, f"{folder}/profile"
        session = InferenceSession(options.model, settings, threads=options.threads)
        for _ in range(1 + _PROFILED_RUNS):
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text(errors="replace"), strict=False)
    warm = next(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
    custom_types = {op_type: path for (_, op_type), path in paths.items()}
    times: defaultdict[tuple[str, str], defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time") and event["ts"] >= warm:
            name, op_type = event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]
            is_unnamed = name == f"{op_type}_{event['args'].get('node_index')}"
            path = paths.get((name, op_type)) or (custom_types.get(op_type) if is_unnamed else None) or "built-in"
            times[op_type, path][name] += event["dur"] / 1e6 / _PROFILED_RUNS
    totals = {key: sum(nodes.values()) for key, nodes in times.items()}
    whole = sum(totals.values()) or 1
    return [
        (*key, len(times[key]), duration_text(totals[key]), f"{totals[key] / whole:.1%}")
        for key in sorted(totals, key=totals.__getitem__, reverse=True)
    ]
