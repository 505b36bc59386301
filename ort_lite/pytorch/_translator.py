"""Decides for each node of torch's graph: a replacement, the exporter's own translation, or a node that calls torch."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import torch

from ort_lite._base.element_types import code_of
from ort_lite._base.errors import message_of
from ort_lite.pytorch import _complex, _corrections, _permitted, _replacements, _torchvision, _wrapped
from ort_lite.pytorch._exporter_hooks import Decompositions, Recorder, Translation
from ort_lite.pytorch._invocation import Input
from ort_lite.pytorch._permitted import Overload
from ort_lite.pytorch._replacements import Replacement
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
        self._distrusted: dict[Use, str] = {}  # with what is wrong
        self._draws = itertools.count(1)
        self.outputs: dict[torch.fx.Node, list[ir.Value]] = {}

    def begin(self) -> None:
        """Forgets the calls of an earlier export."""
        self.wrapped, self.replaced, self.outputs = [], [], {}

    def callers_choice(self, node: torch.fx.Node) -> str:
        """Names the call, if the caller has said what takes its place."""
        is_chosen = node.target in self._replacements or node.target in self._callers_own
        return f"{node.target} ({_place_of(node)})" if is_chosen else ""

    def distrust(self, nodes: Iterable[torch.fx.Node], fault: str) -> None:
        """Has torch compute these calls in the next export. Raises where that is no remedy."""
        known = set(self._distrusted)
        for node in nodes:
            if self.callers_choice(node):
                raise _refusal(node, f"what takes its place {fault}")
            if not isinstance(node.target, torch._ops.OpOverload) or _use_of(node) in known:
                raise _refusal(node, f"its translation {fault}")
            self._distrusted[_use_of(node)] = fault

    def start_over(self) -> bool:
        """Whether another export would do better, by wrapping whole the operators whose parts needed torch.

        The parts are often far slower: those of ``cumprod`` take memory in the square of the axis.
        """
        if not self._taken_apart:
            return False
        self._kept_whole += self._taken_apart
        self._taken_apart = []
        return True

    def table(self) -> dict[Any, Any]:
        """The exporter decomposes no operator that has an entry here. ``choose`` never calls our entries."""
        return {**dict.fromkeys([*self._kept_whole, *self._replacements], _kept_whole), **self._callers_own}

    def decompositions(self, exporters: Decompositions) -> Decompositions:
        """Ours come first. One that returns NotImplemented leaves the call to the next, or as it is."""
        table, kept = dict(exporters), self.table()
        for ours in (_corrections.DECOMPOSITIONS, _complex.DECOMPOSITIONS):
            table |= {key: _before(first, table.get(key)) for key, first in ours.items() if key not in kept}
        return table

    def choose(self, node: torch.fx.Node, own: Translation | None) -> Translation:
        if isinstance(node.target, torch._ops.OpOverload):
            return functools.partial(self._record, node, None if own is _kept_whole else own)
        if own is None:
            raise _refusal(node, _why_not_an_operator(node))
        return own

    def _record(self, node: torch.fx.Node, /, *args: Any, **kwargs: Any) -> Any:
        returned = self._translate(node, *args, **kwargs)
        self.outputs[node] = list(returned) if isinstance(returned, Sequence) else [returned]
        return returned

    def _translate(self, node: torch.fx.Node, own: Translation | None, /, *args: Any, **kwargs: Any) -> Any:
        arguments = functools.partial(_arguments_by_name, node, args, kwargs)
        if node.target in self._replacements:
            try:
                if (replacement := self._replacements[node.target]) is None:
                    return self._wrap(node, arguments())
                return self._replace(node, arguments(), replacement)
            except Exception as error:  # a replacement is the user's code
                raise _refusal(node, f"it cannot be replaced: {message_of(error)}") from error
        problem = "the exporter cannot translate it"
        if fault := self._fault_of(node, arguments):
            problem = f"its translation {fault}"
        elif node.target.name() in _torchvision.REPLACEMENTS and node.target not in self._callers_own:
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
            raise _refusal(node, f"{problem}, and no node can call it: {error}") from None

    def _fault_of(self, node: torch.fx.Node, arguments: Callable[[], Mapping[str, Any]]) -> str:
        is_wrong = _corrections.WRONG_FOR.get(node.target._schema.name)
        if is_wrong and node.target not in self._callers_own and is_wrong(arguments()):
            return "is wrong for such arguments"
        return self._distrusted.get(_use_of(node), "") if self._distrusted else ""

    def _note_origin(self, node: torch.fx.Node) -> None:
        whole = node.meta.get("original_aten")
        if isinstance(whole, torch._ops.OpOverload) and whole.name() != node.target.name():
            with contextlib.suppress(LookupError, PermissionError):
                # By name, since this is a copy, which torch's tables do not know.
                self._taken_apart.append(_permitted.find(whole._schema.name, whole._schema.overload_name))

    def _replace(self, node: torch.fx.Node, arguments: Mapping[str, Any], replacement: Replacement) -> Any:
        outputs, title = _replacements.replace(node, arguments, replacement)
        self.replaced.append(Use(node.target.name(), _place_of(node), title))
        return _shaped_like(node, outputs)

    def _wrap(self, node: torch.fx.Node, arguments: Mapping[str, Any]) -> Any:
        _permitted.check(node.target)
        for source in node.all_input_nodes:
            if isinstance(fake := source.meta.get("val"), torch.Tensor):
                _dtype_of(fake)
        types = [code_of(_dtype_of(fake)) for fake in _replacements.fake_outputs(node)]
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


def _before(first: Callable[..., Any], second: Callable[..., Any] | None) -> Callable[..., Any]:
    """``first`` may call its own operator, and that call goes to ``second``."""
    is_running = False

    def decompose(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_running
        returned = NotImplemented
        if not is_running:
            is_running = True
            try:
                returned = first(*args, **kwargs)
            finally:
                is_running = False
        return second(*args, **kwargs) if returned is NotImplemented and second else returned

    return decompose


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


def users_place(frames: Sequence[tuple[str, Any, str]]) -> str:
    """The innermost of the frames (a file, a line and a function) that is the user's."""
    users = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    return "{}:{} in {}".format(*users[-1]) if users else "an unknown line"


def _place_of(node: torch.fx.Node) -> str:
    return users_place(_FRAME.findall(node.meta.get("stack_trace") or ""))


def _use_of(node: torch.fx.Node) -> Use:
    return Use(node.target.name(), _place_of(node))


def _refusal(node: torch.fx.Node, reason: str) -> Refusal:
    inner = _inner_operator(node)
    return Refusal(f"{inner.name() if inner else node.target} ({_place_of(node)}): {reason}")
