"""Makes a kernel's function call ``Hooks`` for all that it does. Then ``syntax`` rewrites its control flow.

    y[at] += 2 * f(a.size)    becomes, with ``h`` for the hooks,

    .owner, .position = y, at
    h.indexed(.owner)[.position] = h.operate("add", h.indexed(.owner)[.position], h.operate("mul", 2, h.invoke(f, ...)))

Python's own operators would not do, since constants and tuples must follow the kernel's rules too.
"""

import ast
import functools
import operator
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NoReturn

from ort_lite._compiler.language import operations, values
from ort_lite._compiler.language.control import Control, Unreachable
from ort_lite._compiler.syntax import scopes
from ort_lite._compiler.syntax.backend import UNBOUND
from ort_lite._compiler.syntax.decompiler import decompiled
from ort_lite._compiler.syntax.expressions import BACKEND, call, name
from ort_lite._compiler.syntax.rewrite import rewrite
from ort_lite._compiler.syntax.source import tree_of
from ort_lite._compiler.vectors import failure, trace

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift", ast.MatMult: "matmul"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Eq: "eq", ast.NotEq: "ne", ast.GtE: "ge", ast.Gt: "gt"},
}
_COLLECTIONS = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp, ast.JoinedStr)
_NO_DEFINITIONS = "define a function outside the kernel, and pass it what it needs"
_REFUSED: dict[type, str] = {
    **dict.fromkeys(_COLLECTIONS, f"{values.NO_ARRAYS}. An @inline function may have lists"),
    **dict.fromkeys((ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef), _NO_DEFINITIONS),
    **dict.fromkeys((ast.Try, ast.TryStar, ast.With), "a kernel has no try and no with"),
    **dict.fromkeys((ast.Import, ast.ImportFrom), "import outside the kernel"),
    **dict.fromkeys((ast.Yield, ast.YieldFrom, ast.Await), "a kernel has no generators"),
}


def prepared(code: CodeType) -> CodeType:
    return _prepared(code, code.co_filename)  # the code objects of two files may be equal


@functools.lru_cache(maxsize=1024)
def _prepared(code: CodeType, file: str) -> CodeType:
    tree = tree_of(code)
    if tree is None or any(map(_is_simpler_as_bytecode, scopes.in_scope(tree.body))):
        tree = decompiled(code)
    statements = list(scopes.in_scope(tree.body))
    outer = scopes.declared(statements, ast.Global) | scopes.declared(statements, ast.Nonlocal)
    tree.body = _Preparation(outer).statements(tree.body)
    return rewrite(code, tree, _HOOKS)


def _is_simpler_as_bytecode(node: ast.AST) -> bool:
    """The rewrite leaves the control flow of these to Python."""
    is_chain = isinstance(node, ast.Compare) and len(node.ops) > 1
    is_odd_chain = is_chain and not all(type(relation) in _OPERATORS for relation in node.ops)  # type: ignore[attr-defined]
    return is_odd_chain or isinstance(node, ast.Match | ast.NamedExpr)


def _is_constant(node: ast.expr) -> bool:
    """Python folds such an expression, so ``-1`` and ``1 << 40`` are constants."""
    if isinstance(node, ast.BinOp):
        return _is_constant(node.left) and _is_constant(node.right)
    return _is_constant(node.operand) if isinstance(node, ast.UnaryOp) else isinstance(node, ast.Constant)


def _as_tuple(node: ast.expr) -> ast.expr:
    """Where a list or a set is only looked through."""
    return ast.copy_location(ast.Tuple(node.elts, ast.Load()), node) if isinstance(node, ast.List | ast.Set) else node


def _operation(sign: ast.AST, *operands: ast.expr) -> ast.expr:
    return call(BACKEND, "operate", ast.Constant(_OPERATORS[type(sign)]), *operands)


