"""The ``ort-lite`` command. docs/cli.md is the reference."""

import argparse
import contextlib
import importlib
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Sequence

import onnxruntime

from ort_lite._base.dependencies import check_runtime_version
from ort_lite._base.protected_files import protect_modules
from ort_lite._base.runtime_errors import plain_message
from ort_lite._base.signals import interruptible_command
from ort_lite._cli.display import printable
from ort_lite._cli.user_operators import load_operators


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ort-lite", description="Run, examine and rewrite ONNX models with operators written in Python."
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("ort-lite"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, module: str, summary: str, *features: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(module=module, ops=[], output=None)
        if "model" in features:
            what = "an ONNX model, or a compiled folder" if "inputs" in features else "an ONNX model"
            command.add_argument("model", metavar="MODEL", nargs="?" if name == "export" else None, help=what)
            command.add_argument(
                "--ops", action="append", metavar="FILE_OR_MODULE", help="load your operators; repeatable"
            )
        if "inputs" in features:
            command.add_argument(
                "--input", action="append", default=[], metavar="[NAME=]FILE", help=".npy, .npz or .pb; repeatable"
            )
        if "kernels" in features:
            command.add_argument(
                "--kernels",
                choices=["auto", "numpy", "compiled", "checked"],
                default="auto",
                help="what serves custom nodes (default auto: a compiled kernel where there is one)",
            )
        if "threads" in features:
            command.add_argument("--threads", type=int, metavar="N", help="the intra-op thread count")
        if "fuse" in features:
            command.add_argument("--fuse", action="store_true", help="replace regions of nodes with compiled kernels")
        if "dim" in features:
            timed = ", and that of generated inputs (default 1); NAME=LOW..HIGH times requests of many shapes"
            summary = "a typical size" + (timed if "timing" in features else "; it affects only speed")
            command.add_argument("--dim", action="append", default=[], metavar="NAME=N", help=summary)
        if "timing" in features:
            command.add_argument("--seconds", type=float, default=2.0, help="how long to measure (default 2)")
        if "output" in features:
            command.add_argument("-o", "--output", required=name != "run", metavar="OUT", help="the file to write")
        return command

    add("demo", "demo", "check and time the built-in operators, and fusion, on two small models", "threads")
    session = ("model", "inputs", "kernels", "threads", "fuse", "dim")
    add("run", "run", "run a model on arrays", *session, "output")
    add("bench", "bench", "time a model's start and its runs, and show where the time goes", *session, "timing")
    compare = add(
        "compare", "compare", "run two models, or one fused and unfused, and show how they differ", *session, "timing"
    )
    compare.add_argument("other", metavar="OTHER", nargs="?", help="the second model (default: the first, fused)")
    compare.add_argument(
        "--tolerance",
        type=float,
        default=1e-4,
        help="tensors differ beyond this share of their largest value (default 1e-4)",
    )
    compare.add_argument("--check", action="store_true", help="exit with 1 if an output differs")
    inspect = add("inspect", "models", "list what the runtime cannot run, and what serves each custom node", "model")
    inspect.add_argument("--json", action="store_true", help="print the report as data")
    inspect.add_argument("--stubs", metavar="FILE.py", help="write a skeleton for each unknown operator")
    add("repair", "models", "turn a model that will not load into one that a stock runtime loads", "model", "output")
    add("optimize", "models", "move nodes into the domain where that is faster", "model", "fuse", "dim", "output")
    add("lower", "models", "replace custom nodes with standard ONNX", "model", "output")
    export = add("export", "models", "write compiled kernels as a library that needs no Python", "model", "output")
    export.add_argument(
        "--cpu", choices=["portable", "native"], default="portable", help="native builds for this processor only"
    )
    summary = "write a fused model and its library, for a stock runtime in any language"
    compiling = add("compile", "models", summary, "model", "dim")
    compiling.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder to write")
    compiling.add_argument(
        "--cpu",
        choices=["native", "avx512", "avx2", "baseline"],
        default="native",
        help="the processor that it needs (default native: this one)",
    )
    for command in (export, compiling):
        command.add_argument(
            "--arch", choices=["x86_64", "aarch64"], help="the architecture; by default this machine's"
        )
    cache = add("cache", "cache", "show what the cache of compiled models and kernels holds")
    cache.add_argument("--clear", action="store_true", help="remove its entries")
    return parser


def _is_standard_output(path: str | None) -> bool:
    try:
        return path is not None and os.path.samestat(os.stat(path), os.fstat(1))
    except OSError:
        return False


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return printable(f"{error.filename}: {error.strerror}")
    return "\n".join(map(printable, plain_message(error).splitlines()))


def _run_command(options: argparse.Namespace) -> None:
    check_runtime_version()
    for source in options.ops:
        load_operators(source)
    if options.output:
        protect_modules(options.output)
    command = getattr(importlib.import_module(f"{__name__}.{options.module}"), options.command)
    # With -o /dev/stdout, a report there would damage the file.
    with contextlib.redirect_stdout(sys.stderr if _is_standard_output(options.output) else sys.stdout):
        command(options)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    onnxruntime.set_default_logger_severity(4)  # every error comes back as an exception too
    warnings.showwarning = lambda message, *unused: print(f"ort-lite: {printable(str(message))}", file=sys.stderr)
    try:
        with interruptible_command():
            _run_command(options)
        return 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    except Exception as error:
        print("ort-lite: error:", _message(error), file=sys.stderr)
        return 1
