"""Where a model's time goes, from the runtime's profiler."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime

from ort_lite import InferenceSession
from ort_lite._base.signals import scratch_folder

_RUNS = 5  # after one to warm up


@dataclass
class NodeTime:
    """``seconds`` is for one run, and leaves out the nodes in its subgraphs. The shapes are of its first call."""

    name: str
    op_type: str
    path: str
    replaced: tuple[str, ...]  # by a region
    input_shapes: list[list[int]]
    output_shapes: list[list[int]]
    seconds: float = 0


def profile(
    open_session: Callable[[onnxruntime.SessionOptions], onnxruntime.InferenceSession], feeds: Any
) -> list[NodeTime]:
    with scratch_folder() as folder:
        settings = onnxruntime.SessionOptions()
        settings.enable_profiling, settings.profile_file_prefix = True, f"{folder}/profile"
        session = open_session(settings)
        for _ in range(1 + _RUNS):
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text(errors="replace"), strict=False)
    # The profiler stops at a million events, so the later runs may be missing.
    run_ends = [position for position, event in enumerate(events) if event["name"] == "model_run"]
    if len(run_ends) < 2:
        raise RuntimeError("a run has more steps than the runtime's profiler records, so there is no time by operator")
    custom_nodes = session.custom_nodes() if isinstance(session, InferenceSession) else []
    records = {(node.name, node.op_type): node for node in custom_nodes}
    records_by_type = {op_type: record for (_, op_type), record in records.items()}
    other_path = "built-in" if isinstance(session, InferenceSession) else ""  # a stock session does not tell
    nodes: dict[tuple[str, str], NodeTime] = {}
    for event, microseconds in _own_times(events[run_ends[0] : run_ends[-1]]):
        details = event["args"]
        name, op_type = event["name"].removesuffix("_kernel_time"), details["op_name"]
        if (name, op_type) not in nodes:
            is_unnamed = name == f"{op_type}_{details.get('node_index')}"
            record = records_by_type.get(op_type) if is_unnamed else records.get((name, op_type))
            path, replaced = (record.path, record.replaced) if record else (other_path, ())
            shapes = _shapes(details, "input"), _shapes(details, "output")
            nodes[name, op_type] = NodeTime(name, op_type, path, replaced, *shapes)
        nodes[name, op_type].seconds += microseconds / 1e6 / (len(run_ends) - 1)
    return list(nodes.values())


def _shapes(details: Any, side: str) -> list[list[int]]:
    """The profiler leaves out weights that the runtime has packed, and values that are no tensors."""
    return [shape for tensor in details.get(f"{side}_type_shape", ()) for shape in tensor.values()]


def _own_times(events: list[Any]) -> Iterator[tuple[Any, int]]:
    """An event is recorded as it ends, so those inside an If or a Loop come just before it, and start after it."""
    outermost: list[Any] = []
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            inside = 0
            while outermost and outermost[-1]["ts"] >= event["ts"]:
                inside += outermost.pop()["dur"]
            outermost.append(event)
            yield event, max(event["dur"] - inside, 0)
