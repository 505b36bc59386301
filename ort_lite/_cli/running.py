"""``ort-lite run``."""

from argparse import Namespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_lite import InferenceSession
from ort_lite._cli import arrays
from ort_lite._cli.display import print_table, shape_text


def run(options: Namespace) -> None:
    session = InferenceSession(options.model, threads=options.threads)
    feeds = arrays.read_inputs(options.input, session)
    if missing := [
        found.name
        for found in session.get_inputs()
        if found.name not in feeds and not found.type.startswith("optional")
    ]:
        raise ValueError(f"no --input gives {', '.join(map(repr, missing))}; {arrays.expectation(session)}")
    outputs = arrays.flatten_outputs([found.name for found in session.get_outputs()], session.run(None, feeds))
    if options.output:
        arrays.write_outputs(options.output, outputs)
    else:
        rows = ((name, array.dtype, shape_text(array.shape), _summary(array)) for name, array in outputs.items())
        print_table("Outputs", ["name", "type", "shape", "values"], rows)


def _summary(array: NDArray[Any]) -> str:
    if array.size <= 6 or array.dtype.kind not in "biuf":
        return np.array2string(array.ravel(), threshold=6, separator=", ", max_line_width=1000)
    finite = array[np.isfinite(array)].astype(np.float64)
    parts = [f"min {finite.min():.6g}, mean {finite.mean():.6g}, max {finite.max():.6g}"] if finite.size else []
    return ", ".join(parts + [f"{array.size - finite.size} not finite"] * (finite.size < array.size))
