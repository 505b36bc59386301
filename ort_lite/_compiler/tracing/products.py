"""``@``, ``einsum`` and their relatives, all as one contraction of two operands at a time."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.tracing import shapes
from ort_lite._compiler.tracing.array import Array, as_array, new, number_type, result
from ort_lite._compiler.tracing.assumptions import assumptions, refuse
from ort_lite._compiler.tracing.claims import equal
from ort_lite._compiler.tracing.creation import asarray
from ort_lite._compiler.tracing.dispatch import implements
from ort_lite._compiler.tracing.elementwise import apply, write_out
from ort_lite._compiler.tracing.gathers import diagonal
from ort_lite._compiler.tracing.views import moveaxis, ravel
from ort_lite._compiler.vectors.vector import computed_as

Labels = list[Hashable]


@dataclass(frozen=True)
class _Term:
    """An operand, with a label for each of its axes."""

    step: Step
    labels: Labels

    def size(self, label: Hashable) -> Size:
        return self.step.shape[self.labels.index(label)] if label in self.labels else 1

    def arranged(self, *groups: Labels) -> Step:
        """With one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group if label in self.labels]
        return steps.reshape(steps.transpose(self.step, order), [math.prod(map(self.size, group)) for group in groups])

    def summed_except(self, remaining: Sequence[Hashable]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in remaining]
        labels = [label for label in self.labels if label in remaining]
        return _Term(steps.reshape(steps.reduce(np.add, self.step, axes), [*map(self.size, labels)]), labels)

    def spread(self, sizes: dict[Hashable, Size]) -> "_Term":
        shape = tuple(sizes.get(label, self.size(label)) for label in self.labels)
        return _Term(shapes.broadcast_to(self.step, shape), self.labels)


def _multiply(left: _Term, right: _Term, remaining: Labels) -> _Term:
    left, right = left.summed_except(remaining + right.labels), right.summed_except(remaining + left.labels)
    shared = [label for label in left.labels if label in right.labels]
    batch = [label for label in shared if label in remaining]
    summed = [label for label in shared if label not in remaining]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (left, right))
    common = shapes.broadcast_shapes(*(tuple(map(term.size, shared)) for term in (left, right)))
    sizes = dict(zip(shared, common, strict=True))
    labels = batch + rows + columns
    if not summed or not (rows or columns):
        axes = [[label] for label in labels + summed]
        product = apply(np.multiply, [left.arranged(*axes), right.arranged(*axes)], left.step.dtype)
        return _Term(product, labels + summed).summed_except(labels)
    left, right = (term.spread({label: sizes[label] for label in summed}) for term in (left, right))
    leading, stacked = [[label] for label in batch], [sizes[label] for label in batch]
    matrices = left.arranged(*leading, rows, summed), right.arranged(*leading, summed, columns)
    operands = tuple(shapes.lined_up(matrix, (*stacked, *matrix.shape[-2:])) for matrix in matrices)
    product = steps.MatMul(operands, left.step.dtype, (*stacked, operands[0].shape[-2], operands[1].shape[-1]))
    return _Term(steps.reshape(product, [*stacked, *map(left.size, rows), *map(right.size, columns)]), labels)


def _in_order_of(output: Labels, left: _Term, right: _Term) -> tuple[_Term, _Term]:
    """Exchanged if the output ends in the right one's own axis and then the left one's, which spares a transpose."""
    owners = [[label in term.labels for term in (left, right)] for label in output[-2:]]
    return (right, left) if owners == [[False, True], [True, False]] else (left, right)


def _contract(operands: Sequence[Array], inputs: Sequence[Labels], output: Labels, dtype: Any = None) -> Array:
    dtype = number_type(np.result_type(*(x.dtype for x in operands)) if dtype is None else dtype)
    terms = [
        _without_repeats(x.astype(dtype).astype(computed_as(dtype)), labels)
        for x, labels in zip(operands, inputs, strict=True)
    ]
    total = terms[0]
    for position, term in enumerate(terms[1:], 2):
        remaining = output + [label for later in terms[position:] for label in later.labels]
        total = _multiply(*_in_order_of(output, total, term), remaining)
    step = steps.cast(total.summed_except(output).arranged(*([label] for label in output)), dtype)
    return result(step, *operands)


def _without_repeats(x: Array, labels: Labels) -> _Term:
    for first, label in enumerate(labels):
        if label in labels[first + 1 :]:
            second = labels.index(label, first + 1)
            _require_equal(x, first, x, second)
            others = [other for at, other in enumerate(labels) if at not in (first, second)]
            return _without_repeats(diagonal(x, 0, first, second), [*others, label])
    return _Term(x.step, labels)


def _require_equal(left: Array, left_axis: int, right: Array, right_axis: int) -> None:
    message = f"axis {left_axis} of the shape {{}} does not match axis {right_axis} of {{}}"
    claim = equal(left.sizes[left_axis], right.sizes[right_axis])
    assumptions().require(claim, ValueError, message, left.sizes, right.sizes)


