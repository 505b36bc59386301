"""Whose code a module holds: the compiler's, a library's or the user's."""

import functools
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

LIBRARIES = frozenset({*sys.stdlib_module_names, "numpy", "scipy", "torch"})
_RUN_AS_BODIES = ("ort_lite.ops", "ort_lite._custom_ops.body_types")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def package_of(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def is_compilers(module: str | None) -> bool:
    """Whether its code knows that it handles stand-ins."""
    return str(module).partition(".")[0] == "ort_lite" and not str(module).startswith(_RUN_AS_BODIES)


def is_installed(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a library, and not of a script, a notebook or the user's own modules."""
    package, file = package_of(namespace), namespace.get("__file__")
    if package == "ort_lite":
        return True
    if not isinstance(file, str):
        return package in LIBRARIES
    return package != "__main__" and _is_library_file(file)


@functools.lru_cache(maxsize=1024)
def _is_library_file(file: str) -> bool:
    path = Path(file)
    is_packaged = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_packaged or path.suffix == ".so" or path.is_relative_to(_STANDARD_LIBRARY)
