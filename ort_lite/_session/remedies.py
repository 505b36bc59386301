"""Changes that a session makes only to a model that needs them, since they import onnx.

Of ``REMEDIES``, the first that suits the runtime's refusal is taken, and then the runtime is asked again. Each is taken
at most once. The others are for a model that the runtime loads, and would not run rightly.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ort_lite._base import runtime_errors
from ort_lite._base.dependencies import EXTENSION_DOMAINS, has_extensions
from ort_lite._base.domains import REFERENCE_DOMAIN
from ort_lite._base.errors import LoadError
from ort_lite._base.kernel_faults import Avoidance
from ort_lite._base.runtime_errors import Complaint
from ort_lite._session import coexistence
from ort_lite._session.draft import Draft, ShownAs
from ort_lite._session.fault_screen import Risks

if TYPE_CHECKING:
    from ort_lite.graphs._repair.recovery import Recovery


class Remedy(NamedTuple):
    suits: Callable[[Exception, Draft], bool]
    apply: Callable[[Draft], Draft]


def _has_unmoved_nodes(error: Exception, draft: Draft) -> bool:
    ours = {operator.schema.key for operator in draft.operators}
    return draft.source.is_in_runtime_format() and runtime_errors.unregistered_operator(error) in ours


def _lacks_an_extension(error: Exception, draft: Draft) -> bool:
    missing = runtime_errors.unregistered_operator(error)
    return missing is not None and missing[0] in EXTENSION_DOMAINS and has_extensions()


def _lacks_a_reference(error: Exception, draft: Draft) -> bool:
    missing = runtime_errors.unregistered_operator(error)
    return missing is not None and missing[0].startswith(REFERENCE_DOMAIN)


def _serve_saved_fallback(draft: Draft) -> Draft:
    """For a model that the runtime saved, through ``optimized_model_filepath``, after a fallback."""
    from ort_lite.graphs._repair.recovery import resume

    if not draft.fallback:
        raise LoadError("the model was saved with nodes on the fallback; open it with fallback=True")
    return _recovered(draft, resume(draft.source))


def _can_be_rewritten(error: Exception, draft: Draft) -> bool:
    return not draft.source.is_in_runtime_format()


def _rewrite(draft: Draft) -> Draft:
    from ort_lite.graphs._repair.recovery import recover

    return _recovered(draft, recover(draft.source, draft.fallback))


def _may_have_stale_shapes(error: Exception, draft: Draft) -> bool:
    return (
        draft.fallback
        and not draft.explanation
        and Complaint.CONFLICTING_SHAPES.is_in(error)
        and _can_be_rewritten(error, draft)
    )


def _forget_shapes(draft: Draft) -> Draft:
    from ort_lite.graphs._repair.recovery import without_stale_shapes

    return _recovered(draft, without_stale_shapes(draft.source))


def _recovered(draft: Draft, recovery: "Recovery") -> Draft:
    known = {operator.schema.domain for operator in draft.shown_as}
    added = {
        reference.operator: ShownAs(reference.original_domain, "reference")
        for reference in recovery.references
        if reference.operator.schema.domain not in known
    }
    return dataclasses.replace(
        draft,
        source=recovery.source,
        may_have_regions=True,
        operators=(*draft.operators, *added),
        shown_as={**draft.shown_as, **added},
        repaired=(*draft.repaired, *recovery.repaired),
        parts_of_repairs=draft.parts_of_repairs | recovery.parts_of_repairs,
        warning="; ".join(filter(None, [draft.warning, recovery.warning])),
        explanation=recovery.explanation,
    )


def _has_a_folder(draft: Draft) -> bool:
    """Without one, files of the same names in the current folder may be another model's."""
    return bool(draft.source.folder) and not draft.source.is_in_runtime_format()


def _needs_small_tensors(error: Exception, draft: Draft) -> bool:
    return Complaint.INFERENCE_ON_EXTERNAL_DATA.is_in(error) and _has_a_folder(draft)


def _read_small_tensors(draft: Draft) -> Draft:
    from ort_lite.graphs._repair.recovery import with_small_tensors_inside

    return dataclasses.replace(draft, source=with_small_tensors_inside(draft.source))


def _fails_on_external_data(error: Exception, draft: Draft) -> bool:
    return Complaint.EXTERNAL_DATA.is_in(error) and _has_a_folder(draft)


def _check_external_data(draft: Draft) -> Draft:
    """It raises a clearer error than the runtime's if a file is at fault, and otherwise changes nothing."""
    _read_small_tensors(draft)
    return draft


def avoid_faults(draft: Draft, risks: Risks) -> Draft:
    if risks.input_limits is None or (risks.input_limits and not draft.has_spare):
        draft = make_integers_exact(draft, risks)
    if not (risks.suspects[Avoidance.REPAIR] or risks.suspects[Avoidance.RESHAPE]):
        return draft
    from ort_lite.graphs._repair.faulty_kernels import off_faulty_kernels, with_safe_shapes

    for avoidance, avoid in ((Avoidance.REPAIR, off_faulty_kernels), (Avoidance.RESHAPE, with_safe_shapes)):
        if risks.suspects[avoidance] and (recovery := avoid(draft.source, risks.functions)):
            draft = _recovered(draft, recovery)
    return draft


def make_integers_exact(draft: Draft, risks: Risks) -> Draft:
    from ort_lite.graphs._repair.faulty_kernels import with_exact_integers

    recovery = with_exact_integers(draft.source, risks.functions)
    return _recovered(draft, recovery) if recovery else draft


def leave_failed_kernel(draft: Draft, op_type: str) -> Draft | None:
    from ort_lite.graphs._repair.faulty_kernels import off_a_failed_kernel

    recovery = off_a_failed_kernel(draft.source, op_type)
    return _recovered(draft, recovery) if recovery else None


def forget_names_of_sizes(draft: Draft) -> Draft:
    from ort_lite.graphs._repair.faulty_kernels import without_names_of_sizes

    return dataclasses.replace(draft, source=without_names_of_sizes(draft.source))


REMEDIES = (
    Remedy(_has_unmoved_nodes, coexistence.keep_domains),
    Remedy(_lacks_an_extension, coexistence.add_library),
    Remedy(_lacks_a_reference, _serve_saved_fallback),
    Remedy(_needs_small_tensors, _read_small_tensors),
    Remedy(_fails_on_external_data, _check_external_data),
    Remedy(_can_be_rewritten, _rewrite),
    Remedy(_may_have_stale_shapes, _forget_shapes),
)
