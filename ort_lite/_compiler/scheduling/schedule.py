"""A program as groups of loops, in the order that they run."""

from collections.abc import Hashable
from dataclasses import dataclass

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.program import Program
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.scheduling.blocking import with_blocks
from ort_lite._compiler.scheduling.fusing import Fuser
from ort_lite._compiler.scheduling.keeping import kept_steps, needs_a_loop
from ort_lite._compiler.scheduling.nests import Names, Nest, variables_in
from ort_lite._compiler.scheduling.tiling import Group, tiled
from ort_lite._compiler.scheduling.values import Load
from ort_lite._compiler.vectors.target import Target


@dataclass(frozen=True, eq=False, repr=False)
class Result(Step):
    """The memory for one of the program's outputs, or after those for a number that a check needs."""

    position: int


@dataclass(frozen=True)
class Schedule:
    """``whole`` has the steps that are kept as whole arrays, each with the result that it lies in, if any."""

    results: list[Result]
    whole: dict[Step, Result | None]
    groups: list[Group]


def schedule(program: Program, target: Target) -> Schedule:
    wanted, partial = with_blocks([*program.outputs, *(step for check in program.checks for step in check.steps)])
    results = [Result((), step.dtype, step.shape, position) for position, step in enumerate(wanted)]
    homes: dict[Step, Result] = {}
    by_shape: dict[Hashable, dict[Result, Step]] = {}
    for result, step in zip(results, wanted, strict=True):
        inner = step.source if isinstance(step, steps.Reshape) else step
        if needs_a_loop(inner) and inner not in homes:
            homes[inner] = result
        elif step.count != 0:
            by_shape.setdefault(step.shape, {})[result] = step
    roots = {shape: list(alike.values()) for shape, alike in by_shape.items()}
    readers, names = kept_steps({**roots, None: list(homes)}, partial), Names()
    fuser = Fuser(readers, {*homes, *partial}, names)
    groups: list[Group] = []
    needed = set(homes)

    def add(key: Hashable, root: Nest) -> None:
        fusion = fuser.fuse(key, root)
        needed.update(
            {load.detail for nest in fusion.nests for load in nest.loads} - {member.step for member in fusion.members}
        )
        groups.append(tiled(fusion, names, target))

    for shape, alike in reversed(by_shape.items()):
        index = tuple(map(names.index, next(iter(alike)).shape))
        places = tuple(Load(result.dtype, (), index, result) for result in alike)
        add(
            shape,
            Nest(variables_in(*index), places, tuple(fuser.lowering.value(step, index) for step in alike.values())),
        )
    for step in reversed(readers):
        if step in needed and step.count != 0:
            index = tuple(map(names.index, step.shape))
            add(step, fuser.lowering.nest_for(step, index, variables_in(*index)))
    return Schedule(results, {step: homes.get(step) for step in readers if step in needed}, groups[::-1])
