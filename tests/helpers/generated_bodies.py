"""Seeded random bodies, written as source from all that compiles. It never imports ort_lite.

numpy runs each line as it is written, on inputs of several sizes. Floats start as small multiples of a quarter, so
most results are exact in any order of operations and are compared exactly. A result that was rounded carries a bound
on its relative error, and goes only into lines that cannot magnify that.
"""

import collections.abc
import dataclasses
import functools
import itertools
import math
import numbers
import random
import re
import types
import warnings
from dataclasses import dataclass

import numpy as np
from scipy.special import erf, expit

FLOATS = ["float32"] * 5 + ["float64"] * 2 + ["float16"]
INTEGERS = ["int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64", "bool"]
NAMES = {"np": np, "math": math, "erf": erf, "expit": expit}
NAMES |= {module.__name__: module for module in (collections, dataclasses, functools, numbers)}
LARGEST = 400_000  # elements
ULPS_OF_A_LINE = 6  # ours and numpy's together


@dataclass(frozen=True)
class Family:
    """``takes`` is what its arrays {a}, {b} and {c} must be: any, exact, small, or integer."""

    weight: int
    takes: str
    rounds: bool
    lines: str

    @property
    def templates(self):
        return [template.strip() for template in re.split(r"[;\n]", self.lines) if template.strip()]


