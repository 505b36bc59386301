from dataclasses import dataclass

import numpy as np

RECIPES = {}


def recipe(names, varies=0):
    """``varies`` is the position of the input that takes each of its types in turn."""

    def record(function):
        RECIPES.update(dict.fromkeys(names.split(), (function, varies)))
        return function

    return record


@dataclass
class Case:
    inputs: tuple
    named: dict  # each is an input or an attribute, as the version has it, or is dropped
    outputs: int = 1
    equivalent: "Case | None" = None  # what the runtime is given instead
    expected: object = None  # where the runtime has no answer: a function of the inputs, with floats as float64


def case(*inputs, outputs=1, equivalent=None, expected=None, **named):
    return Case(
        inputs, {name: value for name, value in named.items() if value is not None}, outputs, equivalent, expected
    )


class Draw:
    def __init__(self, seed, schema, dtype):
        self.rng, self.dtype = np.random.default_rng(seed), dtype
        self.op_type, self.version, self._schema = schema.name, schema.since_version, schema
        self.is_float = "float" in dtype.name

    def has(self, name):
        return name in self._schema.attributes or any(slot.name == name for slot in self._schema.inputs)

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def pick(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def flag(self):
        return self.pick(None, 0, 1, 1)

    def maybe(self, value):
        return self.pick(None, value, value)

    def factor(self):
        return self.pick(None, 0.3, 0.5, 2.0)

    def shape(self, least=0, most=4, empty=False):
        return [self.pick(1, 2, 2, 3, 3, 4, 5, 0 if empty else 2) for _ in range(self.int(least, most))]

    def narrowed(self, shape):
        """One that broadcasts to it."""
        return [self.pick(size, size, 1) for size in shape[self.int(0, len(shape)) :]]

    def axis(self, rank):
        return self.int(-rank, rank - 1)

    def axes(self, rank, least=1):
        chosen = self.rng.permutation(rank)[: self.int(min(least, rank), rank)]
        return [int(axis) - self.pick(0, rank) for axis in chosen]

    def indices(self, shape, low, high, dtype=np.int64):
        return np.asarray(self.rng.integers(low, high + 1, shape)).astype(dtype)

    def x(self, *shape, low=-3, high=3):
        """Of the type under test. Its integers and strings are digits, with "" for 0."""
        if self.is_float:
            return np.asarray(self.rng.uniform(low, high, shape)).astype(self.dtype)
        if self.dtype.kind == "b":
            return self.indices(shape, 0, 1, bool)
        numbers = self.indices(shape, low if self.dtype.kind == "i" else max(low, 0), high)
        return self.typed(numbers)

    def typed(self, numbers):
        if self.dtype.kind == "O":
            return np.where(numbers == 0, "", numbers.astype(str)).astype(object)
        return np.asarray(numbers).astype(self.dtype)

    def tied(self, *shape):
        return self.typed(self.indices(shape, 0, 3))

    def positive(self, *shape):
        return self.x(*shape, low=1, high=3)
