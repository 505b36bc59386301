"""``--ops``: imports the user's operators."""

import os
import sys
import types
from pathlib import Path

from ort_lite._base.errors import describe_exception


def load_operators(source: str) -> None:
    path = Path(source)
    is_file = path.suffix == ".py" or os.sep in source or path.is_file()
    if is_file and path.is_dir():
        raise IsADirectoryError(f"--ops: {source} is a folder; name a Python file or a module")
    if is_file and not path.exists():
        raise FileNotFoundError(f"--ops: the file {source} does not exist")
    sys.path.insert(0, str(path.absolute().parent if is_file else Path.cwd()))
    try:
        if is_file:
            _run_as_module(path.absolute())
        else:
            __import__(source)  # unlike importlib, it leaves its own frames out of a traceback
    except SyntaxError as error:
        place = f" ({error.filename}:{error.lineno})" if error.filename and error.lineno else ""
        raise RuntimeError(f"--ops {source}: {type(error).__name__}: {error.msg}{place}") from None
    except SystemExit:
        raise RuntimeError(
            f"--ops {source}: it exits when imported; put its script under `if __name__ == '__main__':`"
        ) from None
    except Exception as error:
        raise RuntimeError(f"--ops {source}: {describe_exception(error)}") from None


def _run_as_module(path: Path) -> None:
    name = path.stem
    while name in sys.modules:
        name = f"ort_lite_user_{name}"
    sys.modules[name] = module = types.ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
