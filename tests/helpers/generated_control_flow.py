"""Random bodies with loops and branches. All their numbers are small and whole, so numpy's results are exact.

Each takes an int64 matrix ``m``, and a float32 vector ``f`` and a uint8 vector ``p`` with an element for each row.
"""

import linecache
import random
import zlib

import numpy as np

SCALARS, VECTORS = "abc", "uv"
HEADING = """import numpy as np
def body(m, f, p):
    n, k = m.shape
    a, b, c, fuel = 0, np.float32(1), 2, 0
    u, v, w, y, found = np.arange(n), m.sum(1), m.ravel(), m.copy(), []
"""
RESULTS = "np.float64(a), np.float64(b), np.float64(c), u * 1, v * 1, w * 1, y, np.array(found, np.float64)"


class Writer:
    def __init__(self, seed):
        self.rng, self.indices = random.Random(seed), []

    def pick(self, *options):
        chosen = self.rng.choice(options)
        return chosen() if callable(chosen) else chosen

    def index(self):
        """It is mostly in range."""
        return self.pick(*self.indices * 4, "-1", f"int({self.pick(*SCALARS)}) % n", "fuel % n")

    def atom(self):
        return self.pick(
            *SCALARS,
            *self.indices,
            str(self.rng.randint(0, 5)),
            lambda: f"{self.pick('f', 'p', *VECTORS)}[{self.index()}]",
            lambda: f"y[{self.index()}, {self.pick('0', '-1')}]",
            lambda: self.pick("len(w)", "len(found)", "n", "u.sum() % 9", "2.0"),
        )

    def scalar(self):
        one, other = self.atom(), self.atom()
        return self.pick(
            one,
            f"({one} + {other}) % 11",
            f"({one} * 3 - {other}) % 7",
            f"{self.pick('min', 'max')}({one}, {other})",
            f"{self.pick('int', 'float', 'round', 'abs')}({one})",
            f"divmod({one}, 3)[{self.pick('0', '1')}]",
            lambda: f"({one} if {self.test()} else {other})",
            f"({one} or {other})",
        )

    def test(self):
        one, other = self.atom(), self.atom()
        return self.pick(
            f"{one} < {other}",
            f"{one} % 2",
            f"{one} != {other}",
            f"1 <= {one} < {other}",
            lambda: f"({self.test()} {self.pick('and', 'or', 'and not')} {one} > 2)",
        )

    def simple(self):
        name, (one, other), at = self.pick(*SCALARS), self.rng.sample(VECTORS, 2), self.index()
        return self.pick(
            *[lambda: f"{name} = {self.scalar()}"] * 4,
            f"{name} += 1",
            lambda: f"{one}[{at}] = {self.scalar()}",
            lambda: f"y[{at}, {self.pick(':', '0', '::-2', '1:')}] += int({self.atom()})",
            lambda: f"{one}[{at} :] = {other}[{at} :] % 5",
            self.pick(f"{one} = ({one} + {other}) % 13", f"{one} += 1", "u, v = v, u", f"{one} = y.sum(1) % 9"),
            self.pick(f"{one} = {other}[::-1]", f"{one} = y[:, 0]", f"y[:, -1] = {one} % 7", f"{one} = {one}.copy()"),
            lambda: self.pick("w = w[1:]", f"w = w[w != {self.atom()}]", f"w = np.append(w, {one}[:2])[-9:]"),
            *[lambda: f"found.append({self.atom()})"] * 2,
        )

    def block(self, heading, depth, in_loop):
        return [heading, *(f"    {line}" for line in self.statements(depth - 1, in_loop))]

    def loop(self, depth, in_loop):
        if self.rng.random() < 0.3:
            lines = self.block(f"while fuel < 12 and {self.test()}:", depth, True)
            lines.insert(1, "    fuel += 1")
        else:
            index = f"i{depth}"
            heading = self.pick(
                *(f"for {index} in {over}:" for over in ("range(n)", "range(1, n, 2)", "range(n - 1, -1, -1)")),
                f"for {index} in range({self.index()}, n):",
                f"for {index} in range(2):",
                f"for {index}, {self.pick(*SCALARS)} in enumerate({self.pick('f', 'p', 'v')}):",
            )
            self.indices.append(index)
            lines = self.block(heading, depth, True)
            self.indices.pop()
        return lines + (self.block("else:", 1, in_loop) if self.rng.random() < 0.15 else [])

    def statements(self, depth, in_loop):
        lines = []
        for _ in range(self.rng.randint(1, 3)):
            kind = self.pick(*["simple"] * 4, *["jump"] * in_loop, *["if", "loop", "loop"] * depth)
            if kind == "simple":
                lines.append(self.simple())
            elif kind == "jump":
                lines += [f"if {self.test()}:", "    " + self.pick(*["break", "continue"] * 2, f"return {RESULTS}")]
            elif kind == "if":
                lines += self.block(f"if {self.test()}:", depth, in_loop)
                lines += self.block("else:", depth, in_loop) if self.rng.random() < 0.5 else []
            else:
                lines += self.loop(depth, in_loop)
        return lines


def generate(seed):
    """Its source, and the function."""
    lines = [*Writer(seed).loop(3 if seed % 4 == 3 else 2, False), f"return {RESULTS}"]
    source = HEADING + "".join(f"    {line}\n" for line in lines)
    return source, in_a_cell(source)


def in_a_cell(source):
    """Its function ``body``, as a notebook would hold it."""
    file, scope = f"<cell {zlib.crc32(source.encode())}>", {}
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), scope)
    return scope["body"]


def inputs_for(seed):
    rng = np.random.default_rng(seed)
    for n, k in [(5, 3), (4, 2), (6, 17), (2, 1), (1, 2), (0, 3), (3, 0)]:
        yield rng.integers(0, 6, (n, k)), rng.integers(-2, 6, n).astype(np.float32), rng.integers(0, 5, n, np.uint8)


TYPES = [np.zeros((), dtype) for dtype in "dddlllld"]  # of the results