MOVING = """
    {a}[{key}]; {a}[{key}]; {a}[{key}]; {a}[{key}]; {a}[{key}]; {a}.T; {a}.transpose({order}); {a}.transpose({order})
    np.swapaxes({a}, {axis}, {other_axis}); np.moveaxis({a}, {axis}, {other_axis}); {a}.mT; {a}.ravel(); {a}.flatten()
    {a}.reshape({a}.shape[0], -1); {a}.reshape(-1, {a}.shape[-1]); {a}.reshape({a}.shape[::-1]); {a}.reshape(-1, {n})
    {a}.reshape(*{a}.shape[:-1], {a}.shape[-1] // 2, 2); {a}.reshape({b}.shape); np.expand_dims({a}, {axis})
    {a}.reshape({a}.shape[0] * {a}.shape[1], *{a}.shape[2:]); np.squeeze({a}, {axis}); np.atleast_2d({a}); {a}.copy()
    np.broadcast_to({a}, ({n}, *{a}.shape)); np.broadcast_to({a}, {b}.shape); np.ascontiguousarray({a})
    np.concatenate([{a}, {b}], {axis}); np.concatenate([{a}, {b}, {a}], axis={axis}); np.stack([{a}, {b}], {axis})
    np.stack([{a}, {b}, {c}], -1); np.hstack([{a}, {b}]); np.vstack([{a}, {b}]); np.split({a}, 2, {axis})[{bit}]
    np.split({a}, [{n}], {axis})[{bit}]; np.array_split({a}, 3, {axis})[{bit}]; np.pad({a}, {widths})
    np.pad({a}, {widths}, constant_values={n}); np.pad({a}, {widths}, mode={mode}); np.roll({a}, {k}, {axis})
    np.roll({a}, {k}); np.roll({a}, {a}.shape[{axis}] // 2, {axis}); np.flip({a}, {axes}); np.tile({a}, {n})
    np.tile({a}, ({n}, 2)); np.repeat({a}, {n}, {axis}); {a}.repeat(2); np.tril({a}, {k}); np.triu({a}, {k})
    np.diagonal({a}, {k}, {axis}, {other_axis}); np.rot90({a}, {k}); {a}[..., [0, -1, 0]]
    np.where({mask}, {a}, {b}); np.where({mask}, {a}, {n}); np.select([{mask}, {other_mask}], [{a}, {b}], {n})
"""
GATHERING = """
    {a}[{index} % {a}.shape[0]]; {a}[..., {index} % {a}.shape[-1] - {a}.shape[-1]]; {a}[{index}]
    {a}[{index} % {a}.shape[0], {index} % {a}.shape[1]]; {a}[{index} % {a}.shape[0], :, {index} % {a}.shape[2]]
    {a}[np.arange({a}.shape[0]), {index} % {a}.shape[1]]; {a}[1:, {index} % {a}.shape[1], None]
    np.take({a}, {index} % {a}.shape[{axis}], {axis}); {a}.take({index} % {a}.size); TABLE[{index} % 7]
    np.take({a}, {index}, {axis}, mode="clip"); np.take_along_axis({a}, {index} % {a}.shape[{axis}], {axis})
    {a}[np.arange({a}.shape[0])[::-1] // 2]
"""
COMPARING = """
    {a} {compare} {b}; {a} {compare} {k}; np.maximum({a}, {b}); np.minimum({a}, {n}); np.fmax({a}, {b})
    np.logical_and({a}, {b}); np.logical_or({a}, {b}); np.logical_xor({a}, {b}); np.logical_not({a}); np.isnan({a})
    np.isfinite({a}); np.isinf({a}); np.clip({a}, 1, 3); {a}.clip({b}, None); np.sign({a}); np.floor({a}); -{a}
    np.ceil({a}); np.rint({a}); np.trunc({a}); abs({a}); np.nan_to_num({a}, posinf=9, neginf=-9); {a}.astype(bool)
    np.nan_to_num({a}); np.zeros_like({a}); np.full_like({a}, {n}); np.ones({a}.shape[::-1], np.{type})
    np.arange({a}.shape[{axis}]); np.arange({k}, {a}.shape[{axis}], {n}, dtype=np.{float}); np.eye({a}.shape[-1])
"""
CHOOSING = """
    {a}.max({axes}{keep}); np.min({a}, {axes}{keep}); np.max({a}, {axes}, initial=1); {a}.argmax({axis}{keep})
    np.argmin({a}, {axis}{keep}); {a}.argmax(); {a}.any({axes}{keep}); np.all({a}, {axes}{keep})
    np.count_nonzero({a}, {axes}{keep}); np.maximum.accumulate({a}, {axis})
    np.take_along_axis({a}, {a}.argmax({axis}, keepdims=True), {axis})
"""
ARITHMETIC = """
    {a} + {b}; {a} - {b}; {a} * {b}; {a} * {b} + {c}; {a} * {k}; {n} - {a}; {a} * 0.5; {a} ** 2; np.square({a})
    {a} // {n}; {a} % {n}; {a}[..., None] - {b}[..., None, :]; {a} + {a}.shape[{axis}] % 5; {a}.astype(np.{float})
    np.nan_to_num({a}, posinf=9, neginf=9).clip(0, 99).astype(np.{type}); np.diff({a}, axis={axis}); {a} + TABLE[{n}]
    np.diff({a}, 2, {axis}); {a} - {a}.max({axes}, keepdims=True); np.diff({a}, axis={axis}, prepend={n})
    sum({a}[..., i] * (i + 1) for i in range(2))
"""
SUMMING = """
    {a}.sum({axes}{keep}); np.sum({a}, {axes}{keep}); {a} - {a}.sum({axes}, keepdims=True); {a}.cumsum({axis})
    np.cumsum({a}); np.sum({a} * {b}, {axes}); np.sum({a}, {axes}, where={mask}); {a}[..., :2].prod(-1{keep})
    np.sign({a}).prod({axes}{keep}); np.linalg.norm({a}, 1, {axis}{keep})
"""
MULTIPLYING = """
    {a} @ {b}; {a} @ {b}.mT; np.matmul({a}.mT, {b}); np.dot({a}, {b}); np.outer({a}, {b})
    np.einsum("...i,...i->...", {a}, {b}); np.einsum("ij,kj->ki", {a}, {b}); np.einsum("bij,bik->bjk", {a}, {b})
    np.einsum("...ij->...j", {a}); np.einsum("i...,i->...", {a}, {b}); np.einsum("abc,dc->adb", {a}, {b})
    np.einsum("ij,ij,j->i", {a}, {b}, {c}); np.tensordot({a}, {b}, ({axis}, 0))
"""
ON_INTEGERS = """
    {a} + {b}; {a} * {b}; {a} - {b}; {a} // {b}; {a} % {b}; {a} & {b}; {a} | {b}; {a} ^ {b}; ~{a}; {a} << {n}
    {a} >> {n}; {a} ** 3; {a} * 101; {a}.astype(np.{type}); {a}.sum({axes}{keep}); {a}.prod({axes}); {a}.cumsum({axis})
"""
ROUNDING = """
    np.{function}({a}); np.{function}({a}); np.{function}({a}); np.{function}({a}); erf({a} * 0.5); expit({a} * 0.5)
    {a} / abs({b}); {a} / 3; np.reciprocal(abs({a}) + 0.5); np.arctan2({a} + 0.125, {b} + 0.125); np.hypot({a}, {b})
    np.logaddexp(abs({a}), {b}); abs({a}) ** 1.5; 2.0 ** {a}; {a} / math.sqrt({a}.shape[{axis}] + 1)
"""
AVERAGING = """
    {a}.mean({axes}{keep}); np.var({a}, {axes}{keep}); {a}.std({axes}, ddof={bit}{keep}); np.linalg.norm({a})
    np.linalg.norm({a}, axis={axis}{keep}); {a} / np.sqrt(np.mean({a} * {a}, {axes}, keepdims=True) + 1)
    np.exp({a} - {a}.max({axes}, keepdims=True))
"""
STABLE = """
    {a} * {b}; abs({a}) + abs({b}); {a} / (abs({b}) + 1); np.sqrt(abs({a})); np.tanh({a}); np.log1p(abs({a}))
    np.maximum({a}, {b}); {a}.max({axes}{keep}); abs({a}).sum({axes}{keep}); abs({a}) @ abs({b}).mT
    {a} / (abs({a}).sum({axes}, keepdims=True) + 1)
"""
WRITING = """
    {own}[{key}] = {n}; {own}[{key}] = {b}; {own}[{key}] = {b}[{key}]; {own}[{key}] += {n}; {own}[{key}] *= {b}[{key}]
    {own} += {b}; {own} -= {b}; {own} *= 2; {own}[{mask}] = {n}; {own}[{own} > 1] = 0; {own}[{mask}] += 1
    {own}[{mask}] = ({own} + {b})[{mask}]; {own}[1:] = {own}[:-1]; {own}[..., ::-1] += {own}; {own}.T[{bit}] = {n}
    {own}[..., 0], {own}[..., -1] = {own}[..., -1], {own}[..., 0]; np.maximum({own}, {b}, out={own})
    {own}[..., 1::2] = {own}[..., :-1:2]; {own}[..., [0, -1]] = {n}
"""
WRITES = Family(5, "small", False, WRITING)
FAMILIES = [
    Family(10, "any", False, MOVING),
    Family(3, "any", False, GATHERING),
    Family(3, "exact", False, COMPARING),
    Family(3, "exact", False, CHOOSING),
    Family(5, "small", False, ARITHMETIC),
    Family(3, "small", False, SUMMING),
    Family(3, "small", False, MULTIPLYING),
    Family(2, "integer", False, ON_INTEGERS),
    Family(3, "small", True, ROUNDING),
    Family(2, "small", True, AVERAGING),
    Family(2, "any", True, STABLE),
    WRITES,
]
# Each has a result that is exact once it is rounded.
TRANSFORMING = """
    np.fft.ifft(np.fft.fft({finite} + 1j * {other_finite}, axis={axis}), axis={axis}).imag
    np.fft.irfft(np.fft.rfft({finite}, {length}, {axis}, {norm}), {length}, {axis}, {norm})
    np.fft.irfft(np.fft.rfft({wide}, {length}, {axis}) * np.fft.rfft({other_wide}, {length}, {axis}), {length}, {axis})
    np.fft.irfft2(np.fft.rfft2({wide}) * np.fft.rfft2({other_wide}).conj(), {a}.shape[-2:])
    np.fft.fftn(np.fft.fftn({finite}, norm="ortho"), norm="ortho").real; np.fft.fft({finite}, 4, {axis}).imag
    np.fft.fftshift({finite}, {axis}); np.fft.hfft(np.fft.ihfft({finite}, {length}), {length})
    np.linalg.solve({regular}, {regular} @ {wide}); np.linalg.inv({regular}) @ ({regular} @ {wide})
    np.linalg.det({wide}[..., :3, :3] * 4); np.linalg.slogdet({regular})[0]
    np.linalg.cholesky({triangle} @ {triangle}.mT)
"""
COMPLEX_ARITHMETIC = """
    {a} + {b}; {a} * {b}.conj() - {c}; {a} ** 2; {a} * {k}; {a} / 2; {a}.sum({axes}{keep}); {a}.cumsum({axis})
    np.diff({a}, axis={axis}); np.where({a} == {b}, {c}, 1j); np.sum({a} * {b}, {axes})
"""


