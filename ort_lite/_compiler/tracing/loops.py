"""Loops that stay loops. The body is traced on parameters, again and again until what it leaves fits them.

    order, total = np.argsort(x), 0
    while len(order):
        total += x[order[0]]
        order = order[1:]

The first trace shows that ``order`` and ``total`` change, and the second that ``order`` shrinks and that ``total`` may
be a float32. The third fits.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.blocks import Effect
from ort_lite._compiler.program.expressions import Size, as_atom
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.syntax.backend import Jump, Return, Signal, Variable
from ort_lite._compiler.tracing import barriers, rehearsal, shapes
from ort_lite._compiler.tracing.alternatives import possible
from ort_lite._compiler.tracing.array import Array
from ort_lite._compiler.tracing.assumptions import refuse
from ort_lite._compiler.tracing.branches import attempt, scalar_kind
from ort_lite._compiler.tracing.carried import LENGTHS, SIGNAL, Builder, Columns, Fact, Kind, Path, Table, layout_of
from ort_lite._compiler.tracing.handlers import tracing
from ort_lite._compiler.tracing.side_effects import Watch
from ort_lite._compiler.tracing.staging import Site
from ort_lite._compiler.tracing.storage import Journal, State, Storage

_COST = 150  # of a loop to the compiler, in arrays
_MOST_TRACES = 16
_RUNNING = (*SIGNAL, Kind("object", (type(None), None)))

Axis = tuple[Path, int]


@dataclass
class _Plan:
    """What the loop carries, as far as its traces have shown."""

    changed: set[int]  # among the variables
    written: set[Storage]
    layout: dict[Path, Step] = field(default_factory=dict)
    facts: set[Fact] = field(default_factory=set)
    varying: dict[Axis, int] = field(default_factory=dict)  # axes with one number have one size
    growth: dict[Path, int] = field(default_factory=dict)  # of the lists that gain as many items in every turn
    irregular: set[Path] = field(default_factory=set)  # lists that only seemed to


@dataclass
class _Trace:
    turns: barriers.Turns
    parameters: dict[Path, Step]
    heads: list[Any]  # the variables' values at the start of a turn
    ends: dict[int, Any]  # of the live ones
    table: Table
    facts: set[Fact]
    changes: dict[Storage, State]
    initial: dict[Path, Step]
    effects: list[Effect]


class Loop:
    """``turn`` takes the count of earlier turns. It gives None to go on, and any other signal ends the loop."""

    def __init__(
        self,
        site: Site,
        count: Size | None,
        turn: Callable[[Size], Signal],
        variables: Sequence[Variable],
        roots: list[Any],
    ) -> None:
        self._site, self._count, self._turn, self._roots = site, count, turn, roots
        self._watch = Watch(roots, variables)
        self._own, self._variables = variables, [*variables, *self._watch.places]
        self._initial = [variable.value for variable in self._variables]

    def record(self) -> Signal:
        """The signal of its last turn, or None if it makes none."""
        tracing().staging.clock += _COST
        plan = self._first_guess()
        for _ in range(_MOST_TRACES):
            trace = self._trace(plan, self._entry(plan))
            if not self._learns(plan, trace) and not self._learns_sizes(plan, trace):
                return self._finish(plan, trace)
        refuse("a loop whose variables keep changing in type or length", "collect results with a list's append")

    def _first_guess(self) -> _Plan:
        """It spares an inner loop most of its traces, each time that an outer one is traced."""
        names = tracing().staging.changed_names.get(self._site, set())
        changed = {
            at
            for at, (variable, value) in enumerate(zip(self._variables, self._initial, strict=True))
            if variable.is_live() and (variable.name in names or (at < len(self._own) and scalar_kind(value)))
        }
        return _Plan(changed, {x.storage for name, x in self._named_arrays().items() if f"{name}[...]" in names})

    def _named_arrays(self) -> dict[str, Array]:
        functions = (root for root in self._roots if type(root) is FunctionType)
        cells = {
            x: cell for f in functions for x, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)
        }
        values = {name: Variable(name, cell, ()).value for name, cell in cells.items()}
        return {name: x for name, x in values.items() if isinstance(x, Array) and x.is_writable and not x.is_scalar}

    def _entry(self, plan: _Plan) -> Table:
        entry = Table(self._watch.seen)
        entry.add(SIGNAL, None)
        for at in sorted(plan.changed):
            if self._variables[at].is_live(Jump.CONTINUE):
                entry.add((at,), self._initial[at])
        for storage in sorted(plan.written, key=operator.attrgetter("birth")):
            entry.add_step((storage,), storage.held)
        plan.layout = layout_of(plan.layout, entry.steps)
        plan.facts |= entry.facts(lambda storage: True)
        return entry

    def _trace(self, plan: _Plan, entry: Table) -> _Trace:
        staging, initial = tracing().staging, self._with_room(plan, entry)
        with barriers.Turns(self._count) as turns, Journal() as journal:
            staging.turns.append(as_atom(turns.turn))  # type: ignore[arg-type]
            try:
                parameters = _parameters(turns, plan, initial)
                counts = {place: entry.counts[place] + growth * turns.turn for place, growth in plan.growth.items()}
                heads = self._assign(plan, Builder(plan.layout, parameters, plan.facts, counts))
                start, watch = staging.clock, Watch(self._roots, self._own)
                signal, error = watch.run(attempt, lambda: self._turn(turns.turn))
                if error:
                    refuse(f"a loop whose first turn always fails ({error!r})", "mend that error")
                changes = journal.changes()
                for storage in changes:
                    if storage.doubt and storage.last_read >= start:  # so the next turn would read it in doubt
                        refuse(*storage.doubt)
                ends = {at: x.value for at, x in enumerate(self._variables) if _is_needed(x, signal)}
                table = self._table(plan, signal, ends)
                facts, effects = table.facts(journal.is_outer), tracing().levels[-1].effects
                return _Trace(turns, parameters, heads, ends, table, facts, changes, initial, effects)
            finally:
                staging.turns.pop()
                for variable, value in zip(self._variables, self._initial, strict=True):
                    variable.value = value

    def _with_room(self, plan: _Plan, entry: Table) -> dict[Path, Step]:
        initial = entry.completed(plan.layout)
        for place, growth in plan.growth.items():
            assert self._count is not None
            for path in _columns_of(place, initial):
                shape = growth * tracing().larger(self._count, 0), *initial[path].shape[1:]
                initial[path] = steps.concatenate([initial[path], steps.unwritten(shape, initial[path].dtype)], 0)
        return initial

    def _assign(self, plan: _Plan, builder: Builder) -> list[Any]:
        for storage in sorted(plan.written, key=operator.attrgetter("birth")):
            storage.become(builder.step_at((storage,)), storage.doubt)
        for at in sorted(plan.changed):
            if builder.has((at,)):
                self._variables[at].value = builder.value((at,))
        return [variable.value for variable in self._variables]

    def _table(self, plan: _Plan, signal: Signal, ends: dict[int, Any]) -> Table:
        table = Table(self._watch.seen)
        table.add(SIGNAL, signal)
        for at, value in ends.items():
            if at in plan.changed or value is not self._initial[at]:
                table.add((at,), value)
        for storage in plan.written:
            table.add_step((storage,), storage.held)
        return table

    def _learns(self, plan: _Plan, trace: _Trace) -> bool:
        """Adds to the plan what the trace changed, wrote or aliased. True if any of that is new."""
        changed = {at for at, value in trace.ends.items() if value is not trace.heads[at]}
        written = {storage for storage, state in trace.changes.items() if state.held is not storage.held}
        is_new = not (changed <= plan.changed and written <= plan.written and trace.facts <= plan.facts)
        is_new |= not trace.table.steps.keys() <= plan.layout.keys()
        plan.changed |= changed
        plan.written |= written
        plan.facts |= trace.facts
        if is_new:
            plan.layout = layout_of(self._entry(plan).steps, plan.layout, trace.table.steps)
        growth = self._growth(plan, trace)
        plan.irregular |= plan.growth.keys() - growth.keys()
        is_new |= growth != plan.growth
        if is_new:
            plan.varying, plan.growth = {}, growth
        return is_new

    def _growth(self, plan: _Plan, trace: _Trace) -> dict[Path, int]:
        """A list that gains as many items in every turn gets its room before the loop."""
        if self._count is None or sum(path[:-1] == SIGNAL for path in plan.layout) > 1:
            return {}
        growth = {}
        for at, end in trace.ends.items():
            head, place = trace.heads[at], (at, Kind("columns"))
            is_plain = isinstance(end, Columns) and isinstance(head, Columns) and LENGTHS not in end.steps
            gain = end.count - head.count if is_plain and end.origin is head.origin else 0
            if isinstance(gain, int) and gain > 0 and place not in plan.irregular:
                growth[place] = gain
        return growth

    def _learns_sizes(self, plan: _Plan, trace: _Trace) -> bool:
        """Axes share a size as long as they start alike and change alike."""
        nexts, groups, varying = self._nexts(plan, trace), dict[Any, int](), dict[Axis, int]()
        for path, parameter in trace.parameters.items():
            for axis, (own, following) in enumerate(zip(parameter.shape, nexts[path].shape, strict=True)):
                if own != following or (path, axis) in plan.varying:
                    varying[path, axis] = groups.setdefault((own, following), len(groups))
        is_new, plan.varying = varying != plan.varying, varying
        return is_new

    def _nexts(self, plan: _Plan, trace: _Trace) -> dict[Path, Step]:
        """What the turn did not set stays as it is."""
        nexts = trace.table.completed(plan.layout)
        for path, parameter in trace.parameters.items():
            is_unset = path not in trace.table.steps and not isinstance(path[-1], Kind) and Kind("columns") not in path
            nexts[path] = parameter if is_unset else shapes.lined_up(nexts[path], parameter.shape)
        return nexts

    def _finish(self, plan: _Plan, trace: _Trace) -> Signal:
        paths, nexts = list(trace.parameters), self._nexts(plan, trace)
        names = {self._variables[at].name for at in plan.changed}
        names |= {f"{name}[...]" for name, x in self._named_arrays().items() if x.storage in plan.written}
        tracing().staging.changed_names[self._site] = names
        flag = paths.index(_RUNNING) if _RUNNING in paths else None
        if isinstance(self._count, int) and flag is None:
            carried = {trace.parameters[path]: (trace.initial[path], nexts[path]) for path in paths}
            if rehearsal.fails(self._count, trace.turns.turn, trace.effects, carried):
                refuse("a loop whose Python numbers fail, or pass what int64 holds,", "mend that, or use floats")
        finals = trace.turns.finish([nexts[path] for path in paths], flag)
        builder = Builder(plan.layout, dict(zip(paths, finals, strict=True)), plan.facts)
        for storage, state in trace.changes.items():
            storage.become(storage.held, state.doubt)
        self._assign(plan, builder)
        return builder.value(SIGNAL)


def _is_needed(variable: Variable, signal: Signal) -> bool:
    """A signal of the caller's own ends the loop as running out does."""
    ways = (
        option if option is Jump.BREAK or isinstance(option, Return) else Jump.CONTINUE for option in possible(signal)
    )
    return any(map(variable.is_live, ways))


def _columns_of(place: Path, found: dict[Path, Step]) -> list[Path]:
    return [path for path in found if path[: len(place)] == place and path != place]


def _parameters(turns: barriers.Turns, plan: _Plan, initial: dict[Path, Step]) -> dict[Path, Step]:
    sizes: dict[int, Size] = {}

    def size_of(path: Path, axis: int) -> Size:
        if (group := plan.varying.get((path, axis))) is None:
            return initial[path].shape[axis]
        if group not in sizes:
            sizes[group] = turns.varying(initial[path].shape[axis])
        return sizes[group]

    shaped = {path: [size_of(path, axis) for axis in range(len(step.shape))] for path, step in initial.items()}
    return {path: turns.carry(step, shaped[path]) for path, step in initial.items()}
