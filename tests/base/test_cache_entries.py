import contextlib
import hashlib
import os
import resource
import shutil
import signal
import stat
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ort_lite._base import cache, cache_space
from support import python

WEIGHTS = bytes(range(256)) * 400
FILES = {"model.onnx": b"graph", "data/weights": WEIGHTS}
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_LITE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("ORT_LITE_CACHE_SIZE", raising=False)
    return tmp_path / "cache/kernels"


@pytest.fixture
def hashed(monkeypatch):
    """The names of the large files that are read to be hashed."""
    names, digest = [], hashlib.file_digest

    def noting(file, kind):
        names.extend([Path(file.name).name] if os.path.getsize(file.name) >= len(WEIGHTS) else [])
        return digest(file, kind)

    monkeypatch.setattr(hashlib, "file_digest", noting)
    return names


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(cache, "_SETTLING_TIME", 20_000_000)
    return lambda: time.sleep(0.03)


def key(number):
    return f"test_{number:064x}"


def fill(folder, files=FILES):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def store(number, files=FILES, **keywords):
    with cache.new_folder(**keywords) as new:
        fill(new.path, files)
        folder = new.publish(key(number))
        assert files_in(folder) == files
    return folder


def leftovers(home):
    return [path.name for path in (home / ".ort-lite").iterdir() if path.name != "usage"]


def overwrite(path, content):
    """In place, and with the time of modification put back."""
    status = path.stat()
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_published_folder_is_found_without_hashing_its_weights_and_is_private(home, hashed):
    assert cache.folder(key(1)) is None
    folder = store(1)
    assert cache.folder(key(1)) == cache.folder(key(1)) == folder and hashed == ["weights"]
    assert files_in(folder) == FILES and not leftovers(home)
    assert {stat.S_IMODE(path.stat().st_mode) for path in [home.parent, *home.parent.rglob("*")]} == {0o700, 0o600}


DAMAGES = {
    "weights": lambda folder: overwrite(folder / "data/weights", b"?"),
    "graph": lambda folder: overwrite(folder / "model.onnx", b"?"),
    "cut": lambda folder: os.truncate(folder / "data/weights", 5),
    "missing": lambda folder: (folder / "model.onnx").unlink(),
    "index": lambda folder: overwrite(folder.parent / "index", b"??"),
    "no index": lambda folder: (folder.parent / "index").unlink(),
    "shared file": lambda folder: (folder / "data/weights").chmod(0o666),
    "shared folder": lambda folder: (folder / "data").chmod(0o777),
    "a file": lambda folder: (shutil.rmtree(folder.parent), folder.parent.write_text("?")),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_a_miss_and_is_replaced(damage):
    DAMAGES[damage](store(1))
    assert cache.folder(key(1)) is None
    assert store(1) == cache.folder(key(1))


def test_an_entry_under_another_key_is_a_miss(home):
    store(1), cache.write(key(2), b"code")
    (home / key(1)).rename(home / key(3)), (home / key(2)).rename(home / key(4))
    assert cache.folder(key(3)) is None and cache.read(key(4)) is None


def test_of_several_writers_each_keeps_its_own_files_and_one_is_stored(home):
    versions = [{"model.onnx": b"%d" % number, "weights": WEIGHTS + b"%d" % number} for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda files: store(1, files), versions))
    assert files_in(cache.folder(key(1))) in versions and not leftovers(home)


@pytest.mark.parametrize("variable", [{"ORT_LITE_CACHE": os.devnull}, {"ORT_LITE_CACHE_SIZE": "50 kB"}, {}])
def test_what_cannot_be_stored_serves_until_the_block_ends(variable, monkeypatch):
    for name, value in variable.items():
        monkeypatch.setenv(name, value)
    assert not store(1, room=0 if variable else 1 << 62).exists()
    assert cache.folder(key(1)) is None


def test_a_disk_that_fills_up(home):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with cache.new_folder() as new:
        fill(new.path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30, before[1]))
        try:
            cache.write(key(2), WEIGHTS)
            folder = new.publish(key(1))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert files_in(folder) == FILES
    assert cache.folder(key(1)) is None and not (home / key(2)).exists() and not leftovers(home)


def test_what_a_killed_process_left_is_swept_up_but_not_what_a_live_one_has(home):
    script = """
        import os
        from ort_lite._base import cache
        with cache.new_folder() as new:
            (new.path / "weights").write_text("half")
            os.kill(os.getpid(), 9)
    """
    with cache.new_folder() as new:
        fill(new.path)
        assert python(script, check=False).returncode == -signal.SIGKILL and len(leftovers(home)) == 2
        cache.write(key(1), b"code")
        assert leftovers(home) == [new.path.parent.name] and files_in(new.path) == FILES