def within(outer, lines, array=r"\g<0>"):
    """Each line in place of the ``LINE`` of ``outer``, and with ``array`` for each of its arrays."""
    changed = Family(0, "", False, re.sub(r"\{[abc]\}", array, lines))
    return "\n".join(outer.replace("LINE", line) for line in changed.templates)


FIRST_SPECTRAL_SEED = 100_000  # from here on, these come up too
SPECTRAL = [
    Family(20, "small", False, within("np.rint(16 * (LINE)) / 16", TRANSFORMING)),
    Family(15, "exact", False, within("(LINE).{part}", MOVING + GATHERING, r"(\g<0> * (1 + 2j))")),
    Family(8, "small", False, within("(LINE).{part}", COMPLEX_ARITHMETIC, r"(\g<0> * (1 + 2j))")),
    Family(5, "small", False, within("(LINE).{part}", MULTIPLYING, r"(np.fmin(np.fmax(\g<0>, -9), 9) * (1 + 2j))")),
]
SELECTING = """
    {a}[{a} > {k}]; {a}[{mask}]; {a}[{mask}, ...]; {a}[..., {mask}]; {a}[{row_mask}]; {a}[{row_mask}, -1]
    {a}[{a} > {k}].max(initial=0); {a}[{row_mask}].any(0); np.nonzero({a})[{bit} - 1]; np.argwhere({a} > {k})
    np.flatnonzero({a}); np.where({a} > 0)[0]; np.extract({mask}, {a}); np.compress({row_mask}, {a}, {axis})
    np.repeat({a}, {row_mask}, 0); np.repeat({a}, ({a} > 0).ravel() * {n}); np.unique({a}); np.union1d({a}, {b})
    np.unique({a}, True, True, True)[{n}]; np.unique({a} > 0, True, True, True, {axis})[{n}]; np.isin({a}, {b})
    np.unique({a} > 0, axis={axis}); {a}[{count} :]; {a}[..., : {count}]; {a}[{count} : {other_count} : {k} or 1]
    np.arange({count}); np.roll({a}, {count}, {axis}); {a}[: round(len({a}) * 0.3)]; np.delete({a}, {row_mask}, 0)
    np.bincount({index}.ravel() % 9); np.bincount(({a} > 0).ravel(), minlength={n})
    np.searchsorted(np.unique({a}), {b})
"""
SORTING = """
    np.sort({a}, {axis}); np.sort({a}, None); {a}.argsort({axis}, "stable"); np.sort({a}, {axis})[{key}]
    np.argsort(-{a}, {axis}, "stable")[{key}]; np.argsort({a}, stable=True)[..., -{n} :]; np.sort({a})[..., : {n}]
    np.partition({a}, {k})[..., {k}]; np.lexsort(({a}, {a} > 0), {axis}); np.lexsort({a})
    np.take_along_axis({a}, np.argsort({b}, {axis}, "stable"), {axis}); np.maximum.reduceat({a}, {starts}, {axis})
    np.quantile({a}, {n} / 4, {axes}, method="higher"{keep})
"""
SUMMARIZING = """
    np.median({a}, {axes}{keep}); np.nanmedian({a}, {axis}{keep}); np.quantile({a}, {n} / 4, {axes}{keep})
    np.percentile({a}, [0, 25, 100], {axes}{keep}); {a}[{a} > {k}].sum(); ({a}[{row_mask}] * 2).sum({axes})
    np.histogram({a}, 7, (-1, 1.1))[0]; np.histogram({a}, {n})[{bit}]; np.histogram({a}, [-1, 0, 0.5], weights={a})[0]
    np.add.reduceat({a}, {starts}, {axis}); np.bincount({index}.ravel() % 5, {a}.ravel(), 3).astype(float)
"""
SCATTERING = """
    {own}[{index} % len({own})] = {n}; {own}[{index} % len({own})] = {b}; {own}[..., {index} % 2] += 1
    {own}[{index} % len({own}), {index} % {own}.shape[1]] = {b}; np.add.at({own}, {index} % len({own}), {n})
    np.add.at({own}, {index} % len({own}), {b}); np.maximum.at({own}.T, {index} % {own}.shape[-1], {b})
    np.put_along_axis({own}, {own}.argsort({axis}, "stable"), {b}, {axis}); {own}.sort({axis}); {own}[{key}].sort()
    {own}[{own} > 0] = {own}[{own} > 0][::-1]; {own}[{row_mask}] = {own}[{row_mask}] * 2; {own}[{row_mask}, 0] = {n}
    {own}[{count} :] = {n}; {own}[..., : {count}] += 1; {own}.put({index} % {own}.size, {b}); np.place({own}, {mask}, 1)
"""
SCATTERS = Family(12, "small", False, SCATTERING)
SORTING_SEEDS = range(50_000, 60_000)  # for these, the following come up too
ORDERING = [
    Family(15, "exact", False, SELECTING),
    Family(10, "exact", False, SORTING),
    Family(8, "small", False, SUMMARIZING),
    SCATTERS,
]
FUNCTIONS = ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "sin", "cos", "tan", "tanh", "arctan"]
TABLE = np.arange(-6, 8, 2, dtype=np.float32) / 4
TABLE.flags.writeable = False


