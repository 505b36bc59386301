"""A rewritten function, on the plain backend, does what Python does."""

import contextlib
import importlib.util
import linecache
import random
import traceback
import types

import pytest

from ort_lite._compiler.syntax.backend import UNBOUND, Backend, Jump
from ort_lite._compiler.syntax.rewrite import rewritten_code

PLAIN = Backend()
CALLS = 0


def rewritten(function, backend=PLAIN):
    code = rewritten_code(function.__code__, backend)
    assert code is not function.__code__
    return types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        frame = [entry for entry in traceback.extract_tb(error.__traceback__) if "ort_lite" not in entry.filename][-1]
        return type(error), str(error), frame.lineno, frame.name


def from_cell(source, name="f"):
    """As a notebook holds it."""
    file = f"<cell {hash(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    scope = {}
    exec(compile(source, file, "exec"), scope)
    return scope[name]


def jumps(n):
    seen = []
    for i in range(n):
        if i == 1:
            continue
        j: int = 0
        while j < i:
            j += 1
            if i * j == 6:
                break
            if i * j == 20:
                return seen, i
        else:
            seen.append(-i)
            continue
        seen.append(i)
    else:
        seen.append("whole")
    return seen


def closures(n):
    total = 0

    def add(value):
        nonlocal total
        if value % 2:
            total += value

    late = [lambda: i for i in range(n)]  # noqa: B023
    for i in range(n):
        add(i)
    return total, [f() for f in late], add.__qualname__


def expressions(n):
    log = []

    class_of = [[i * j for j in range(i) if j != 1] for i in range(n) if i % 3 if i != 4]
    note = lambda value: log.append(value) or value  # noqa: E731
    chained = note(1) < note(n) <= note(3) is not note(None)
    return class_of, chained, (note(n) and note(n - 1)) or note("x"), not n, log, (m := n) > 2 and (m := 0), m


def handlers(n):
    log = []
    for i in range(n):
        try:
            with contextlib.suppress(KeyError):
                if i == 1:
                    continue
                if i == 2:
                    raise KeyError
                log.append(6 // (3 - i))
                if i == 4:
                    return log
        except ZeroDivisionError as error:
            if n == 4:
                raise
            log.append(str(error))
        finally:
            log.append(-i)
    return log


def unbound(n):
    for i in range(n):
        last = i
    if n == 3:
        del last
    return last


def matching(n):
    global CALLS
    match divmod(n, 2):
        case (0, rest) if rest:
            return "one"
        case (2, rest):
            if rest:
                CALLS = n
                return CALLS
    while (n := n - 1) > 2:
        import math as maths
    return n, sum(k for k in range(n) if k or n), n == 2 and maths.pi


class Base:
    def scale(self, n):
        return 2 * n


class _Derived(Base):
    __gain = 3

    def scale(self, n):
        __total = 0
        for i in range(n):
            __total += super().scale(i) * self.__gain if i else 1
        return __total


PICKERS = (lambda n: 1 if n else 2), (lambda n: (lambda m: m or 5)(n) if n < 3 else 4)


@pytest.mark.parametrize("function", [jumps, closures, expressions, handlers, matching, *PICKERS])
def test_meaning(function):
    for n in range(7):
        assert outcome(rewritten(function), n) == outcome(function, n)


def test_unbound_variables():
    assert [outcome(rewritten(unbound), n) for n in range(5)] == [outcome(unbound, n) for n in range(5)]


def test_super_and_private_names():
    assert rewritten(_Derived.scale)(_Derived(), 4) == _Derived().scale(4)


def test_assert_in_a_notebook():
    function = from_cell("import math\ndef f(n):\n    assert n < 2, f'{n} is large'\n    return math.floor(n)\n")
    assert [outcome(rewritten(function), n) for n in (1, 2)] == [outcome(function, n) for n in (1, 2)]


@pytest.mark.parametrize(
    "body", ["if n: yield n", "if n: return locals()", "try: pass\n    finally:\n        if n: return 1"]
)
def test_what_is_left_alone(body):
    code = from_cell(f"def f(n):\n    {body}\n").__code__
    assert rewritten_code(code, PLAIN) is code


def test_an_edited_file_is_not_used(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def f(n):\n    return 1 if n else 2\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text("def f(n):\n    return 1 if n else 3\n")
    assert rewritten_code(module.f.__code__, PLAIN) is module.f.__code__


class Forgetful(Backend):
    """Unbinds each variable that is said to be dead, so that a wrong answer shows."""

    def forget(self, signal, variables):
        for variable in variables:
            variable.value = variable.value if variable.is_live(signal) else UNBOUND
        return signal

    def branch(self, condition, then, otherwise, variables):
        return self.forget(super().branch(condition, then, otherwise, variables), variables)

    def proceed(self, signal, rest, variables):
        return self.forget(super().proceed(signal, rest, variables), variables)

    def repeat(self, test, body, orelse, variables):
        return super().repeat(lambda: self.forget(Jump.CONTINUE, variables) and test(), body, orelse, variables)

    def iterate(self, iterable, body, orelse, variables):
        def turn(item):
            self.forget(Jump.CONTINUE, variables)
            return body(item)

        return super().iterate(iterable, turn, orelse, variables)


def random_block(rng, depth, in_loop):
    def block(heading, in_loop=in_loop):
        return [heading, *(f"    {line}" for line in random_block(rng, depth - 1, in_loop))]

    lines = []
    for _ in range(rng.randint(1, 3)):
        a, b, c = rng.choices("abcn", k=3)
        test = rng.choice([f"{a} % 2", f"{a} < {b} <= {c}", f"not {a} % 3 or {b} > 4 and {c}"])
        kind = rng.choice(["set", "set", "jump", "if", "if", "for", "while", "try"][: 8 if depth else 3])
        if kind == "set":
            lines.append(rng.choice([f"{a} = {b} + 1", f"{a} += 12 // {c}", f"{a} = sum([{b} for _ in range(2)]) % 7"]))
        elif kind == "jump":
            lines += [f"if {test}:", "    " + rng.choice([f"return {a}", "break", "continue"][: 3 if in_loop else 1])]
        elif kind == "try":
            lines += block("try:") + block("except ZeroDivisionError:")
        else:
            heading = {"if": f"if {test}:", "for": f"for {a} in range({b} % 4):", "while": "while next(fuel, 0):"}[kind]
            lines += block(heading, in_loop or kind != "if") + (block("else:") if rng.random() < 0.4 else [])
    return lines


@pytest.mark.parametrize("seed", range(12))
def test_random_control_flow(seed):
    rng = random.Random(seed)
    lines = ["a, b, c, fuel = 1, 2, 3, iter([1, 1, 0, 1] * 3)", *random_block(rng, 3, False), "return a, b"]
    function = from_cell("def f(n):\n" + "".join(f"    {line}\n" for line in [*lines[:1], "n = n or 0", *lines[1:]]))
    forgetful = rewritten(function, Forgetful())
    assert [outcome(forgetful, n) for n in range(6)] == [outcome(function, n) for n in range(6)]
