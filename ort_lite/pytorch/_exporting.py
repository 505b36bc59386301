"""``export`` and its report."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ort_lite._base.files import replacing
from ort_lite._base.stopping import scratch_folder
from ort_lite.pytorch import _checking, _exporter
from ort_lite.pytorch._replacing import Replacement, overloads_of
from ort_lite.pytorch._translating import Refusal, Translator, Use


@dataclass(frozen=True)
class Report:
    """``wrapped`` has the calls that still need torch, and ``replaced`` those that our operators took over.

    Each has an ``operator`` and a ``place``, and in ``replaced`` a ``replacement``. ``largest_difference`` is
    between the model's outputs and the module's, on the example.
    """

    wrapped: tuple[Use, ...]
    replaced: tuple[Use, ...]
    largest_difference: float

    def __str__(self) -> str:
        lines = [f"{use.operator} calls torch ({use.place})" for use in self.wrapped]
        lines += [f"{use.operator} became {use.replacement} ({use.place})" for use in self.replaced]
        return "\n".join([*lines, f"The largest difference from the module is {self.largest_difference:.3g}."])


def export(
    module: torch.nn.Module | torch.export.ExportedProgram,
    args: tuple[Any, ...] | torch.Tensor,
    path: str | os.PathLike[str],
    *,
    replace: Mapping[Any, Replacement | None] | None = None,
    **keywords: Any,
) -> Report:
    """``torch.onnx.export``, in which each operator that it cannot translate becomes a node that calls torch.

    The model is run once against the module. If anything fails, no file is written.

    Args:
        replace: For an operator of torch's, one made with ``onnx_op``. It gets torch's tensors in order, and the
            other arguments as attributes by name. Or a function of a ``Builder`` and all of torch's arguments.
            Or None, to call torch in spite of a translation.
        keywords: Those of ``torch.onnx.export``.
    """
    if not keywords.get("dynamo", True):
        raise ValueError("dynamo=False is torch's older exporter; call torch.onnx.export for that")
    replace = replace or {}
    for replacement in replace.values():
        if replacement is not None and not callable(replacement):
            raise TypeError(f"replace has {replacement!r}, which is not an operator; decorate it with onnx_op")
    replacements = {overload: ours for key, ours in replace.items() for overload in overloads_of(key)}
    translator = Translator(replacements, keywords.pop("custom_translation_table", None) or {})
    example = _example(module, args, keywords.get("kwargs"))
    keywords.setdefault("verbose", False)
    with replacing(path) as partial, scratch_folder() as scratch:
        program = _export(translator, module, args, partial, **keywords)
        whole = partial
        if not keywords.get("export_params", True):  # that file has no weights to run with
            program.save(whole := scratch / "whole.onnx")
        difference = _checking.largest_difference(whole, program, module, *example)
    _warn_of_unused(replace, translator)
    return Report(tuple(translator.wrapped), tuple(translator.replaced), difference)


def _example(module: Any, args: Any, kwargs: dict[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and the keyword arguments, as torch's exporter reads them."""
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    if isinstance(module, torch.export.ExportedProgram) and not args and not kwargs:
        return module.example_inputs
    if not kwargs and args and isinstance(args[-1], dict):
        return args[:-1], args[-1]
    return args, kwargs or {}


def _export(translator: Translator, *arguments: Any, **keywords: Any) -> torch.onnx.ONNXProgram:
    try:
        program = _export_once(translator, *arguments, **keywords)
    except Refusal:
        if not translator.start_over():
            raise
    else:
        if not translator.start_over():
            return program
    return _export_once(translator, *arguments, **keywords)


def _export_once(translator: Translator, *arguments: Any, **keywords: Any) -> torch.onnx.ONNXProgram:
    try:
        with _exporter.choosing_with(translator.choose):
            return torch.onnx.export(*arguments, custom_translation_table=translator.table(), **keywords)
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, Refusal):
            cause = cause.__cause__
        if cause:
            raise Refusal(str(cause)) from cause.__cause__
        raise


def _warn_of_unused(replace: Mapping[Any, Replacement | None], translator: Translator) -> None:
    met = {use.operator for use in (*translator.replaced, *translator.wrapped)}
    for key in replace:
        names = [overload.name() for overload in overloads_of(key)]
        if met.isdisjoint(names):
            reason = "the module does not call it, or torch takes it apart before export sees it"
            warnings.warn(f"nothing was replaced for {key!r}: {reason}", stacklevel=3)
