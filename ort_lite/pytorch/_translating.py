"""Decides for each node of torch's graph: a replacement, the exporter's own translation, or a node that calls torch."""

import contextlib
import functools
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import torch

from ort_lite._base.element_types import code_of
from ort_lite._base.errors import message_of
from ort_lite.pytorch import _permitted, _replacing, _torchvision, _wrapped
from ort_lite.pytorch._exporter import Recorder, Translation
from ort_lite.pytorch._invocation import Input
from ort_lite.pytorch._permitted import Overload
from ort_lite.pytorch._replacing import Replacement
from ort_lite.pytorch._tensors import numpy_dtype

_FRAME = re.compile(r'File "(.+?)", line (\d+), in (\S+)')
_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(torch.__file__).parent}vision/", f"{Path(__file__).parent}/")


class Use(NamedTuple):
    """One call of a torch operator, at ``place`` in the user's code."""

    operator: str
    place: str
    replacement: str = ""


class Refusal(ValueError):
    """It reaches ``export`` as the cause of the exporter's own errors."""


class Translator:
    def __init__(self, replacements: Mapping[Overload, Replacement | None], callers_own: Mapping[Any, Any]) -> None:
        self.wrapped: list[Use] = []
        self.replaced: list[Use] = []
        self._replacements, self._callers_own = replacements, callers_own
        self._kept_whole = _with_error_checks()
        self._taken_apart: list[Overload] = []
        self._draws = itertools.count(1)

    def start_over(self) -> bool:
        """Whether another export would do better, by wrapping whole the operators whose parts needed torch.

        The parts are often far slower: those of ``cumprod`` take memory in the square of the axis.
        """
        if not self._taken_apart:
            return False
        self._kept_whole += self._taken_apart
        self.wrapped, self.replaced, self._taken_apart = [], [], []
        return True

    def table(self) -> dict[Any, Any]:
        """The exporter decomposes no operator that has an entry here. ``choose`` never calls our entries."""
        return {**dict.fromkeys([*self._kept_whole, *self._replacements], _kept_whole), **self._callers_own}

    def choose(self, node: torch.fx.Node, own: Translation | None) -> Translation:
        if isinstance(node.target, torch._ops.OpOverload):
            return functools.partial(self._translate, node, None if own is _kept_whole else own)
        if own is None:
            raise _refusal(node, _why_not_an_operator(node))
        return own

    def _translate(self, node: torch.fx.Node, own: Translation | None, /, *args: Any, **kwargs: Any) -> Any:
        arguments = functools.partial(_arguments_by_name, node, args, kwargs)
        if node.target in self._replacements:
            try:
                if (replacement := self._replacements[node.target]) is None:
                    return self._wrap(node, arguments())
                return self._replace(node, arguments(), replacement)
            except Exception as error:  # a replacement is the user's code
                raise _refusal(node, f"it cannot be replaced: {message_of(error)}") from error
        if node.target.name() in _torchvision.REPLACEMENTS and node.target not in self._callers_own:
            with contextlib.suppress(TypeError, ValueError):
                return self._replace(node, arguments(), _torchvision.REPLACEMENTS[node.target.name()])
        elif own is not None:
            try:
                return own(*args, **kwargs)
            except Exception:  # many translations serve only some arguments
                if node.target in self._callers_own or node.target.namespace == "ort_lite":
                    raise
        self._note_origin(node)
        try:
            return self._wrap(node, arguments())
        except (TypeError, PermissionError) as error:
            raise _refusal(node, f"the exporter cannot translate it, and no node can call it: {error}") from None

    def _note_origin(self, node: torch.fx.Node) -> None:
        whole = node.meta.get("original_aten")
        if isinstance(whole, torch._ops.OpOverload) and whole.name() != node.target.name():
            with contextlib.suppress(LookupError, PermissionError):
                # By name, since this is a copy, which torch's tables do not know.
                self._taken_apart.append(_permitted.find(whole._schema.name, whole._schema.overload_name))

    def _replace(self, node: torch.fx.Node, arguments: Mapping[str, Any], replacement: Replacement) -> Any:
        outputs, title = _replacing.replace(node, arguments, replacement)
        self.replaced.append(Use(node.target.name(), _place_of(node), title))
        return _shaped_like(node, outputs)

    def _wrap(self, node: torch.fx.Node, arguments: Mapping[str, Any]) -> Any:
        _permitted.check(node.target)
        for source in node.all_input_nodes:
            if isinstance(fake := source.meta.get("val"), torch.Tensor):
                _dtype_of(fake)
        types = [code_of(_dtype_of(fake)) for fake in _replacing.fake_outputs(node)]
        inputs: list[ir.Value] = []
        written = _wrapped.written({name: _stored(value, inputs) for name, value in arguments.items()})
        may_be_random = node.target.namespace != "aten" or torch.Tag.nondeterministic_seeded in node.target.tags
        recorder, name = Recorder(), node.target.name()
        draw = next(self._draws) if may_be_random else None
        outputs = recorder.call(_wrapped.call_torch, *inputs, operator=name, arguments=written, types=types, draw=draw)
        self.wrapped.append(Use(name, _place_of(node)))
        return _shaped_like(node, recorder.finish(outputs))


