"""Turns the blocks of each ``if``, ``for`` and ``while`` into nested functions, and hands those to a backend.

The blocks share the function's variables as cells. A jump is the block's result, so the statements after one that may
jump are a block too.
"""

import ast
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from ort_lite._compiler import bytecode
from ort_lite._compiler.syntax import scopes
from ort_lite._compiler.syntax.backend import Backend, Jump, Return, Variable
from ort_lite._compiler.syntax.expressions import (
    BACKEND,
    BLOCK_MARK,
    RUNTIME,
    Expressions,
    call,
    hoist_comprehensions,
    name,
    parameters,
)
from ort_lite._compiler.syntax.liveness import Exits, Liveness
from ort_lite._compiler.syntax.source import compiled, definition, nested_codes, tree_of

_FUNCTION = "_ort_function"
_SEEING_FRAMES = frozenset({"locals", "exec", "_getframe", "currentframe", "UnboundLocalError"})


class LeftAlone(Exception):
    """The function would not keep its meaning. The message says what it has."""


def rewritten_code(code: CodeType, backend: Backend) -> CodeType:
    """The code itself, if it has no control flow, has no source, or would not keep its meaning."""
    return _rewritten_code(code, code.co_filename, backend)  # the code objects of two files may be equal


@functools.lru_cache(maxsize=1024)
def _rewritten_code(code: CodeType, file: str, backend: Backend) -> CodeType:
    if not bytecode.has_jumps(code) or code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        return code
    if (tree := tree_of(code)) is None or _has_obstacle(tree):
        return code
    try:
        return rewrite(code, tree, backend)
    except LeftAlone:
        return code


def rewrite(code: CodeType, tree: ast.FunctionDef, backend: Backend) -> CodeType:
    """Code with the same parameters and closure, made from this tree."""
    owner = getattr(tree, "owner", None)
    function = ast.copy_location(definition(_FUNCTION, _bare(tree.args), tree.body), tree)
    if code.co_freevars:
        function.body.insert(0, ast.Nonlocal(list(code.co_freevars)))
    _Function(function, owner, itertools.count(), frozenset())
    outer: ast.stmt = definition("_ort_scope", parameters(*code.co_freevars), [function])
    if owner:  # so that Python mangles private names
        around: Any = ast.parse(f"class {owner}: pass").body[0]
        around.body, outer = [outer], around
    module = compiled([ast.fix_missing_locations(_Constants().visit(ast.copy_location(outer, tree)))], code)
    made = next(found for found in nested_codes(module) if found.co_name == _FUNCTION)
    if made.co_freevars != code.co_freevars:
        raise LeftAlone("a closure that its source does not show")
    objects = {BACKEND: backend, RUNTIME: _Runtime(backend)}
    return _finished(made, code.co_name, code.co_qualname, objects)


def _has_obstacle(function: ast.FunctionDef) -> bool:
    return any(map(_is_obstacle, scopes.in_scope(function.body)))


def _is_obstacle(node: ast.AST) -> bool:
    """Whether it would mean something else once the blocks are functions, and their jumps are results."""
    match node:
        case ast.Name(id="eval") | ast.Call(func=ast.Name(id="vars" | "dir"), args=[]):
            return True
        case ast.Name(id=found) | ast.Attribute(attr=found):
            return found in _SEEING_FRAMES
        case ast.TryStar():
            return scopes.may_jump([node])
        case ast.Try():  # a jump in a finally, or one that must skip an else
            return scopes.may_jump(node.finalbody + (node.body if node.orelse else []))
    return isinstance(node, ast.Yield | ast.YieldFrom | ast.ClassDef)


def _bare(arguments: ast.arguments) -> ast.arguments:
    """Defaults and annotations belong to the function object."""
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return arguments


class _Constants(ast.NodeTransformer):
    """The backend and the runtime are among the code's constants, so it needs no new globals or cells."""

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.copy_location(ast.Constant(node.id), node) if node.id in (BACKEND, RUNTIME) else node


def _finished(code: CodeType, title: str, qualified: str, objects: dict[str, Any]) -> CodeType:
    """With those constants, and with blocks named after their function."""

    def finished(constant: Any) -> Any:
        if not isinstance(constant, CodeType):
            return objects.get(constant, constant) if isinstance(constant, str) else constant
        if BLOCK_MARK in constant.co_varnames:
            return _finished(constant, title, qualified, objects)
        return _finished(constant, constant.co_name, f"{qualified}.<locals>.{constant.co_name}", objects)

    return code.replace(co_name=title, co_qualname=qualified, co_consts=tuple(map(finished, code.co_consts)))


