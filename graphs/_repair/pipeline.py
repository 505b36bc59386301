"""The whole of a repair, in order."""

from ort_lite.graphs._model.document import Document
from ort_lite.graphs._repair.changes import Changes
from ort_lite.graphs._repair.declarations import mend_results, mend_weights
from ort_lite.graphs._repair.imports import mend_imports
from ort_lite.graphs._repair.locales import mend_locales
from ort_lite.graphs._repair.planner import Planner
from ort_lite.graphs._repair.structure import mend_names, mend_resizes
from ort_lite.graphs._repair.type_promotion import promote


def mend(document: Document, changes: Changes, with_own_kernels: bool) -> None:
    """``with_own_kernels`` allows nodes that only an ort-lite session can run."""
    mend_names(document, changes)
    mend_imports(document, changes)
    mend_weights(document, changes)
    mend_resizes(document, changes)
    mend_locales(document, changes)
    promoted = promote(document, changes)
    mend_results(document, changes)
    planner = Planner(document, with_own_kernels, promoted)
    planner.carry_out(planner.best_plan(), changes)
