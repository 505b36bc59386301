"""``ort-lite bench``."""

import functools
import statistics
import time
import warnings
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_lite import InferenceSession
from ort_lite._cli import inputs
from ort_lite._cli.display import duration_text, print_table, shape_text
from ort_lite._cli.profiling import NodeTime, profile

_LEAST_RUNS = 5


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
    open_session = functools.partial(InferenceSession, options.model, threads=options.threads, kernels=options.kernels)
    session = open_session()
    given = inputs.read_inputs(options.input, session)
    feeds = given | _generate(session.get_inputs(), given, options.dim)
    rows = [
        (name, array.dtype, shape_text(array.shape), "file" if name in given else "generated")
        for name, array in feeds.items()
        if isinstance(array, np.ndarray)
    ]
    print_table("Inputs", ["name", "type", "shape", "from"], rows)
    durations = time_calls(functools.partial(session.run, None, feeds), options.seconds)
    low, median, high = statistics.quantiles(durations)
    spread = f"half of {len(durations)} runs took {duration_text(low)} to {duration_text(high)}"
    print(f"Median {duration_text(median)} a run; {spread}.\n")
    del session  # an idle pool would spin beside the next session
    print_table(
        "Time by operator, under the runtime's profiler",
        ["operator", "path", "nodes", "time a run", "share"],
        _by_operator(profile(open_session, feeds)),
    )


def _generate(declared: list[Any], given: dict[str, Any], settings: list[str]) -> dict[str, Any]:
    missing = [found for found in declared if found.name not in given]
    sizes = _named_sizes(declared, given, settings)
    _announce_open_sizes(missing, sizes)
    generator, feeds = np.random.default_rng(0), {}
    for found in missing:
        if inputs.is_sequence(found):
            raise ValueError(
                f"input {found.name!r} is a {found.type}, which cannot be generated; give it as a .pb file"
            )
        dtype = inputs.dtype_of(found)
        shape = [size if isinstance(size, int) else sizes.get(size, 1) for size in found.shape]
        # Integers are usually indices or lengths, for which 1 is the safest guess.
        values = generator.random(shape) if dtype.kind == "f" else np.full(shape, "text" if dtype.kind == "O" else 1)
        feeds[found.name] = np.asarray(values, dtype)
    return feeds


def _named_sizes(declared: list[Any], given: dict[str, Any], settings: list[str]) -> dict[str, int]:
    """From the inputs that files give, and then from --dim."""
    sizes: dict[str, int] = {}
    for found in declared:
        if isinstance(array := given.get(found.name), np.ndarray):
            sizes |= {name: size for name, size in zip(found.shape, array.shape, strict=False) if isinstance(name, str)}
    names = {size for found in declared if found.name not in given for size in found.shape if isinstance(size, str)}
    for setting in settings:
        name, _, size = setting.rpartition("=")
        if name not in names or not size.isdecimal():
            raise ValueError(f"--dim {setting}: give NAME=N, with a name among ({', '.join(sorted(names))})")
        sizes[name] = int(size)
    return sizes


def _announce_open_sizes(missing: list[Any], sizes: dict[str, int]) -> None:
    names = dict.fromkeys(size for found in missing for size in found.shape if isinstance(size, str))
    if unset := [name for name in names if name not in sizes]:
        used = ", ".join(f"{name}=1" for name in unset)
        warnings.warn(f"the model leaves sizes open, so this uses {used}; set them with --dim NAME=N", stacklevel=1)
    if unnamed := [repr(found.name) for found in missing if None in found.shape]:
        warnings.warn(
            f"the model leaves unnamed sizes open in {', '.join(unnamed)}, so this uses 1; set them with --input",
            stacklevel=1,
        )


def _by_operator(nodes: list[NodeTime]) -> list[tuple[Any, ...]]:
    groups: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for node in nodes:
        groups[node.op_type, node.path].append(node.seconds)
    whole = sum(node.seconds for node in nodes) or 1
    return [
        (*operator, len(times), duration_text(sum(times)), f"{sum(times) / whole:.1%}")
        for operator, times in sorted(groups.items(), key=lambda group: sum(group[1]), reverse=True)
    ]
