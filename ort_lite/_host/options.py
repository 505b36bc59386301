"""Reads and changes SessionOptions, which may belong to the caller."""

import contextlib
import functools
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi import _pybind_state

from ort_lite._base.runtime_errors import Complaint

KERNELS_KEY = "ort_lite.kernels"
_FOLDER_KEY = "session.model_external_initializers_file_folder_path"
_DISABLED_KEY = "optimization.disable_specified_optimizers"
WEIGHTS_KEY = "session.optimized_model_external_initializers_file_name"
_FORMAT_KEY = "session.save_model_format"
_PACKING_KEY = "session.disable_prepacking"
_EMPTY_MODEL = b"\x08\x08:\x00B\x02\x10\x0d"  # IR version 8, an empty graph, opset 13

_locks: weakref.WeakKeyDictionary[Any, threading.RLock] = weakref.WeakKeyDictionary()
_libraries: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def _lock_of(options: onnxruntime.SessionOptions) -> threading.RLock:
    return _locks.setdefault(options, threading.RLock())


def _entry(options: onnxruntime.SessionOptions | None, key: str) -> str:
    if options is not None:
        # Under the lock, since another thread's session may have lent them a value.
        with _lock_of(options), contextlib.suppress(RuntimeError):  # they have none
            return options.get_session_config_entry(key)
    return ""


def data_folder_in(options: onnxruntime.SessionOptions | None) -> str:
    return _entry(options, _FOLDER_KEY)


def disabled_optimizers_in(options: onnxruntime.SessionOptions | None) -> list[str]:
    return re.findall(r"\w+", _entry(options, _DISABLED_KEY))


def disable_optimizer(options: onnxruntime.SessionOptions, name: str) -> None:
    with _lock_of(options):
        if name not in (disabled := disabled_optimizers_in(options)):
            options.add_session_config_entry(_DISABLED_KEY, ";".join([*disabled, name]))


def kernels_for(asked: str, options: onnxruntime.SessionOptions | None) -> str:
    """``register`` may have left a choice in the options."""
    return (_entry(options, KERNELS_KEY) or "auto") if asked == "auto" else asked


def new_options(data_folder: str | None) -> onnxruntime.SessionOptions:
    """These keep the folder for good, since the runtime logs each change to an entry."""
    options = onnxruntime.SessionOptions()
    if data_folder:
        options.add_session_config_entry(_FOLDER_KEY, data_folder)
    return options


def trial_options(data_folder: str | None = None) -> onnxruntime.SessionOptions:
    """For a session that is opened only to learn something of its model."""
    options = new_options(data_folder)
    options.use_per_session_threads = not _has_a_global_thread_pool()
    for name, value in trial_settings(options).items():
        setattr(options, name, value)
    options.add_session_config_entry(_PACKING_KEY, "1")
    return options


def trial_settings(options: onnxruntime.SessionOptions) -> dict[str, Any]:
    """No profile, no log and no threads. The runtime warns of a count of threads where it has a global pool."""
    counts = ("intra_op_num_threads", "inter_op_num_threads") if options.use_per_session_threads else ()
    return {"enable_profiling": False, "log_severity_level": 4, **dict.fromkeys(counts, 1)}


def _has_a_global_thread_pool() -> bool:
    """After ``set_global_thread_pool_sizes``, the runtime refuses a session with threads of its own."""
    try:
        copy_of(onnxruntime.SessionOptions())
    except RuntimeError as error:
        return Complaint.GLOBAL_THREAD_POOL.is_in(error)
    return False


def register_libraries(options: onnxruntime.SessionOptions, paths: Iterable[str]) -> None:
    """The runtime refuses a library twice."""
    with _lock_of(options):
        present = _libraries.setdefault(options, set())
        for path in paths:
            if path not in present:
                options.register_custom_ops_library(path)
                present.add(path)


