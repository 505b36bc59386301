"""A syntax tree for a function that has no source, such as one from ``exec``, with the meaning of its bytecode.

Python lays out each statement in one piece. So a sweep through the blocks in their order finds where the sides of a
branch meet again, and where the exits of a loop do. A block that several paths reach before that point is written out
on each of them, so ``if a and b: X else: Y`` comes back as:

    if a:
        if b: X
        else: Y
    else: Y

It reads what kernels may have: no ``try``, ``with``, nested function, list or dict. Operators in place lose that mark.
"""

import ast
import copy
import inspect
from collections.abc import Collection
from dataclasses import dataclass, field
from types import CodeType

from ort_lite._compiler.syntax.blocks import Block, blocks_of, load, on_line, store
from ort_lite._compiler.syntax.source import definition


def decompiled(code: CodeType) -> ast.FunctionDef:
    """Raises ``Unreadable`` at any other construct."""
    structure = _Structure(blocks_of(code))
    function = definition(code.co_name, _parameters(code), structure.statements(structure.start, None, ()))
    return ast.fix_missing_locations(on_line(function, code.co_firstlineno))


def _parameters(code: CodeType) -> ast.arguments:
    names = (ast.arg(name) for name in code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    named = [next(names) for _ in range(code.co_kwonlyargcount)]
    stars = inspect.CO_VARARGS, inspect.CO_VARKEYWORDS
    rest, named_rest = (next(names) if code.co_flags & flag else None for flag in stars)
    only = code.co_posonlyargcount
    return ast.arguments(positional[:only], positional[only:], rest, named, [None] * len(named), named_rest, [])


@dataclass
class _Loop:
    head: int
    follow: int | None  # where ``break`` goes
    escapes: set[int] = field(default_factory=set)  # the heads and follows of outer loops that it jumps to


class _Structure:
    def __init__(self, blocks: dict[int, Block]) -> None:
        self.blocks = blocks
        self.ends = self._find_loops()
        self.start = self._landing(0)
        for block in blocks.values():
            block.successors = tuple(map(self._landing, block.successors))

    def _find_loops(self) -> dict[int, int]:
        """The last block of each loop, by its first."""
        ends = {
            target: start
            for start in sorted(self.blocks)
            for target in self.blocks[start].successors
            if target <= start
        }
        for start, block in self.blocks.items():
            if block.loop:
                ends[start] = max(inside for inside in self.blocks if inside < block.successors[1])
        # Python repeats the test of a while at its end, but a continue goes to the first copy. That is no second loop.
        for top, body in zip(heads := sorted(ends), heads[1:], strict=False):
            if body <= ends[top] < ends[body] and not (self.blocks[top].loop or self.blocks[body].loop):
                jumps = (start for start, block in self.blocks.items() if top in block.successors and start >= top)
                if min(jumps) >= body:
                    del ends[top]
        return ends

    def _landing(self, start: int) -> int:
        """Past the blocks that only jump."""
        while start not in self.ends and not (block := self.blocks[start]).statements and len(block.successors) == 1:
            (start,) = block.successors
        return start

    def statements(self, start: int, until: int | None, loops: tuple[_Loop, ...]) -> list[ast.stmt]:
        """The code from ``start`` on. Only the paths that reach ``until`` fall off its end."""
        found: list[ast.stmt] = []
        at: int | None = start
        while at is not None and at != until:
            if at in _targets(loops):
                return found + self._jump(at, loops)
            more, at = self._loop(at, until, loops) if at in self.ends else self._block(at, until, loops)
            found += more
        return found

    def _jump(self, target: int, loops: tuple[_Loop, ...]) -> list[ast.stmt]:
        loop = loops[-1]
        if target in (loop.head, loop.follow):
            return [ast.Continue() if target == loop.head else ast.Break()]
        loop.escapes.add(target)  # only the else of a while does this
        return [ast.Assign([store(_flag(loop, target))], ast.Constant(True)), ast.Break()]

    def _block(self, start: int, until: int | None, loops: tuple[_Loop, ...]) -> tuple[list[ast.stmt], int | None]:
        """Its statements, and where the code goes on after them."""
        block = self.blocks[start]
        found = copy.deepcopy(block.statements)
        if block.test is None:
            return found, block.successors[0] if block.successors else None
        meeting, _ = self._meeting(start, start, until, _targets(loops))
        then, otherwise = (self.statements(side, meeting, loops) for side in block.successors)
        branch = ast.If(copy.deepcopy(block.test), then or [ast.Pass()], otherwise)
        return [*found, on_line(branch, block.line)], meeting

    def _loop(self, head: int, until: int | None, loops: tuple[_Loop, ...]) -> tuple[list[ast.stmt], int | None]:
        block = self.blocks[head]
        meeting, outer = self._meeting(head, self.ends[head], until, _targets(loops))
        loop = _Loop(head, outer[0] if outer else meeting)
        inside = *loops, loop
        statement: ast.stmt
        if block.loop:
            first, exhausted = block.successors
            body, otherwise = self.statements(first, None, inside), self.statements(exhausted, loop.follow, loops)
            statement = ast.For(*copy.deepcopy(block.loop), body, otherwise)
        else:
            body, rest = self._block(head, None, inside)
            body += [] if rest is None else self.statements(rest, None, inside)
            statement = ast.While(ast.Constant(True), body, [])
        found: list[ast.stmt] = [on_line(statement, block.line)]
        for target in sorted(loop.escapes):
            found.insert(0, ast.Assign([store(_flag(loop, target))], ast.Constant(False)))
            found.append(ast.If(load(_flag(loop, target)), self._jump(target, loops), []))
        return found, loop.follow

    def _meeting(
        self, start: int, end: int, until: int | None, targets: Collection[int]
    ) -> tuple[int | None, list[int]]:
        """The first block after ``end`` that all paths from ``start`` pass, but for those that return or jump to
        one of the ``targets``. Also the targets that they jump to.
        """
        waiting, reached = {start}, list[int]()
        while waiting:
            at = min(waiting)
            waiting.remove(at)
            if at > end and (at == until or not waiting):
                return at, reached
            for successor in self.blocks[at].successors:
                if successor in targets:
                    reached.append(successor)
                elif successor > at:
                    waiting.add(successor)
        return None, reached


def _targets(loops: tuple[_Loop, ...]) -> set[int]:
    return {target for loop in loops for target in (loop.head, loop.follow) if target is not None}


def _flag(loop: _Loop, target: int) -> str:
    return f".leaves{loop.head}for{target}"
