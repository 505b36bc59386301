"""Tables and charts of measurements."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.peers import BUILT_IN, COPY, EXPORTED, EXTENSIONS, NUMPY, NUMPY_PATH, OPENVINO, OURS, TORCH, XLA

Row = dict[str, Any]
_OTHER_PEERS = (COPY, TORCH, XLA, OPENVINO, NUMPY, NUMPY_PATH, EXTENSIONS, EXPORTED)


def markdown(rows: Sequence[Row]) -> str:
    """A row may lack some cells."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, ["---"] * len(headings), *([str(row.get(name, "")) for name in headings] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def print_last(rows: Sequence[Row]) -> None:
    """For a long suite, whose rows should not wait for its end. The first comes with the headings."""
    lines = markdown(rows).splitlines()
    print(*(lines if len(rows) == 1 else lines[-1:]), sep="\n", file=sys.stderr, flush=True)


def _ratio(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"


def _cell(row: Row, peer: str) -> str:
    if peer not in row["ratios"]:
        return ""
    notes = ", charged" * (peer in row["charged"]) + ", with a wrong result" * (peer in row["wrong"])
    target = f" (target {row['targets'][peer]:g})" if peer in row["targets"] else ""
    return _ratio(row["ratios"][peer]) + notes + target


def of_cases(rows: Sequence[Row]) -> list[Row]:
    """Every peer's column is its time over ours."""
    peers = [name for name in _OTHER_PEERS if any(name in row["ratios"] for row in rows)]
    return [
        {
            "Case": row["case"],
            "Threads": row["threads"],
            "Ours, µs": f"{row['timings'][OURS]['seconds'] * 1e6:.1f} ± {row['timings'][OURS]['spread']:.0%}",
            "GB/s": f"{row['bytes'] / row['timings'][OURS]['seconds'] / 1e9:.1f}",
            **{name: _cell(row, name) for name in (BUILT_IN, *peers)},
            "Verdict": row["verdict"],
        }
        for row in rows
    ]


def of_sweep(rows: Sequence[Row]) -> list[Row]:
    table = []
    for name, threads in dict.fromkeys((row["sweep"], row["threads"]) for row in rows):
        line = [row for row in rows if (row["sweep"], row["threads"]) == (name, threads)]
        worst = min(line, key=lambda row: row["ratios"][BUILT_IN])
        seconds = [row["timings"][OURS]["seconds"] for row in line]
        table.append(
            {
                "Sweep": name,
                "Threads": threads,
                "Lowest ratio": _ratio(worst["ratios"][BUILT_IN]),
                "At size": worst["size"],
                "Built-in wrong from": min((row["size"] for row in line if BUILT_IN in row["wrong"]), default=""),
                "Time at the last tenfold": f"{seconds[-1] / seconds[max(len(line) - 3, 0)]:.1f}",
            }
        )
    return table


def draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter

    thread_counts, is_sweep = sorted({row["threads"] for row in rows}), "sweep" in rows[0]
    height = 5 if is_sweep else 1.2 + 0.24 * len(rows) / len(thread_counts)
    figure = Figure(figsize=(12, height), layout="constrained")
    panels = figure.subplots(1, len(thread_counts), sharex=True, sharey=True, squeeze=False)[0]
    for threads, panel in zip(thread_counts, panels, strict=True):
        (_draw_sweep if is_sweep else _draw_cases)(panel, [row for row in rows if row["threads"] == threads])
        (panel.yaxis if is_sweep else panel.xaxis).set_major_formatter(FormatStrFormatter("%g"))
        panel.set_title(f"Built-in's time over ours, {threads} thread{'s' * (threads > 1)}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=80)


def _draw_cases(panel: Any, rows: Sequence[Row]) -> None:
    titles, ratios = [row["case"] for row in rows], [row["ratios"][BUILT_IN] for row in rows]
    panel.barh(titles, [ratio - 1 for ratio in ratios], left=1, label="measured")
    panel.plot([row["targets"][BUILT_IN] for row in rows], titles, "k|", markersize=12, label="target")
    panel.set(xscale="log", ylim=(len(rows), -1))


def _draw_sweep(panel: Any, rows: Sequence[Row]) -> None:
    for position, name in enumerate(dict.fromkeys(row["sweep"] for row in rows)):
        points = [(row["size"], row["ratios"][BUILT_IN]) for row in rows if row["sweep"] == name]
        panel.plot(*zip(*points, strict=True), ".-" if position < 10 else ".--", label=name)
    panel.axhline(0.9, color="black", linewidth=0.8)
    panel.set(xscale="log", yscale="log", xlabel="elements")
