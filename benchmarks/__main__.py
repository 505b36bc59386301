"""``python -m benchmarks``: measures, prints a table, and writes it with its JSON and chart."""

import argparse
import importlib
import json
import math
from pathlib import Path

from benchmarks import report

SUITES = {
    "table": ("kernels", report.of_cases),
    "variants": ("kernels", report.of_cases),
    "paths": ("kernels", report.of_cases),
    "sweep": ("kernels", report.of_sweep),
    "bodies": ("bodies", list),
    "compiling": ("bodies", list),
    "algorithms": ("algorithms", list),
    "foreign": ("foreign", list),
    "repaired": ("repairs", list),
    "nodes": ("nodes", list),
    "overheads": ("overheads", list),
    "models": ("models", list),
    "layers": ("layers", list),
    "fused": ("fusion", list),
    "written": ("fusion", list),
    "decoding": ("decoding", list),
    "serving": ("serving", list),
    "regions": ("regions", list),
    "profiles": ("profiles", list),
    "pytorch": ("wrapped", list),
    "accuracy": ("accuracy", list),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", default="table", choices=SUITES)
    parser.add_argument("--only", default="", metavar="TEXT", help="only the cases whose names hold this")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=21, help="how often each peer takes a turn")
    parser.add_argument(
        "--quick", action="store_true", help="table: the built-in and the copy only; accuracy: a sample"
    )
    parser.add_argument("--largest", type=float, default=1e8, help="the last size of the sweep")
    parser.add_argument("--requests", type=int, default=200, help="serving: how many of random shapes")
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="serving: a model's requests stop after this long"
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("build/benchmarks"), metavar="FOLDER")
    options = parser.parse_args()
    module, summarise = SUITES[options.suite]
    rows = getattr(importlib.import_module(f"benchmarks.{module}"), options.suite)(options)
    if not rows:
        parser.error(f"no case's name holds {options.only!r}")
    options.output.mkdir(parents=True, exist_ok=True)
    stem, table = options.output / options.suite, report.markdown(summarise(rows))  # type: ignore[operator]
    stem.with_suffix(".json").write_text(json.dumps(rows, indent=1))
    stem.with_suffix(".md").write_text(table, encoding="utf-8")
    if module == "kernels":
        report.draw(rows, stem.with_suffix(".png"))
    print(table)


main()