@dataclass(frozen=True)
class Trial:
    """``expected`` is None where numpy raises."""

    inputs: list
    expected: list | None


@dataclass(frozen=True)
class Body:
    """The first two trials have results. The others have sizes of 0 and 1. ``errors`` are relative, one an output."""

    seed: int
    source: str
    dims: list
    trials: list
    errors: list
    other_module: str = ""  # the source of the module that the body knows as ``other``

    @property
    def function(self):
        other = types.ModuleType("other")
        vars(other).update(NAMES, TABLE=TABLE)
        exec(compile(self.other_module, f"<other {self.seed}>", "exec"), vars(other))
        names = {**NAMES, "TABLE": TABLE, "other": other}
        exec(compile(self.source, f"<body {self.seed}>", "exec"), names)
        return names["body"]

    def __str__(self):
        shapes = [", ".join(f"{x.dtype}{list(x.shape)}" for x in trial.inputs) for trial in self.trials]
        header = [f"# seed {self.seed}, declared {self.dims}", *(f"# {row}" for row in shapes)]
        return "\n".join([*header, self.other_module, self.source])


class Unfit(Exception):
    """The line does not suit the arrays at hand."""


def is_small(array):
    finite = np.asarray(array, np.float64)[np.isfinite(array)]
    return bool(np.all((abs(finite) <= 16) & (finite * 4 % 1 == 0)))


