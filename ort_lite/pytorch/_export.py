"""``export`` and its report."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from ort_lite._base.files import replacing
from ort_lite._base.signals import scratch_folder
from ort_lite.graphs import repair
from ort_lite.pytorch import _exporter_hooks, _obstacles, _optimizer
from ort_lite.pytorch._replacements import Replacement, overloads_of
from ort_lite.pytorch._translator import Refusal, Translator, Use
from ort_lite.pytorch._verification import Check
from ort_lite.pytorch._wrong_calls import sources_of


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

    The model is tried against the module, on the example and on other inputs. A call whose translation proves wrong
    goes to torch too. If anything fails, no file is written.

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
    saving = {
        "include_initializers": keywords.pop("export_params", True),
        "keep_initializers_as_inputs": keywords.pop("keep_initializers_as_inputs", False),
        "external_data": keywords.pop("external_data", True),
    }
    with replacing(path) as partial:
        with scratch_folder(partial.parent) as scratch:
            program, check = _checked_export(translator, module, args, example, keywords, scratch)
        program.save(partial, **saving)
        if (data := partial.with_name(f"{partial.name}.data")).exists() and not data.stat().st_size:
            data.unlink()  # no tensor is in it, and it would stand in the way of a later export
    if check.remark:
        warnings.warn(check.remark, stacklevel=2)
    _warn_of_unused(replace, translator)
    return Report(tuple(translator.wrapped), tuple(translator.replaced), check.largest_difference)


def _example(module: Any, args: Any, kwargs: dict[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and the keyword arguments, as torch's exporter reads them."""
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    if isinstance(module, torch.export.ExportedProgram) and not args and not kwargs:
        return module.example_inputs
    if not kwargs and args and isinstance(args[-1], dict):
        return args[:-1], args[-1]
    return args, kwargs or {}


def _checked_export(
    translator: Translator, module: Any, args: Any, example: Any, keywords: dict[str, Any], scratch: Path
) -> tuple[torch.onnx.ONNXProgram, Check]:
    """Exports until the model is right. Each round leaves more calls to torch, so it ends."""
    while True:
        program = _export(translator, module, args, example, keywords | {"optimize": False})
        check = Check(module, example, program, translator, keywords.get("dynamic_shapes"), scratch)
        plain, sources = program.model, sources_of(program.model)
        names = keywords.get("input_names") or (), keywords.get("output_names") or ()
        candidates = [_optimizer.optimized(program, *names), plain] if keywords.get("optimize", True) else [plain]
        for candidate in candidates:
            program.model, unloadable = _for_a_stock_runtime(candidate, path := scratch / "model.onnx")
            if unloadable:
                fault = f"does not load in ONNX Runtime ({next(iter(unloadable.values()))})"
                culprits = [sources[name] for name in unloadable if name in sources]
            elif mismatch := check.first_mismatch(path):
                fault, culprits = mismatch.description, mismatch.culprits
            else:
                return program, check
            if culprits:
                translator.distrust(culprits, fault)
                break
        else:
            raise Refusal(f"the exported model {fault}")


def _for_a_stock_runtime(model: ir.Model, path: Path) -> tuple[ir.Model, dict[str, str]]:
    """Repairs a model of standard nodes, and saves it. Also returns, by name, why nodes still do not load."""
    ir.save(model, path, external_data=f"{path.name}.data")
    own = {function.domain for function in model.functions.values()}
    if any(node.domain not in {"", *own} for node in model.graph.all_nodes()):
        return model, {}
    rewrite = repair(path)
    if rewrite.changed and not rewrite.left:
        rewrite.save(repaired := path.with_name("repaired.onnx"))
        model = ir.external_data.load_to_model(ir.load(repaired))
        ir.save(model, path, external_data=f"{path.name}.data")
    return model, {found.name: found.note for found in rewrite.left}


def _export(
    translator: Translator, module: Any, args: Any, example: Any, keywords: dict[str, Any]
) -> torch.onnx.ONNXProgram:
    try:
        program = _export_once(translator, module, args, example, keywords)
    except Refusal:
        if not translator.start_over():
            raise
    else:
        if not translator.start_over():
            return program
    return _export_once(translator, module, args, example, keywords)


def _export_once(
    translator: Translator, module: Any, args: Any, example: Any, keywords: dict[str, Any]
) -> torch.onnx.ONNXProgram:
    translator.begin()
    try:
        with _exporter_hooks.choosing_with(translator.choose, translator.decompositions):
            return torch.onnx.export(module, args, custom_translation_table=translator.table(), **keywords)
    except torch.onnx.OnnxExporterError as error:
        if obstacle := _obstacles.find(error, module, example):
            raise Refusal(obstacle) from None
        if refusal := _obstacles.cause_of(error, Refusal):
            raise Refusal(str(refusal)) from refusal.__cause__
        raise


def _warn_of_unused(replace: Mapping[Any, Replacement | None], translator: Translator) -> None:
    met = {use.operator for use in (*translator.replaced, *translator.wrapped)}
    for key in replace:
        names = [overload.name() for overload in overloads_of(key)]
        if met.isdisjoint(names):
            reason = "the module does not call it, or torch takes it apart before export sees it"
            warnings.warn(f"nothing was replaced for {key!r}: {reason}", stacklevel=3)
