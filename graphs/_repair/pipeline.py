"""The repairs of a model, in order."""

from ort_lite.graphs._model.document import Document
from ort_lite.graphs._repair.changes import Changes
from ort_lite.graphs._repair.declarations import repair_results, repair_weights
from ort_lite.graphs._repair.imports import repair_imports
from ort_lite.graphs._repair.locales import repair_locales
from ort_lite.graphs._repair.planner import Planner
from ort_lite.graphs._repair.structure import repair_names, repair_resizes
from ort_lite.graphs._repair.type_promotion import promote_types

# Each changes the document in place, and records what it did. The nodes that the runtime still refuses come last.
MODEL_REPAIRS = (
    repair_names,
    repair_imports,
    repair_weights,
    repair_resizes,
    repair_locales,
    promote_types,
    repair_results,
)


def apply_repairs(document: Document, changes: Changes, with_own_kernels: bool) -> None:
    """``with_own_kernels`` allows nodes that only an ort-lite session can run."""
    for repair in MODEL_REPAIRS:
        repair(document, changes)
    planner = Planner(document, with_own_kernels, changes.retyped)
    planner.carry_out(planner.best_plan(), changes)
