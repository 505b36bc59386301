"""``ort-lite inspect``, ``repair``, ``optimize``, ``lower``, ``export`` and ``compile``."""

import functools
import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from ort_lite import graphs
from ort_lite._base.files import replacing
from ort_lite._cli.display import abridged, print_left_out, print_regions, print_table, printable, shape_text, size_text
from ort_lite._cli.sizes import Sizes
from ort_lite._library.compiled_folder import LIBRARY_FILE
from ort_lite._library.linker import oldest_glibc
from ort_lite._session.fusion import GRAPH_FILE, WEIGHTS_FILE
from ort_lite.export import compile_model, export_library


def _grouped(items: Iterable[Any], describe: Callable[[Any], tuple[str, ...]]) -> Iterator[tuple[Any, ...]]:
    groups: dict[tuple[str, ...], list[str]] = {}
    for item in items:
        groups.setdefault(describe(item), []).append(item.name)
    for description, names in groups.items():
        yield len(names), *description, abridged(names)


def _signature(node: Any) -> str:
    types = ", ".join("?" if name is None else name or "-" for name in node.input_types)
    if not node.op_type:
        return ""
    title = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
    return f"{title}({types})"


def inspect(options: Namespace) -> None:
    report = graphs.inspect(options.model)
    if options.stubs:
        _write_stubs(report, Path(options.stubs))
    if options.json:
        print(json.dumps(report.as_data(), indent=2))
        return
    for title, values in (("Inputs", report.inputs), ("Outputs", report.outputs)):
        print_table(
            title,
            ["name", "type", "shape"],
            ((value.name, value.type or "?", shape_text(value.shape)) for value in values),
        )
    if report.custom_nodes:
        rows = _grouped(report.custom_nodes, lambda node: (_signature(node), node.path or node.detail))
        print_table("Custom nodes", ["nodes", "operator", "path", "names"], rows)
    if any(region.replaced for region in report.regions):
        print_regions(report.regions)
        print_left_out(report.regions, ())
    if counts := report.subnormal_weights:
        print(f"{sum(counts.values())} weights are subnormal, in {printable(abridged(list(counts)))}.")
        print("They can slow the runtime a hundredfold. Fused convolutions and products take them as 0.\n")
    if report.problems:
        rows = _grouped(report.problems, lambda node: (_signature(node), f"{node.reason}: {node.detail}", node.remedy))
        print_table("What the runtime cannot run", ["count", "operator", "reason", "remedy", "names"], rows)
    else:
        print("Every node can run.")


def _write_stubs(report: graphs.Inspection, path: Path) -> None:
    if not any(node.has_stub for node in report.problems):
        print(f"ort-lite: no operator is unknown, so {path} is not written", file=sys.stderr)
        return
    if path.is_file() and path.read_bytes() != report.stubs().encode():
        raise FileExistsError(f"{path} exists and may hold your work; name another file for the stubs")
    with replacing(path) as partial:
        partial.write_bytes(report.stubs().encode())
    print(f"ort-lite: wrote {path}", file=sys.stderr)


def _finish(rewrite: graphs.Rewrite, output: str) -> None:
    rewrite.save(output)
    moved = [decision for decision in rewrite.changed if not decision.replaced]
    if len(moved) < len(rewrite.changed):
        print_regions(rewrite.changed)
    for title, heading, decisions in (("Changed", "into", moved), ("Left", "because", rewrite.left)):
        if decisions:
            print_table(
                title,
                ["nodes", "operator", heading, "names"],
                _grouped(decisions, lambda found: (found.op_type, found.note)),
            )
    for note in rewrite.notes:
        print(f"Note: {printable(note)}")
    print(f"Wrote {output}, with {len(rewrite.changed)} changes.")


def repair(options: Namespace) -> None:
    _finish(graphs.repair(options.model), options.output)


def optimize(options: Namespace) -> None:
    _finish(graphs.optimize(options.model, fuse=options.fuse, dims=Sizes.of(options.dim).typical), options.output)


def lower(options: Namespace) -> None:
    _finish(graphs.lower(options.model), options.output)


def export(options: Namespace) -> None:
    console = Console(stderr=True)
    console.quiet = not console.is_terminal  # rich 13 prints a blank line even for a bar that is disabled
    progress = functools.partial(track, description="Compiling", console=console, disable=console.quiet)
    titles = export_library(options.model, options.output, cpu=options.cpu, arch=options.arch, progress=progress)
    written = Path(options.output)
    size = f" ({size_text(written.stat().st_size)})" if written.is_file() else ""
    print(f"Wrote {options.output}{size} with {printable(', '.join(titles))}.")
    _print_glibc(written)


def compile(options: Namespace) -> None:
    compile_model(options.model, options.output, cpu=options.cpu, arch=options.arch, dims=Sizes.of(options.dim).typical)
    folder = Path(options.output)
    files = [path for path in (folder / GRAPH_FILE, folder / WEIGHTS_FILE, folder / LIBRARY_FILE) if path.exists()]
    listed = ", ".join(f"{path.name} ({size_text(path.stat().st_size)})" for path in files)
    print(f"Wrote {options.output}: {listed}.")
    _print_glibc(folder / LIBRARY_FILE)


def _print_glibc(library: Path) -> None:
    if library.is_file() and (version := oldest_glibc(library)):
        print(f"It needs glibc {version} or later.")
