"""``host="bridge"``: compiled kernels and numpy bodies, called by ort-lite's own library."""

from collections.abc import Callable
from typing import Any

import onnxruntime

from ort_lite import _bridge
from ort_lite._base.source import Source
from ort_lite._base.typical_sizes import TypicalSizes
from ort_lite._custom_ops.compiled_node import remembering_programs
from ort_lite._host import lifecycle
from ort_lite._host.bridge import callbacks, library
from ort_lite._host.bridge.callbacks import Loading, current_loading
from ort_lite._host.host import BoundNode, HostedModel, Kernels, Served

_bridge.set_callbacks(callbacks)


class BridgeHost:
    def __init__(self, kernels: Kernels, disabled_optimizers: set[str]) -> None:
        self.gate = lifecycle.last_gate
        self.check_feeds: Callable[[Any], None] | None = None
        self._kernels, self._disabled_optimizers = kernels, disabled_optimizers
        self._registered: dict[bytes, Served] = {}
        self._dims: TypicalSizes = {}

    def adapt(self, hosted: HostedModel) -> Source:
        """It takes a model as it is."""
        return hosted.source

    def register(self, hosted: HostedModel, options: onnxruntime.SessionOptions) -> None:
        self._registered = library.register(options, hosted.served, hosted.aliases)
        self._dims = hosted.dims

    def load(self, open_model: Callable[[], object]) -> list[BoundNode]:
        """Everything that the runtime makes while ``open_model`` runs belongs to this session."""
        loading = Loading(self._kernels, self._registered, self._dims, disabled_optimizers=self._disabled_optimizers)
        token = current_loading.set(loading)
        try:
            with remembering_programs():
                open_model()
        finally:
            current_loading.reset(token)
        if loading.interruption:
            raise loading.interruption
        return loading.nodes

    def translate(self, error: Exception) -> None:
        """The runtime's error already has the body's text."""
