"""Object files on disk. A miss costs only time, so any trouble with the cache counts as a miss."""

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from ort_lite._base.files import replacing

_TROUBLE = (OSError, RuntimeError)  # the second is platformdirs', for a user with no home
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _folder() -> Path:
    folder = Path(os.environ.get("ORT_LITE_CACHE") or platformdirs.user_cache_dir("ort-lite")) / "kernels"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_private(folder.stat())
    return folder


def _require_private(status: os.stat_result) -> None:
    """The entries are machine code, so whoever could write one could run anything."""
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        with open(_folder() / key, "rb") as entry:
            _require_private(os.fstat(entry.fileno()))
            checksum, code = entry.read(_CHECKSUM_BYTES), entry.read()
    except _TROUBLE:
        return None
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(*_TROUBLE), replacing(_folder() / key, mode=0o600) as partial:
        partial.write_bytes(_checksum(key, code) + code)
