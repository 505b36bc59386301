"""Writes a file whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str], mode: int | None = None) -> Iterator[Path]:
    """Gives a path of the same name in a private folder. What is written there moves into place at the end.

    Files beside it, such as a model's external data, move first.
    """
    destination = Path(path)
    if destination.is_dir():
        raise IsADirectoryError(f"{destination} is a folder; name a file to write")
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"the folder {destination.parent} does not exist")
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=destination.parent) as folder:
        partial = Path(folder) / destination.name
        yield partial
        if mode is not None:
            partial.chmod(mode)
        for written in sorted(Path(folder).iterdir(), key=partial.__eq__):
            written.replace(destination.with_name(written.name))
