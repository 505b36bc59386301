"""The control flow inside expressions: ``a if c else b``, ``and``, ``or``, ``not``, ``is``, chains and comprehensions.

    0 <= i < n      becomes      chain(0, lambda a, b: a <= b, lambda: i, lambda a, b: a < b, lambda: n)

An operand that Python may skip becomes a function, which the backend calls or not.
"""

import ast
import copy
from collections.abc import Collection, Iterator
from typing import Any

from ort_lite._compiler.syntax.scopes import FUNCTIONS, in_scope
from ort_lite._compiler.syntax.source import definition

BACKEND, RUNTIME = "_ort_backend", "_ort_runtime"
_CONSUMERS = ("sum", "min", "max", "any", "all")
BLOCK_MARK = "_ort_block"  # the name of a ``*`` parameter, by which our own functions are told from the user's


def name(identifier: str, context: ast.expr_context | None = None) -> ast.Name:
    return ast.Name(identifier, context or ast.Load())


def call(owner: str, method: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(name(owner), method, ast.Load()), list(arguments), [])


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(each) for each in names], ast.arg(BLOCK_MARK), [], [], None, [])


def _thunk(body: ast.expr, *names: str) -> ast.expr:
    return ast.copy_location(ast.Lambda(parameters(*names), body), body)


def _can_be_deferred(nodes: list[Any]) -> bool:
    """In a function of its own, these would bind or suspend the wrong one."""
    return not any(isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await) for node in in_scope(nodes))


class Expressions(ast.NodeTransformer):
    """Rewrites those of one function. Reads of the ``watched`` names pass through the backend."""

    def __init__(self, watched: Collection[str]) -> None:
        self._watched = watched

    def visit(self, node: Any) -> Any:
        made = super().visit(node)
        return ast.copy_location(made, node) if made is not node else node

    def test(self, node: ast.expr) -> ast.expr:
        """Its truth, for which each operand is asked once, as Python does."""
        made: ast.expr
        if isinstance(node, ast.BoolOp) and _can_be_deferred(node.values[1:]):
            made = self._joined(node.op, [*map(self.test, node.values)])
        elif isinstance(node, ast.Compare) and len(node.ops) > 1 and _can_be_deferred(node.comparators):
            made = self._chain(node, is_test=True)
        elif isinstance(node, ast.IfExp) and _can_be_deferred([node.body, node.orelse]):
            made = call(
                BACKEND, "choose", self.test(node.test), *(_thunk(self.test(x)) for x in (node.body, node.orelse))
            )
        elif isinstance(node, ast.BoolOp | ast.IfExp):
            made = ast.IfExp(self.visit(node), ast.Constant(True), ast.Constant(False))
        else:
            made = self.visit(node)
        return ast.copy_location(call(BACKEND, "truth", ast.copy_location(made, node)), node)

    def _joined(self, operator: ast.boolop, values: list[ast.expr]) -> ast.expr:
        first, *others = values
        if not others:
            return first
        rest = ast.copy_location(self._joined(operator, others), others[0])
        return call(RUNTIME, "both" if isinstance(operator, ast.And) else "either", first, _thunk(rest))

    def _chain(self, node: ast.Compare, is_test: bool) -> ast.expr:
        links = []
        for operator, right in zip(node.ops, node.comparators, strict=True):
            compared = self.visit(ast.copy_location(ast.Compare(name("_ort_a"), [operator], [name("_ort_b")]), node))
            compared = ast.copy_location(call(BACKEND, "truth", compared), node) if is_test else compared
            links += [_thunk(compared, "_ort_a", "_ort_b"), _thunk(self.visit(right))]
        return call(RUNTIME, "chain", self.visit(node.left), *links)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        if not _can_be_deferred(node.values[1:]):
            return self.generic_visit(node)
        return self._joined(node.op, [*map(self.visit, node.values)])

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if not _can_be_deferred([node.body, node.orelse]):
            return self.generic_visit(node)
        return call(
            BACKEND, "choose", self.test(node.test), _thunk(self.visit(node.body)), _thunk(self.visit(node.orelse))
        )

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        is_not = isinstance(node.op, ast.Not)
        return call(BACKEND, "negation", self.test(node.operand)) if is_not else self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) > 1:
            return self._chain(node, is_test=False) if _can_be_deferred(node.comparators) else self.generic_visit(node)
        self.generic_visit(node)
        if isinstance(node.ops[0], ast.Is | ast.IsNot):
            made = call(BACKEND, "identical", node.left, node.comparators[0])
        elif isinstance(node.ops[0], ast.In | ast.NotIn):
            test = ast.copy_location(ast.Compare(name("_ort_a"), [ast.In()], [name("_ort_b")]), node)
            made = call(BACKEND, "contains", _thunk(test, "_ort_a", "_ort_b"), node.left, node.comparators[0])
        else:
            return node
        return made if isinstance(node.ops[0], ast.Is | ast.In) else call(BACKEND, "negation", made)

    def visit_Name(self, node: ast.Name) -> Any:
        return call(BACKEND, "read", node) if isinstance(node.ctx, ast.Load) and node.id in self._watched else node

    def visit_Call(self, node: ast.Call) -> Any:
        is_type_test = getattr(node.func, "id", None) == "isinstance" and len(node.args) == 2 and not node.keywords
        self.generic_visit(node)
        if not is_type_test or any(isinstance(argument, ast.Starred) for argument in node.args):
            return node
        test = ast.copy_location(ast.Call(node.func, [name("_ort_a"), name("_ort_b")], []), node)
        return call(BACKEND, "type_test", _thunk(test, "_ort_a", "_ort_b"), *node.args)

    def visit_List(self, node: ast.List) -> Any:
        self.generic_visit(node)
        return call(BACKEND, "listed", node) if isinstance(node.ctx, ast.Load) else node

    def _left_as_it_is(self, node: ast.AST) -> Any:
        return node

    visit_MatchValue = visit_MatchClass = visit_MatchMapping = visit_arg = _left_as_it_is


