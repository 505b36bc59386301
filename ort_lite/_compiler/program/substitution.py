"""Replaces steps throughout a program, inside its loops and branches too."""

import dataclasses
from collections.abc import Callable, Mapping

from ort_lite._compiler.program import blocks, steps
from ort_lite._compiler.program.blocks import Binding, Block, Check, Effect
from ort_lite._compiler.program.program import Program
from ort_lite._compiler.program.steps import Step


class Substitution:
    """A replacement has the same type and shape, and is taken as it is. ``finish`` may then change any other step."""

    def __init__(self, replacements: Mapping[Step, Step], finish: Callable[[Step], Step] = lambda step: step) -> None:
        self.made, self._finish = dict(replacements), finish

    def __call__(self, result: Step) -> Step:
        for step in steps.in_order([result], self.made):
            self.made[step] = self._finish(self._rebuilt(step))
        return self.made[result]

    def _rebuilt(self, step: Step) -> Step:
        operands = [self.made[operand] for operand in step.operands]
        if isinstance(step, blocks.Loop):
            initial = operands[: len(step.parameters)]
            return blocks.loop(step.turns, step.turn, step.flag, step.parameters, initial, self.block(step.body))
        if isinstance(step, blocks.Branch):
            return blocks.branch(operands[0], self.block(step.then), self.block(step.otherwise))
        return step if tuple(operands) == step.operands else steps.with_operands(step, operands)

    def effect(self, effect: Effect) -> Effect:
        if isinstance(effect, Check):
            details = tuple(self(detail) if isinstance(detail, Step) else detail for detail in effect.details)
            return dataclasses.replace(effect, holds=self(effect.holds), details=details)
        if isinstance(effect, Binding):
            return Binding(effect.size, self(effect.step))
        return self(effect) if isinstance(effect, Step) else effect

    def block(self, block: Block) -> Block:
        effects, results = tuple(map(self.effect, block.effects)), tuple(map(self, block.results))
        return Block(blocks.live_effects(effects, results), results, tuple(dict.fromkeys(map(self, block.captured))))

    def program(self, program: Program) -> Program:
        effects = tuple(map(self.effect, program.effects))
        return dataclasses.replace(program, effects=effects, outputs=tuple(map(self, program.outputs)))