class Blanks(dict):
    """Fills each blank of a template when it is first met."""

    def __init__(self, writer, takes):
        self.writer, self.takes, self.random, self.arrays = writer, takes, writer.random, []

    def __missing__(self, blank):
        self[blank] = self.array(self.takes) if blank in "abc" else getattr(self, blank.removeprefix("other_"))()
        return self[blank]

    def array(self, takes):
        self.arrays.append(self.writer.pick(takes))
        return self.arrays[-1]

    def rank(self):
        return self.writer.worlds[0][self.arrays[0] if self.arrays else self["a"]].ndim

    def own(self):
        return self.array("writable")

    def mask(self):
        return f"{self.writer.pick('exact')} {self.compare()} {self.bit()}"

    def row_mask(self):
        return (
            f"({self.arrays[0] if self.arrays else self['a']} {self.compare()} 1).all(tuple(range(1, {self.rank()})))"
        )

    def count(self):
        return f"(({self.mask()}).sum() % 7 - {self.random.choice([0, 0, 3])})"

    def starts(self):
        return f"np.array([0, 5, 2, 2, 40]) % {self.arrays[0]}.shape[{self['axis']}]"

    def index(self):
        name = self.writer.pick("exact")
        is_index = self.writer.worlds[0][name].dtype in (np.int32, np.int64)
        return name if is_index else f"({name} > 0).cumsum(-1)"

    def axis(self):
        return self.random.randrange(-self.rank(), self.rank())

    def axes(self):
        some = tuple(self.random.sample(range(self.rank()), self.random.randint(0, self.rank())))
        return self.random.choice([self.axis(), self.axis(), -1, some, None])

    def order(self):
        return self.random.sample(range(self.rank()), self.rank())

    def widths(self):
        return [(self.random.choice([0, 0, 1, 2]), self.random.choice([0, 0, 1, 3])) for _ in range(self.rank())]

    def key(self):
        items = [self.item(axis) for axis in range(self.random.randint(1, max(self.rank(), 1)))]
        if self.random.random() < 0.4:
            items.insert(self.random.randint(0, len(items)), "...")
        return ", ".join(items)

    def item(self, axis):
        choice = self.random.choice
        ends = ["", "", "", 1, 2, -1, -2, 5, f"{self.arrays[0]}.shape[{axis}] // 2"]
        part = f"{choice(ends)}:{choice(ends)}{choice(['', '', '', ':2', ':3', ':-1', ':-2'])}"
        return choice([part, part, part, ":", "::2", "::-1", "None", str(choice([0, -1, 1]))])

    def finite(self):
        name = self.array(self.takes) if "a" in self else self["a"]
        return f"np.nan_to_num({name}.astype(np.float32), posinf=9, neginf=-9)"

    def wide(self):
        return f"{self.finite()}.astype(np.float64)"

    def triangle(self):
        """A lower one, far from singular."""
        square = f"({self['wide']} @ {self['wide']}.mT % 2)"
        return f"(np.tril({square}) + np.eye({self['a']}.shape[-2]) * 4 * {self['a']}.shape[-2])"

    def regular(self):
        return f"({self['triangle']} + {self['triangle']}.mT)[..., ::-1, :]"

    def length(self):
        return self.random.choice([self.random.randint(1, 140), f"{self['a']}.shape[-1] + {self.n()}"])

    def norm(self):
        return self.random.choice([None, "'ortho'", "'forward'"])

    def part(self):
        return self.random.choice(["real", "imag"])

    def keep(self):
        return self.random.choice(["", ", keepdims=True"])

    def n(self):
        return self.random.randint(1, 3)

    def k(self):
        return self.random.randint(-3, 3)

    def bit(self):
        return self.random.randint(0, 1)

    def mode(self):
        return repr(self.random.choice(["edge", "reflect", "symmetric", "wrap"]))

    def compare(self):
        return self.random.choice(["<", "<=", ">", ">=", "==", "!="])

    def function(self):
        return self.random.choice(FUNCTIONS)

    def float(self):
        return self.random.choice(FLOATS)

    def type(self):
        return self.random.choice(FLOATS[-3:] + INTEGERS)


