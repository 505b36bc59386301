"""Random loops that update arrays from views of themselves and of each other. Integers make every result exact."""

import random
import runpy

import numpy as np
import pytest
from compiling import assert_like_numpy, run_on, session_of, with_numpy

from support import IS_SOAK

SEEDS = 300 if IS_SOAK else 6
SHAPE = 7, 6, 200  # turns, and two axes that may be independent
_DEEPEST = 2


class Writer:
    """``x``, ``y`` and ``z`` have three axes, and the states ``g`` and ``h`` the last two."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.mixes = seed % 3 != 0  # whether positions along the last axis meet
        self.states = self.pick([[], ["g"], ["g", "h"]])
        self.rows = self.pick([["t"], ["t", "t - 1"], ["t", "t - 1", "-t", "0", "k[t]"]])

    def row(self, names="xyz"):
        return f"{self.pick(names)}[{self.pick(self.rows)}]"

    def value(self, depth=2):
        if not depth:
            return self.pick([self.row(), self.row(), *self.states])
        one, other = self.value(depth - 1), self.value(self.random.randrange(depth))
        forms = [f"({one} + {other})", f"({one} ^ {other})", f"np.maximum({one}, {other})", f"({one} % 11 * 3)", one]
        forms += [f"{one}[::-1]", f"({one} - {other}.max(0))", f"({one} + {other}[2])"]
        if self.mixes:
            forms += [f"{one}[:, ::-1]", f"np.roll({one}, 1, 1)", f"({one} + {other}.min(1, keepdims=True))"]
        return self.pick(forms)

    def statement(self, depth):
        target, value, sign = self.pick([self.row("yz"), *self.states]), self.value(), self.pick(["=", "=", "+="])
        forms = [[f"{target}[...] {sign} {value}"], [f"{target}[1:] {sign} {value}[:-1]"]]
        if depth == _DEEPEST:  # the tracer refuses a write to what an inner block may have swapped
            forms += [[f"{state} = {value}.copy()"] for state in self.states]
            forms += [["y, z = z.copy(), y.copy()"]] * self.mixes
        forms += [[f"kept = {self.row('yz')}.copy()", f"{target}[::2] = {value}[1::2]", f"{self.row('yz')} ^= kept"]]
        if self.mixes:
            forms += [[f"{target}[:, t:] {sign} {value}[:, : x.shape[2] - t]"], [f"{target}[1, t] = {value}[0, 3]"]]
            forms += [[f"np.add.at({target}, k[1:] % 6, {value})"]]
            forms += [["old = y.copy()", f"{self.row('y')} = {value}", f"{self.row('z')} += old[t]"]]
        if self.mixes and depth:
            forms += [[f"if {value}[0, t] % 2:", *self.block(depth - 1), "else:", *self.block(depth - 1)]] * 2
            forms += [["for _ in range(k[t] % 3):", *self.block(depth - 1)]]
        return self.pick(forms)

    def block(self, depth):
        return [f"    {line}" for _ in range(self.random.randint(1, 1 + depth)) for line in self.statement(depth)]

    def source(self):
        start = self.pick(["x.copy()", "x * 2", "np.zeros_like(x)", "np.cumsum(x, 1, np.int32)"])
        body = [f"first = {start}", "y, z = first.copy(), x + 1", "g, h = x[0].copy(), y[1].copy()"]
        body += ["for t in range(1, k[0]):", *self.block(_DEEPEST)]
        results = self.random.sample(["y", "z", "first", *self.states], 2)
        lines = [*body, f"return {', '.join(results)}"]
        return "import numpy as np\ndef body(x, k):\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(SEEDS))
def test_generated_updates(seed, tmp_path):
    (path := tmp_path / "generated.py").write_text(source := Writer(seed).source())
    print(source)
    body, numbers = runpy.run_path(str(path))["body"], np.random.default_rng(seed)
    x, k = numbers.integers(0, 50, SHAPE, np.int32), numbers.integers(0, SHAPE[0], SHAPE[0])
    k[0] = SHAPE[0]
    shapes = "dynamic" if seed % 5 == 4 else "static"
    session = session_of(body, x, k, shapes=shapes, kernels="checked" if seed % 2 else "auto", threads=2)
    for turns in (SHAPE[0], 2, 0):
        k[0] = turns
        assert_like_numpy(run_on(session, x, k), with_numpy(body, x, k))
