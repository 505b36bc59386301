"""Finds and runs the C compiler for an architecture."""

import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ort_lite._base.signals import scratch_folder
from ort_lite._compiler.vectors.target import native_target

_DEBIAN_NAMES = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass(frozen=True)
class CCompiler:
    command: tuple[str, ...]
    macros: str  # they tell its version, its target and its C library

    def run(self, folder: Path, *arguments: str | Path) -> None:
        _output_of([*self.command, *arguments], folder)


def _output_of(command: list[str | Path], folder: Path) -> str:
    environment = {**os.environ, "TMPDIR": str(folder)}  # so that a stopped compiler leaves nothing elsewhere
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise RuntimeError(f"the C compiler failed: {result.stderr.strip()[-600:]}")
    return result.stdout


def find_compiler(architecture: str) -> CCompiler:
    """It is tried now, since compiling the kernels can take minutes."""
    if architecture == native_target().architecture:
        default, remedy = "cc", "install gcc or clang, or set CC"
    else:
        default = f"{architecture}-linux-gnu-gcc"
        packages = f"gcc-{architecture.replace('_', '-')}-linux-gnu libc6-dev-{_DEBIAN_NAMES[architecture]}-cross"
        remedy = f"install a cross compiler (on Debian and Ubuntu: apt install {packages}), or set CC to one"
    name, *arguments = shlex.split(os.environ.get("CC", "")) or [default]
    if not (program := shutil.which(name)):
        raise RuntimeError(f"export needs a C compiler, and {name!r} is not found; {remedy}")
    command = (os.path.abspath(program), *arguments)  # it runs in another folder
    with scratch_folder() as folder:
        (folder / "probe.c").write_text("#include <pthread.h>\n")
        try:
            macros = _output_of([*command, "-E", "-dM", "probe.c"], folder)
        except RuntimeError as error:
            raise RuntimeError(f"{error}; {remedy}") from None
    if f"#define __{architecture}__ " not in macros:
        raise RuntimeError(f"{name!r} does not compile for {architecture}; unset CC to use {default}, or {remedy}")
    return CCompiler(command, macros)