def test_the_least_recently_used_are_evicted(monkeypatch):
    monkeypatch.setenv("ORT_LITE_CACHE_SIZE", "0.4MB")
    store(1), store(2), cache.write(key(3), WEIGHTS)
    time.sleep(0.02)
    mapped = np.memmap(cache.folder(key(1)) / "data/weights", mode="r")
    store(4)
    assert cache.folder(key(2)) is None and cache.read(key(3)) and cache.folder(key(1)) and cache.folder(key(4))
    store(5), store(6), store(7)
    assert cache.folder(key(1)) is None and mapped.tobytes() == WEIGHTS


def test_an_entry_is_not_evicted_before_its_writer_has_opened_it(monkeypatch):
    monkeypatch.setenv("ORT_LITE_CACHE_SIZE", "150000")
    with cache.new_folder() as new:
        fill(new.path)
        folder = new.publish(key(1))
        store(2)
        assert files_in(folder) == FILES


def test_small_writes_seldom_list_the_entries_and_keep_to_the_limit(home, monkeypatch):
    monkeypatch.setenv("ORT_LITE_CACHE_SIZE", "1M")
    listings, entries_in = [], cache_space.entries_in
    monkeypatch.setattr(cache_space, "entries_in", lambda home: listings.append(home) or entries_in(home))
    for number in range(400):
        cache.write(key(number), b"code")
    assert len(listings) < 20 and 900_000 < sum(entry.size for entry in entries_in(home)) <= 1_000_000
    assert cache.read(key(0)) is None and cache.read(key(399)) == b"code"


def test_only_entries_are_deleted(home, tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_LITE_CACHE_SIZE", "150kB")
    others = {"notes": b"1", "kernels/kernel_1.py": b"2", "kernels/mine/index": b"3", "target/weights": b"4"}
    home.mkdir(0o700, parents=True)
    fill(home.parent, others)
    (home / key(9)).symlink_to(home.parent / "target")
    store(1), store(2)
    with cache_space.locked() as space:
        space.clear()
    assert files_in(home.parent) == others | {"kernels/.ort-lite/usage": b"0" * 20}


def test_a_bad_size_is_an_error(monkeypatch):
    monkeypatch.setenv("ORT_LITE_CACHE_SIZE", "lots")
    with pytest.raises(ValueError, match="ORT_LITE_CACHE_SIZE is 'lots', but must be a size such as"):
        cache.write(key(1), b"")


@pytest.mark.parametrize("shared", [".", ".."])
def test_a_cache_that_others_can_write_is_not_used(home, shared):
    store(1), cache.write(key(2), b"code")
    (home / shared).chmod(0o777)
    assert not store(3).exists() and cache.folder(key(1)) is None and cache.read(key(2)) is None


@contextlib.contextmanager
def as_user(number):
    os.setresuid(number, number, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


@needs_root
def test_others_read_what_root_has_made_readable_and_root_trusts_nobody(monkeypatch, hashed):
    with tempfile.TemporaryDirectory() as image:
        monkeypatch.setenv("ORT_LITE_CACHE", image)
        folder, damaged, _ = store(1), store(2), cache.write(key(3), b"code")
        (damaged / "data/weights").write_bytes(WEIGHTS[::-1])
        with as_user(54_321):
            assert cache.folder(key(1)) is None
        for path in (paths := [Path(image), *Path(image).rglob("*")]):
            path.chmod(0o755)
        before, hashed[:] = files_in(Path(image)), []
        with as_user(54_321):
            assert cache.folder(key(1)) == folder and not hashed and cache.read(key(3)) == b"code"
            assert cache.folder(key(2)) is None and not store(2).exists()
            cache.write(key(4), b"code"), cache.discard(key(1))
        assert files_in(Path(image)) == before
        for path in paths:
            os.chown(path, 54_321, -1)
        assert cache.folder(key(1)) is None and cache.read(key(3)) is None


def test_a_digest_is_remembered_once_the_file_has_settled(tmp_path, hashed, monkeypatch):
    if cache._is_in_memory(tmp_path.stat()):
        pytest.skip("digests are not remembered in this file system")
    (path := tmp_path / "weights").write_bytes(WEIGHTS)
    monkeypatch.setattr(cache, "_SETTLING_TIME", 10**12)
    assert cache.file_digest(path) == cache.file_digest(path) and len(hashed) == 2
    monkeypatch.setattr(cache, "_SETTLING_TIME", 0)
    assert cache.file_digest(path) == cache.file_digest(path) == hashlib.sha256(WEIGHTS).hexdigest()
    assert len(hashed) == 3


@pytest.mark.parametrize("parent", [None, *filter(os.path.isdir, ["/dev/shm"])])
def test_a_digest_follows_writes_in_place(parent, settled):
    with tempfile.NamedTemporaryFile(dir=parent) as file:
        (path := Path(file.name)).write_bytes(WEIGHTS)
        mapped = np.memmap(path, mode="r+")
        for change in (lambda: mapped.put(0, 7), lambda: mapped.put(0, 8), lambda: overwrite(path, b"?"), settled):
            settled(), cache.file_digest(path), change()
            assert cache.file_digest(path) == hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_pipe_has_no_digest(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        cache.file_digest(tmp_path / "pipe")
