"""Signals: holding them back from delicate work, and leaving nothing behind when one ends the process."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGALRM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


def is_interruption(error: BaseException) -> bool:
    """Whether Ctrl-C or a signal's handler raised it, so that it is no fault of the code that it stopped."""
    if isinstance(error, KeyboardInterrupt):
        return True
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = {getattr(handler, "__code__", None) for handler in map(signal.getsignal, _SIGNALS)}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


@contextmanager
def suppressing(*kinds: type[Exception]) -> Iterator[None]:
    """As ``contextlib.suppress``, but for what a signal's handler raises, such as a ``TimeoutError``."""
    try:
        yield
    except kinds as error:
        if is_interruption(error):
            raise


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C, and any other signal that Python handles, takes effect when the block ends."""
    is_main = threading.current_thread() is threading.main_thread()  # handlers run on no other
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals() if is_main}
    held = {number: handler for number, handler in handlers.items() if callable(handler)}
    arrived: list[Any] = []
    for number in held:
        signal.signal(number, lambda number, frame: arrived.append(number))
    try:
        yield
    finally:
        for number, handler in held.items():
            signal.signal(number, handler)
        for number in arrived:
            held[number](number, None)


_scratch_folders: set[Path] = set()
os.register_at_fork(after_in_child=_scratch_folders.clear)


@contextmanager
def scratch_folder(parent: Path | None = None, prefix: str = "ort-lite-") -> Iterator[Path]:
    """A private temporary folder, which is also removed if SIGTERM or SIGHUP ends the process."""
    # Handled only meanwhile, since a handler in Python would have to wait for the end of a long run.
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [
        number for number in (signal.SIGTERM, signal.SIGHUP) if is_main and signal.getsignal(number) == signal.SIG_DFL
    ]
    try:
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).absolute()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(parent or tempfile.gettempdir())) from None
    try:
        _scratch_folders.add(folder)
        for number in fatal:
            signal.signal(number, _clean_up_and_die)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        _scratch_folders.discard(folder)
        for number in fatal:
            if signal.getsignal(number) is _clean_up_and_die:
                signal.signal(number, signal.SIG_DFL)


def _clean_up_and_die(number: int, frame: object) -> None:
    for folder in list(_scratch_folders):
        shutil.rmtree(folder, ignore_errors=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _exit_at_once(number: int, frame: object) -> None:
    os._exit(128 + number)


@contextmanager
def interruptible_command() -> Iterator[None]:
    """In this block the command's Ctrl-C is a ``KeyboardInterrupt``, so a user's clean-up runs.

    It ends the block as one too, although a native module that is being imported may turn it into another error.
    """
    presses: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        presses.append(number)
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is _exit_at_once:
        signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        if presses:
            raise KeyboardInterrupt


def _is_the_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # until Python has imported the package, whose name it leaves out of argv
        return sys.orig_argv[-len(sys.argv)] in ("ort_lite", "-mort_lite")
    return bool(sys.argv) and os.path.basename(sys.argv[0]) == "ort-lite"


# The package imports numpy and the runtime before main() can run. Until then there is nothing to clean up.
if _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _exit_at_once)
