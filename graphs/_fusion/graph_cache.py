"""Keeps a fused graph in the cache, without its weights. Finding regions takes longer than opening a model."""

import hashlib
import json
from pathlib import Path

import onnxruntime

from ort_lite._base.source import Source
from ort_lite._compiler.machine import cache
from ort_lite._compiler.machine.fingerprint import fingerprint, toolchain_is_as_imported
from ort_lite._compiler.vectors.target import session_target
from ort_lite._host.region_code import Fusion, RegionReport
from ort_lite.graphs._fusion import function_format, planner

_LARGEST_KEPT = 1 << 24  # bytes


def key_for(folder: Path, supplied: object) -> str:
    """``folder`` has the runtime's optimized graph, and all of its weights, since the small ones enter regions.

    ``supplied`` describes those that the options replace.
    """
    digests = []
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    limits = planner.LEAST_GAIN, planner.LEAST_SHARE
    return "fused_" + fingerprint(*digests, *limits, supplied, onnxruntime.__version__, session_target())


def remember(key: str, model: bytes, fusion: Fusion) -> None:
    if len(model) <= _LARGEST_KEPT and toolchain_is_as_imported():
        cache.write(key, json.dumps([fusion.reports, fusion.declined]).encode() + b"\n" + model)


def recall(key: str) -> tuple[bytes, Fusion] | None:
    entry = cache.read(key)
    if entry is None:
        return None
    header, _, model = entry.partition(b"\n")
    written, declined = json.loads(header)
    reports = {name: RegionReport(tuple(replaced), _pairs(left_out)) for name, (replaced, left_out) in written.items()}
    codes = tuple(map(function_format.code_for, function_format.saved_functions(Source(model))))
    return model, Fusion(codes, reports, _pairs(declined))


def _pairs(lists: list[list[str]]) -> tuple[tuple[str, str], ...]:
    return tuple((name, reason) for name, reason in lists)
