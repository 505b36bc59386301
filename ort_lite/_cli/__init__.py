"""The ``ort-lite`` command. docs/cli.md is the reference."""

import argparse
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import onnxruntime

from ort_lite._base.errors import describe_exception
from ort_lite._cli.display import printable
from ort_lite._hosting.version import check_runtime_version

_RUNTIME_PREFIX = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Exception during initialization: "
    r"|Non-zero status code .*? Status Message: (?=node ')"
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ort-lite", description="Run, examine and rewrite ONNX models with operators written in Python."
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("ort-lite"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, module: str, summary: str, *features: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(module=module, ops=[])
        if "model" in features:
            command.add_argument(
                "model", metavar="MODEL", nargs="?" if name == "export" else None, help="an .onnx file"
            )
            command.add_argument(
                "--ops", action="append", metavar="FILE_OR_MODULE", help="load your operators; repeatable"
            )
        if "inputs" in features:
            command.add_argument(
                "--input", action="append", default=[], metavar="FILE.npz|NAME=FILE.npy", help="repeatable"
            )
        if "threads" in features:
            command.add_argument("--threads", type=int, metavar="N", help="the intra-op thread count")
        if "output" in features:
            command.add_argument("-o", "--output", required=name != "run", metavar="OUT", help="the file to write")
        return command

    add("demo", "demo", "build a detection head from the five operators, check it and time it", "threads")
    add("run", "running", "run a model on arrays", "model", "inputs", "threads", "output")
    bench = add("bench", "timing", "time a model, and show where the time goes", "model", "inputs", "threads")
    bench.add_argument(
        "--dim", action="append", default=[], metavar="NAME=N", help="a dimension of generated inputs (default 1)"
    )
    bench.add_argument("--seconds", type=float, default=2.0, help="how long to measure (default 2)")
    inspect = add("inspect", "models", "list what the runtime cannot run, and what serves each custom node", "model")
    inspect.add_argument("--json", action="store_true", help="print the report as data")
    inspect.add_argument("--stubs", metavar="FILE.py", help="write a skeleton for each unknown operator")
    add("optimize", "models", "move nodes into the domain where that is faster", "model", "output")
    add("lower", "models", "replace custom nodes with standard ONNX", "model", "output")
    export = add("export", "models", "write compiled kernels as a library that needs no Python", "model", "output")
    export.add_argument(
        "--cpu", choices=["portable", "native"], default="portable", help="native builds for this processor only"
    )
    return parser


def _load_operators(source: str) -> None:
    path = Path(source)
    is_file = path.suffix == ".py" or path.is_file()
    if is_file and not path.is_file():
        raise FileNotFoundError(f"--ops: the file {source} does not exist")
    sys.path.insert(0, str(path.absolute().parent if is_file else Path.cwd()))
    try:
        if is_file:
            name = f"ort_lite_user_{path.stem}" if path.stem in sys.modules else path.stem
            loader = importlib.machinery.SourceFileLoader(name, str(path.absolute()))
            sys.modules[name] = module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader))
            module.__file__ = loader.path
            loader.exec_module(module)
        else:
            importlib.import_module(source)
    except Exception as error:
        raise RuntimeError(f"--ops {source}: {describe_exception(error)}") from None


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    onnxruntime.set_default_logger_severity(4)  # every error comes back as an exception too
    warnings.showwarning = lambda message, *unused: print(f"ort-lite: {printable(str(message))}", file=sys.stderr)
    try:
        check_runtime_version()
        for source in options.ops:
            _load_operators(source)
        return getattr(importlib.import_module(f"{__name__}.{options.module}"), options.command)(options) or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    except Exception as error:
        lines = _RUNTIME_PREFIX.sub("", str(error) or type(error).__name__).strip().splitlines()
        print("ort-lite: error:", "\n".join(map(printable, lines)), file=sys.stderr)
        return 1
