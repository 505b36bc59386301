"""The key of a compiled model: a digest of everything that decides the graph which the runtime's optimizer writes."""

import hashlib
import os
from collections.abc import Collection
from typing import Any

import onnxruntime

from ort_lite import _bridge
from ort_lite._base import cache
from ort_lite._base.source import Source
from ort_lite._compiler.machine.fingerprint import Opaque, fingerprint
from ort_lite._compiler.vectors.target import native_target, session_target
from ort_lite._host import options
from ort_lite._session.option_probes import a_copy_serves, overridden_dims, supplies_external_data
from ort_lite._session.outline import Outline

_ATTRIBUTES = ("graph_optimization_level", "execution_mode", "execution_order", "use_deterministic_compute")
# The entries for threads, and the folder of the external data, which counts by its content.
_IGNORED_ENTRIES = (b"session.intra_op", b"session.inter_op", b"session.model_external_initializers_file_folder_path")


def key_of(
    source: Source,
    outline: Outline,
    given: onnxruntime.SessionOptions | None,
    *more: Any,
    registered: Collection[tuple[str, str]] = (),
) -> str | None:
    """None if anything that counts cannot be hashed. Files count by their content, so a model may move.

    ``source`` has the folder in which the runtime will look for external data. ``more`` goes to ``fingerprint``, and
    ``registered`` to ``a_copy_serves``.
    """
    # The runtime chooses its layout for the real processor, whatever ORT_LITE_CPU says.
    machine = _runtime(), native_target(), session_target()
    try:
        return "model_" + fingerprint(_content(source, outline), _options(given, outline, registered), machine, more)
    except Opaque:
        return None


def _runtime() -> tuple[Any, ...]:
    names = sorted(name for name in os.environ if name.startswith("ORT_") and not name.startswith("ORT_LITE_"))
    return onnxruntime.__version__, onnxruntime.get_build_info(), *((name, os.environ[name]) for name in names)


def _content(source: Source, outline: Outline) -> tuple[str, ...]:
    locations = sorted(outline.data_files())
    if not outline.is_binary or any(os.path.normpath(location).startswith(("/", "../")) for location in locations):
        raise Opaque  # the runtime reads no data from outside the model's folder
    data, folder = source.data, source.folder or ""
    if isinstance(data, str) and folder == os.path.dirname(os.path.abspath(data)):
        folder = os.path.dirname(data)  # another folder, if ".." follows a link
    try:
        model = cache.file_digest(data) if isinstance(data, str) else hashlib.sha256(data).hexdigest()
        return model, *(cache.file_digest(os.path.join(folder, location)) for location in locations)
    except (OSError, ValueError):  # opening the model will say what is wrong
        raise Opaque from None


def _options(
    given: onnxruntime.SessionOptions | None, outline: Outline, registered: Collection[tuple[str, str]]
) -> tuple[str, ...]:
    """Options that change nothing give what no options give."""
    attributes = [f"{name}={getattr(given or onnxruntime.SessionOptions(), name)}" for name in _ATTRIBUTES]
    if given is None:
        return tuple(attributes)
    try:
        hidden = None if _bring_their_own(given, outline, registered) else _hidden_in(given, outline)
    except Exception:  # the runtime objects to them, and will say so when it opens the model
        hidden = None
    if hidden is None:
        raise Opaque
    return *attributes, *map(repr, hidden)


def _bring_their_own(
    given: onnxruntime.SessionOptions, outline: Outline, registered: Collection[tuple[str, str]]
) -> bool:
    """Whether they have providers, weights for the optimizer, or operators."""
    return (
        given.has_providers() or supplies_external_data(given, outline) or not a_copy_serves(given, outline, registered)
    )


def _hidden_in(given: onnxruntime.SessionOptions, outline: Outline) -> list[object]:
    """What no attribute shows. A shared initializer counts by name alone, since the optimizer never sees its value."""
    entries = [
        entry for entry in _bridge.config_entries(options.copy_of(given)) if not entry[0].startswith(_IGNORED_ENTRIES)
    ]
    names = [found.get("name", "") for found in outline.given_values()]
    # A node that is folded leaves an initializer with its output's name.
    names += [name for scope in outline.scopes for node in scope.nodes for name in node.get("output", ())]
    return [*sorted(entries), *overridden_dims(given, outline), *sorted(options.shared_among(given, names))]
