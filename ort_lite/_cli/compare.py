"""``ort-lite compare``."""

import functools
import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from ort_lite import CustomNode, InferenceSession
from ort_lite._base.signals import scratch_folder
from ort_lite._cli import inputs
from ort_lite._cli.bench import print_times, quiet_options, time_in_turn
from ort_lite._cli.contenders import Contender
from ort_lite._cli.display import abridged, print_table, printable, shape_text
from ort_lite._cli.inner_tensors import Probe
from ort_lite._cli.requests import print_requests, serve
from ort_lite._cli.run import named_arrays
from ort_lite._cli.sizes import Sizes, sizes_text
from ort_lite._host.options import WEIGHTS_KEY

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class _Run:
    """Every tensor of one model's run."""

    label: str
    probe: Probe
    tensors: Arrays

    def names(self) -> list[str]:
        return [name for name in self.probe.makers if name in self.tensors]

    def describe(self, name: str) -> str:
        node = self.probe.makers[name]
        kind = "region" if name in self.probe.shadows else f"{node.op_type} node"
        return f"{name!r}, from {kind} {node.name or node.output[0]!r}"


def compare(options: Namespace) -> None:
    if not options.tolerance >= 0:
        raise ValueError(f"--tolerance is {options.tolerance}, but must be 0 or more")
    if not options.other and os.path.isdir(options.model):
        raise ValueError(f"name the model to compare {options.model} with, as in `compare model.onnx {options.model}`")
    sizes = Sizes.of(options.dim, allow_ranges=True)
    other, fuse = options.other or options.model, options.fuse or not options.other
    first, second = Contender.of(options.model, options, sizes, False), Contender.of(other, options, sizes, fuse)
    is_one_model = fuse and os.path.samefile(options.model, other)
    labels = ["unfused", "fused"] if is_one_model else [options.model, f"{other}, fused" if fuse else other]
    if labels[0] == labels[1]:
        labels[1] += ", again"
    with scratch_folder() as folder:
        sessions = {labels[0]: first.open(quiet_options())}
        feeds = inputs.Feeds(options.input, sizes, sessions[labels[0]])
        feeds.print()
        saved = str(folder / "fused.onnx") if fuse and not first.library else ""
        sessions[labels[1]] = second.open(_saving_to(saved))
        if _signature(sessions[labels[0]]) != _signature(sessions[labels[1]]):
            raise ValueError(f"{other} does not take the same inputs: {inputs.expectation(sessions[labels[1]])}")
        outputs = _compare_outputs(sessions, feeds, options.seconds)
        if first.library or second.library:
            print("A compiled folder is compared by its outputs alone.")
        else:
            regions = sessions[labels[1]].custom_nodes()
            del sessions
            # One model's two runs both start from the runtime's optimized graph, so that only the regions differ.
            before, after = Probe(saved if is_one_model else options.model), Probe(saved or other)
            if is_one_model:
                before.inline_regions()
            _compare_inner_tensors(dict(zip(labels, (before, after), strict=True)), regions, feeds.usual, options)
    names = [repr(name) for name, found in outputs.items() if found.share > options.tolerance]
    if options.check and names:
        raise RuntimeError(f"these outputs differ by more than --tolerance {options.tolerance:g}: {abridged(names)}")


def _compare_outputs(
    sessions: dict[str, onnxruntime.InferenceSession], feeds: inputs.Feeds, seconds: float
) -> dict[str, "Difference"]:
    """Also prints the times. Returns the largest difference in each output."""
    worst: dict[str, Difference] = {}

    def note(results: Sequence[Any], place: str) -> None:
        first, second = map(named_arrays, sessions.values(), results)
        for name in first | second:
            if name in first and name in second:
                found = difference(first[name], second[name])
            else:
                found = Difference(np.inf, f"only in {list(sessions)[name in second]}")
            if name not in worst or found.share > worst[name].share:
                worst[name] = Difference(found.share, found.text + place if found.share else found.text)

    if feeds.sizes.ranges:
        requests = []
        for request, results in serve(sessions, feeds, seconds):
            requests.append(request)
            note(results, f", at {sizes_text(request.sizes)}")
        print_requests(list(sessions), requests)
    print_times("Time a run", list(sessions), time_in_turn(list(sessions.values()), feeds.usual, seconds))
    note([session.run(None, feeds.usual) for session in sessions.values()], "")
    print_table("Outputs", ["name", "difference"], ((name, found.text) for name, found in worst.items()))
    return worst


