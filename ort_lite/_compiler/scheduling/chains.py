"""Joins the contractions whose results only the next one reads. ``routines.contractions.chain`` runs them in bands."""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass

from ort_lite._compiler.program.steps import Contraction, Step
from ort_lite._compiler.routines.contractions.direct import direct
from ort_lite._compiler.scheduling.epilogues import ContractionGroup
from ort_lite._compiler.scheduling.schedule import Schedule
from ort_lite._compiler.scheduling.tiling import Group

_MOST_WEIGHTS = 1 << 17  # of two pointwise layers. With more, each is better off with all the cache to itself.
_LONGEST = 4  # each further layer leaves less of the cache to a band


@dataclass(frozen=True)
class Chain(Group):
    """It has no stages of its own."""

    members: list[ContractionGroup]


def with_chains(scheduled: Schedule) -> Schedule:
    """For a straight program, where no output lies over an input. A chain runs where its last member did."""
    readers = Counter(step for group in scheduled.groups for step in read_by(group))
    whole, groups = dict(scheduled.whole_arrays), list[Group]()
    ending_in: dict[Step, list[ContractionGroup]] = {}
    for group in scheduled.groups:
        if not isinstance(group, ContractionGroup):
            groups.append(group)
            continue
        x, members = group.contraction.source, [group]
        if x in ending_in and readers[x] == 1 and whole[x] is None and _can_follow(ending_in[x], group.contraction):
            members = [*ending_in[x], group]
            groups = [other for other in groups if _last_of(other) is not members[-2]]
            del whole[x]
        groups.append(Chain([], [], sum(member.cost for member in members), members) if members[1:] else group)
        ending_in[result_of(group)] = members
    return dataclasses.replace(scheduled, whole_arrays=whole, groups=groups)


def result_of(group: ContractionGroup) -> Step:
    result: Step = group.stages[0].nests[0].stores[0].detail
    return result


def _last_of(group: Group) -> Group:
    return group.members[-1] if isinstance(group, Chain) else group


def read_by(group: Group) -> list[Step]:
    loaded = {load.detail for stage in group.stages for nest in stage.nests for load in nest.loads}
    return [*loaded, *(group.contraction.operands if isinstance(group, ContractionGroup) else ())]


def _can_follow(members: list[ContractionGroup], later: Contraction) -> bool:
    earlier, layer = members[-1].contraction, later.layer
    if len(members) == _LONGEST or earlier.shape != (layer.batch * math.prod(x.size for x in layer.axes), layer.pitch):
        return False
    windowed = [member.contraction.layer for member in members if member.contraction.layer.axes]
    if (
        windowed
        and layer.axes
        and (windowed[-1].batch, windowed[-1].axes[0].count) != (layer.batch, layer.axes[0].size)
    ):
        return False
    return _can_be_cut(earlier) and _can_be_cut(later) and _gains(earlier, later)


def _can_be_cut(step: Contraction) -> bool:
    """Whether its results are the same wherever a band begins. Winograd's are not."""
    return step.function is direct or step.layer.channels == 1


def _gains(*pair: Contraction) -> bool:
    """A layer with one channel a group waits for memory, and so do small pointwise ones."""
    if any(step.layer.channels == 1 for step in pair):
        return True
    weights = sum(step.layer.channels * step.layer.columns for step in pair)
    return not any(step.layer.axes for step in pair) and isinstance(weights, int) and weights <= _MOST_WEIGHTS
