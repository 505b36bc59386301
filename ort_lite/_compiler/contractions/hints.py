"""What a model knows of a program's inputs. Only speed depends on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.sizes import guess, value_of
from ort_lite._compiler.program.steps import Step


@dataclass(frozen=True)
class Hints:
    weights: frozenset[int] = frozenset()  # the positions of the inputs that are the same in every run
    sizes: Mapping[str, int] = field(default_factory=dict)  # typical values of all the inputs' symbols, or of none

    def is_weight(self, step: Step) -> bool:
        """Whether it can be computed once, from weights and constants."""
        return all(
            (found.position in self.weights if isinstance(found, steps.Input) else found.can_be_known)
            and all(isinstance(size, int) for size in found.sizes)
            for found in steps.in_order([step])
        )

    def typical(self, size: Size) -> int:
        return value_of(size, self.sizes) if self.sizes else guess(size)
