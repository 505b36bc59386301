"""What a session needs of the library that runs its operators."""

from collections.abc import Callable
from typing import Any, Protocol

import onnxruntime

from ort_lite._host.lifecycle import Gate
from ort_lite._host.loading import BoundNode, Kernels
from ort_lite._session.draft import Draft


class Host(Protocol):
    """Each session has one of its own."""

    gate: Gate
    check_feeds: Callable[[Any], None] | None  # None spares each run a call

    def __init__(self, kernels: Kernels, disabled_optimizers: set[str]) -> None:
        """It may add to ``disabled_optimizers`` until the runtime has inferred the model's types."""

    def adapt(self, draft: Draft) -> Draft:
        """The last step of opening: put the model in the form that this host needs."""

    def register(self, draft: Draft, options: onnxruntime.SessionOptions, /) -> None:
        """Make the draft's operators known to the runtime."""

    def load(self, open_model: Callable[[], object]) -> list[BoundNode]:
        """Call ``open_model``, and return the nodes that this host then serves."""

    def translate(self, error: Exception) -> None:
        """Raise a body's failure, if the runtime's error only stands for one."""
