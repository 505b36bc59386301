"""A tree that is read from bytecode compiles to a function that does the same."""

import ast
import itertools

import pytest
from random_kernels import source_of

from ort_lite._compiler.syntax.blocks import Unreadable
from ort_lite._compiler.syntax.decompiler import decompiled


def function_of(source):
    namespace = {}
    exec(compile(source, "<string>", "exec"), namespace)
    return namespace["f"]


def assert_read(source):
    original = function_of(source)
    read = function_of(ast.Module([decompiled(original.__code__)], []))
    for arguments in itertools.product(range(4), repeat=3):
        assert read(*arguments) == original(*arguments), source


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.sweep) for first in (15, 30, 45))])
def test_random_control_flow(first):
    for seed in range(first, first + 15):
        assert_read(source_of(seed))


@pytest.mark.parametrize(
    "body",
    [
        "return dict(x=a, y=b if c else -a), max(*(a, b), c if a else 2), max(*(a, b), key=abs), (*(a, b), +c)",
        "items = list((a, b, c)); items[a % 3] += 1; items[:1] = (b, c); return items[1:], items[::2], not not a",
        "return a is None, b is not None, a not in (b, c), (a + 0.5).hex(), ~a",
        "return dict(" + ", ".join(f"k{n}=a + {n}" for n in range(40)) + "), max(" + "a, b, " * 20 + ")",
        "for n in range(5):\n  while c < n:\n   c += 1\n   if c == a: break\n"
        "  else:\n   if b > n: continue\n   break\n return n, c",
    ],
)
def test_rarer_instructions(body):
    assert_read(f"def f(a, /, b, c, *rest, **named):\n {body}")


def test_a_handler_is_refused():
    function = function_of("def f(a):\n try:\n  return 1 // a\n except ZeroDivisionError:\n  return 0")
    with pytest.raises(Unreadable):
        decompiled(function.__code__)
