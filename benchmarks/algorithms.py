"""Bodies with loops, sorting, scatters and FFTs, with open sizes, beside the fastest peer that runs the same source.

Each peer lives in a process of its own on one core, so that one which takes too long to compile can be stopped.
"""

import contextlib
import functools
import importlib.util
import multiprocessing
import statistics
import sys
import traceback
import warnings
from argparse import Namespace
from collections.abc import Callable
from multiprocessing.pool import Pool
from typing import Any

from benchmarks import bodies, peers, report
from benchmarks.algorithm_bodies import CASES
from benchmarks.measuring import agrees, as_arrays, take_turn, timings_of
from benchmarks.peers import NUMPY, OURS, XLA, Call

Body = Callable[..., Any]
Row = dict[str, Any]
_NUMBA = "numba"
_PACKAGES = {NUMPY: "numpy", _NUMBA: "numba", XLA: "jax"}
_MOST_SECONDS_TO_COMPILE = 15
_MOST_ROUNDS = 7
_FASTEST, _COLD = "The fastest peer", "First run, cold, s"


@functools.lru_cache(maxsize=1)
def _call_of(peer: str, body: Body) -> Call:
    """In the peer's process."""
    if peer == XLA:
        return peers.xla(body, CASES[body])[XLA](1)
    if peer == _NUMBA:
        import numba

        return functools.partial(numba.njit(body), *CASES[body], **(body.__kwdefaults__ or {}))
    return functools.partial(body, *CASES[body])


def _objection(peer: str, body: Body) -> str | None:
    """Why the peer does not count for this body, if it does not."""
    try:
        with warnings.catch_warnings(action="ignore"):
            results = _call_of(peer, body)()
    except Exception:  # each has errors of its own for what it cannot compile
        return "refused"
    return None if agrees(results, as_arrays(body(*CASES[body]))) else "wrong"


def _turn_of(peer: str, body: Body) -> float:
    return take_turn(_call_of(peer, body))


def _import(package: str) -> None:
    importlib.import_module(package)


class _Worker:
    def __init__(self, peer: str) -> None:
        self._peer = peer
        self._pool: Pool | None = None

    def objection(self, body: Body) -> str | None:
        if self._pool is None:
            with peers.on_one_core():  # which the process inherits
                self._pool = multiprocessing.get_context("spawn").Pool(1)
            self._pool.apply(_import, (_PACKAGES[self._peer],))
        try:
            return self._pool.apply_async(_objection, (self._peer, body)).get(_MOST_SECONDS_TO_COMPILE)
        except multiprocessing.TimeoutError:
            self.close()
            return f"over {_MOST_SECONDS_TO_COMPILE} s to compile"

    def turn(self, body: Body) -> float:
        assert self._pool is not None
        return self._pool.apply(_turn_of, (self._peer, body))

    def close(self) -> None:
        if self._pool is not None:
            self._pool.terminate()
        self._pool = None


def _measure(body: Body, workers: dict[str, _Worker], options: Namespace) -> Row:
    inputs, rounds = CASES[body], min(options.rounds, _MOST_ROUNDS)
    open_ours = peers.ours(*bodies.model_of(bodies.operator_of(body, inputs), inputs, is_open=True))
    ours, expected = open_ours(1), as_arrays(body(*inputs))
    if not agrees(ours(), expected):
        raise AssertionError("the result is not numpy's")
    objections = {name: worker.objection(body) for name, worker in workers.items()}
    able = [name for name in workers if not objections[name]]
    turns: dict[str, list[float]] = {name: [] for name in (OURS, *able)}
    with peers.on_one_core():
        for _ in range(rounds):
            turns[OURS].append(take_turn(ours))
            for name in able:
                turns[name].append(workers[name].turn(body))
    timings = timings_of(turns)
    ratios = {name: timings[name].over(timings[OURS]) for name in able}
    gains = {f"{n} threads over 1": bodies.gain_from_threads(open_ours, n, rounds) for n in options.threads if n > 1}
    return {
        "Ours, µs": timings[OURS].seconds * 1e6,
        **{name: objections[name] or ratios[name] for name in workers},
        _FASTEST: min(ratios.values()),
        **gains,
        _COLD: bodies.seconds_to_compile(body.__name__, is_open=True),
    }


def algorithms(options: Namespace) -> list[Row]:
    """Each ratio is the peer's time over ours. A body that fails is reported, and the others are still measured."""
    rows: list[Row] = []
    with contextlib.ExitStack() as stack:
        installed = [name for name, package in _PACKAGES.items() if importlib.util.find_spec(package)]
        workers = {name: stack.enter_context(contextlib.closing(_Worker(name))) for name in installed}
        for body in (body for body in CASES if any(text in body.__name__ for text in options.only.split(","))):
            try:
                rows.append({"Body": body.__name__, **_measure(body, workers, options)})
            except Exception as error:
                print(*traceback.format_exception_only(error), file=sys.stderr)
                rows.append({"Body": f"{body.__name__}, failed"})
            report.print_last(bodies.as_text(rows))
    if measured := [row for row in rows if _FASTEST in row]:
        mean = statistics.geometric_mean(row[_FASTEST] for row in measured)
        rows.append({"Body": f"Geometric mean of these {len(measured)}", _FASTEST: mean})
        rows.append({"Body": "Median", _COLD: statistics.median(row[_COLD] for row in measured)})
    return bodies.as_text(rows)
