"""Seeded models that the runtime refuses, each with what numpy computes for it."""

import functools
import itertools
import random

import numpy as np
from onnx import helper
from repairing import BFLOAT16

from support import declared, model_of

BOOL = np.dtype(bool)
INTEGERS = [*map(np.dtype, ["i1", "u1", "i2", "u2", "i4", "u4", "i8"])]
FLOATS = [np.dtype(np.float16), BFLOAT16, np.dtype(np.float32), np.dtype(np.float64)]
TYPES = [BOOL, *INTEGERS, *FLOATS]
SIZE = 19  # a few vectors and a tail


def common_type(dtypes):
    """torch's rule, and numpy's among integers."""
    floats = {dtype for dtype in dtypes if dtype in FLOATS}
    if floats == set(FLOATS[:2]):
        return FLOATS[2]
    return max(floats, key=FLOATS.index) if floats else np.result_type(*dtypes)


def numbers(rng, dtype, shape, are_small=False):
    """Integers have from 2 to all of their bits, since kernels go wrong past 24, 31 and 53 of them."""
    if dtype == BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    if dtype in FLOATS:
        return np.asarray(rng.integers(-12, 13, shape) / 2).astype(dtype)
    info, limit = np.iinfo(dtype), 4 if are_small else 2 ** int(rng.choice([2, 25, 32, 32, 64]))
    return np.asarray(rng.integers(max(info.min, -limit), min(info.max, limit), shape, dtype, endpoint=True))


class Inexact(Exception):
    """The runtime keeps 16-bit floats wider between nodes, so a result that they must round has no one value."""


def converted(x, dtype):
    result = np.asarray(x).astype(dtype)
    if dtype in FLOATS[:2] and not np.array_equal(result.astype(float), np.asarray(x).astype(float)):
        raise Inexact
    return result


# For each operator, how many inputs share a type, and its meaning.
MIXING = {
    "Add": ([2], np.add),
    "Sub": ([2], np.subtract),
    "Mul": ([2], np.multiply),
    "Equal": ([2], np.equal),
    "Less": ([2], np.less),
    "GreaterOrEqual": ([2], np.greater_equal),
    "Max": ([2, 3], lambda *xs: functools.reduce(np.maximum, xs)),
    "Min": ([2, 3], lambda *xs: functools.reduce(np.minimum, xs)),
    "Concat": ([2, 3], lambda *xs: np.concatenate(xs)),
    "Where": ([2], None),
    "If": ([2], None),
    "Loop": ([2], None),
}


class Mixture:
    """A graph whose nodes mix types in any order. It may declare stale types and shapes, and repeat names and nodes."""

    def __init__(self, seed):
        self.draw, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.feeds, self.weights, self.values = [], {}, {}, {}
        self.names = (f"v{number}" for number in itertools.count())
        self.are_small = self.draw.random() < 0.5

    def given(self, x):
        """An input or a weight. The runtime's Python API has no bfloat16, so that one comes from a Cast."""
        name = next(self.names)
        self.draw.choice([self.feeds, self.feeds, self.weights])[name] = x.astype("f") if x.dtype == BFLOAT16 else x
        return self.add("Cast", [name], x, to=helper.np_dtype_to_tensor_dtype(x.dtype)) if x.dtype == BFLOAT16 else name

    def fresh(self, dtype):
        x = numbers(self.rng, dtype, SIZE, self.are_small)
        self.values[name := self.given(x)] = x
        return name

    def add(self, op_type, inputs, result, **attributes):
        self.values[name := next(self.names)] = result
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def graph(self, nodes, results, inputs=()):
        stale = [self.draw.choice([None, self.draw.choice(TYPES)]) for _ in results]
        return helper.make_graph(nodes, next(self.names), inputs, [*map(declared, results, stale)])

    def mix(self, op_type, inputs):
        dtype = common_type([self.values[name].dtype for name in inputs])
        arrays = [converted(self.values[name], dtype) for name in inputs]
        arrays = [x.astype(float) for x in arrays] if dtype in FLOATS[:2] else arrays
        if op_type == "Where":
            mask = self.fresh(BOOL)
            return self.add(op_type, [mask, *inputs], converted(np.where(self.values[mask], *arrays), dtype))
        if op_type == "If":
            choice, results = self.draw.random() < 0.5, [next(self.names), next(self.names)]
            nodes = [helper.make_node("Identity", [x], [y]) for x, y in zip(inputs, results, strict=True)]
            first, second = (self.graph([found], found.output) for found in nodes)
            result = converted(arrays[not choice], dtype)
            self.feeds[condition := next(self.names)] = np.array(choice)  # 1.24 fails to inline some constant ones
            return self.add("If", [condition], result, then_branch=first, else_branch=second)
        if op_type == "Loop":
            turn, go, old, again, new = itertools.islice(self.names, 5)
            nodes = [helper.make_node("Identity", [go], [again]), helper.make_node("Max", [old, inputs[1]], [new])]
            carried = declared(old, self.values[inputs[0]].dtype, [SIZE])
            body = self.graph(nodes, [new], [declared(turn, np.int64, []), declared(go, bool, []), carried])
            body.output.insert(0, declared(again, bool, []))
            result = converted(np.maximum(*arrays), dtype)
            return self.add("Loop", [self.given(np.array(2)), "", inputs[0]], result, body=body)
        result = MIXING[op_type][1](*arrays)
        attributes = {"axis": 0} if op_type == "Concat" else {}
        return self.add(op_type, inputs, result if result.dtype == BOOL else converted(result, dtype), **attributes)

    def grow(self):
        """Adds a node that mixes types."""
        op_type = self.draw.choice([*MIXING])
        usable = [name for name, x in self.values.items() if x.shape == (SIZE,)][-3:]
        inputs = [
            self.draw.choice(usable) if usable and self.draw.random() < 0.5 else self.fresh(self.draw.choice(TYPES))
            for _ in range(self.draw.choice(MIXING[op_type][0]))
        ]
        dtypes = [self.values[name].dtype for name in inputs]
        try:
            return self.mix(op_type, inputs) if len(set(dtypes)) > 1 else self.grow()
        except Inexact:
            return self.grow()

    def model_for(self, results):
        """Returns the model, its feeds and its results."""
        names = [
            self.add("Cast", [name], self.values[name].astype("f"), to=1)
            if self.values[name].dtype == BFLOAT16
            else name
            for name in results
        ]
        for found in self.nodes:
            found.name = self.draw.choice(["", "", "shared"])
        nodes = [found for found in self.nodes for _ in range(self.draw.choice([1] * 9 + [2]))]
        # An output keeps a declared type that is wider, so the stale one here is the narrowest.
        outputs = [declared(name, self.draw.choice([None, BOOL, self.values[name].dtype])) for name in names]
        model = model_of(nodes, self.feeds, outputs, self.weights, self.draw.choice([13, 14, 16, 18, 21, 23]))
        for name in (found.output[0] for found in self.nodes if found.output[0] not in names):
            if self.draw.random() < 0.4:
                shape = self.draw.choice([None, [SIZE], [1], [2, SIZE], ["n"]])
                model.graph.value_info.append(declared(name, self.draw.choice(TYPES), shape))
        return model, self.feeds, [self.values[name] for name in names]


