"""What ``Operator.explain`` says."""

import math
from collections import defaultdict
from collections.abc import Iterator

from ort_lite._compiler.program.program import Program, name_of
from ort_lite._compiler.program.sizes import ceiling, value_of
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.scheduling.loop_transforms import stride_of
from ort_lite._compiler.scheduling.nests import Nest
from ort_lite._compiler.scheduling.schedule import OutputBuffer, schedule
from ort_lite._compiler.scheduling.tiling import Group
from ort_lite._compiler.scheduling.vectorization import is_dense
from ort_lite._compiler.vectors.target import Target

_SAMPLE_SIZE = 1024


def explanation(program: Program, target: Target) -> str:
    scheduled = schedule(program, target)
    names = {step: f"%{number}" for number, step in enumerate(scheduled.program.steps)}
    whole = [
        f"  {_title(step, names)}: {_array(step)}" for step, buffer in scheduled.whole_arrays.items() if buffer is None
    ]
    lines = [
        "Program",
        *(f"  {line}" for line in scheduled.program.text.splitlines()),
        "",
        "Materialized as whole arrays",
    ]
    lines += whole or ["  none"]
    for number, group in enumerate(scheduled.groups, 1):
        lines += ["", f"Loop group {number} of {len(scheduled.groups)}", *_group_lines(group, names)]
    return "\n".join(lines)


def _title(step: Step, names: dict[Step, str]) -> str:
    if isinstance(step, OutputBuffer):
        return f"result {step.position}"
    return f"{names[step]} {name_of(step)}"


def _array(step: Step) -> str:
    return f"{step.dtype}{list(step.shape)}"


def _group_lines(group: Group, names: dict[Step, str]) -> Iterator[str]:
    tiles = math.prod(ceiling(axis.extent, axis.tile) for axis in group.axes)
    cut = f"{[axis.extent for axis in group.axes]} in tiles of {[axis.tile for axis in group.axes]}"
    if not all(isinstance(axis.tile, int) for axis in group.axes):
        sample = [value_of(axis.tile, defaultdict(lambda: _SAMPLE_SIZE)) for axis in group.axes]
        cut += f", which is {sample} if open sizes are {_SAMPLE_SIZE}"
    yield "  one tile, on one thread" if tiles == 1 else f"  threaded over {tiles} tiles: {cut}"
    for stage in group.stages:
        for nest in stage.nests:
            written = ", ".join(dict.fromkeys(_title(access.detail, names) for access in nest.stores))
            scratch = "" if stage.scratch_shape is None else f", in scratch {list(stage.scratch_shape)}"
            scratch += f", reusing {names[stage.reuses]}" if stage.reuses else ""
            yield f"  {written}{scratch}"
            yield from (f"    {line}" for line in _nest_lines(nest))


def _nest_lines(nest: Nest) -> Iterator[str]:
    yield from (f"if {condition} >= 0" for condition in nest.conditions)
    for depth, variable in enumerate(nest.loops):
        notes = (
            [f"{'scanning' if nest.is_scan else 'reducing'} by {nest.function.__name__}"] * (variable in nest.reduced)
            if nest.reduced
            else []
        )
        notes += [f"vectorized, {nest.lanes} lanes"] * (variable is nest.vector)
        yield "  " * depth + ", ".join([f"for {variable} < {variable.extent}", *notes])
    strides = [stride_of(load.offset, nest.vector) if nest.vector else 0 for load in nest.loads]
    kinds = {
        "contiguous": sum(stride == 1 for stride in strides),
        "broadcast": sum(stride == 0 for stride in strides),
        "strided": sum(stride != 1 and is_dense(stride) for stride in strides),
        "transposed or gathered": sum(stride != 0 and not is_dense(stride) for stride in strides),
    }
    loads = ", ".join(f"{count} {kind}" for kind, count in kinds.items() if count) or "none"
    is_register_block = nest.is_matmul and nest.vector in nest.variables
    count = len(nest.values)
    body = f"register block {count} x {nest.lanes}" if is_register_block else f"{count} value{'s' * (count > 1)}"
    prefetches = f"; prefetches: {len(nest.prefetches)}" if nest.prefetches else ""
    yield "  " * len(nest.loops) + f"{body}; loads: {loads}{prefetches}"
