"""A function's bytecode as basic blocks of simple statements, for Python 3.11 to 3.13.

The stack is run on syntax trees. Each result goes to a new temporary, which keeps the order of evaluation, and what
is left on the stack at the end of a block goes to a variable for its depth. ``y = a if c else b + 1`` becomes:

    0:  .t0 = c                     if .t0 go to 1, else to 2
    1:  .t1 = a; .s0 = .t1          go to 3
    2:  .t2 = b; .t3 = .t2 + 1; .s0 = .t3
    3:  y = .s0
"""

import ast
import dis
import itertools
import sys
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

_BINARY = {
    **{"+": ast.Add, "-": ast.Sub, "*": ast.Mult, "/": ast.Div, "//": ast.FloorDiv, "%": ast.Mod, "**": ast.Pow},
    **{"<<": ast.LShift, ">>": ast.RShift, "&": ast.BitAnd, "|": ast.BitOr, "^": ast.BitXor, "@": ast.MatMult},
}
_RELATIONS = {"<": ast.Lt, "<=": ast.LtE, "==": ast.Eq, "!=": ast.NotEq, ">": ast.Gt, ">=": ast.GtE}
_UNARY = {"NEGATIVE": ast.USub, "POSITIVE": ast.UAdd, "NOT": ast.Not, "INVERT": ast.Invert}
_WITHOUT_EFFECT = {"RESUME", "NOP", "EXTENDED_ARG", "PRECALL", "COPY_FREE_VARS"}
_ENDINGS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS")
_NULL: Any = None  # on the stack, beside a function that is not a method


class Unreadable(Exception):
    """The function has an instruction that is not read here."""

    def __init__(self, instruction: str, line: int) -> None:
        super().__init__(instruction, line)
        self.instruction, self.line = instruction, line


@dataclass
class Block:
    """``successors`` are offsets. Of two, the first is taken if ``test`` holds, or if ``loop`` has another item."""

    line: int
    statements: list[ast.stmt] = field(default_factory=list)
    successors: tuple[int, ...] = ()
    test: ast.expr | None = None
    loop: tuple[ast.expr, ast.expr] | None = None  # the target and the iterable of a ``for``


@dataclass(frozen=True)
class _Iterator:
    iterable: ast.expr


def blocks_of(code: CodeType) -> dict[int, Block]:
    """By their offsets. Those that nothing reaches are left out."""
    instructions = list(dis.get_instructions(code))
    starts = {0} | {found.argval for found in instructions if found.opcode in dis.hasjrel}
    for found, following in itertools.pairwise(instructions):
        if found.opname == "PUSH_EXC_INFO":
            raise Unreadable(found.opname, _line_of(following, code.co_firstlineno))
        if found.opcode in dis.hasjrel or found.opname in (*_ENDINGS, "GET_ITER"):
            starts.add(following.offset)
    positions = {found.offset: position for position, found in enumerate(instructions)}
    reader, blocks = _Reader(code), dict[int, Block]()
    pending: list[tuple[int, list[Any]]] = [(0, [])]
    while pending:
        start, stack = pending.pop()
        if start not in blocks:
            first = positions[start]
            end = next((at for at in range(first + 1, len(instructions)) if instructions[at].offset in starts), None)
            after = instructions[end].offset if end else -1
            blocks[start], stacks = reader.read(instructions[first:end], after, stack)
            pending += zip(blocks[start].successors, stacks, strict=True)
    return blocks


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def on_line(statement: Any, line: int) -> Any:
    statement.lineno = statement.end_lineno = line
    statement.col_offset = statement.end_col_offset = 0
    return statement


def _line_of(instruction: dis.Instruction, otherwise: int) -> int:
    return (instruction.positions and instruction.positions.lineno) or otherwise


