"""The source of random functions of three numbers, with every kind of control flow that a kernel may have."""

import random

_EXPRESSIONS = [
    "({} + {}) % 7",
    "({} * 3 - {}) // 2 % 5",
    "({} and {})",
    "({} or {})",
    "int(not {})",
    "({} if {} else {})",
    "int({} < {} <= {})",
    "max({}, {})",
    "(a, b, c)[int({}) % 3]",
    "int({} in (1, 3))",
]
_STEPS = ["{}", "{}, 5", "4, {}, -1", "{}, 9, 3", "6, {}, -2"]


class _Writer:
    def __init__(self, seed, atoms):
        self.random, self.atoms = random.Random(seed), atoms

    def expression(self, depth=2):
        if depth == 0 or self.random.random() < 0.2:
            return self.random.choice([*"abc", *self.atoms])
        return self.filled(self.random.choice(_EXPRESSIONS), depth - 1)

    def filled(self, template, depth=2):
        return template.format(*(self.expression(depth) for _ in range(template.count("{}"))))

    def block(self, depth, in_loop):
        return ["    " + line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        kind, name = self.random.randrange(10 if depth else 4), self.random.choice("abc")
        if kind < 3:
            assignment = self.filled(self.random.choice([name + " = {}", name + " += {}", "a, b = b, {}"]))
            return [assignment, f"log = (log * 31 + int({name} * 8)) % 1000003"]
        if kind == 3:
            jump = self.random.choice(["return log, {}", *["break", "continue"] * 2 * in_loop])
            return [self.filled("if {} > 2:", 1), "    " + self.filled(jump)]
        if kind < 7:
            lines = [self.filled("if {}:"), *self.block(depth - 1, in_loop)]
        elif kind < 9:
            bounds = self.random.choice(_STEPS).format(f"int({self.expression(1)}) % 5")
            lines = [f"for {name} in range({bounds}):", *self.block(depth - 1, True)]
        else:
            test = self.random.choice(["True", self.filled("{} != 2", 1)])
            lines = [
                f"while {test}:",
                "    fuel -= 1",
                "    if fuel < 0:",
                "        break",
                *self.block(depth - 1, True),
            ]
        return lines + (["else:", *self.block(depth - 1, in_loop)] if self.random.random() < 0.4 else [])


def source_of(seed, atoms="0123", depth=3):
    """``f(a, b, c)`` gives a digest of the values that it has assigned, and one more number."""
    writer = _Writer(seed, atoms)
    body = writer.block(depth, False) + writer.block(depth - 1, False)
    return "\n".join(["def f(a, b, c):", "    log, fuel = 0, 20", *body, "    return log, a + b + c", ""])
