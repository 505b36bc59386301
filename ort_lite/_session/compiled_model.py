"""A compiled model, and its entry in the cache: the fused graph, its weights, and a manifest with the machine code.

The entry's key is made from what a session is given, so a hit needs no graph analysis and no compiler.
"""

import contextlib
import dataclasses
import os
import pickle
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

import onnxruntime

from ort_lite._base import cache
from ort_lite._base.domains import REFERENCE_DOMAIN, REGION_DOMAIN
from ort_lite._base.schema import ANY_NAME
from ort_lite._base.source import Source
from ort_lite._compiler.machine.fingerprint import toolchain_is_as_imported
from ort_lite._custom_ops.operator import AnyOperator, operator_fingerprint
from ort_lite._session import cache_key
from ort_lite._session.draft import Draft
from ort_lite._session.fault_screen import Risks
from ort_lite._session.fusion import GRAPH_FILE
from ort_lite._session.outline import Outline

_MANIFEST = "manifest"  # a pickle, which needs no more trust than the machine code in it


@dataclass(frozen=True)
class CompiledModel:
    """``draft`` is ready for the runtime. The rest is what opening learnt on the way to it."""

    draft: Draft
    risks: Risks | None
    disabled_optimizers: frozenset[str]


class Entry:
    """Of the model that ``draft`` compiles to. ``settings`` has all else that bears on that, besides the options."""

    def __init__(
        self, draft: Draft, outline: Outline, given: onnxruntime.SessionOptions | None, *settings: object
    ) -> None:
        self.draft, self.outline, self._given, self._settings = draft, outline, given, settings
        self.has_failed = False  # to open, so that a new one must replace it
        self._key = self._current_key()

    def _current_key(self) -> str | None:
        draft, operators = self.draft, [*map(operator_fingerprint, self._users_operators())]
        if None in operators or (self._given and self._given.optimized_model_filepath):
            return None
        settings = *self._settings, draft.fallback, sorted(draft.dims.items()), operators
        return cache_key.key_of(draft.source, self.outline, self._given, *settings, registered=draft.registered_names)

    def _users_operators(self) -> Iterator[AnyOperator]:
        """Those that the model may use. The operators of a repair follow from the model alone."""
        used = {name for domain, op_type in self.outline.nodes for name in ((domain, op_type), (domain, ANY_NAME))}
        aliases, in_regions = self.draft.aliases, self._saved_regions()
        for operator in self.draft.operators:
            domain, op_type = operator.schema.key
            is_used = {(domain, op_type), (aliases.get(domain), op_type)} & used or op_type.encode() in in_regions
            if is_used and not domain.startswith((REFERENCE_DOMAIN, REGION_DOMAIN)):
                yield operator

    def _saved_regions(self) -> bytes:
        """The outline does not show the nodes in these."""
        if any(domain.startswith(REGION_DOMAIN) for domain, _ in self.outline.nodes.keys() - self.outline.functions):
            with contextlib.suppress(ValueError):  # opening the model will say what is wrong
                return b"".join(self.draft.source.saved_regions())
        return b""

    def read(self) -> CompiledModel | None:
        if not (folder := self._key and cache.folder(self._key)):
            return None
        compiled: CompiledModel = pickle.loads((folder / _MANIFEST).read_bytes())
        for weights in folder.glob("*.data"):  # the runtime only maps them, so its first run would wait for the disk
            shutil.copyfile(weights, os.devnull)
        draft = dataclasses.replace(
            compiled.draft,
            source=Source(str(folder / GRAPH_FILE), str(folder)),
            operators=self.draft.operators,
            shown_as=self.draft.shown_as,
        )
        return dataclasses.replace(compiled, draft=draft)

    def can_hold(self, draft: Draft) -> bool:
        """An operator that opening has added cannot be stored."""
        return self._key is not None and draft.operators == self.draft.operators

    def write(self, new: cache.NewFolder, compiled: CompiledModel) -> None:
        """It takes the files in ``new``, unless something that they were made from has changed meanwhile."""
        is_whole = compiled.draft.source.folder == str(new.path)
        if self._key and is_whole and self._key == self._current_key() and toolchain_is_as_imported():
            draft = dataclasses.replace(compiled.draft, source=Source(b""), operators=(), shown_as={})
            try:
                (new.path / _MANIFEST).write_bytes(pickle.dumps(dataclasses.replace(compiled, draft=draft)))
            except OSError:  # a full disk costs the next opening its time, and nothing else
                return
            if self.has_failed:
                cache.discard(self._key)
            new.publish(self._key)
