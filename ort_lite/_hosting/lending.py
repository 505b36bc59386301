"""Lends a session's own settings to SessionOptions, which belong to the caller and cannot be copied."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import onnxruntime

_FOLDER_KEY = "session.model_external_initializers_file_folder_path"

_locks: weakref.WeakKeyDictionary[Any, threading.RLock] = weakref.WeakKeyDictionary()


def name_data_folder(options: onnxruntime.SessionOptions, folder: str) -> None:
    options.add_session_config_entry(_FOLDER_KEY, folder)


@contextlib.contextmanager
def lent(options: onnxruntime.SessionOptions, threads: int | None, data_folder: str | None) -> Iterator[None]:
    """A folder that stayed behind would give the next model this one's weights."""
    with _locks.setdefault(options, threading.RLock()):
        own_threads, own_folder = options.intra_op_num_threads, ""
        if data_folder:
            with contextlib.suppress(RuntimeError):  # they name none
                own_folder = options.get_session_config_entry(_FOLDER_KEY)
        is_lent = data_folder not in (None, own_folder)
        options.intra_op_num_threads = threads or own_threads
        if is_lent:
            name_data_folder(options, data_folder or "")
        try:
            yield
        finally:
            options.intra_op_num_threads = own_threads
            if is_lent:
                name_data_folder(options, own_folder)
