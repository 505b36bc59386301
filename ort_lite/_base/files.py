"""Writes a file whole or not at all."""

import errno
import filecmp
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from ort_lite._base.protected_files import protect_other_models
from ort_lite._base.signals import scratch_folder, uninterrupted

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_OPEN_FILES = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")  # whoever holds one would not see a new file


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a path of the same name in a private folder. What is written there moves into place at the end.

    Files beside it, such as a model's external data, move first. A link, a device or a pipe is written
    through, and an existing file keeps its mode and owner. One that is read-only, or may hold the weights of
    another model, is refused.
    """
    name = os.fspath(path)
    if not name:
        raise ValueError("the name of the file to write is empty")
    with _writer_for(name) as partial:
        try:
            yield partial
        except OSError as error:
            if error.errno in _NO_ROOM or str(error.filename).startswith(str(partial.parent)):
                raise OSError(error.errno, error.strerror, name) from None
            raise


def _writer_for(name: str) -> AbstractContextManager[Path]:
    if os.path.isdir(name) or name.endswith(os.sep):
        raise IsADirectoryError(f"{name} is a folder; name a file to write")
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(os.stat(name).st_mode) or name.startswith(_OPEN_FILES):
            return _streamed(name)
    return _renamed(name, Path(name).resolve() if os.path.islink(name) else Path(name))


@contextmanager
def _streamed(name: str) -> Iterator[Path]:
    with scratch_folder() as folder:
        yield (partial := folder / Path(name).name)
        if _files_beside(partial):
            raise ValueError(f"{name} is a device or a pipe, so external data cannot lie beside it; name a file")
        with _reported_as(name), partial.open("rb") as source, open(name, "wb") as stream:
            shutil.copyfileobj(source, stream)


@contextmanager
def _renamed(name: str, destination: Path) -> Iterator[Path]:
    home = destination.parent
    if not home.is_dir():
        raise FileNotFoundError(f"the folder {home} does not exist")
    if not os.access(home, os.W_OK | os.X_OK):
        raise PermissionError(f"{name} cannot be written: the folder {home} is read-only")
    _refuse_if_read_only(destination)  # before the work, which may be long
    with scratch_folder(home, prefix=".partial-") as folder:
        yield (partial := folder / Path(name).name)
        moves = {written: home / written.name for written in _files_beside(partial)}
        # The runtime looks beside the path that it is given, so one of the two paths would find other data or none.
        if moves and not home.samefile(Path(name).parent):
            raise ValueError(
                f"{name} is a link into another folder, and external data cannot lie beside both; name {destination}"
            )
        # A data file with the same bytes is right for the old model and the new one.
        moves = {written: target for written, target in moves.items() if not _is_the_same(written, target)}
        moves[partial] = destination
        for written, target in moves.items():
            if target.is_dir():
                raise IsADirectoryError(f"{target} is a folder, and a file of that name must be written")
            _refuse_if_read_only(target)
            protect_other_models(target, destination)
            _inherit_access(written, target if target.is_file() else destination)
        with _reported_as(name), uninterrupted() if len(moves) > 1 else nullcontext():
            for written, target in moves.items():
                written.replace(target)


def _files_beside(partial: Path) -> list[Path]:
    return [written for written in sorted(partial.parent.iterdir()) if written != partial]


def _is_the_same(written: Path, target: Path) -> bool:
    return os.access(target, os.R_OK) and filecmp.cmp(written, target, shallow=False)


def _refuse_if_read_only(target: Path) -> None:
    """A rename would replace it all the same. The mode counts for root too, whom the system lets write anything."""
    if target.is_file() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
        raise PermissionError(f"{target} is read-only; name another file, or make it writable")


def _inherit_access(written: Path, earlier: Path) -> None:
    if earlier.exists():
        status = earlier.stat()
        with suppress(OSError):  # only root can give a file away, and some file systems have no modes
            written.chmod(status.st_mode & 0o777)
            os.chown(written, -1, status.st_gid)
            os.chown(written, status.st_uid, -1)


@contextmanager
def _reported_as(name: str) -> Iterator[None]:
    """The system's errors name the user's path, not the private one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from None
