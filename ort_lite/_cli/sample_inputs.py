"""The inputs of ``bench`` and ``compare``: those that files give, and made-up ones for the rest."""

import warnings
from argparse import Namespace
from typing import Any

import numpy as np

from ort_lite._cli import inputs
from ort_lite._cli.display import print_table, shape_text


def gather(options: Namespace, session: Any) -> dict[str, Any]:
    """Also prints them."""
    given = inputs.read_inputs(options.input, session)
    feeds = given | _generate(session.get_inputs(), given, options.dim)
    rows = [
        (name, array.dtype, shape_text(array.shape), "file" if name in given else "generated")
        for name, array in feeds.items()
        if isinstance(array, np.ndarray)
    ]
    print_table("Inputs", ["name", "type", "shape", "from"], rows)
    return feeds


def _generate(declared: list[Any], given: dict[str, Any], settings: list[str]) -> dict[str, Any]:
    missing = [found for found in declared if found.name not in given]
    sizes = _named_sizes(declared, given, settings)
    _announce_open_sizes(missing, sizes)
    generator, feeds = np.random.default_rng(0), {}
    for found in missing:
        if inputs.is_sequence(found):
            raise ValueError(
                f"input {found.name!r} is a {found.type}, which cannot be generated; give it as a .pb file"
            )
        dtype = inputs.dtype_of(found)
        shape = [size if isinstance(size, int) else sizes.get(size, 1) for size in found.shape]
        # Integers are usually indices or lengths, for which 1 is the safest guess.
        values = generator.random(shape) if dtype.kind == "f" else np.full(shape, "text" if dtype.kind == "O" else 1)
        feeds[found.name] = np.asarray(values, dtype)
    return feeds


def _named_sizes(declared: list[Any], given: dict[str, Any], settings: list[str]) -> dict[str, int]:
    """From the inputs that files give, and then from --dim."""
    sizes: dict[str, int] = {}
    for found in declared:
        if isinstance(array := given.get(found.name), np.ndarray):
            sizes |= {name: size for name, size in zip(found.shape, array.shape, strict=False) if isinstance(name, str)}
    names = {size for found in declared if found.name not in given for size in found.shape if isinstance(size, str)}
    for setting in settings:
        name, _, size = setting.rpartition("=")
        if name not in names or not size.isdecimal():
            raise ValueError(f"--dim {setting}: give NAME=N, with a name among ({', '.join(sorted(names))})")
        sizes[name] = int(size)
    return sizes


def _announce_open_sizes(missing: list[Any], sizes: dict[str, int]) -> None:
    names = dict.fromkeys(size for found in missing for size in found.shape if isinstance(size, str))
    if unset := [name for name in names if name not in sizes]:
        used = ", ".join(f"{name}=1" for name in unset)
        warnings.warn(f"the model leaves sizes open, so this uses {used}; set them with --dim NAME=N", stacklevel=1)
    if unnamed := [repr(found.name) for found in missing if None in found.shape]:
        warnings.warn(
            f"the model leaves unnamed sizes open in {', '.join(unnamed)}, so this uses 1; set them with --input",
            stacklevel=1,
        )
