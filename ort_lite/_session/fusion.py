"""The step of opening that fuses a model, or compiles the regions that it already has.

To fuse, the runtime first optimizes the model and saves the result. So nothing is guessed about what it would do,
and the fused graph is then opened with its optimizer off.
"""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from ort_lite._base.domains import REGION_DOMAIN
from ort_lite._base.source import REGION_BODY, Source, tensors_in
from ort_lite._compiler.vectors.target import Target, session_target
from ort_lite._host import options
from ort_lite._host.host import Kernels
from ort_lite._session.draft import Draft
from ort_lite._session.option_probes import a_copy_serves
from ort_lite._session.outline import Outline

GRAPH_FILE = "model.onnx"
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
    from ort_lite.graphs._fusion import stored_regions

    if source.mentions([REGION_BODY]):
        fusion, operators = stored_regions.adopt_saved(source, None if draft.obstacle else session_target(), checked)
        return dataclasses.replace(draft, operators=(*draft.operators, *operators), fusion=draft.fusion + fusion)
    if draft.fuse or draft.obstacle:
        return draft
    source, fusion = stored_regions.adopt_functions(source, session_target(), checked, given)
    return dataclasses.replace(_with_a_copy_of(given, draft), source=source, fusion=draft.fusion + fusion)


def fuse(
    draft: Draft,
    folder: Path,
    target: Target,
    checked: bool,
    given: onnxruntime.SessionOptions | None,
    save_optimized: Callable[[Draft, Path, bool], str],
) -> Draft:
    """The fused model is a file in ``folder``, beside its weights. It is bytes where options keep those elsewhere.

    ``save_optimized`` has the runtime write its graph, and returns the folder of that graph's external data. Its last
    argument says whether it may add entries to the options, such as a file for the weights.
    """
    from ort_lite.graphs._fusion import fused_graph, stored_regions

    draft, supplied, may_add_entries = _with_a_copy_of(given, draft), fused_graph.Supplied(), True
    if given is not None:
        model = draft.source.parse()
        supplied = fused_graph.Supplied.to(model, given)
        files = [entry.value for found in tensors_in(model) for entry in found.external_data if entry.key == "location"]
        # With files in memory, the runtime looks for every file there.
        may_add_entries = draft.copies_options and not options.in_memory_among(given, files)
        del model
    path = folder / GRAPH_FILE
    source = Source(str(path), save_optimized(draft, path, may_add_entries))
    adopted = draft.fusion
    if (
        adopted.regions and target != session_target()
    ):  # the session that saved the graph needed them for this processor
        adopted, _ = stored_regions.adopt_saved(draft.source, target, checked)
    fused, fusion = fused_graph.fuse(source, target, checked, draft.dims, supplied)
    if source.folder == str(folder):
        path.write_bytes(fused)
    else:
        source = Source(fused, source.folder)
    return dataclasses.replace(draft, source=source, fusion=adopted + fusion, is_optimized=True)


def _with_a_copy_of(given: onnxruntime.SessionOptions | None, draft: Draft) -> Draft:
    serves = given is not None and a_copy_serves(given, Outline(draft.source), draft.registered_names)
    return dataclasses.replace(draft, copies_options=serves)
