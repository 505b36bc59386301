"""What a session's model and weights came from. A spare session reads all that again, so it must be as it was."""

import os

import onnxruntime

from ort_lite._base.errors import LoadError
from ort_lite._base.source import Source
from ort_lite._host import options
from ort_lite._session.outline import Outline


class Origin:
    def __init__(self, source: Source, outline: Outline, given: onnxruntime.SessionOptions | None) -> None:
        self._names = {found.get("name", "") for found in outline.given_values()}
        self._locations = outline.data_files()
        self._paths = [os.path.join(source.folder or "", location) for location in self._locations]
        if isinstance(source.data, str):
            self._paths.append(source.data)
        self._stamps = [*map(_stamp_of, self._paths)]
        self._given, self._folder = given, options.data_folder_in(given)

    def require_unchanged(self, used: onnxruntime.SessionOptions) -> None:
        """``used`` is the first session's own copy of the options."""
        if change := self._change(used):
            raise LoadError(f"this run needs the model to be opened again, but {change}")

    def _change(self, used: onnxruntime.SessionOptions) -> str:
        for path, stamp in zip(self._paths, self._stamps, strict=True):
            if _stamp_of(path) != stamp:
                return f"its file has changed: {path}"
        given, names = self._given, self._names
        if options.injected_among(given, names) or options.in_memory_among(given, self._locations):
            return "its SessionOptions supply external data, whose memory may have been freed since"
        is_sharing_more = options.shared_among(given, names) - options.shared_among(used, names)
        if is_sharing_more or options.data_folder_in(given) != self._folder:
            return "its SessionOptions now supply other weights"
        return ""


def _stamp_of(path: str) -> tuple[int, ...] | None:
    if not os.path.exists(path):
        return None
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
