"""Machine code and compiled models on disk. A miss costs only time, so any trouble with the cache counts as a miss.

An entry is bytes, or a folder of files. Its key is a kind and a digest, such as ``model_07be…``.

    if found := cache.folder(key):
        return load(found)
    with cache.new_folder() as new:
        build(new.path)
        return load(new.publish(key))

The runtime maps weights from an entry's files, so no file is ever rewritten.
"""

import contextlib
import hashlib
import io
import json
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ort_lite._base import cache_space
from ort_lite._base.cache_space import INDEX, NEW, TROUBLE, require_trusted
from ort_lite._base.signals import scratch_folder

_SECOND = 10**9  # nanoseconds
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_LARGEST_UNREMEMBERED = 1 << 16  # bytes; a file this small is hashed as quickly as its digest is looked up
_SETTLING_TIME = 2 * _SECOND  # after which a change to a file is sure to get a later time than the last one
_CLOCK_TICK = 0.02  # seconds, at most, of a local file system's clock


def _checked(key: str) -> str:
    if not cache_space.KEY.fullmatch(key):
        raise ValueError(f"a key of the cache is a kind and a SHA-256 digest, not {key!r}")
    return key


def _sealed(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest() + data


def _unsealed(key: str, path: Path) -> bytes | None:
    with open(path, "rb") as file:
        require_trusted(path, os.fstat(file.fileno()))
        content = file.read()
    data = content[_CHECKSUM_BYTES:]
    return data if content == _sealed(key, data) else None


def read(key: str) -> bytes | None:
    try:
        path = cache_space.readable_home() / _checked(key)
        data = _unsealed(key, path)
    except TROUBLE:
        return None
    cache_space.mark_used(path)
    return data


def write(key: str, data: bytes) -> None:
    content = _sealed(_checked(key), data)
    with contextlib.suppress(*TROUBLE), cache_space.locked() as space:
        if space.reserve(cache_space.size_on_disk(len(content))):
            partial = space.workshop / f"{NEW}{key}"
            try:
                with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                    file.write(content)
                partial.replace(space.home / key)
            finally:
                partial.unlink(missing_ok=True)


def discard(key: str) -> None:
    with contextlib.suppress(*TROUBLE), cache_space.locked() as space:
        space.remove(space.home / _checked(key))


def file_digest(path: str | os.PathLike[str]) -> str:
    """Its SHA-256. That of a large file is remembered for as long as the file system shows no change."""
    with open(path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError(f"{path} is not a regular file")
        if status.st_size > _LARGEST_UNREMEMBERED and (known := read(_key_of_digest(status))):
            return known.decode()
        has_settled = time.time_ns() - status.st_ctime_ns > _SETTLING_TIME
        return _digest(file, status, remember=has_settled and not _is_in_memory(status))


def _key_of_digest(status: os.stat_result) -> str:
    identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return "digest_" + hashlib.sha256(repr(identity).encode()).hexdigest()


def _digest(file: io.BufferedReader, status: os.stat_result, remember: bool) -> str:
    # Whole seconds may be fixed times, as in a squashfs image, and then another image's file can look the same.
    remember = remember and status.st_size > _LARGEST_UNREMEMBERED and status.st_ctime_ns % _SECOND != 0
    try:
        if remember:  # a write through a mapping changes the file's times only if its page was clean
            os.fdatasync(file.fileno())
    except OSError:
        remember = False
    digest = hashlib.file_digest(file, "sha256").hexdigest()
    if remember and (key := _key_of_digest(status)) == _key_of_digest(os.fstat(file.fileno())):
        write(key, digest.encode())
    return digest


def _is_in_memory(status: os.stat_result) -> bool:
    """Such a file's pages are never cleaned, so a write through a mapping may leave its times as they were."""
    if os.major(status.st_dev):
        return False
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return True
    own = (line for line in mounts if line.split()[2] == f"0:{os.minor(status.st_dev)}")
    return any(line.partition(" - ")[2].startswith(("tmpfs", "ramfs", "hugetlbfs")) for line in own)


class _Listed(NamedTuple):
    """A file, as an entry's index lists it."""

    name: str
    size: int
    modified: int  # whole seconds, which is all that an image keeps
    digest: str


def folder(key: str) -> Path | None:
    """The files of an entry that is whole and undamaged. Another process may evict them at any time."""
    try:
        home = cache_space.readable_home()
        entry = home / _checked(key)
        cache_space.mark_used(entry)
        index = _unsealed(key, entry / INDEX)
        if index is None:
            return None
        name, rows = json.loads(index)
        files, may_remember = [_Listed(*row) for row in rows], cache_space.is_writable(home)
        for path in {entry, entry / name, *((entry / name / file.name).parent for file in files)}:
            require_trusted(path, path.lstat())
        return entry / name if all(_is_intact(entry / name / file.name, file, may_remember) for file in files) else None
    except TROUBLE:
        return None


def _is_intact(path: Path, listed: _Listed, may_remember: bool) -> bool:
    """A read-only cache cannot remember digests for its new inodes, so there a large file's own time vouches for it."""
    status = path.lstat()
    require_trusted(path, status)
    if status.st_size != listed.size or not os.access(path, os.R_OK):
        return False
    if not may_remember and listed.size > _LARGEST_UNREMEMBERED and status.st_mtime_ns // _SECOND == listed.modified:
        return True
    return file_digest(path) == listed.digest


class NewFolder:
    """``path`` is an empty private folder."""

    def __init__(self, entry: Path, index: IO[bytes] | None) -> None:
        # No path is used twice, so a reader cannot mix the files of an evicted entry with those of its successor.
        self.path = entry / secrets.token_hex(8)
        self.path.mkdir(mode=0o700)
        self._index = index

    def publish(self, key: str | None) -> Path:
        """Where the files now are: in the cache, or else still in ``path``. They stay there until the block ends."""
        if key and self._index and cache_space.size_of(self.path) <= cache_space.limit() and not folder(key):
            with contextlib.suppress(*TROUBLE):
                self._store(key, self._index)
        return self.path

    def _store(self, key: str, index: IO[bytes]) -> None:
        content = _sealed(key, json.dumps([self.path.name, _list_files(self.path)]).encode())
        if index.write(content) != len(content):
            return
        with cache_space.locked() as space:
            entry = space.home / key
            if space.remove(entry) and space.reserve(cache_space.size_of(self.path.parent)):
                self.path = self.path.parent.rename(entry) / self.path.name
                self._index = None
                cache_space.mark_used(entry)


def _list_files(root: Path) -> list[_Listed]:
    """Makes them private, and dates them back so that any later write shows."""
    paths, modified = sorted(root.rglob("*")), int(time.time()) - 10
    for path in paths:
        if path.is_symlink() or (path.is_file() and path.stat().st_nlink > 1):
            raise OSError(f"{path} is a link, so it could change")
        path.chmod(0o700 if path.is_dir() else 0o600)
        os.utime(path, (modified, modified))
    time.sleep(_CLOCK_TICK)  # nobody is writing to these, so they settle at once
    files = []
    for path in filter(Path.is_file, paths):
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            digest = _digest(file, status, remember=True)
        files.append(_Listed(str(path.relative_to(root)), status.st_size, modified, digest))
    return files


@contextlib.contextmanager
def new_folder(room: int = 0, in_cache: bool = True) -> Iterator[NewFolder]:
    """It is in the temporary folder if the cache cannot be written, or if that disk lacks ``room`` bytes."""
    with contextlib.ExitStack() as stack:
        new = None
        with contextlib.suppress(*TROUBLE):
            new = _new_folder_in_cache(room, stack) if in_cache else None
        yield new or NewFolder(stack.enter_context(scratch_folder()), None)


def _new_folder_in_cache(room: int, stack: contextlib.ExitStack) -> NewFolder | None:
    with cache_space.locked() as space:  # so that no sweep sees it before its index is locked
        if shutil.disk_usage(space.home).free <= room:
            return None
        entry = stack.enter_context(scratch_folder(space.workshop, prefix=NEW))
        index = stack.enter_context(cache_space.open_private(entry / INDEX))
        cache_space.try_lock(index)
        return NewFolder(entry, index)