class _Preparation(ast.NodeTransformer):
    def __init__(self, outer: set[str]) -> None:
        self._outer = outer

    def statements(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return self.generic_visit(ast.Module(body, [])).body  # type: ignore[attr-defined]

    def visit(self, node: Any) -> Any:
        is_target = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if is_target and (isinstance(node, ast.Attribute) or getattr(node, "id", None) in self._outer):
            refusal = call(BACKEND, "refuse", ast.Constant("a kernel can assign only its own variables, and tensors"))
            made: Any = ast.Subscript(refusal, ast.Constant(0), node.ctx)
        elif type(node) in _REFUSED and not is_target:  # when it runs, since a known condition may skip it
            refusal = call(BACKEND, "refuse", ast.Constant(_REFUSED[type(node)]))
            made = ast.Expr(refusal) if isinstance(node, ast.stmt) else refusal
        else:
            made = super().visit(node)
        for part in made if isinstance(made, list) else [made]:
            if part is not node:
                ast.copy_location(part, node)
        return made

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return node if _is_constant(node) else _operation(node.op, self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if _is_constant(node) or isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return _operation(node.op, self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> Any:
        left, *others = (self.visit(side) for side in (node.left, *map(_as_tuple, node.comparators)))
        if len(others) > 1:
            left, *others = (call(BACKEND, "compared", side) for side in (left, *others))
        elif type(node.ops[0]) in _OPERATORS:
            return _operation(node.ops[0], left, *others)
        elif isinstance(node.ops[0], ast.In | ast.NotIn):
            found = call(BACKEND, "is_in", left, *others)
            return found if isinstance(node.ops[0], ast.In) else ast.UnaryOp(ast.Not(), ast.copy_location(found, node))
        return ast.Compare(left, node.ops, others)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        return call(BACKEND, "attribute", self.visit(node.value), ast.Constant(node.attr))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        return ast.Subscript(call(BACKEND, "indexed", self.visit(node.value)), self.visit(node.slice), node.ctx)

    def visit_Call(self, node: ast.Call) -> Any:
        made = call(BACKEND, "invoke", *map(self.visit, (node.func, *node.args)))
        made.keywords = [*map(self.visit, node.keywords)]
        return made

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        target, before = node.target, list[ast.stmt]()
        read: ast.expr = name(target.id) if isinstance(target, ast.Name) else ast.Constant(None)
        if isinstance(target, ast.Subscript):
            names = ast.Tuple([name(".owner", ast.Store()), name(".position", ast.Store())], ast.Store())
            before = [ast.Assign([names], ast.Tuple([target.value, target.slice], ast.Load()))]
            read, target = (ast.Subscript(name(".owner"), name(".position"), how) for how in (ast.Load(), ast.Store()))
        made = [*before, ast.Assign([target], ast.BinOp(read, node.op, node.value))]
        return self.statements([ast.fix_missing_locations(ast.copy_location(each, node)) for each in made])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return ast.Assign([self.visit(node.target)], self.visit(node.value)) if node.value else ast.Pass()

    def visit_For(self, node: ast.For) -> Any:
        node.iter = _as_tuple(node.iter)
        return self.generic_visit(node)

    def visit_Raise(self, node: ast.Raise) -> Any:
        return ast.Raise(call(BACKEND, "failure", self.visit(node.exc or name("RuntimeError"))))

    def visit_Assert(self, node: ast.Assert) -> Any:
        error = ast.Raise(ast.Call(name("AssertionError"), [node.msg] if node.msg else [], []))
        check = ast.copy_location(ast.If(node.test, [ast.Pass()], [error]), node)
        return ast.Pass() if sys.flags.optimize else self.visit(ast.fix_missing_locations(check))


def _locate() -> None:
    """Note the line of the kernel that called the caller, for messages."""
    frame = sys._getframe(2)
    trace.current().place = f" ({frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name})"


def _relation(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda left, right: operations.operate(function, left.value, right.value)


class _Operand:
    """A value under Python's own syntax: a subscript, which may be a target, or a link in a chain of comparisons."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __getitem__(self, position: Any) -> Any:
        _locate()
        return operations.item_of(self.value, position)

    def __setitem__(self, position: Any, value: Any) -> None:
        _locate()
        operations.set_item(self.value, position, value)

    __lt__, __le__, __gt__, __ge__ = map(_relation, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = map(_relation, (operator.eq, operator.ne))


class Hooks(Control):
    def operate(self, sign: str, *operands: Any) -> Any:
        _locate()
        return operations.operate(getattr(operator, sign), *operands)

    def is_in(self, item: Any, container: Any) -> Any:
        _locate()
        return operations.contains(container, item)

    def attribute(self, owner: Any, title: str) -> Any:
        _locate()
        return operations.attribute(owner, title)

    def invoke(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _locate()
        return operations.invoke(function, *arguments, **keywords)

    def read(self, value: Any) -> Any:
        _locate()
        is_doubtful = isinstance(value, values.Maybe) and value.absent is UNBOUND
        return values.unwrapped(value) if is_doubtful else value

    indexed = compared = _Operand

    def failure(self, error: Any) -> Unreachable:
        _locate()
        error = error() if isinstance(error, type) else error
        if not isinstance(error, BaseException) or values.leaves(error.args):
            raise TypeError("a kernel can raise only a constant message; use require(condition, 'text {}', value)")
        failure.fail(f"{type(error).__name__}: {', '.join(map(str, error.args))}{trace.current().place}")
        return Unreachable()

    def refuse(self, reason: str) -> NoReturn:
        _locate()
        raise TypeError(reason)


_HOOKS = Hooks()
