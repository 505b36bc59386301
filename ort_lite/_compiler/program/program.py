"""A whole program, and its text."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ort_lite._base.element_types import DType
from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size, Symbol, atoms_of, constant_part, nested_atoms, sorted_terms
from ort_lite._compiler.program.sizes import Positive, Shape
from ort_lite._compiler.program.steps import Step


@dataclass(frozen=True)
class Guard:
    """``margin >= 0`` must hold of the inputs' sizes.

    If it does not, ``message`` is the error, with one of ``details`` for each ``{}``. With no message, the
    program only declines those sizes, and another may serve them.
    """

    margin: Size
    message: str | None = None
    details: tuple[Size | Shape | str, ...] = ()
    error: type[Exception] | None = None
    bounds_an_index: bool = False

    @property
    def condition(self) -> str:
        """As text. A margin of ``-abs(d)``, which is spelt ``d - max(2 * d, 0)``, reads as an equation."""
        size, relation = self.margin, ">="
        for atom in atoms_of(self.margin):
            if isinstance(atom, Positive) and 2 * self.margin == atom.part - 2 * atom.size:
                size, relation = self.margin + atom.size, "=="
                size = -size if sorted_terms(size)[0][1] < 0 else size
        return f"{size - constant_part(size)} {relation} {-constant_part(size)}"


@dataclass(frozen=True)
class Check:
    """The same for the data: ``holds`` and each step among the details have rank 0.

    One with no message is a formula of sizes alone, so that the program can decline before it does any work.
    """

    holds: Step
    message: str | None
    details: tuple[Step | Size | Shape | str, ...] = ()
    error: type[Exception] | None = None

    @property
    def steps(self) -> list[Step]:
        return [self.holds, *(detail for detail in self.details if isinstance(detail, Step))]


@dataclass(frozen=True, eq=False)
class Program:
    """``dimensions`` has the symbols for each input's sizes, or None for an absent input.

    The guards run first, in their order. The steps' shapes are in terms that hold only after them.
    A program with no outputs ends in a guard that always fails.
    """

    dtypes: tuple[DType | None, ...]
    dimensions: tuple[tuple[Symbol, ...] | None, ...]
    guards: tuple[Guard, ...]
    checks: tuple[Check, ...]
    outputs: tuple[Step, ...]

    @property
    def results(self) -> list[Step]:
        """The outputs, and then the numbers that the checks need."""
        return [*self.outputs, *(step for check in self.checks for step in check.steps)]

    @functools.cached_property
    def steps(self) -> list[Step]:
        return steps.in_order(self.results)

    @functools.cached_property
    def text(self) -> str:
        """Equal texts mean equal programs, so it is also the key of the cache."""
        names = {step: f"%{number}" for number, step in enumerate(self.steps)}

        def shown(item: Any) -> str:
            return names[item] if isinstance(item, Step) else repr(item)

        lines = [
            f"input {position}: " + ("absent" if sizes is None else f"{dtype}{list(sizes)}")
            for position, (dtype, sizes) in enumerate(zip(self.dtypes, self.dimensions, strict=True))
        ]
        lines += [f"{symbol} = {symbol.definition}, at least {symbol.least}" for symbol in self._defined_symbols()]
        for guard in self.guards:
            otherwise = f"fail {guard.message!r} {list(guard.details)}" if guard.message else "decline"
            lines.append(f"unless {guard.condition}: {otherwise}")
        for step in self.steps:
            arguments = ", ".join([*map(shown, step.operands), *_settings(step)])
            lines.append(f"{names[step]}: {step.dtype}{list(step.shape)} = {name_of(step)}({arguments})")
        for check in self.checks:
            details = ", ".join(map(shown, check.details))
            otherwise = f"fail {check.message!r} [{details}]" if check.message else "decline"
            lines.append(f"unless {shown(check.holds)}: {otherwise}")
        return "\n".join([*lines, f"return {', '.join(map(shown, self.outputs))}"])

    def _defined_symbols(self) -> list[Symbol]:
        pending = [guard.margin for guard in self.guards] + [size for step in self.steps for size in step.sizes]
        found: dict[Symbol, None] = {}
        while pending:
            for atom in nested_atoms(pending.pop()):
                if isinstance(atom, Symbol) and atom.definition is not None and atom not in found:
                    found[atom] = None
                    pending.append(atom.definition)
        return sorted(found, key=str)


def name_of(step: Step) -> str:
    if isinstance(step, steps.Map):
        return function_name(step.function)
    if isinstance(step, steps.Reduce | steps.Scan):
        return f"{step.function.__name__}.{'reduce' if isinstance(step, steps.Reduce) else 'accumulate'}"
    return type(step).__name__.lower()


def function_name(function: Any) -> str:
    return function.value if isinstance(function, steps.Special) else function.__name__


def _settings(step: Step) -> Iterator[str]:
    if isinstance(step, steps.Constant):
        is_plain = step.array.size <= 8 and all(item == item for item in step.array.flat)  # NaNs differ in their bits
        yield str(step.array.tolist()) if is_plain else f"sha256 {hashlib.sha256(step.data).hexdigest()}"
        return
    shared = {field.name for field in dataclasses.fields(Step)} | {"function"}
    yield from (f"{name}={value}" for name, value in vars(step).items() if name not in shared)
