"""Builds the bridge. Everything else is in pyproject.toml."""

from pathlib import Path

import numpy
from setuptools import Extension, setup

BRIDGE = Path("ort_lite/bridge")

setup(
    ext_modules=[
        Extension(
            "ort_lite._bridge",
            sources=[str(path) for path in sorted(BRIDGE.glob("*.c")) if not path.name.startswith("exported")],
            depends=[str(path) for path in sorted(BRIDGE.glob("*.h"))],
            include_dirs=[numpy.get_include()],
            extra_compile_args=["-std=gnu11", "-O2", "-fvisibility=hidden"],
        )
    ]
)
