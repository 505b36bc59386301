"""``ort-lite bench``."""

import functools
import statistics
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import onnxruntime

from ort_lite._cli import startup
from ort_lite._cli.contenders import Contender
from ort_lite._cli.display import abridged, duration_text, print_left_out, print_regions, print_table, shape_text
from ort_lite._cli.inputs import Feeds
from ort_lite._cli.profiles import NodeTime, profile
from ort_lite._cli.requests import print_requests, serve
from ort_lite._cli.sizes import Sizes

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
    sizes = Sizes.of(options.dim, allow_ranges=True)
    subject = Contender.of(options.model, options, sizes, options.fuse)
    plain = Contender.of(options.model, options, sizes, fuse=False)
    stock = Contender(options.model, options.threads)
    plain_label = "unfused" if options.fuse else "compiled" if subject.library else "ort-lite"
    sessions = {plain_label: plain.open(quiet_options() if options.fuse or sizes.ranges else None)}
    feeds = Feeds(options.input, sizes, sessions[plain_label])
    feeds.print()
    sessions[plain_label].run(None, feeds.usual)  # so that an error comes from this process, as it is

    start = functools.partial(startup.measure_start, feeds=feeds.usual, operators=options.ops)
    starts = {} if subject.library else _start_on_stock(stock, start)
    if not (options.fuse and starts):
        starts[plain_label] = start(plain)
    if options.fuse:  # before this process fills the cache
        starts |= {"fused, first start": start(subject), "fused, next start": start(subject)}
        sessions["fused"] = subject.open(quiet_options())
    startup.print_starts(starts)

    if sizes.ranges:
        _print_requests({"stock": stock} if "stock" in starts else {}, sessions, feeds, options.seconds)
    durations = time_in_turn(list(sessions.values()), feeds.usual, options.seconds)
    if options.fuse:
        print_regions(sessions["fused"].custom_nodes())
        print_left_out(sessions["fused"].custom_nodes(), sessions["fused"]._opening.fusion.declined)
    del sessions  # an idle pool would spin beside the next session
    if options.fuse:
        _print_before_and_after(plain, subject, feeds.usual)
        print_times("Time a run", ["unfused", "fused"], durations)
    else:
        _print_profile(subject, feeds.usual, *durations)


def _start_on_stock(stock: Contender, start: Callable[[Contender], startup.Start]) -> dict[str, startup.Start]:
    try:
        return {"stock": start(stock)}
    except ChildProcessError:
        print("The stock runtime cannot run this model; `ort-lite inspect` says why.\n")
        return {}


def _print_requests(
    rivals: dict[str, Contender], sessions: dict[str, onnxruntime.InferenceSession], feeds: Feeds, seconds: float
) -> None:
    """A rival takes the place of the unfused session."""
    served = {label: rival.open(quiet_options()) for label, rival in rivals.items()}
    served |= {label: session for label, session in sessions.items() if not (rivals and label == "unfused")}
    print_requests(list(served), [request for request, _ in serve(served, feeds, seconds)])


def _print_profile(contender: Contender, feeds: Any, durations: Sequence[float]) -> None:
    low, median, high = statistics.quantiles(durations)
    spread = f"half of {len(durations)} runs took {duration_text(low)} to {duration_text(high)}"
    print(f"Median {duration_text(median)} a run; {spread}.\n")
    nodes = profile(contender.open, feeds)
    _print_operators("Time by operator", nodes)
    _print_costliest("The costliest nodes", nodes)


def _print_before_and_after(plain: Contender, fused: Contender, feeds: Any) -> None:
    _print_operators("Time by operator before fusion", profile(plain.open, feeds))
    nodes = profile(fused.open, feeds)
    _print_operators("Time by operator after fusion", nodes)
    _print_costliest("The costliest nodes and regions after fusion", nodes)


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
