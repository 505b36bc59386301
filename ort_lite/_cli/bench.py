"""``ort-lite bench``."""

import functools
import statistics
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import onnxruntime

from ort_lite import InferenceSession
from ort_lite._cli import inputs
from ort_lite._cli.display import abridged, duration_text, print_left_out, print_regions, print_table, shape_text
from ort_lite._cli.profiles import NodeTime, profile

_LEAST_RUNS = 5
_NODES_SHOWN = 10


def quiet_options() -> onnxruntime.SessionOptions:
    """For a session that is timed beside another: its pool spins during a run, but not after it."""
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return settings


def time_in_turn(sessions: Sequence[onnxruntime.InferenceSession], feeds: Any, seconds: float) -> list[list[float]]:
    """Each session's durations, of as many runs as fit in that time for each. Taking turns cancels slow drifts."""
    for session in sessions:
        session.run(None, feeds)
    durations: list[list[float]] = [[] for _ in sessions]
    deadline = time.perf_counter() + seconds * len(sessions)
    while len(durations[0]) < _LEAST_RUNS or time.perf_counter() < deadline:
        for session, own in zip(sessions, durations, strict=True):
            start = time.perf_counter()
            session.run(None, feeds)
            own.append(time.perf_counter() - start)
    return durations


def print_times(title: str, labels: Sequence[str], durations: Sequence[Sequence[float]]) -> None:
    """The speed is the first one's time over each one's."""
    rows = []
    for label, own in zip(labels, durations, strict=True):
        low, median, high = statistics.quantiles(own)
        speed = statistics.median(durations[0]) / median
        rows.append((label, duration_text(median), f"{duration_text(low)} to {duration_text(high)}", f"{speed:.2f}"))
    print_table(title, ["model", "median", f"half of {len(durations[0])} runs", "speed"], rows)


def bench(options: Namespace) -> None:
    open_session = functools.partial(InferenceSession, options.model, threads=options.threads, kernels=options.kernels)
    if options.fuse:
        _before_and_after(open_session, options)
        return
    session = open_session()
    feeds = inputs.given_and_generated(options, session)
    (durations,) = time_in_turn([session], feeds, options.seconds)
    low, median, high = statistics.quantiles(durations)
    spread = f"half of {len(durations)} runs took {duration_text(low)} to {duration_text(high)}"
    print(f"Median {duration_text(median)} a run; {spread}.\n")
    del session  # an idle pool would spin beside the next session
    nodes = profile(open_session, feeds)
    _print_operators("Time by operator", nodes)
    _print_costliest("The costliest nodes", nodes)


def _before_and_after(open_session: Callable[..., InferenceSession], options: Namespace) -> None:
    plain = open_session(quiet_options())
    feeds = inputs.given_and_generated(options, plain)
    fused = open_session(quiet_options(), fuse=True)
    durations = time_in_turn([plain, fused], feeds, options.seconds)
    print_regions(fused.custom_nodes())
    print_left_out(fused.custom_nodes(), fused._opening.fusion.declined)
    del plain, fused
    _print_operators("Time by operator before fusion", profile(open_session, feeds))
    nodes = profile(functools.partial(open_session, fuse=True), feeds)
    _print_operators("Time by operator after fusion", nodes)
    _print_costliest("The costliest nodes and regions after fusion", nodes)
    print_times("Time a run", ["unfused", "fused"], durations)


def _cost(seconds: float, nodes: list[NodeTime]) -> tuple[str, str]:
    whole = sum(node.seconds for node in nodes) or 1
    return duration_text(seconds), f"{seconds / whole:.1%}"


def _print_operators(title: str, nodes: list[NodeTime]) -> None:
    groups: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for node in nodes:
        groups["regions" if node.replaced else node.op_type, node.path].append(node.seconds)
    rows = [
        (*operator, len(times), *_cost(sum(times), nodes))
        for operator, times in sorted(groups.items(), key=lambda group: sum(group[1]), reverse=True)
    ]
    print_table(f"{title}, under the runtime's profiler", ["operator", "path", "nodes", "time a run", "share"], rows)


def _print_costliest(title: str, nodes: list[NodeTime]) -> None:
    rows = [
        (
            node.name,
            f"region of {abridged(node.replaced)}" if node.replaced else node.op_type,
            " ".join(map(shape_text, node.input_shapes)),
            " ".join(map(shape_text, node.output_shapes)),
            *_cost(node.seconds, nodes),
        )
        for node in sorted(nodes, key=lambda node: node.seconds, reverse=True)[:_NODES_SHOWN]
    ]
    print_table(title, ["node", "operator", "inputs", "outputs", "time a run", "share"], rows)
