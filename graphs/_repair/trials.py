"""Opens a whole model, which is the only proof that it loads."""

from collections.abc import Callable

import onnxruntime

from ort_lite._base.runtime_errors import reason_for_refusal
from ort_lite._base.source import Source
from ort_lite._host.options import trial_options


def refusal_of(source: Source, new_session: Callable[..., object] = onnxruntime.InferenceSession) -> str:
    """Why the runtime does not open it, or an empty string."""
    try:
        new_session(source.data, trial_options(source.folder_to_name), ["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:
        return reason_for_refusal(error)
    return ""