def mixture(seed):
    graph = Mixture(seed)
    with np.errstate(all="ignore"):
        return graph.model_for([graph.grow() for _ in range(graph.draw.randint(1, 5))])


def in_every_order(op_type, first):
    """One model, with a node for ``first`` before each other type."""
    graph = Mixture(TYPES.index(first))
    graph.are_small = True
    leader = graph.fresh(first)
    return graph.model_for([graph.mix(op_type, [leader, graph.fresh(dtype)]) for dtype in TYPES if dtype != first])


def _reduction(op_type, function):
    def case(rng, dtype):
        x, axis = numbers(rng, dtype, (rng.choice([3, 8]), rng.choice([3, SIZE]))), [0, 1, None][rng.integers(3)]
        attributes = {"keepdims": int(rng.integers(2)), "axes": [0, 1] if axis is None else [axis]}
        return op_type, [x], attributes, function(x, axis, keepdims=attributes["keepdims"] == 1).astype(dtype)

    return case


def _elementwise(op_type, count, function, **attributes):
    def case(rng, dtype):
        inputs = [*numbers(rng, dtype, (count, SIZE))]
        return op_type, inputs, attributes, function(*inputs)

    return case


def _clip(rng, dtype):
    x = numbers(rng, dtype, SIZE)
    limits = [*map(np.asarray, np.sort(x)[[3, -4]])]
    return "Clip", [x, *limits], {}, x.clip(*limits)


def _power(rng, dtype):
    exponent = rng.integers(0, 2 + dtype.itemsize, SIZE)
    largest = (np.iinfo(dtype).max / 2) ** (1 / np.maximum(exponent, 1))
    x = (rng.uniform(-(dtype.kind == "i"), 1, SIZE) * largest).astype(dtype)
    return "Pow", [x, exponent.astype(dtype)], {}, x ** exponent.astype(dtype)


def _remainder(rng, dtype):
    x, divisor = numbers(rng, dtype, SIZE), numbers(rng, dtype, SIZE) | dtype.type(2)
    divisor[divisor.astype(np.int64) == -1] = 3
    return "Mod", [x, divisor], {"fmod": 1}, np.fmod(x, divisor)


# Each gives an operator, its inputs, its attributes and its result. Axes are attributes, as they are up to opset 12.
ON_LARGE_INTEGERS = {
    "ReduceMax": _reduction("ReduceMax", np.max),
    "ReduceMin": _reduction("ReduceMin", np.min),
    "ReduceSum": _reduction("ReduceSum", np.sum),
    "ReduceL1": _reduction("ReduceL1", lambda x, *rest, keepdims: abs(x).sum(*rest, keepdims=keepdims)),
    "ReduceSumSquare": _reduction("ReduceSumSquare", lambda x, *rest, keepdims: (x * x).sum(*rest, keepdims=keepdims)),
    "Max": _elementwise("Max", 3, MIXING["Max"][1]),
    "Min": _elementwise("Min", 2, np.minimum),
    "Relu": _elementwise("Relu", 1, lambda x: np.maximum(x, 0)),
    "Sign": _elementwise("Sign", 1, np.sign),
    "Einsum": _elementwise("Einsum", 2, lambda x, y: np.asarray(x @ y), equation="i,i->"),
    "Clip": _clip,
    "Pow": _power,
    "Mod": _remainder,
}