class _Reader:
    def __init__(self, code: CodeType) -> None:
        self.code, self.numbers = code, itertools.count()
        self.keywords: tuple[str, ...] = ()
        self.block, self.stack = Block(code.co_firstlineno), list[Any]()

    def read(self, body: list[dis.Instruction], following: int, stack: list[Any]) -> tuple[Block, list[list[Any]]]:
        """The block, and the stack that each of its successors starts with."""
        self.block, self.stack = Block(self.block.line), list(stack)
        for instruction in body:
            self.block.line = _line_of(instruction, self.block.line)
            if instruction.opcode in dis.hasjrel:
                return self.block, self.jump(instruction, following)
            if instruction.opname in _ENDINGS:
                self.end(instruction)
                return self.block, []
            self.run(instruction)
        self.block.successors = (following,)
        return self.block, [self.spilled()]

    def add(self, statement: ast.stmt) -> None:
        self.block.statements.append(on_line(statement, self.block.line))

    def temporary(self) -> str:
        return f".t{next(self.numbers)}"

    def push(self, value: ast.expr) -> None:
        self.add(ast.Assign([store(name := self.temporary())], value))
        self.stack.append(load(name))

    def pop(self, count: int) -> list[Any]:
        rest = len(self.stack) - count
        self.stack, taken = self.stack[:rest], self.stack[rest:]
        return taken

    def spilled(self) -> list[Any]:
        """The stack, moved into the variables on which all blocks agree."""
        moves = {
            f".s{depth}": ast.Tuple(item.elts, ast.Load()) if isinstance(item, ast.List) else item
            for depth, item in enumerate(self.stack)
            if isinstance(item, ast.expr) and getattr(item, "id", None) != f".s{depth}"
        }
        if moves:
            targets = ast.Tuple([store(name) for name in moves], ast.Store())
            self.add(ast.Assign([targets], ast.Tuple(list(moves.values()), ast.Load())))
        return [load(f".s{depth}") if isinstance(item, ast.expr) else item for depth, item in enumerate(self.stack)]

    def jump(self, instruction: dis.Instruction, following: int) -> list[list[Any]]:
        name, target = instruction.opname, instruction.argval
        if name == "FOR_ITER":
            item = self.temporary()
            self.block.successors, self.block.loop = (following, target), (store(item), self.stack[-1].iterable)
            # From Python 3.12 on, instructions after the loop drop the iterator and one more item.
            after = [*self.stack, _NULL] if sys.version_info >= (3, 12) else self.stack[:-1]
            return [[*self.stack, load(item)], after]
        if "JUMP" not in name:
            raise Unreadable(name, self.block.line)
        if "_IF_" not in name:
            self.block.successors = (target,)
            return [self.spilled()]
        keeps = name.endswith("OR_POP")
        tested = self.stack[-1] if keeps else self.stack.pop()
        self.push(ast.Compare(tested, [ast.Is()], [ast.Constant(None)]) if name.endswith("NONE") else tested)
        self.block.test, stack = self.stack.pop(), self.spilled()
        edges = [(target, stack), (following, stack[:-1] if keeps else stack)]
        if "IF_FALSE" in name or "IF_NOT_NONE" in name:
            edges.reverse()
        self.block.successors = tuple(offset for offset, _ in edges)
        return [stack for _, stack in edges]

    def end(self, instruction: dis.Instruction) -> None:
        if instruction.opname == "RAISE_VARARGS":
            self.add(ast.Raise(*self.pop(instruction.argval)))
        else:
            is_constant = instruction.opname == "RETURN_CONST"
            self.add(ast.Return(ast.Constant(instruction.argval) if is_constant else self.stack.pop()))

    def run(self, instruction: dis.Instruction) -> None:
        name = instruction.argrepr if instruction.opname == "CALL_INTRINSIC_1" else instruction.opname
        name = name.removeprefix("INTRINSIC_")
        is_read = name in _WITHOUT_EFFECT or any(
            attempt(name, instruction) for attempt in (self.move, self.compute, self.build, self.call)
        )
        if not is_read:
            raise Unreadable(name, self.block.line)

    def move(self, name: str, instruction: dis.Instruction) -> bool:
        """Variables, constants and the stack's own order."""
        value, stack = instruction.argval, self.stack
        match name:
            case "LOAD_CONST":
                stack.append(ast.Constant(value))
            case "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_DEREF":
                self.push(load(value))
            case "LOAD_GLOBAL":
                stack += [_NULL] * ((instruction.arg or 0) & 1)
                self.push(load(value))
            case "LOAD_ASSERTION_ERROR":
                self.push(load("AssertionError"))
            case "STORE_FAST":
                self.add(ast.Assign([store(value)], stack.pop()))
            case "LOAD_FAST_LOAD_FAST" | "STORE_FAST_LOAD_FAST" | "STORE_FAST_STORE_FAST":
                for half, variable in zip(name.split("_FAST")[:2], value, strict=True):
                    self.move(f"{half.strip('_')}_FAST", instruction._replace(argval=variable))
            case "DELETE_FAST":
                self.add(ast.Delete([ast.Name(value, ast.Del())]))
            case "PUSH_NULL":
                stack.append(_NULL)
            case "POP_TOP" | "END_FOR":
                self.pop(-dis.stack_effect(instruction.opcode))
            case "COPY":
                stack.append(stack[-value])
            case "SWAP":
                stack[-1], stack[-value] = stack[-value], stack[-1]
            case "GET_ITER":
                self.push(stack.pop())
                stack.append(_Iterator(stack.pop()))
            case _:
                return False
        return True

    def compute(self, name: str, instruction: dis.Instruction) -> bool:
        """Operators, attributes and subscripts."""
        match name:
            case "BINARY_OP":
                left, right = self.pop(2)
                self.push(ast.BinOp(left, _BINARY[instruction.argrepr.removesuffix("=")](), right))
            case "UNARY_NEGATIVE" | "UNARY_POSITIVE" | "UNARY_NOT" | "UNARY_INVERT":
                self.push(ast.UnaryOp(_UNARY[name.removeprefix("UNARY_")](), self.stack.pop()))
            case "TO_BOOL":
                self.push(ast.UnaryOp(ast.Not(), ast.UnaryOp(ast.Not(), self.stack.pop())))
            case "COMPARE_OP" | "IS_OP" | "CONTAINS_OP":
                left, right = self.pop(2)
                pair = (ast.Is, ast.IsNot) if name == "IS_OP" else (ast.In, ast.NotIn)
                relation = _RELATIONS[instruction.argval] if name == "COMPARE_OP" else pair[instruction.argval]
                self.push(ast.Compare(left, [relation()], [right]))
            case "LOAD_ATTR" | "LOAD_METHOD":
                owner = self.stack.pop()
                self.stack += [_NULL] * dis.stack_effect(instruction.opcode, instruction.arg)
                self.push(ast.Attribute(owner, instruction.argval, ast.Load()))
            case "BINARY_SUBSCR" | "BINARY_SLICE" | "STORE_SUBSCR" | "STORE_SLICE":
                position = self.slice_of(2) if name.endswith("SLICE") else self.stack.pop()
                owner = self.stack.pop()
                if name.startswith("STORE"):
                    self.add(ast.Assign([ast.Subscript(owner, position, ast.Store())], self.stack.pop()))
                else:
                    self.push(ast.Subscript(owner, position, ast.Load()))
            case _:
                return False
        return True

    def slice_of(self, count: int) -> ast.expr:
        return ast.Slice(*self.pop(count))

    def build(self, name: str, instruction: dis.Instruction) -> bool:
        """Tuples. Python gathers starred and long arguments in lists and dicts, which stay on the stack as trees."""
        count = instruction.argval
        match name:
            case "BUILD_TUPLE":
                self.push(ast.Tuple(self.pop(count), ast.Load()))
            case "BUILD_SLICE":
                self.push(self.slice_of(count))
            case "UNPACK_SEQUENCE":
                names = [self.temporary() for _ in range(count)]
                self.add(ast.Assign([ast.Tuple([store(name) for name in names], ast.Store())], self.stack.pop()))
                self.stack += map(load, reversed(names))
            case "BUILD_LIST":
                items = self.pop(count)
                self.stack.append(ast.List(items, ast.Load()))
            case "LIST_APPEND" | "LIST_EXTEND":
                items, more = self.pop(2)
                more = more if name == "LIST_APPEND" else ast.Starred(more, ast.Load())
                self.stack.append(ast.List([*_elements(items), more], ast.Load()))
            case "LIST_TO_TUPLE":
                self.push(ast.Tuple(_elements(self.stack.pop()), ast.Load()))
            case "BUILD_MAP":
                items = self.pop(2 * count)
                self.stack.append(ast.Dict(items[::2], items[1::2]))
            case "BUILD_CONST_KEY_MAP":
                *items, keys = self.pop(count + 1)
                self.stack.append(ast.Dict([ast.Constant(key) for key in keys.value], items))
            case "MAP_ADD" if isinstance(self.stack[-3], ast.Dict):
                table, key, item = self.pop(3)
                self.stack.append(ast.Dict([*table.keys, key], [*table.values, item]))
            case _:
                return False
        return True

    def call(self, name: str, instruction: dis.Instruction) -> bool:
        match name:
            case "KW_NAMES":
                self.keywords = self.code.co_consts[instruction.arg or 0]
                return True
            case "CALL" | "CALL_KW":
                names = self.stack.pop().value if name == "CALL_KW" else self.keywords
                self.keywords = ()
                keywords = [ast.keyword(*pair) for pair in zip(names, self.pop(len(names)), strict=True)]
                items = self.pop(instruction.argval - len(names) + 2)
            case "CALL_FUNCTION_EX" if not instruction.argval or isinstance(self.stack[-1], ast.Dict):
                table = self.stack.pop() if instruction.argval else ast.Dict([], [])
                pairs = zip(table.keys, table.values, strict=True)
                keywords = [ast.keyword(getattr(key, "value", None), item) for key, item in pairs]
                rest = _elements(self.stack.pop())
                items = [*self.pop(2), *rest]
            case _:
                return False
        function, *arguments = (item for item in items if item is not _NULL)
        self.push(ast.Call(function, arguments, keywords))
        return True


def _elements(sequence: ast.expr) -> list[ast.expr]:
    return sequence.elts if isinstance(sequence, ast.List) else [ast.Starred(sequence, ast.Load())]
