"""The kernels of one node of a compiled body.

Those of ``addresses`` serve every size, unless the body forces an open size to a number, or the model leaves a rank
unknown or declares a wrong shape. Only then does the bridge ask for another, during a run.
"""

import threading
from collections.abc import Mapping

from ort_lite._compiler.machine import loader
from ort_lite._custom_ops import node_cache
from ort_lite._custom_ops.compiled_node import CompiledNode

Shapes = tuple[tuple[int, ...] | None, ...]

_MOST_SHAPES_REMEMBERED = 256


class Variants:
    """The node's machine code stays loaded for as long as this lives."""

    def __init__(self, node: CompiledNode, checked: bool, typical_sizes: Mapping[str, int]) -> None:
        self._node, self._checked = node, checked
        self._loaded: set[loader.Address] = set()
        self._by_shapes: dict[Shapes, int] = {}
        self._lock = threading.RLock()
        self.addresses = node_cache.kernels(node, checked, typical_sizes)
        self._sample = node.sample() if node.body.snapshot and node.body.snapshot.is_partial else None

    def address_for(self, *shapes: tuple[int, ...] | None) -> int:
        if address := self._by_shapes.get(shapes):
            return address
        with self._lock:  # so that threads which need one kernel wait for the first
            if shapes not in self._by_shapes:
                self._require_same_globals()
                if len(self._by_shapes) == _MOST_SHAPES_REMEMBERED:
                    self._by_shapes.clear()
                address = node_cache.load(self._node, self._node.program_for(shapes), self._checked)
                self._loaded.add(address)
                self._by_shapes[shapes] = address
            return self._by_shapes[shapes]

    def _require_same_globals(self) -> None:
        if self._sample is not None and self._node.sample() != self._sample:
            raise RuntimeError(
                "these shapes need another kernel, but a file or a library's object that the body reads has changed "
                f"since the session opened{self._node.body.place}; open a new session, or read it into a global first"
            )
