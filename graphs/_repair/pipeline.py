"""The whole of a repair, in order."""

from ort_lite.graphs._model.document import Document
from ort_lite.graphs._repair.changes import Changes
from ort_lite.graphs._repair.declarations import repair_results, repair_weights
from ort_lite.graphs._repair.imports import repair_imports
from ort_lite.graphs._repair.locales import repair_locales
from ort_lite.graphs._repair.planner import Planner
from ort_lite.graphs._repair.structure import repair_names, repair_resizes
from ort_lite.graphs._repair.type_promotion import promote


def apply_repairs(document: Document, changes: Changes, with_own_kernels: bool) -> None:
    """``with_own_kernels`` allows nodes that only an ort-lite session can run."""
    repair_names(document, changes)
    repair_imports(document, changes)
    repair_weights(document, changes)
    repair_resizes(document, changes)
    repair_locales(document, changes)
    promoted = promote(document, changes)
    repair_results(document, changes)
    planner = Planner(document, with_own_kernels, promoted)
    planner.carry_out(planner.best_plan(), changes)
