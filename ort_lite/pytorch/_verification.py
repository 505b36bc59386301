"""Tries an exported model against its module, on the example and on variants of it."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils import _pytree as pytree

from ort_lite import InferenceSession
from ort_lite._base.errors import message_of
from ort_lite.pytorch import _variants, _wrong_calls
from ort_lite.pytorch._runners import Arguments, Arrays, run_model, run_module
from ort_lite.pytorch._tolerance import Expectation, largest_gap
from ort_lite.pytorch._translator import Translator
from ort_lite.pytorch._variants import Variant

_ON_SIZES = (
    "; if the module takes another path for these sizes, use torch.cond, or bound the axis with torch.export.Dim"
)


class Mismatch(NamedTuple):
    """``culprits`` are the calls whose translations cause it, if any is found."""

    description: str
    culprits: list[torch.fx.Node]


class Check:
    """``program`` must not be optimized yet. ``translator`` is the one that made it."""

    def __init__(
        self,
        module: Any,
        example: Arguments,
        program: torch.onnx.ONNXProgram,
        translator: Translator,
        dynamic_shapes: Any,
        scratch: Path,
    ) -> None:
        is_captured = isinstance(module, torch.export.ExportedProgram)
        self._module = module.module() if is_captured else module
        self._captured, self._plain = program.exported_program, program.model
        self._outputs, self._callers_choice, self._scratch = translator.outputs, translator.callers_choice, scratch
        self._may_leave_ranges = not (is_captured or _variants.has_stated_ranges(dynamic_shapes))
        leaves, self._structure = pytree.tree_flatten(_in_the_models_order(self._module, example, self._captured))
        self._example = Variant("the example", leaves)
        specs = self._captured.graph_signature.input_specs
        self._inputs = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]
        self.largest_difference, self.remark = 0.0, ""

    def first_mismatch(self, path: Path) -> Mismatch | None:
        session = InferenceSession(path)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return next(filter(None, (self._try(session, trial) for trial in self._trials())), None)

    def _trials(self) -> Iterator[Variant]:
        yield self._example
        fakes = {node.name: node.meta.get("val") for node in self._captured.graph.find_nodes(op="placeholder")}
        given, ranges = [fakes.get(found.name) for found in self._inputs], self._captured.range_constraints
        yield from _variants.variants(self._example.leaves, given, ranges, self._may_leave_ranges)

    def _try(self, session: InferenceSession, trial: Variant) -> Mismatch | None:
        is_example = trial is self._example
        compute = functools.partial(run_module, self._module, pytree.tree_unflatten(trial.leaves, self._structure))
        try:
            expected = Expectation(compute, ignores_nan=not is_example)
        except Exception:
            if is_example:
                raise
            return None  # torch itself rejects these inputs
        try:
            found = self._run(session, trial)
        except Exception as error:  # the runtime's have no common base
            return self._failure(trial, error)
        if len(found) != len(expected.arrays):
            return Mismatch(f"has {len(found)} outputs on {trial.title}, and the module {len(expected.arrays)}", [])
        if is_example:
            self.largest_difference = max(map(largest_gap, found, expected.arrays), default=0.0)
        if (position := expected.first_wrong(found)) is None:
            return None
        difference = _described(session.get_outputs()[position].name, found[position], expected.arrays[position])
        description, replay = f"is wrong on {trial.title}: {difference}", self._replay(trial)
        if culprits := [node for node in replay.culprits if not self._callers_choice(node)]:
            return Mismatch(description, culprits)
        if replay.culprits:  # the caller may mean an approximation
            call = self._callers_choice(replay.culprits[0])
            self.remark = self.remark or f"{difference} on {trial.title}, because of what you put in place of {call}"
            return None
        if expected.is_random:
            if is_example:
                self.remark = f"{difference}, since the module is random; only its other steps were checked"
            return None
        if (replay.met_nan and not is_example) or expected.first_wrong(found, by_element=False) is None:
            return None
        return Mismatch(description + _ON_SIZES * trial.is_resized, [])

    def _run(self, session: InferenceSession, trial: Variant) -> Arrays:
        """The exporter drops arguments that are constants."""
        pairs = zip(trial.leaves, self._inputs, strict=True)
        return run_model(session, [leaf for leaf, kind in pairs if not isinstance(kind, ConstantArgument)])

    def _failure(self, trial: Variant, error: Exception) -> Mismatch | None:
        """An error misleads nobody, so on made-up values, or sizes that torch's graph rejects too, it is let be."""
        if trial is not self._example and not (trial.is_resized and self._is_captured_for(trial)):
            return None
        culprits = []
        try:
            self._run(self._exposing, trial)
        except Exception as unoptimized:
            culprits = _wrong_calls.failing_calls(self._plain, unoptimized)
        return Mismatch(f"fails on {trial.title}: {message_of(error)}", culprits)

    def _is_captured_for(self, trial: Variant) -> bool:
        with contextlib.suppress(Exception):
            _wrong_calls.Replay(self._captured, {}, {}, ignores_nan=True).run_on(trial.leaves)
            return True
        return False

    @functools.cached_property
    def _exposing(self) -> InferenceSession:
        return _wrong_calls.exposing_session(self._plain, self._outputs, self._scratch / "exposed.onnx")

    def _replay(self, trial: Variant) -> _wrong_calls.Replay:
        found: dict[str | None, Any] = {}
        replay = _wrong_calls.Replay(self._captured, self._outputs, found, ignores_nan=trial is not self._example)
        with contextlib.suppress(Exception):  # a wrong value may be one that a later call rejects
            names = [declared.name for declared in self._exposing.get_outputs()]
            found.update(zip(names, self._run(self._exposing, trial), strict=True))
            replay.run_on(trial.leaves)
        return replay


def _in_the_models_order(module: Any, example: Arguments, captured: torch.export.ExportedProgram) -> Arguments:
    """With ``dynamic_axes``, torch passes the keywords by position, in the order of the signature."""
    args, kwargs = example
    structure = captured.call_spec.in_spec
    _, kept = pytree.tree_unflatten([None] * structure.num_leaves, structure)
    moved = [name for name in inspect.signature(module.forward).parameters if name in kwargs and name not in kept]
    return args, {name: kwargs[name] for name in [*moved, *kept]} | kwargs


def _described(name: str, ours: Any, theirs: Any) -> str:
    if ours.shape != theirs.shape:
        return f"output {name!r} has the shape {list(ours.shape)}, and the module's {list(theirs.shape)}"
    return f"output {name!r} differs from the module's by up to {largest_gap(ours, theirs):.3g}"
