"""``ort-lite run``."""

import warnings
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from ort_lite._base.element_types import STRING
from ort_lite._base.protected_files import protect, protect_model
from ort_lite._cli import array_files, inputs
from ort_lite._cli.contenders import Contender
from ort_lite._cli.display import print_table, shape_text
from ort_lite._cli.sizes import Sizes


def run(options: Namespace) -> None:
    contender = Contender.of(options.model, options, Sizes.of(options.dim), options.fuse)
    if options.output:
        protect_model(options.output, contender.model)
        protect(options.output, filter(None, [contender.library]), "the model's library")
    session = contender.open()
    feeds = inputs.read_inputs(options.input, session, options.output)
    required = (found.name for found in session.get_inputs() if not found.type.startswith("optional"))
    if missing := [name for name in required if name not in feeds]:
        raise ValueError(f"no --input gives {', '.join(map(repr, missing))}; {inputs.expectation(session)}")
    outputs = named_arrays(session, session.run(None, feeds))
    if not options.output:
        rows = ((name, array.dtype, shape_text(array.shape), _summary(array)) for name, array in outputs.items())
        print_table("Outputs", ["name", "type", "shape", "values"], rows)
        return
    array_files.write_npz(options.output, outputs)
    if Path(options.output).suffix not in ("", ".npz"):
        warnings.warn(f"{options.output} is an .npz file, whatever its name; np.load reads it", stacklevel=1)


def named_arrays(session: onnxruntime.InferenceSession, results: Sequence[Any]) -> dict[str, NDArray[Any]]:
    return _flattened([found.name for found in session.get_outputs()], results)


def _flattened(names: Sequence[str], results: Sequence[Any]) -> dict[str, NDArray[Any]]:
    """A sequence or a map becomes one array for each of its items, named ``output/item``."""
    flat: dict[str, NDArray[Any]] = {}
    for name, result in zip(names, results, strict=True):
        if isinstance(result, list | dict):
            items = result if isinstance(result, dict) else dict(enumerate(result))
            flat |= _flattened([f"{name}/{key}" for key in items], list(items.values()))
        elif result is not None:
            array = np.asarray(result)
            flat[name] = array.astype(str) if array.dtype == STRING else array
    return flat


def _summary(array: NDArray[Any]) -> str:
    if array.size <= 6 or array.dtype.kind not in "biuf":
        return np.array2string(array.ravel(), threshold=6, separator=", ", max_line_width=1000)
    finite, parts = array[np.isfinite(array)].astype(np.float64), []
    if finite.size:
        parts.append(f"min {finite.min():.6g}, mean {finite.mean():.6g}, max {finite.max():.6g}")
    if finite.size < array.size:
        parts.append(f"{array.size - finite.size} not finite")
    return ", ".join(parts)
