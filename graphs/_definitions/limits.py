"""The limits on a region. Without them, a few nodes that each double something could take any time or memory."""

import math

import onnx

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size, terms_of
from ort_lite._compiler.tracing.assumptions import refuse

MOST_NODES = 512
MOST_CONSTANT_BYTES = 1 << 20  # of all attributes together
MOST_FOLDED = 1 << 22  # elements that are computed from constants while it compiles
MOST_FACTORS = 5  # of a size that a region's signature gives as a product
LONGEST_LIST = 256  # of sizes, of a node's outputs, and of the parts of a concatenation
_MOST_OPERANDS = 4 * MOST_NODES  # inputs and outputs of the function and of all its nodes
_MOST_TRANSPOSES = 32  # between Reshapes, each makes the indices of a loop longer
_MOST_RANK = 16
_MOST_ELEMENTS = 1 << 48
_LONGEST_FORMULA = 1000  # characters


def check_function(function: onnx.FunctionProto) -> None:
    if len(function.node) > MOST_NODES:
        raise ValueError(f"the region has {len(function.node)} nodes; the limit is {MOST_NODES}")
    if (count := sum(node.op_type == "Transpose" for node in function.node)) > _MOST_TRANSPOSES:
        raise ValueError(f"the region has {count} Transpose nodes; the limit is {_MOST_TRANSPOSES}")
    if (count := sum(len(part.input) + len(part.output) for part in (function, *function.node))) > _MOST_OPERANDS:
        raise ValueError(f"the region's nodes have {count} inputs and outputs; the limit is {_MOST_OPERANDS}")
    size = sum(attribute.ByteSize() for node in function.node for attribute in node.attribute)
    if size > MOST_CONSTANT_BYTES:
        raise ValueError(f"the region's constants take {size} bytes; the limit is {MOST_CONSTANT_BYTES}")


def is_too_intricate(size: Size) -> bool:
    return len(str(size)) > _LONGEST_FORMULA


def _least_factor(size: Size) -> int:
    """A number, or what an open size is multiplied by. A constant term is mostly the far end of a slice."""
    if isinstance(size, int):
        return max(size, 1)
    return max(abs(factor) if atoms or abs(factor) >= 2**63 else 1 for atoms, factor in terms_of(size).items())


def check_step(step: steps.Step, folded: set[steps.Step]) -> None:
    """Check a node's result. ``folded`` gathers the region's steps that compiling may compute."""
    if len(step.shape) > _MOST_RANK:
        refuse(f"a tensor of rank {len(step.shape)}", f"the limit in a region is {_MOST_RANK}")
    if math.prod(map(_least_factor, step.shape)) > _MOST_ELEMENTS:
        raise ValueError(f"a tensor of shape {list(step.shape)} is too large")
    if len(step.operands) > LONGEST_LIST:
        refuse(f"a concatenation of {len(step.operands)} parts", f"the limit in a region is {LONGEST_LIST}")
    if any(map(is_too_intricate, step.sizes)):
        refuse("a size with so long a formula", "declare the sizes of the region's inputs, or split the region")
    if step.is_known and not isinstance(step, steps.Constant):
        folded.update(steps.in_order([step]))
        if sum(part.count for part in folded) > MOST_FOLDED:  # type: ignore[operator]
            refuse(f"a region that computes over {MOST_FOLDED} elements from constants", "pass them as an input")
