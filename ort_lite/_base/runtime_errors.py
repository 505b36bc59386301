"""What ONNX Runtime's errors mean. They differ only in their text, and no other module reads that."""

import enum
import re

from ort_lite._base.errors import message_of

_BOILERPLATE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Exception during initialization: "
    r"|Non-zero status code .*? Status Message: (?=node ')"
)
_MODELS_PATH = re.compile(r"^Load model from .*? failed:")
_UNREGISTERED = re.compile(r"Fatal error: (\S*):(\S+?)\(-?\d+\) is not a registered function/op")
_FAILED_OP_TYPE = re.compile(r"while running (\S+) node")
_FAILED_NAME = re.compile(r"Name:'(.*?)'")


class Complaint(enum.Enum):
    """A value is the pattern of the runtime's words for it."""

    ANY_SHAPE = "(?i)shape"
    CONFLICTING_SHAPES = "ShapeInferenceError|merge shape info|Inferred shape and existing"
    REUSED_BUFFER = "Shape mismatch attempting to re-use buffer"
    LIBRARY_TWICE = "Conflicting with a registered kernel"
    DOMAIN_TWICE = "Domain already set in registry"
    EXTERNAL_DATA = "(?i)external (data|initializer|tensor)|cannot get file size"
    INFERENCE_ON_EXTERNAL_DATA = "Cannot parse data from external tensors"
    UNKNOWN_OPERATOR = "is not a registered function/op|No Op registered"
    WRONG_TYPE = "Type Error"
    FLOAT16_CAST = "InsertedPrecisionFreeCast"
    BATCH_FIRST_LAYOUT = r"\(layout == 1\) are not supported"
    WIDE_PADS = "Pad should be smaller than kernel"
    INVERSE_OF_ONE_SIDE = "is_onesided and inverse"
    UNWRITTEN = "Failed to write external initializers|Protobuf serialization failed"
    GLOBAL_THREAD_POOL = "use_per_session_threads must be false"

    def is_in(self, error: Exception | str) -> bool:
        return bool(re.search(self.value, str(error)))


def plain_message(error: Exception) -> str:
    """Without the runtime's codes."""
    return _BOILERPLATE.sub("", message_of(error)).strip() or type(error).__name__


def reason_for_refusal(error: Exception) -> str:
    """On one line, and without the model's path."""
    return " ".join(_MODELS_PATH.sub("", plain_message(error)).split())


def unregistered_operator(error: Exception) -> tuple[str, str] | None:
    """The domain and the name of the operator that the runtime lacks, if that is the error."""
    found = _UNREGISTERED.search(str(error))
    return (found[1], found[2]) if found else None


def lacks_a_kernel_for(error: Exception, op_type: str) -> bool:
    """For an operator of version 1 whose schema the runtime has."""
    return f"{op_type}(1)" in str(error)


def may_be_about(error: Exception, op_type: str) -> bool:
    return op_type in str(error)


def failed_node_name(error: Exception) -> str | None:
    """That of the node at which a run failed. In a subgraph it is the innermost."""
    return next(reversed(_FAILED_NAME.findall(str(error))), None)


def failed_op_type(error: Exception) -> str | None:
    """Of the same node."""
    return next(reversed(_FAILED_OP_TYPE.findall(str(error))), None)


def unknown_attribute(error: Exception) -> str | None:
    found = re.search(r"Unrecognized attribute: (\w+)", str(error))
    return found[1] if found else None


def numbers_in(error: Exception) -> list[int]:
    """Those that fit an int64, as the sizes in a shape do."""
    return [int(digits) for digits in re.findall(r"\b\d{1,18}\b", str(error))]
