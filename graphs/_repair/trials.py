"""Opens a whole model, which is the only proof that it loads."""

import re
import warnings
from collections.abc import Callable

import onnxruntime

import ort_lite
from ort_lite._base.errors import message_of
from ort_lite._base.source import Source

_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?")


def stock_refusal(source: Source) -> str:
    """Why the runtime alone does not open it, or an empty string."""
    providers = ["CPUExecutionProvider"]
    return _refusal(lambda: onnxruntime.InferenceSession(source.data, _options(source), providers, enable_fallback=0))


def session_refusal(source: Source, fallback: bool) -> str:
    """The same for ``ort_lite.InferenceSession``."""
    providers = ["CPUExecutionProvider"]
    with warnings.catch_warnings(action="ignore"):
        return _refusal(
            lambda: ort_lite.InferenceSession(
                source.data, _options(source), providers, fallback=fallback, enable_fallback=0
            )
        )


def _options(source: Source) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.disable_prepacking", "1")
    if source.folder_to_name:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", source.folder_to_name)
    return options


def _refusal(open_session: Callable[[], object]) -> str:
    try:
        open_session()
    except Exception as error:
        return " ".join(_PREFIX.sub("", message_of(error)).split()) or type(error).__name__
    return ""