class _Function:
    """Rewrites one function in place, and those inside it."""

    def __init__(
        self, node: ast.FunctionDef, owner: str | None, numbers: Iterator[int], watched: frozenset[str]
    ) -> None:
        self._owner, self._numbers = owner, numbers
        body, arguments = node.body, [*node.args.posonlyargs, *node.args.args]
        for part in scopes.in_scope(body):  # in a block, super() would not find ``self``
            if isinstance(part, ast.Call) and getattr(part.func, "id", None) == "super" and not part.args:
                is_method = owner and arguments and not hasattr(node, "is_comprehension")
                part.args = [name("__class__"), name(arguments[0].arg)] if is_method else []
        hoist_comprehensions(body, numbers)
        self._globals = scopes.declared(scopes.in_scope(body), ast.Global)
        outer = scopes.declared(scopes.in_scope(body), ast.Nonlocal)
        given = {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
        own = scopes.bound_names(body) - self._globals - outer - given
        inner = [x for part in scopes.in_scope(body) if isinstance(part, scopes.FUNCTIONS) for x in ast.walk(part)]
        self._shared = scopes.declared(inner, ast.Nonlocal) & (own | given | outer)  # any call may assign these
        compound = (part for part in scopes.in_scope(body) if isinstance(part, ast.If | ast.For | ast.While))
        self._watched = watched | self._shared | (scopes.bound_names(body) if any(compound) else set())
        self._expressions = Expressions(self._watched)
        body = _with_rests_moved(body)
        self._liveness = Liveness(body, frozenset(scopes.captured_names(body) | outer))
        made: list[ast.stmt] = [ast.Nonlocal(sorted(outer))] if outer else []
        made += [ast.AnnAssign(name(local, ast.Store()), ast.Constant(None), None, 1) for local in sorted(own)]
        whole = self._block(made, body, node)
        has_text = ast.get_docstring(node, clean=False) is not None
        node.body = [*node.body[:has_text], *made, ast.Return(call(RUNTIME, "run", whole))]

    def _block(self, into: list[ast.stmt], body: list[ast.stmt], place: ast.AST, *given: str) -> ast.expr:
        bound = self._variables(body)
        return self._defined(into, self._statements(body), bound, place, *given)

    def _defined(
        self, into: list[ast.stmt], body: list[ast.stmt], bound: set[str], place: ast.AST, *given: str
    ) -> ast.expr:
        title = f"{BLOCK_MARK}{next(self._numbers)}"
        heading: list[ast.stmt] = [ast.Nonlocal(sorted(bound))] if bound else []
        heading += [ast.Global(sorted(self._globals))] if self._globals else []
        into.append(ast.copy_location(definition(title, parameters(*given), [*heading, *body, ast.Pass()]), place))
        return name(title)

    def _variables(self, nodes: list[Any]) -> set[str]:
        return scopes.bound_names(nodes) - self._globals | self._shared

    def _listed(self, names: set[str], exits: Exits) -> ast.expr:
        """The expression for their ``Variable``s. A closure that mentions them holds their cells."""
        cells = ast.Lambda(parameters(), ast.Tuple([*map(name, sorted(names))], ast.Load()))
        liveness: Any = tuple((scopes.mangled(each, self._owner), exits.of(each)) for each in sorted(names))
        return call(RUNTIME, "variables", cells, ast.Constant(liveness))

    def _statements(self, body: list[ast.stmt]) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        for position, node in enumerate(body):
            if isinstance(node, ast.Return | ast.Break | ast.Continue):
                return [*made, ast.copy_location(ast.Return(self._signal(node)), node)]
            if not scopes.may_jump([node]):
                made += self._statement(node)
                continue
            if not (rest := body[position + 1 :]):
                return made + self._statement(node, is_last=True)
            variables = self._listed(self._variables(rest), self._liveness.after[rest[-1]])
            first = ast.Call(self._block(made, [node], node), [], [])
            proceeding = call(BACKEND, "proceed", first, self._block(made, rest, rest[0]), variables)
            return [*made, ast.copy_location(ast.Return(proceeding), node)]
        return made

    def _signal(self, node: ast.Return | ast.Break | ast.Continue) -> ast.expr:
        if isinstance(node, ast.Return):
            return call(RUNTIME, "Return", self._expressions.visit(node.value or ast.Constant(None)))
        return ast.Attribute(name(RUNTIME), type(node).__name__.upper(), ast.Load())

    def _statement(self, node: ast.stmt, is_last: bool = False) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        if isinstance(node, ast.If | ast.For | ast.While):
            called = self._control(made, node)
            made.append(ast.Return(called) if is_last else ast.Expr(called))
        elif isinstance(node, ast.Assert) and not sys.flags.optimize and not isinstance(node.test, ast.Constant):
            message = self._expressions.visit(node.msg) if node.msg else None
            failing = self._defined(made, [ast.Assert(ast.Constant(False), message)], self._variables([node]), node)
            passing, nothing = self._block(made, [], node), ast.Tuple([], ast.Load())
            made.append(ast.Expr(call(BACKEND, "branch", self._expressions.test(node.test), passing, failing, nothing)))
        else:
            made += self._plain(node)
        return [each if hasattr(each, "lineno") else ast.copy_location(each, node) for each in made]

    def _control(self, made: list[ast.stmt], node: ast.If | ast.For | ast.While) -> ast.expr:
        exits = self._liveness.after[node] if isinstance(node, ast.If) else self._liveness.of_loops[node]
        variables = self._listed(self._variables([node]), exits)
        if isinstance(node, ast.If):
            sides = self._block(made, node.body, node), self._block(made, node.orelse, node)
            return _at(node.test, call(BACKEND, "branch", self._expressions.test(node.test), *sides, variables))
        orelse = self._block(made, node.orelse, node) if node.orelse else ast.Constant(None)
        if isinstance(node, ast.While):
            bound = self._variables([node.test])
            test = self._defined(made, [ast.Return(self._expressions.test(node.test))], bound, node)
            return _at(node.test, call(BACKEND, "repeat", test, self._block(made, node.body, node), orelse, variables))
        target = ast.copy_location(ast.Assign([node.target], name("_ort_item")), node.target)
        body = self._block(made, [target, *node.body], node, "_ort_item")
        return _at(node.iter, call(BACKEND, "iterate", self._expressions.visit(node.iter), body, orelse, variables))

    def _plain(self, node: Any) -> list[ast.stmt]:
        """A statement that stays, with its blocks and expressions rewritten."""
        match node:
            case ast.Global() | ast.Nonlocal() | ast.AnnAssign(target=ast.Name(), value=None):
                return [ast.Pass()]
            case ast.AnnAssign(target=ast.Name(), value=ast.expr() as value):  # which a nonlocal cannot have
                node = ast.copy_location(ast.Assign([node.target], value), node)
            case ast.AugAssign(target=ast.Name(id=target)) if target in self._watched:
                read = ast.Assign([name(target, ast.Store())], call(BACKEND, "read", name(target)))
                return [read, self._expressions.visit(node)]
            case ast.FunctionDef() if not _has_obstacle(node):
                _Function(node, self._owner, self._numbers, self._watched)
                return [node]
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                return [node]
        self._rewrite_fields(node)
        return [node]

    def _rewrite_fields(self, node: ast.AST) -> None:
        for field, value in ast.iter_fields(node):
            if not isinstance(value, list):
                setattr(node, field, self._expressions.visit(value) if isinstance(value, ast.AST) else value)
            elif value and isinstance(value[0], ast.stmt):
                value[:] = self._statements(value)
            elif value and isinstance(value[0], ast.ExceptHandler | ast.match_case):
                for clause in value:
                    self._rewrite_fields(clause)
            else:
                value[:] = map(self._expressions.visit, value)


def _at(place: ast.expr, made: ast.expr) -> ast.expr:
    return ast.copy_location(made, place)


def _with_rests_moved(body: list[ast.stmt]) -> list[ast.stmt]:
    """What follows ``if c: continue`` becomes its ``else``, so that a backend sees under which condition it runs."""
    for position, node in enumerate(body):
        rest = body[position + 1 :]
        if isinstance(node, ast.If) and rest and scopes.may_jump([node]):
            ending = [side for side in (node.body, node.orelse) if not scopes.never_ends(side)]
            if len(ending) == 1:
                ending[0] += rest
                return _with_rests_moved(body[: position + 1])
    for node in body:
        if isinstance(node, ast.If | ast.For | ast.While):
            node.body, node.orelse = _with_rests_moved(node.body), _with_rests_moved(node.orelse)
    return body


class _Runtime:
    """What rewritten code calls, beside the backend."""

    Return, BREAK, CONTINUE = Return, Jump.BREAK, Jump.CONTINUE

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def run(self, body: FunctionType) -> Any:
        try:
            return self._backend.returned(body())
        except NameError as error:
            is_cell = type(error) is NameError and str(error).startswith("cannot access free variable")
            if not is_cell or error.name not in sys._getframe(1).f_code.co_cellvars:
                raise
            message = f"cannot access local variable {error.name!r} where it is not associated with a value"
            raise UnboundLocalError(message).with_traceback(error.__traceback__) from None

    def variables(self, holder: FunctionType, liveness: Any) -> list[Variable]:
        cells = dict(zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True))
        return [Variable(title, cells[title], live_after) for title, live_after in liveness]

    def both(self, first: Any, second: Callable[[], Any]) -> Any:
        return self._backend.choose(self._backend.truth(first), second, lambda: first)

    def either(self, first: Any, second: Callable[[], Any]) -> Any:
        return self._backend.choose(self._backend.truth(first), lambda: first, second)

    def chain(self, left: Any, compare: Callable[..., Any], operand: Callable[[], Any], *links: Any) -> Any:
        right = operand()
        outcome = compare(left, right)
        return self.both(outcome, lambda: self.chain(right, *links)) if links else outcome