def _stacked(count: int) -> Labels:
    """Labels for leading axes, which line up from the last."""
    return list(range(-count, 0))


@implements(np.matmul, np.linalg.matmul)
def _matmul(x1: Any, x2: Any, out: Any = None, *, dtype: Any = None) -> Array:
    left, right = as_array(x1), as_array(x2)
    if not left.ndim or not right.ndim:
        raise ValueError("matmul: an operand does not have enough dimensions")
    _require_equal(left, -1, right, -min(right.ndim, 2))
    rows = ["row"] if left.ndim > 1 else []
    columns = ["column"] if right.ndim > 1 else []
    inputs = [[*_stacked(left.ndim - 2), *rows, "sum"], [*_stacked(right.ndim - 2), "sum", *columns]]
    product = _contract([left, right], inputs, [*_stacked(max(left.ndim, right.ndim) - 2), *rows, *columns], dtype)
    return product if out is None else write_out(out, product.step)


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    left, right = as_array(a), as_array(b)
    pair: Any = axes if np.iterable(axes) else (range(left.ndim - axes, left.ndim), range(axes))
    labels: list[Labels] = [[(side, axis) for axis in range(x.ndim)] for side, x in enumerate((left, right))]
    for one, other in zip(shapes.some_axes(pair[0], left.ndim), shapes.some_axes(pair[1], right.ndim), strict=True):
        _require_equal(left, one, right, other)
        labels[1][other] = labels[0][one]
    output = [label for label in labels[0] + labels[1] if (labels[0] + labels[1]).count(label) == 1]
    return _contract([left, right], labels, output)


implements(np.tensordot, np.linalg.tensordot)(lambda a, b, axes=2: asarray(_tensordot(a, b, axes)))
implements(np.dot)(lambda a, b: _tensordot(a, b, (-1, -min(np.ndim(b), 2)) if np.ndim(a) and np.ndim(b) else 0))
implements(np.inner)(lambda a, b: _tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0))
implements(np.vdot)(lambda a, b: _tensordot(ravel(a), ravel(b), 1))
implements(np.outer)(lambda a, b: ravel(a)[:, None] * ravel(b))


@implements(np.ufunc.outer)
def _outer(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    return ufunc(as_array(a)[(..., *[None] * np.ndim(b))], as_array(b))


@implements(np.kron)
def _kron(a: Any, b: Any) -> Any:
    left, right = as_array(a), as_array(b)
    rank = max(left.ndim, right.ndim)
    outer, inner = ((1,) * (rank - x.ndim) + x.shape for x in (left, right))
    left = left.reshape([size for n in outer for size in (n, 1)])
    right = right.reshape([size for n in inner for size in (1, n)])
    return (left * right).reshape([m * n for m, n in zip(outer, inner, strict=True)])


@implements(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Array:
    left, right = (moveaxis(x, axis, -1) for x in (x1, x2))
    _require_equal(left, -1, right, -1)
    return _einsum("...i,...i", left, right)


@implements(np.cross)
def _cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    (ax, ay, az), (bx, by, bz) = (_three_parts(as_array(x), axis) for x in (a, b))
    return np.stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], axis)


def _three_parts(x: Array, axis: int) -> list[Any]:
    assumptions().require(
        equal(x.sizes[axis], 3), ValueError, "np.cross takes vectors of 3, but the shape is {}", x.sizes
    )
    return [np.take(x, position, axis) for position in range(3)]


def einsum_labels(subscripts: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """Those of each operand's axes, and of the result's. The subscripts must be valid."""
    given, arrow, wanted = subscripts.replace(" ", "").replace("...", ".").partition("->")
    covered = [rank - len(text) + 1 if "." in text else 0 for rank, text in zip(ranks, given.split(","), strict=True)]
    if not arrow:
        wanted = "." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))

    def labels_of(text: str, count: int) -> Labels:
        return [label for letter in text for label in (_stacked(count) if letter == "." else [letter])]

    return [labels_of(*pair) for pair in zip(given.split(","), covered, strict=True)], labels_of(wanted, max(covered))


@implements(np.einsum)
def _einsum(subscripts: Any, *operands: Any, dtype: Any = None, optimize: Any = False) -> Array:
    if not isinstance(subscripts, str):
        refuse("np.einsum with lists of axes", "give its subscripts as a string")
    arrays = [*map(as_array, operands)]
    np.einsum(subscripts, *(np.zeros((1,) * x.ndim) for x in arrays))  # numpy's own check of the subscripts
    inputs, output = einsum_labels(subscripts, [x.ndim for x in arrays])
    total = _contract(arrays, inputs, output, dtype)
    if not total.sizes:
        return total
    if len(arrays) == 1 and set(output) == set(inputs[0]):  # nothing is summed
        return arrays[0].view_or_copy(total.step)
    return new(total.step)  # in an order of numpy's choice
