"""onnxruntime-extensions aborts on invalid UTF-8 and cuts a string at a NUL, so these find such strings first."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from ort_lite._base.element_types import STRING
from ort_lite._base.errors import LoadError
from ort_lite._base.source import graphs_in, tensors_in


def as_text(strings: Any) -> Any:
    items = [(item if isinstance(item, bytes) else item.encode()).decode() for item in strings.flat]
    if any("\0" in item for item in items):
        raise ValueError("onnxruntime-extensions cannot pass a string that holds a NUL")
    return np.array(items, STRING).reshape(strings.shape)


def refuse_bad_constants(model: onnx.ModelProto) -> None:
    strings = [text for tensor in tensors_in(model) for text in tensor.string_data]
    for node in (node for graph in graphs_in(model) for node in graph.node if node.op_type == "Constant"):
        strings += [text for attribute in node.attribute for text in (attribute.s, *attribute.strings)]
    try:
        as_text(np.array(strings, STRING))
    except ValueError as error:
        raise LoadError(f"a string constant is not plain text ({error}); use host='bridge'") from None


def refuse_bad_feeds(feeds: Mapping[str, Any]) -> None:
    for name, feed in feeds.items():
        if isinstance(feed, np.ndarray | list) and (strings := np.asarray(feed)).dtype.kind in "OSU":
            try:
                as_text(np.array([item for item in strings.flat if isinstance(item, str | bytes)], STRING))
            except ValueError as error:
                raise ValueError(f"input {name!r} is not plain text ({error}); use host='bridge'") from None