def _kept_whole(*arguments: Any) -> None:
    raise NotImplementedError("this entry only keeps the exporter from decomposing an operator")


def _with_error_checks() -> list[Overload]:
    """Export would split each of these into its ``_ex`` form and a check, and drop the check."""
    names = ("linalg_cholesky", "linalg_inv", "linalg_ldl_factor", "linalg_lu_factor", "linalg_solve")
    return [getattr(torch.ops.aten, name).default for name in names]


def _arguments_by_name(node: torch.fx.Node, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument in the schema's order: torch's own constants, and the exporter's values for the others."""

    def merged(original: Any, translated: Any) -> Any:
        if isinstance(original, list | tuple):
            return list(map(merged, original, translated))
        if isinstance(original, torch.fx.Node):
            return translated if isinstance(translated, ir.Value) else list(translated)
        return original

    parameters = node.target._schema.arguments
    given = dict(zip((found.name for found in parameters), map(merged, node.args, args), strict=False))
    given |= {name: merged(value, kwargs[name]) for name, value in node.kwargs.items()}
    return {found.name: given.get(found.name, found.default_value) for found in parameters}


def _stored(value: Any, inputs: list[ir.Value]) -> Any:
    """An argument as the node's attribute holds it. A value of the graph is added to ``inputs``."""
    if isinstance(value, list):
        return [_stored(item, inputs) for item in value]
    if isinstance(value, ir.Value):
        inputs.append(value)
        return Input(len(inputs) - 1)
    if isinstance(value, torch.device):
        return "cpu"
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value).removeprefix("torch.")
    if not isinstance(value, bool | int | float | str | None):
        raise TypeError(f"a model cannot hold its argument {value!r}")
    return value


def _dtype_of(fake: Any) -> Any:
    if not isinstance(fake, torch.Tensor) or fake.layout != torch.strided:
        raise TypeError("it takes or gives something that is no dense tensor")
    if fake.is_complex():
        raise TypeError(
            "ONNX Runtime passes no complex tensors; do the complex part in one torch.library.custom_op on real ones"
        )
    return numpy_dtype(fake.dtype)


def _shaped_like(node: torch.fx.Node, outputs: list[ir.Value]) -> Any:
    if not isinstance(node.meta["val"], list | tuple):
        return outputs[0]
    # An output that a replacement lacks is not used, but the exporter still looks it up.
    return outputs + [ir.Value() for _ in node.meta["val"][len(outputs) :]]


def _inner_operator(node: torch.fx.Node) -> Any:
    """Export puts an operator that mutates, or has other effects, inside one of its own."""
    return next((found for found in (node.target, *node.args) if isinstance(found, torch._ops.OpOverload)), None)


def _why_not_an_operator(node: torch.fx.Node) -> str:
    inner = _inner_operator(node)
    if inner and inner._schema.is_mutable:
        return "it mutates its arguments, which no node can do; have it return new tensors"
    return "the exporter cannot translate it, and it is no function of tensors that a node could call"


def _place_of(node: torch.fx.Node) -> str:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    users = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    return "{}:{} in {}".format(*users[-1]) if users else "an unknown line"


def _refusal(node: torch.fx.Node, reason: str) -> Refusal:
    inner = _inner_operator(node)
    return Refusal(f"{inner.name() if inner else node.target} ({_place_of(node)}): {reason}")
