"""Explains the common reasons for which torch cannot capture a module."""

import contextlib
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from ort_lite.pytorch._runners import Arguments, run_module
from ort_lite.pytorch._translator import users_place

_BRANCH = (
    "Python's control flow depends on a tensor's values here, and a model would hold one path only; "
    "use torch.cond or torch.where, or put the step in a torch.library.custom_op"
)
_PACKED = (
    "a model cannot hold a packed sequence; run a one-way layer on the padded batch and mask its output, "
    "or put the packing, the layer and the padding in one torch.library.custom_op"
)
_SPARSE = (
    "a model cannot hold a sparse tensor; call to_dense() before export, or write a product as "
    "zeros.index_add(0, rows, values[:, None] * x[columns])"
)


def cause_of(error: BaseException | None, kind: type[BaseException]) -> BaseException | None:
    while error and not isinstance(error, kind):
        error = error.__cause__
    return error


def find(error: BaseException, module: Any, example: Arguments) -> str:
    """The user's line, the obstacle and a way out; or an empty string."""
    with _Watcher() as watcher, contextlib.suppress(Exception):  # torch's error then says more
        run_module(module, example)
    if not watcher.obstacle and (branch := cause_of(error, GuardOnDataDependentSymNode)):
        return f"{_place(traceback.extract_tb(branch.__traceback__))}: {_BRANCH}"
    return watcher.obstacle


class _Watcher(torch.overrides.TorchFunctionMode):
    """torch's errors for these name neither the cause nor the line, so they are looked for in an eager run."""

    obstacle = ""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = function(*args, **kwargs or {})
        frames = traceback.extract_stack() if not self.obstacle and (why := _obstacle(function, args, returned)) else []
        if any(frame.name == "forward" for frame in frames):
            self.obstacle = f"{_place(frames)}: {why}"
        return returned


def _obstacle(function: Any, args: Any, returned: Any) -> str:
    if function in (torch._pack_padded_sequence, torch._pad_packed_sequence):
        return _PACKED
    tensors = [leaf for leaf in pytree.tree_leaves((args, returned)) if isinstance(leaf, torch.Tensor)]
    return _SPARSE if any(tensor.layout != torch.strided for tensor in tensors) else ""


def _place(frames: Iterable[traceback.FrameSummary]) -> str:
    return users_place([(frame.filename, frame.lineno, frame.name) for frame in frames])