def _compare_inner_tensors(
    probes: dict[str, Probe], regions: Sequence[CustomNode], feeds: dict[str, Any], options: Namespace
) -> None:
    open_session = functools.partial(InferenceSession, threads=options.threads, kernels=options.kernels)
    list(probes.values())[1].add_shadows()
    runs = [_Run(label, probe, probe.run(open_session, feeds)) for label, probe in probes.items()]
    _print_region_errors(runs[1], regions)
    print(printable(_first_difference(runs[0], runs[1], options.tolerance)))
    for line in _first_nans(runs, feeds) or ["No tensor holds a NaN."]:
        print(printable(line))


def _saving_to(path: str) -> onnxruntime.SessionOptions:
    settings = quiet_options()
    if path:
        settings.optimized_model_filepath = path
        settings.add_session_config_entry(WEIGHTS_KEY, f"{Path(path).name}.data")  # for a model over 2 GB
    return settings


def _signature(session: onnxruntime.InferenceSession) -> dict[str, str]:
    return {found.name: found.type for found in session.get_inputs()}


def _print_region_errors(run: _Run, records: Sequence[CustomNode]) -> None:
    errors: dict[str, list[Difference]] = {}
    for name, shadow in run.probe.shadows.items():
        if name in run.tensors:
            region = run.probe.makers[name].name
            errors.setdefault(region, []).append(difference(run.tensors[shadow], run.tensors[name]))
    if not errors:
        return
    worst = {region: max(found, key=lambda error: error.share) for region, found in errors.items()}
    replaced = {record.name: record.replaced for record in records}
    print_table(
        "Each region against its nodes, on its own inputs, the largest error first",
        ["region", "in place of", "difference"],
        (
            (region, abridged(replaced.get(region, ())), worst[region].text)
            for region in sorted(worst, key=lambda region: worst[region].share, reverse=True)
        ),
    )


def _first_difference(first: _Run, second: _Run, tolerance: float) -> str:
    shared = [name for name in first.names() if name in second.tensors]
    if not shared:
        return "The models have no tensor's name in common."
    for name in shared:
        found = difference(first.tensors[name], second.tensors[name])
        if found.share > tolerance:
            return f"The first tensor that differs is {second.describe(name)}: {found.text}."
    return f"No tensor differs by more than {tolerance:g} of its largest value, among {len(shared)} in common."


def _first_nans(runs: Sequence[_Run], feeds: dict[str, Any]) -> list[str]:
    arrays = {name: value for name, value in feeds.items() if isinstance(value, np.ndarray)}
    lines = [f"Input {name!r} holds a NaN." for name, array in arrays.items() if holds_nan(array)]
    for run in runs:
        if name := next((name for name in run.names() if holds_nan(run.tensors[name])), None):
            lines.append(f"In {run.label}, the first tensor that holds a NaN is {run.describe(name)}.")
    return lines


@dataclass(frozen=True)
class Difference:
    """``share`` is the largest difference over the largest finite value, or infinite where that makes no sense."""

    share: float
    text: str


def holds_nan(array: NDArray[Any]) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).any())


def difference(first: NDArray[Any], second: NDArray[Any]) -> Difference:
    """A NaN equals a NaN. Floats may have different widths. Other values are equal or not, with no tolerance."""
    if first.shape != second.shape:
        return Difference(np.inf, f"the shapes are {shape_text(first.shape)} and {shape_text(second.shape)}")
    if first.dtype.kind != second.dtype.kind:
        return Difference(np.inf, f"the types are {first.dtype} and {second.dtype}")
    unequal = first != second
    if first.dtype.kind == "f":
        unequal &= ~(np.isnan(first) & np.isnan(second))
    count = np.count_nonzero(unequal)
    if not count:
        return Difference(0, "none")
    if first.dtype.kind != "f":
        return Difference(np.inf, f"{count} of {first.size} values")
    if special := np.count_nonzero(unequal & ~(np.isfinite(first) & np.isfinite(second))):
        return Difference(np.inf, f"a NaN or an infinity in {special} of {first.size} values")
    with np.errstate(over="ignore"):
        largest = float(np.abs(np.subtract(first[unequal], second[unequal], dtype=np.float64)).max())
    peak = max(float(np.abs(array).max(where=np.isfinite(array), initial=0)) for array in (first, second))
    return Difference(largest / peak, f"at most {largest:.2g}, or {largest / peak:.1e} of the largest value")
