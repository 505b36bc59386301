"""What a tracing learns about the body's loops and lists. A lesson ends the pass, and the next one follows it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from ort_lite._compiler.program.expressions import Late
from ort_lite._compiler.program.steps import Step

Site = Hashable  # a place in the body's code


@dataclass
class Lessons:
    """With ``prefers_python``, whatever the sizes settle runs as Python, even if they must be forced for that."""

    prefers_python: bool = False
    has_chosen: bool = False  # whether that would have made a difference
    first_refusal: Exception | None = None  # of a loop that was then unrolled
    stays_a_loop: dict[Site, bool] = field(default_factory=dict)
    by_choice: set[Site] = field(default_factory=set)  # each ``while`` that stays a loop only because it is long
    ragged_axes: dict[Site, tuple[int, ...]] = field(default_factory=dict)  # of each list that grows in a block
    lists_of_lists: set[Site] = field(default_factory=set)
    joined_axis: dict[Site, int] = field(default_factory=dict)


@dataclass
class Staging:
    """The state of one call of the body."""

    clock: int = 0  # it goes on with each array, and so also measures work
    journals: list[Any] = field(default_factory=list)
    watches: list[Any] = field(default_factory=list)
    turns: list[Late] = field(default_factory=list)  # of the open loops
    conditions: dict[Step, bool] = field(default_factory=dict)  # of the open branches
    lists: dict[int, tuple[list[Any], Site]] = field(default_factory=dict)  # those that the body has made, by id
    appended: list[tuple[list[Any], list[Any]]] = field(default_factory=list)  # inner lists, and their items then
    changed_names: dict[Site, set[str]] = field(default_factory=dict)  # a loop's first guess at what it carries
    may_be_none: bool = False  # whether the body has held a value that only a run shows to be None
    may_be_bool: bool = False
    is_in_test: bool = False  # of a ``while``
