"""The step of opening that fuses a model, or compiles the regions that it already has.

To fuse, the runtime first optimizes the model and saves the result. So nothing is guessed about what it would do,
and the fused graph is then opened with its optimizer off.
"""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from ort_lite._base.source import REGION_BODY, REGION_DOMAIN, Source
from ort_lite._hosting import options
from ort_lite._hosting.draft import Draft
from ort_lite._hosting.loading import Kernels
from ort_lite._hosting.region_code import Fusion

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


def adopt_regions(draft: Draft, checked: bool, will_be_saved: bool) -> Draft:
    """With ``fuse``, the runtime inlines a model's functions, since better regions can be found in what it makes."""
    source = draft.source
    if not source.mentions([REGION_DOMAIN]):
        return draft
    from ort_lite.graphs._fusing import sessions

    if source.mentions([REGION_BODY]):
        return _with(draft, source, sessions.adopt_saved(source))
    if draft.fuse or draft.obstacle:
        return draft
    return _with(draft, *sessions.adopt_functions(source, checked, will_be_saved))


def fuse(draft: Draft, scratch: Path, checked: bool, save_optimized: Callable[[Draft, Path], str]) -> Draft:
    """``save_optimized`` has the runtime write its graph, and returns the folder of that graph's external data."""
    from ort_lite.graphs._fusing import sessions

    optimized = scratch / "optimized.onnx"
    data_folder = save_optimized(draft, optimized)
    return dataclasses.replace(_with(draft, *sessions.fuse(optimized, data_folder, checked)), is_optimized=True)


def _with(draft: Draft, source: Source, fusion: Fusion) -> Draft:
    operators = (*draft.operators, *(code.operator for code in fusion.codes))
    return dataclasses.replace(draft, source=source, operators=operators, fusion=draft.fusion + fusion)
