"""The step of opening that fuses a model, or compiles the regions that it already has.

To fuse, the runtime first optimizes the model and saves the result. So nothing is guessed about what it would do,
and the fused graph is then opened with its optimizer off. The exception is the runtime's layout for convolutions, which
would hide them. That waits for the fused graph, and so serves just those that stay with the runtime.
"""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import onnxruntime

from ort_lite._base.domains import REGION_DOMAIN
from ort_lite._base.source import REGION_BODY, Source, graphs_in
from ort_lite._compiler.vectors.target import Target, session_target
from ort_lite._host import options
from ort_lite._host.host import Kernels
from ort_lite._host.regions import Fusion
from ort_lite._session.draft import Draft
from ort_lite._session.option_probes import a_copy_serves, supplies_external_data
from ort_lite._session.outline import Outline

GRAPH_FILE = "model.onnx"
WEIGHTS_FILE = f"{GRAPH_FILE}.data"
LAYOUT_OPTIMIZERS = frozenset({"NchwcTransformer", "ConvAddActivationFusion"})  # the second takes what the first leaves
_TAKE_A_LAYOUT = frozenset({"AveragePool", "Conv", "FusedConv", "MaxPool"})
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


def adopt_regions(
    draft: Draft,
    outline: Outline,
    checked: bool,
    given: onnxruntime.SessionOptions | None,
    new_folder: Callable[[], Path],
) -> Draft:
    """With ``fuse``, the runtime inlines a model's functions, since better regions can be found in what it makes.

    ``new_folder`` gives a place for a packed copy of the model, which must last until the runtime has opened that.
    """
    from ort_lite.graphs._fusion import stored_regions

    source, adoption = draft.source, stored_regions.Adoption(session_target(), checked, given)
    is_saved = given is not None and bool(given.optimized_model_filepath)
    if outline.is_binary and not (draft.fuse or is_saved or supplies_external_data(given, outline)):
        adoption = adoption._replace(new_path=lambda: new_folder() / GRAPH_FILE)
    if source.mentions([REGION_BODY]):
        source, fusion, operators = stored_regions.adopt_saved(source, None if draft.obstacle else adoption)
        draft = dataclasses.replace(draft, operators=(*draft.operators, *operators))
    elif draft.fuse or draft.obstacle:
        return draft
    else:
        source, fusion = stored_regions.adopt_functions(source, adoption)
        draft = _with_a_copy_of(given, draft, outline)
    if source is not draft.source and options.data_folder_in(given):  # which would count for a path
        source = source.as_bytes()
    return dataclasses.replace(draft, source=source, fusion=draft.fusion + fusion)


def has_regions(draft: Draft) -> bool:
    return draft.may_have_regions and draft.source.mentions([REGION_DOMAIN])


class Saving(Protocol):
    """How the runtime is made to write a graph."""

    def save_optimized(self, draft: Draft, path: Path, may_add_entries: bool) -> str:
        """Returns the folder of that graph's external data. An entry of the options may name a file for its weights."""

    def save_for_caller(self, draft: Draft) -> None:
        """To the options' ``optimized_model_filepath``."""


def fuse(
    draft: Draft,
    outline: Outline,
    folder: Path,
    target: Target,
    checked: bool,
    given: onnxruntime.SessionOptions | None,
    saving: Saving,
) -> Draft:
    """The fused model is a file in ``folder``, beside its weights. It is bytes where options keep those in memory."""
    from ort_lite.graphs._fusion import fused_graph, stored_regions

    draft, path, supplied = _with_a_copy_of(given, draft, outline), folder / GRAPH_FILE, fused_graph.Supplied()
    if given is not None:
        supplied = fused_graph.Supplied.to(outline.scopes[0].graph.get("initializer", ()), given)
    # With files in memory, the runtime looks for every file there.
    has_files = not options.in_memory_among(given, outline.data_files())
    may_add_entries = given is None or (draft.copies_options and has_files)
    optimized = Source(str(path), saving.save_optimized(draft, path, may_add_entries))
    fused = fused_graph.fuse(optimized, target, checked, draft.dims, supplied)
    if given is not None and given.optimized_model_filepath:
        model, fusion = fused.stored()
        stored = Source(model, optimized.folder)
        saving.save_for_caller(
            dataclasses.replace(draft, source=stored, fusion=draft.fusion + fusion, is_optimized=True)
        )
    # The session that saved the graph needed these for this processor, and with their original weights.
    adopted = stored_regions.adopt_again(
        draft.source, draft.fusion, fused.model, stored_regions.Adoption(target, checked, given)
    )
    model = fused.packed(folder / WEIGHTS_FILE if has_files else None, adopted)
    source = Source(str(path), str(folder)) if has_files else Source(model, optimized.folder)
    if has_files:
        path.write_bytes(model)
        for leftover in {*folder.iterdir()} - {path, folder / WEIGHTS_FILE}:  # the options may have named another file
            leftover.unlink()
    fusion = Fusion(tuple(adopted.values())) + fused.fusion
    needs_layout = any(node.op_type in _TAKE_A_LAYOUT for graph in graphs_in(fused.model) for node in graph.node)
    return dataclasses.replace(draft, source=source, fusion=fusion, is_optimized=True, needs_layout=needs_layout)


def _with_a_copy_of(given: onnxruntime.SessionOptions | None, draft: Draft, outline: Outline) -> Draft:
    return dataclasses.replace(draft, copies_options=a_copy_serves(given, outline, draft.registered_names))
