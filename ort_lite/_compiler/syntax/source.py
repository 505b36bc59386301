"""The syntax tree of a code object. Source counts only if it compiles to that very code, since files get edited."""

import __future__

import ast
import dis
import functools
import linecache
import pickle
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

_Function = ast.FunctionDef | ast.Lambda
_WITHOUT_POSITION = ("RESUME", "RETURN_VALUE", "COPY_FREE_VARS", "MAKE_CELL")


def tree_of(code: CodeType) -> ast.FunctionDef | None:
    """A fresh tree, in which a lambda too is a ``def``. Its ``owner`` names the class that mangles its names."""
    for lines in _versions(code.co_filename):
        if found := _find(code, "".join(lines)):
            function, owner = found
            tree: Any = pickle.loads(pickle.dumps(function))  # a copy, several times as fast as deepcopy's
            if isinstance(tree, ast.Lambda):
                tree = ast.copy_location(definition(code.co_name, tree.args, [ast.Return(tree.body)]), tree)
                ast.copy_location(tree.body[0], function.body)  # type: ignore[arg-type]
            tree.owner = owner
            return tree
    return None


def definition(name: str, arguments: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    """Parsed, since the fields differ between versions of Python."""
    made: Any = ast.parse("def f(): pass").body[0]
    made.name, made.args, made.body = name, arguments, body
    del made.lineno, made.end_lineno, made.col_offset, made.end_col_offset
    return made


def compiled(statements: list[ast.stmt], like: CodeType) -> CodeType:
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):  # the user has seen them
        return compile(ast.Module(statements, []), like.co_filename, "exec", flags, dont_inherit=True)


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_codes(constant)


def _versions(file: str) -> Iterator[list[str]]:
    """What ``linecache`` remembers, which is all that a notebook has, and then the file as it is now."""
    yield linecache.getlines(file)
    linecache.checkcache(file)
    yield linecache.getlines(file)


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source).body
    except (SyntaxError, ValueError):
        return []


def _find(code: CodeType, source: str) -> tuple[_Function, str | None] | None:
    module = _parsed(source)
    for statement in module:
        if not _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0):
            continue
        found = [pair for pair in _functions(statement, None) if _may_be(pair[0], code)]
        # A call of an imported module's function compiles differently. A notebook compiles each statement alone.
        imports = [
            other for other in module if isinstance(other, ast.Import | ast.ImportFrom) and other is not statement
        ]
        contexts = [*imports, statement], [statement], module
        if found and any(_gives(context, code) for context in contexts):
            return found[0] if len(found) == 1 else _innermost_lambda(found, code)
    return None


def _gives(statements: list[ast.stmt], code: CodeType) -> bool:
    try:
        return code in nested_codes(compiled(statements, code))
    except SyntaxError:
        return False


def _first_line(node: Any) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _functions(node: ast.AST, owner: str | None) -> Iterator[tuple[_Function, str | None]]:
    if isinstance(node, _Function):
        yield node, owner
    for child in ast.iter_child_nodes(node):
        yield from _functions(child, node.name if isinstance(node, ast.ClassDef) and child in node.body else owner)


def _may_be(function: _Function, code: CodeType) -> bool:
    return getattr(function, "name", "<lambda>") == code.co_name and _first_line(function) == code.co_firstlineno


def _innermost_lambda(found: list[Any], code: CodeType) -> Any:
    """Of several on one line, that whose body holds all of the code's instructions."""
    places = [x.positions for x in dis.get_instructions(code) if x.opname not in _WITHOUT_POSITION and x.positions]
    starts = [(place.lineno, place.col_offset) for place in places if place.col_offset != place.end_col_offset]

    def holds_all(body: Any) -> bool:
        return all((body.lineno, body.col_offset) <= start < (body.end_lineno, body.end_col_offset) for start in starts)

    around = [pair for pair in found if isinstance(pair[0], ast.Lambda) and holds_all(pair[0].body)]
    return around[-1] if starts and around else None