class Writer:
    """A world is the body's variables for one trial, or None once numpy has raised there."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dims, self.inputs = self.draw_inputs()
        self.parameters = [f"x{at}" for at in range(len(self.dims))]
        self.lines, self.errors, self.unread = [], dict.fromkeys(self.parameters, 0.0), []
        self.worlds = self.replayed([])

    def draw_inputs(self):
        choice = self.random.choice
        fixed = choice([1, 2, 3, 4, 8])
        usual = [1, 2, 3, 5, 6, 7, 8, 9, 12, 16, 17, 33]
        sizes = [{name: choice(usual) for name in "pqr"} for _ in range(2)]
        sizes += [{name: choice(few) for name in "pqr"} for few in ([1, 1, 2, 6], [0, 0, 1, 5])]
        whole = self.random.sample(["p", "q", "r", fixed], choice([1, 2, 2, 2, 3, 3, 4]))
        if self.random.random() < 0.15:  # enough for tiles, threads and blocks
            named = [name for name in whole if name != fixed]
            large = {1: [[70_001]], 2: [[300, 257], [5, 20_011], [1030, 64]], 3: [[6, 70, 130], [37, 48, 50]]}
            sizes[0] |= zip(self.random.sample(named, len(named)), choice(large.get(len(named), [[]])), strict=True)
        related = [whole, whole, whole[1:], whole[-1:], whole[::-1], [*whole[:-1], 1], [whole[-1], "r"], []]
        dims = [whole, *(choice(related) for _ in range(choice([0, 1, 1, 2])))]
        dims = [shape if math.prod(sizes[0].get(n, n) for n in shape) < 3 * LARGEST else whole for shape in dims]
        main = choice(FLOATS + FLOATS + INTEGERS)
        dtypes = [choice([main, main, main, choice(FLOATS + INTEGERS)]) for _ in dims]
        is_wild = self.random.random() < 0.3
        shapes = [[[known.get(size, size) for size in shape] for shape in dims] for known in sizes]
        return dims, [[self.draw_array(*pair, is_wild) for pair in zip(row, dtypes, strict=True)] for row in shapes]

    def draw_array(self, shape, dtype, is_wild):
        kind = np.dtype(dtype).kind
        values = self.numbers.integers(0 if kind in "ub" else -8, 2 if kind == "b" else 9, shape)
        array = np.array(values / 4 if kind == "f" else values, dtype)
        if is_wild and array.size and kind != "b":
            extremes = [np.nan, np.inf, -np.inf] if kind == "f" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
            for extreme in self.random.sample(extremes, 2):
                array.flat[self.random.randrange(array.size)] = extreme
        return array

    def replayed(self, lines):
        worlds = []
        for inputs in self.inputs:
            world = {**NAMES, "TABLE": TABLE}
            for name, x in zip(self.parameters, inputs, strict=True):
                world[name] = x.astype(np.float32 if x.dtype == np.float16 else x.dtype)
                world[name].flags.writeable = False
            worlds.append(world)
        for line in lines:
            worlds = advanced(worlds, line)
        return worlds

    def pick(self, takes):
        names = list(self.errors)
        for name in self.random.choices(names, [2**at for at in range(len(names))], k=4):
            if self.suits(name, takes):
                return name
        raise Unfit

    def suits(self, name, takes):
        arrays = [world[name] for world in self.worlds if world]
        if takes == "any":
            return arrays[0].dtype != np.float16  # numpy rounds a float16 sum after each term
        if takes == "integer":
            return arrays[0].dtype.kind != "f"
        if self.errors[name] or takes == "exact":
            return not self.errors[name]
        if takes == "writable" and not all(isinstance(x, np.ndarray) and x.flags.writeable for x in arrays):
            return False
        return arrays[0].dtype != np.float16 and all(map(is_small, arrays))

    def add_line(self, family):
        blanks, name = Blanks(self, family.takes), f"v{len(self.lines)}"
        line = self.random.choice(family.templates).format_map(blanks)
        if family in (WRITES, SCATTERS):
            self.add_write(line, blanks.arrays)
        else:
            self.add_value(name, f"{name} = {line}", blanks.arrays, family.rounds)

    def add_write(self, line, arrays):
        first = self.worlds[0]
        if not all(np.can_cast(first[name].dtype, first[arrays[0]].dtype, "same_kind") for name in arrays):
            raise Unfit
        self.worlds = advanced(self.replayed(self.lines), line)
        self.lines.append(line)
        self.unread += [name for name in self.errors if np.may_share_memory(first[name], first[arrays[0]])]

    def add_value(self, name, line, arrays, rounds):
        if any(most_elements(line, world) > 20 * LARGEST for world in self.worlds if world):
            raise Unfit
        worlds = advanced(self.worlds, line)
        results = [world[name] for world in worlds if world]
        if not isinstance(results[0], np.ndarray | np.generic) or results[0].ndim > 5:
            raise Unfit
        if max(x.size for x in results) > LARGEST or (not results[0].size and self.random.random() < 0.9):
            raise Unfit
        error = sum(self.errors[x] for x in arrays)
        if rounds and results[0].dtype.kind == "f":
            terms = max(world[arrays[0]].size / max(world[name].size, 1) for world in worlds if world)
            error += (ULPS_OF_A_LINE + math.sqrt(terms)) * float(np.finfo(results[0].dtype).eps)
        self.worlds, self.errors[name] = worlds, error
        self.lines.append(line)
        self.unread = [x for x in self.unread if x not in arrays] + [name]

    def body(self, seed):
        count = self.random.randint(2, 6)
        families = FAMILIES + SPECTRAL * (seed >= FIRST_SPECTRAL_SEED) + ORDERING * (seed in SORTING_SEEDS)
        while len(self.lines) < count:
            (family,) = self.random.choices(families, [family.weight for family in families])
            for _ in range(6):
                try:
                    self.add_line(family)
                    break
                except (Unfit, ValueError):  # the second for an axis of an array that has none
                    continue
        outputs = list(dict.fromkeys(self.unread))[-3:]
        lines = [*self.lines, f"return {', '.join(outputs)}"]
        source = f"def body({', '.join(self.parameters)}):\n" + "".join(f"    {line}\n" for line in lines)
        narrows = self.inputs[0][0].dtype == np.float16
        trials = [
            Trial(inputs, world and [as_output(world[name], narrows) for name in outputs])
            for inputs, world in zip(self.inputs, self.worlds, strict=True)
        ]
        return Body(seed, source, self.dims, trials, [self.errors[name] for name in outputs])


def as_output(result, narrows):
    return np.array(result, np.float16 if narrows and result.dtype == np.float32 else None)


def most_elements(line, world):
    """Roughly, so that numpy is not asked for all the memory there is."""
    if "np.linalg" in line and "np.eye" in line:
        x = world[re.search(r"nan_to_num\((\w+)", line)[1]]
        return x.size * max(x.shape[-2:-1], default=1) ** 2
    if "np.fft" in line:
        return 140 * sum(world[name].size for name in set(re.findall(r"\b[xv]\d\b(?! = )", line)))
    if square := re.search(r"np\.(?:eye|tril|triu)\(+(\w+)", line):
        x = world[square[1]]
        return max(x.shape[-1:], default=1) ** 2 if "eye" in line or x.ndim == 1 else x.size
    arrays = [world[name] for name in re.findall(r"\b[xv]\d\b(?!\.shape|\.size| = )", line)]
    product = math.prod(max(size, 1) for x in arrays for size in x.shape)
    if re.search(r"None, :\]|outer|dot|take|\[.*(%|cumsum|[xv]\d\])", line):
        return product
    if re.search("@|matmul|einsum", line):
        return product // max(min(x.size and min(x.shape[-2:], default=1) for x in arrays), 1) ** 2
    return math.prod(map(max, itertools.zip_longest(*(x.shape[::-1] for x in arrays), (), fillvalue=1)))


def advanced(worlds, line):
    code, later = compile(line, "<line>", "exec"), []
    for at, world in enumerate(worlds):
        world = world and dict(world)
        try:
            if world:
                exec(code, world)
        except (ValueError, IndexError, TypeError, ArithmeticError, AttributeError) as error:
            if at < 2:
                raise Unfit from error
            world = None
        later.append(world)
    return later


def generate(seed):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return Writer(seed).body(seed)


SUBJECTS = ["{a}", "{a}", "{a}.size", "{a}.size / 2", "({a}.size > 9)", "np.ravel({a})[:0].sum()", "{a}[None]"]
KINDS = ["np.ndarray", "np.generic", "np.floating", "np.integer", "int", "float", "bool"]
ABSTRACT_KINDS = ["numbers.Integral", "numbers.Real", "collections.abc.Iterable", "(int, np.ndarray)", "float | int"]
TYPE_TESTS = [
    *("isinstance({v}, {kind})", "isinstance({v}, {abstract})", "type({v}) is {kind}", "type({v}) in ({kind}, str)"),
    *("issubclass(type({v}), {abstract})", "({v}).__class__ == {kind}", "np.isscalar({v})", "hasattr({v}, 'ndim')"),
    *("hasattr({v}, '__len__')", "matches{n}({v})", "dispatches{n}({v})"),
]
TESTERS = """
def matches{n}(v):
    match v:
        case {kind}():
            return True
    return False

