"""Which names a piece of a function binds and reads, and where it jumps."""

import ast
from collections.abc import Iterable, Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LEAVES = (ast.Name, ast.Constant)


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and their parts, but not the bodies of nested functions, nor the targets of comprehensions."""
    pending = list(nodes)[::-1]
    while pending:
        yield (node := pending.pop())
        if type(node) in _LEAVES:
            continue
        parts = parts_of(node)
        if isinstance(node, FUNCTIONS):
            inner = node.body if isinstance(node.body, list) else [node.body]
            parts = [part for part in parts if part not in inner]
        elif isinstance(node, ast.comprehension):
            parts.remove(node.target)
        pending += reversed(parts)


def parts_of(node: ast.AST) -> list[ast.AST]:
    """As ``ast.iter_child_nodes``, without the marks of loads and stores. It is most of the time of a rewrite."""
    parts = []
    for field in node._fields:
        value = getattr(node, field, None)
        if type(value) is list:
            parts += [member for member in value if isinstance(member, ast.AST)]
        elif field != "ctx" and isinstance(value, ast.AST):
            parts.append(value)
    return parts


def bound_names(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in in_scope(nodes):
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()):
                names.add(node.id)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar():
                names.add(node.name or "")
            case ast.MatchMapping():
                names.add(node.rest or "")
    return names - {""}


def read_names(nodes: Iterable[ast.AST]) -> set[str]:
    """Also in nested scopes, where one of the same name may be another variable."""
    names, pending = set(), list(nodes)
    while pending:
        if type(node := pending.pop()) not in _LEAVES:
            pending += parts_of(node)
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
        elif hasattr(node, "comprehension"):  # the call of one that was hoisted
            pending.append(node.comprehension)
    return names


def captured_names(body: list[ast.stmt]) -> set[str]:
    """Those that nested functions and generators may read at any later time."""
    names = set()
    for node in in_scope(body):
        if isinstance(node, ast.FunctionDef) and hasattr(node, "is_comprehension"):
            names |= captured_names(node.body)
        elif isinstance(node, FUNCTIONS):
            own = {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
            if isinstance(node.body, list):
                own |= bound_names(node.body) - declared(in_scope(node.body), ast.Nonlocal)
            names |= read_names([node]) - own
        elif isinstance(node, ast.GeneratorExp):
            names |= read_names([node])
    return names


def declared(nodes: Iterable[ast.AST], kind: type[ast.Global] | type[ast.Nonlocal]) -> set[str]:
    return {name for node in nodes if isinstance(node, kind) for name in node.names}


def may_jump(statements: Iterable[ast.AST], kinds: tuple[type, ...] = (ast.Return, ast.Break, ast.Continue)) -> bool:
    """Whether a jump may leave these statements."""
    for node in statements:
        if isinstance(node, ast.For | ast.While):
            jumps = may_jump(node.body, (ast.Return,)) or may_jump(node.orelse, kinds)
        elif isinstance(node, (*FUNCTIONS, ast.expr)):
            jumps = False
        else:
            jumps = isinstance(node, kinds) or may_jump(ast.iter_child_nodes(node), kinds)
        if jumps:
            return True
    return False


def never_ends(statements: list[ast.stmt]) -> bool:
    """Whether they surely jump or raise."""
    last = statements[-1] if statements else None
    if isinstance(last, ast.If):
        return never_ends(last.body) and never_ends(last.orelse)
    return isinstance(last, ast.Return | ast.Break | ast.Continue | ast.Raise)


def mangled(name: str, owner: str | None) -> str:
    is_private = name.startswith("__") and not name.endswith("__")
    return f"_{owner.lstrip('_')}{name}" if is_private and owner and owner.strip("_") else name
