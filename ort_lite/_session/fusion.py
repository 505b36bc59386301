"""The step of opening that fuses a model, or compiles the regions that it already has.

To fuse, the runtime first optimizes the model and saves the result. So nothing is guessed about what it would do,
and the fused graph is then opened with its optimizer off.
"""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime

from ort_lite._base.domains import REGION_DOMAIN
from ort_lite._base.source import REGION_BODY, Source, graphs_in, tensors_in
from ort_lite._host import options
from ort_lite._host.bridge import library
from ort_lite._host.host import Kernels
from ort_lite._host.region_code import Fusion
from ort_lite._session.draft import Draft

if TYPE_CHECKING:
    import onnx

_TAKE_NO_NODES = ("CPUExecutionProvider", "AzureExecutionProvider")


def obstacle(
    source: Source,
    host: str,
    kernels: Kernels,
    providers: Sequence[Any] | None,
    given: onnxruntime.SessionOptions | None,
) -> str:
    """Why a session with these settings cannot gain from regions, if it cannot."""
    if source.is_in_runtime_format():
        return "the model is in ONNX Runtime's own format, which cannot be rewritten"
    if host != "bridge" or options.kernels_for(kernels, given) == "numpy":
        return "this session runs no compiled kernels"
    if not providers and given is not None and given.has_providers():
        return "regions run on the CPU, and would take nodes from the providers in the SessionOptions"
    names = [provider[0] if isinstance(provider, tuple | list) else provider for provider in providers or ()]
    for name in names:
        if name == "CPUExecutionProvider":  # those after it get only what it cannot run
            break
        if name not in _TAKE_NO_NODES and name in onnxruntime.get_available_providers():
            return f"regions run on the CPU, and would take nodes from {name}"
    return ""


def adopt_regions(draft: Draft, checked: bool, given: onnxruntime.SessionOptions | None) -> Draft:
    """With ``fuse``, the runtime inlines a model's functions, since better regions can be found in what it makes."""
    source = draft.source
    if not (draft.may_have_regions and source.mentions([REGION_DOMAIN])):
        return draft
    from ort_lite.graphs._fusion import fused_session

    if source.mentions([REGION_BODY]):
        return _with(draft, source, fused_session.adopt_saved(source))
    if draft.fuse or draft.obstacle:
        return draft
    model, will_be_saved = source.parse(), bool(given and given.optimized_model_filepath)
    draft = dataclasses.replace(draft, copies_options=_a_copy_serves(given, model, draft))
    supplied = fused_session.Supplied(given)
    return _with(draft, *fused_session.adopt_functions(source, model, checked, will_be_saved, supplied))


def fuse(
    draft: Draft,
    scratch: Path,
    checked: bool,
    given: onnxruntime.SessionOptions | None,
    save_optimized: Callable[[Draft, Path, bool], str],
) -> Draft:
    """``save_optimized`` has the runtime write its graph, and returns the folder of that graph's external data.

    Its last argument says whether it may add entries to the options, such as a file for the weights.
    """
    from ort_lite.graphs._fusion import fused_session

    supplied, may_add_entries = fused_session.Supplied(), True
    if given is not None:
        model = draft.source.parse()
        draft = dataclasses.replace(draft, copies_options=_a_copy_serves(given, model, draft))
        supplied = fused_session.Supplied.to(model, given)
        files = [entry.value for found in tensors_in(model) for entry in found.external_data if entry.key == "location"]
        # With files in memory, the runtime looks for every file there.
        may_add_entries = draft.copies_options and not options.in_memory_among(given, files)
        del model
    optimized = scratch / "optimized.onnx"
    data_folder = save_optimized(draft, optimized, may_add_entries)
    fused = _with(draft, *fused_session.fuse(optimized, data_folder, checked, supplied))
    return dataclasses.replace(fused, is_optimized=True)


def _a_copy_serves(given: onnxruntime.SessionOptions | None, model: "onnx.ModelProto", draft: Draft) -> bool:
    """A copy lacks the options' libraries. One has an operator if the runtime then judges its node differently."""
    if given is None:
        return False
    from ort_lite.graphs._fusion.fused_session import faulty_model

    def complaint(session_options: onnxruntime.SessionOptions, trial: bytes) -> str:
        try:
            options.read_with(session_options, trial)
        except Exception as error:
            return str(error)
        return ""

    ours, copy = draft.registered_names, options.copy_of(given)
    for domain, op_type in {(node.domain, node.op_type) for graph in graphs_in(model) for node in graph.node}:
        if ((domain, op_type) in ours or domain.startswith(REGION_DOMAIN)) and library.has_any(given, [domain]):
            continue
        trial = faulty_model(domain, op_type, model.opset_import)
        if complaint(given, trial) != complaint(copy, trial):
            return False
    return True


def _with(draft: Draft, source: Source, fusion: Fusion) -> Draft:
    operators = (*draft.operators, *(code.operator for code in fusion.codes))
    return dataclasses.replace(draft, source=source, operators=operators, fusion=draft.fusion + fusion)