def hoist_comprehensions(body: list[ast.stmt], numbers: Iterator[int]) -> None:
    """Turn each list comprehension into a call of a function with loops, which is defined at the start of the body."""
    hoisting = _Hoisting(numbers)
    body[:] = [*map(hoisting.visit, body)]
    body[:0] = hoisting.definitions


class _Hoisting(ast.NodeTransformer):
    def __init__(self, numbers: Iterator[int]) -> None:
        self.definitions: list[ast.stmt] = []
        self._numbers = numbers

    def visit(self, node: ast.AST) -> Any:
        has_own_variables = isinstance(node, (*FUNCTIONS, ast.GeneratorExp, ast.SetComp, ast.DictComp))
        return node if has_own_variables else super().visit(node)

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        if not _can_be_deferred([node]):
            return node
        start = ast.Assign([name("_ort_list", ast.Store())], ast.List([], ast.Load()))
        turn = ast.Expr(call("_ort_list", "append", node.elt))
        return self._as_call(node, [start], turn, name("_ort_list"))

    def visit_Call(self, node: ast.Call) -> Any:
        """``sum(x for ...)`` is ``sum([x for ...])``, if the backend knows that ``sum`` to be Python's."""
        title, source = getattr(node.func, "id", None), node.args[0] if node.args else None
        if title not in _CONSUMERS or not isinstance(source, ast.GeneratorExp) or not _can_be_deferred([node]):
            return self.generic_visit(node)
        other: Any = copy.deepcopy(node)
        source = other.args[0]
        if title not in ("any", "all"):
            other.args[0] = self.visit_ListComp(source)
        elif len(node.args) == 1 and not node.keywords:  # these stop at the first item that decides
            decides = source.elt if title == "any" else ast.UnaryOp(ast.Not(), source.elt)
            turn = ast.If(decides, [ast.Return(ast.Constant(title == "any"))], [])
            other = self._as_call(source, [], turn, ast.Constant(title == "all"))
        made = ast.IfExp(call(BACKEND, "consumes", name(title)), other, node)
        return ast.fix_missing_locations(ast.copy_location(made, node))

    def _as_call(self, node: Any, start: list[ast.stmt], turn: ast.stmt, result: ast.expr) -> ast.expr:
        inner = ast.copy_location(turn, node.elt)
        for clause in reversed(node.generators):
            for condition in reversed(clause.ifs):
                inner = ast.copy_location(ast.If(condition, [inner], []), condition)
            source = name("_ort_items") if clause is node.generators[0] else clause.iter
            inner = ast.copy_location(ast.For(clause.target, source, [inner], []), node)
        title = f"_ort_comprehension{next(self._numbers)}"
        made: Any = definition(title, parameters("_ort_items"), [*start, inner, ast.Return(result)])
        made.is_comprehension = True
        self.definitions.append(ast.fix_missing_locations(ast.copy_location(made, node)))
        called: Any = ast.Call(name(title), [self.visit(node.generators[0].iter)], [])
        called.comprehension = made
        return ast.copy_location(called, node)