dispatches{n} = functools.singledispatch(lambda v: False)
dispatches{n}.register({kind}, lambda v: True)
"""
# Each is a definition and its call. {work} gives the line's value only if its test of types goes as in Python.
HOMES = [
    ("def step{n}({names}):\n    {work}", "{home}step{n}({names})"),
    ("class Step{n}:\n    def __call__(self, {names}):\n        {work}\nstep{n} = Step{n}()", "{home}step{n}({names})"),
    ("class Step{n}:\n    @staticmethod\n    def run({names}):\n        {work}", "{home}Step{n}.run({names})"),
    (
        "@dataclasses.dataclass\nclass Step{n}:\n    held: tuple\n    @property\n    def value(self):\n"
        "        {names}, = self.held\n        {work}",
        "{home}Step{n}(({names},)).value",
    ),
    (
        "class Base{n}:\n    @classmethod\n    def run(cls, {names}):\n        {work}\n"
        "class Step{n}(Base{n}):\n    @classmethod\n    def run(cls, *given):\n        return super().run(*given)\n"
        "steps{n} = dict(run=Step{n}.run)",
        "{home}steps{n}['run']({names})",
    ),
    (
        "@functools.singledispatch\ndef step{n}(*given):\n    return None\n"
        "@step{n}.register(np.ndarray)\n@step{n}.register(np.generic)\ndef _({names}):\n    {work}",
        "{home}step{n}({names})",
    ),
]


def spread(body):
    """The same body, with each line in a function, a method or a property, here or in another module."""
    choice = random.Random(body.seed).choice
    header, *lines, last = (line.strip() for line in body.source.splitlines())
    world, modules, calls = {**NAMES, "TABLE": TABLE}, {"": [], "other.": []}, []
    for at, x in enumerate(body.trials[0].inputs):
        world[f"x{at}"] = x.astype(np.float32 if x.dtype == np.float16 else x.dtype)
    for n, line in enumerate(lines):
        target, value = found.groups() if (found := re.fullmatch(r"(v\d) = (.*)", line)) else ("", None)
        names = sorted(set(re.findall(r"\b[xv]\d\b", value or line))) or ["x0"]
        blanks = {"n": n, "kind": choice(KINDS), "abstract": choice(ABSTRACT_KINDS), "home": choice(list(modules))}
        test = choice(TYPE_TESTS).format(v=choice(SUBJECTS).format(a=choice(names)), **blanks)
        testers, (definition, call) = TESTERS.format(**blanks), choice(HOMES)
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            exec(testers, world)
            test = test if eval(test, world) else f"not ({test})"
            exec(line, world)
        work = f"return ({value}) if {test} else None" if value else f"if {test}: {line}"
        blanks |= {"names": ", ".join(names), "work": work}
        modules[blanks["home"]] += [testers, definition.format(**blanks)]
        calls.append(f"{target} = " * bool(target) + call.format(**blanks))
    source = "\n".join([*modules[""], header, *(f"    {line}" for line in (*calls, last))])
    return dataclasses.replace(body, source=source, other_module="\n".join(modules["other."]))