@contextlib.contextmanager
def changed(options: onnxruntime.SessionOptions, settings: Mapping[str, Any]) -> Iterator[None]:
    """Sets attributes, or entries if their names have a dot, for a while. Other threads wait meanwhile."""
    with _lock_of(options), contextlib.ExitStack() as restore:
        for name, value in settings.items():
            own = _entry(options, name) if "." in name else getattr(options, name)
            assign = options.add_session_config_entry if "." in name else functools.partial(setattr, options)
            if value != own:  # the runtime logs each change to an entry
                restore.callback(assign, name, own)
                assign(name, value)
        yield


def lent(
    options: onnxruntime.SessionOptions, threads: int | None, data_folder: str | None
) -> contextlib.AbstractContextManager[None]:
    """Give them one session's settings for a while. A folder left behind would give the next model wrong weights."""
    settings = {"intra_op_num_threads": threads, _FOLDER_KEY: data_folder}
    return changed(options, {name: value for name, value in settings.items() if value is not None})


@contextlib.contextmanager
def saving_to(options: onnxruntime.SessionOptions, path: Path, may_add_entries: bool) -> Iterator[bool]:
    """For a session whose only use is to save its optimized graph. Gives whether the weights go beside that.

    An entry cannot be removed. Options that save models for their owner get no file for weights either, since the
    model that they save would refer to it.
    """
    with _lock_of(options):
        if may_add_entries and not _entry(options, _PACKING_KEY):
            options.add_session_config_entry(_PACKING_KEY, "1")
        if may_add_entries and not options.optimized_model_filepath and not _entry(options, WEIGHTS_KEY):
            options.add_session_config_entry(WEIGHTS_KEY, f"{path.name}.data")
        as_onnx = {_FORMAT_KEY: "ONNX"} if _entry(options, _FORMAT_KEY) == "ORT" else {}
        with changed(options, {"optimized_model_filepath": str(path), **trial_settings(options), **as_onnx}):
            try:
                yield bool(_entry(options, WEIGHTS_KEY))
            except Exception as error:
                if not Complaint.UNWRITTEN.is_in(error):
                    raise
                raise OSError(f"the runtime could not write the model in {path.parent}; is that disk full?") from error


def read_with(options: onnxruntime.SessionOptions, model: bytes) -> onnxruntime.SessionOptions:
    """Has the runtime check the model, and make no kernels. Returns the copy of the options that it takes."""
    with _lock_of(options):
        with changed(options, brief := trial_settings(options)):
            copy = _pybind_state.InferenceSession(options, model, False, False).session_options
        for name in brief:
            setattr(copy, name, getattr(options, name))
    return copy


def copy_of(options: onnxruntime.SessionOptions, data_folder: str | None = None) -> onnxruntime.SessionOptions:
    """It has all but their libraries and providers. ``data_folder`` counts if they name none."""
    copy = read_with(options, _EMPTY_MODEL)
    if data_folder and not data_folder_in(copy):
        copy.add_session_config_entry(_FOLDER_KEY, data_folder)
    return copy


def shared_among(options: onnxruntime.SessionOptions | None, names: Iterable[str]) -> frozenset[str]:
    """The names that were given to ``add_initializer``."""
    value = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
    return _taken(options, names, lambda copy, name: copy.add_initializer(name, value))


def injected_among(options: onnxruntime.SessionOptions | None, names: Iterable[str]) -> frozenset[str]:
    """The names that were given to ``add_external_initializers``."""
    value = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
    return _taken(options, names, lambda copy, name: copy.add_external_initializers([name], [value]))


def in_memory_among(options: onnxruntime.SessionOptions | None, files: Iterable[str]) -> frozenset[str]:
    """The files that were given to ``add_external_initializers_from_files_in_memory``."""
    return _taken(
        options, files, lambda copy, file: copy.add_external_initializers_from_files_in_memory([file], [b"0"], [1])
    )


def _taken(
    options: onnxruntime.SessionOptions | None,
    names: Iterable[str],
    add: Callable[[onnxruntime.SessionOptions, str], None],
) -> frozenset[str]:
    """Options do not list what they supply, but they refuse a name twice."""
    if options is None:
        return frozenset()
    copy, taken = copy_of(options), set()
    for name in set(names):
        try:
            add(copy, name)
        except RuntimeError:
            taken.add(name)
    return frozenset(taken)
