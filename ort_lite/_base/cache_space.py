"""The cache's room on disk: where it is, whether it can be trusted, and what is evicted.

    ~/.cache/ort-lite/kernels/
        code_81c2…              an entry of bytes
        model_07be…/index       an entry that is a folder. While its index is locked, it is not evicted.
        .ort-lite/usage         the size of all entries. Whoever adds or removes one holds its lock.
        .ort-lite/new_x5q…/     a folder that is being written, or whose writer was killed if its index is not locked

An entry's time of modification is its last use. A write only adds to the count in ``usage``, and the entries are
listed when that passes the limit. Nothing with another kind of name is ever deleted.
"""

import contextlib
import fcntl
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import platformdirs

KEY = re.compile(r"[a-z]+_[0-9a-f]{64}\w*")
INDEX = "index"
NEW = "new_"
TROUBLE = (OSError, RuntimeError)  # the second is platformdirs', for a user with no home

_DEFAULT_LIMIT = "10GB"
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_BLOCK = 4096  # bytes that the smallest file takes
_FREED_SHARE = 1 / 16  # of the limit, at the least, so that the next listing is far off
_LONGEST_WAIT = 5.0  # seconds, for a lock whose holder may have been stopped


class Entry(NamedTuple):
    used: int  # nanoseconds since the epoch
    size: int
    path: Path


def location() -> Path:
    return Path(os.environ.get("ORT_LITE_CACHE") or platformdirs.user_cache_dir("ort-lite")).absolute()


def limit() -> int:
    """In bytes."""
    text = os.environ.get("ORT_LITE_CACHE_SIZE") or _DEFAULT_LIMIT
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *([KMGT]?)B?", text.strip().upper())
    if not found:
        raise ValueError(f"ORT_LITE_CACHE_SIZE is {text!r}, but must be a size such as 500MB or 20GB")
    return int(float(found[1]) * _UNITS[found[2]])


def require_trusted(path: Path, status: os.stat_result, forbidden: int = stat.S_IWGRP | stat.S_IWOTH) -> None:
    """The entries are machine code, so whoever could write one could run anything."""
    if status.st_uid not in (os.geteuid(), 0):
        raise PermissionError(f"{path} belongs to another user")
    if status.st_mode & forbidden:
        raise PermissionError(f"other users can write to {path}")


def readable_home() -> Path:
    """The folder of the entries."""
    home = location() / "kernels"
    outer = home.parent.stat()
    require_trusted(home.parent, outer, 0 if outer.st_mode & stat.S_ISVTX else stat.S_IWOTH)  # they could swap it
    require_trusted(home, home.stat())
    return home


def is_writable(home: Path) -> bool:
    return home.stat().st_uid == os.geteuid() and os.access(home, os.W_OK)


def entries_in(home: Path) -> list[Entry]:
    """The least recently used first."""
    entries = []
    for path in (home / name for name in os.listdir(home) if KEY.fullmatch(name)):
        with contextlib.suppress(FileNotFoundError):
            entries.append(Entry(path.lstat().st_mtime_ns, size_of(path), path))
    return sorted(entries)


def size_of(path: Path) -> int:
    status = path.lstat()
    return sum(map(size_of, path.iterdir())) if stat.S_ISDIR(status.st_mode) else size_on_disk(status.st_size)


def size_on_disk(length: int) -> int:
    return -(-length // _BLOCK) * _BLOCK


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):  # the cache is read-only
        os.utime(path)


def open_private(path: Path) -> IO[bytes]:
    """For reading and writing. It is made if it is absent."""
    return open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b", buffering=0)


def try_lock(file: IO[Any]) -> bool:
    """The lock ends with the process, however that ends."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Space:
    """What the holder of the cache's lock may do."""

    def __init__(self, home: Path, workshop: Path, usage: IO[bytes]) -> None:
        self.home, self.workshop, self._usage = home, workshop, usage

    def reserve(self, size: int) -> bool:
        """Counts an entry that is about to be added, and evicts others if it needs their room."""
        most = limit()
        if size > most:
            return False
        counted = os.pread(self._usage.fileno(), 64, 0)
        used = int(counted) if counted.isdigit() else None
        if used is None or used + size > most:
            used = self._evict(down_to=most - max(size, int(most * _FREED_SHARE)))
        self._count(used + size)
        return True

    def clear(self) -> None:
        self._count(self._evict(down_to=-1))

    def sweep(self) -> None:
        """Removes what killed processes left."""
        for name in os.listdir(self.workshop):
            if name.startswith(NEW):
                self.remove(self.workshop / name)

    @staticmethod
    def remove(path: Path) -> bool:
        """Whether it is gone. A folder stays while its writer still needs it."""
        with contextlib.suppress(OSError):
            if stat.S_ISDIR(path.lstat().st_mode):
                if not _is_held(path):
                    shutil.rmtree(path)
            else:
                path.unlink()
        return not os.path.lexists(path)

    def _evict(self, down_to: int) -> int:
        """Returns the size of what is left. The count may be too high, as after files were deleted by hand."""
        entries = entries_in(self.home)
        used = sum(entry.size for entry in entries)
        for entry in entries:
            if used > down_to and self.remove(entry.path):
                used -= entry.size
        return used

    def _count(self, used: int) -> None:
        self._usage.truncate(os.pwrite(self._usage.fileno(), b"%020d" % used, 0))


def _is_held(folder: Path) -> bool:
    try:
        with open(folder / INDEX, "r+b") as index:
            return not try_lock(index)
    except OSError:
        return False


@contextlib.contextmanager
def locked() -> Iterator[Space]:
    """Makes the cache if it is absent."""
    location().mkdir(mode=0o700, parents=True, exist_ok=True)
    (location() / "kernels").mkdir(mode=0o700, exist_ok=True)
    home = readable_home()
    if not is_writable(home):
        raise PermissionError(f"the cache in {home.parent} is read-only")
    (workshop := home / ".ort-lite").mkdir(mode=0o700, exist_ok=True)
    require_trusted(workshop, workshop.lstat())
    with open_private(workshop / "usage") as usage:
        deadline = time.monotonic() + _LONGEST_WAIT
        while not try_lock(usage):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process keeps the cache in {home.parent} locked")
            time.sleep(0.002)
        try:
            space = Space(home, workshop, usage)
            space.sweep()
            yield space
        finally:
            fcntl.flock(usage, fcntl.LOCK_UN)  # closing would leave it to a child that was forked meanwhile
