"""Which variables may still be read after a statement. The others need not be merged or carried.

    for t in range(n):
        term = x[t] * 2
        total += term

At this loop's head, ``total`` is live, and ``term`` and ``t`` are not.
"""

import ast
from collections.abc import Sequence
from typing import NamedTuple

from ort_lite._compiler.syntax.scopes import bound_names, may_jump, read_names

Names = frozenset[str]


class Exits(NamedTuple):
    """What is live after each way out. ``always`` is what a closure, a handler or a ``finally`` may read."""

    end: Names
    on_break: Names
    on_continue: Names
    always: Names

    def of(self, name: str) -> tuple[str, ...]:
        """As a ``Variable`` takes it."""
        ways = zip(("end", "break", "continue", "return"), self, strict=True)
        return tuple(way for way, live in ways if name in live or name in self.always)


class Liveness:
    """``after`` has the exits of each statement, and ``of_loops`` what ``Variable.is_live`` says of a loop."""

    def __init__(self, body: list[ast.stmt], always: Names) -> None:
        self.after: dict[ast.stmt, Exits] = {}
        self.of_loops: dict[ast.stmt, Exits] = {}
        self._before_all(body, Exits(Names(), Names(), Names(), always))

    def _before_all(self, statements: list[ast.stmt], exits: Exits) -> Names:
        live = exits.end
        for statement in reversed(statements):
            self.after[statement] = exits._replace(end=live)
            live = self._before(statement, self.after[statement])
        return live

    def _before(self, node: ast.stmt, exits: Exits) -> Names:
        match node:
            case ast.Break():
                return exits.on_break
            case ast.Continue():
                return exits.on_continue
            case ast.Return() | ast.Raise():
                return Names(read_names([node]))
            case ast.If():
                sides = self._before_all(node.body, exits) | self._before_all(node.orelse, exits)
                return sides | read_names([node.test])
            case ast.For() | ast.While():
                return self._before_loop(node, exits)
            case ast.Assign() | ast.AnnAssign(value=ast.expr()):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                return exits.end - _surely_bound(targets) | read_names([node])
            case ast.Try() | ast.TryStar() | ast.With() | ast.Match():
                return self._before_any_order(node, exits)
        return exits.end | read_names([node])

    def _before_loop(self, node: ast.For | ast.While, exits: Exits) -> Names:
        header = [node.target] if isinstance(node, ast.For) else [node.test]
        bound = _surely_bound(header) if isinstance(node, ast.For) else set()
        head = self._before_all(node.orelse, exits) | read_names(header)
        while True:
            start = self._before_all(node.body, Exits(head, exits.end, head, exits.always)) - bound
            if start <= head:
                break
            head |= start
        after = exits.end | exits.on_break | exits.on_continue if may_jump(node.orelse) else exits.end
        self.of_loops[node] = Exits(head | after, after, head, exits.always)
        return head | read_names([node.iter]) if isinstance(node, ast.For) else head

    def _before_any_order(self, node: ast.stmt, exits: Exits) -> Names:
        """An error may leave a block at any point, so all that is read later counts as live throughout."""
        clauses = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
        blocks = [getattr(node, field, []) for field in ("orelse", "finalbody")] + [clause.body for clause in clauses]
        later = exits.end | read_names(clauses) | read_names(statement for block in blocks for statement in block)
        later |= exits.on_break | exits.on_continue
        inner = exits._replace(end=later, always=exits.always | later)
        live = later | read_names([*getattr(node, "items", ()), getattr(node, "subject", ast.Pass())])
        return live.union(*(self._before_all(block, inner) for block in [getattr(node, "body", []), *blocks]))


def _surely_bound(targets: Sequence[ast.expr]) -> set[str]:
    """A walrus among them may not run."""
    has_walrus = any(isinstance(part, ast.NamedExpr) for target in targets for part in ast.walk(target))
    return set() if has_walrus else bound_names(targets)
