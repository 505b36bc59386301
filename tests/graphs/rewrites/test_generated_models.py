"""Every rewrite keeps the stock runtime's results on generated models, also when it is applied twice.

ORT_LITE_SEEDS=3000 tries that many.
"""

import os
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from generated_models import generate, save

from ort_lite import InferenceSession, graphs
from support import IS_SOAK, stock


def fuse(model):
    return graphs.optimize(model, fuse=True)


# A function from a model to a Rewrite joins here.
REWRITES = [
    graphs.optimize,
    graphs.lower,
    graphs.move_to_domain,
    fuse,
]
QUICK_SEEDS, ALL_SEEDS = 3, int(os.environ.get("ORT_LITE_SEEDS", 300 if IS_SOAK else 30))
SEEDS = [pytest.param(seed, marks=[pytest.mark.sweep] if seed >= QUICK_SEEDS else []) for seed in range(ALL_SEEDS)]


# With every region compiled, a model takes seconds.
FUSED_SEEDS = [pytest.param(seed, marks=[pytest.mark.sweep] if seed else []) for seed in range(ALL_SEEDS // 10)]


class Case:
    def __init__(self, seed, folder):
        model, self.feeds = generate(seed)
        self.path = save(model, folder / "source.onnx", seed)
        try:
            session = stock(self.path)
            self.expected = [session.run(None, feeds) for feeds in self.feeds]
        except Exception as error:
            assert "Subgraph must have the shape set" in str(error) or "_inlfunc_" in str(error)
            pytest.skip("as for about one seed in a hundred, the runtime fails on a Scan's rank or in its own inliner")
        self.names = [output.name for output in session.get_outputs()]

    def check(self, session, what):
        assert [output.name for output in session.get_outputs()] == self.names, what
        for feeds, expected in zip(self.feeds, self.expected, strict=True):
            for found, wanted in zip(session.run(None, feeds), expected, strict=True):
                np.testing.assert_allclose(found, wanted, 1e-5, 1e-5, err_msg=what, strict=True)


@dataclass(frozen=True)
class File:
    path: Path
    needs_library: bool = False

    def after(self, rewrite):
        result, path = rewrite(self.path), self.path.with_stem(f"{self.path.stem}-{rewrite.__name__}")
        result.save(path)
        says_so = any("needs the library" in note for note in result.notes)
        assert not says_so or self.needs_library or rewrite is graphs.move_to_domain
        return File(path, says_so or (self.needs_library and rewrite is not graphs.lower))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_rewrite_keeps_the_results_with_the_library_and_without(seed, tmp_path):
    case = Case(seed, tmp_path)
    for rewrite in REWRITES:
        once = File(case.path).after(rewrite)
        another = random.Random(seed).choice([other for other in REWRITES if other is not rewrite])
        for file in (once, once.after(rewrite), once.after(another)):
            case.check(InferenceSession(file.path, threads=1), file.path.name)
            if not file.needs_library:
                case.check(stock(file.path), f"{file.path.name} on the stock runtime")


@pytest.mark.parametrize("seed", FUSED_SEEDS)
def test_the_results_stay_if_all_that_can_fuse_does(seed, tmp_path, every_region_gains):
    case = Case(seed, tmp_path)
    case.check(InferenceSession(case.path, threads=1, fuse=True), "fused in memory")
    file = File(case.path).after(fuse)
    case.check(InferenceSession(file.path, threads=1), "fused in a file")
    case.check(stock(file.path), "fused in a file, on the stock runtime")


@pytest.mark.parametrize("seed", SEEDS)
def test_the_fallback_keeps_the_results_also_after_a_rewrite(seed, tmp_path):
    case = Case(seed, tmp_path)
    refused = save(generate(seed, needs_fallback=True)[0], tmp_path / "refused.onnx", seed)
    for path in (refused, File(refused).after(REWRITES[seed % len(REWRITES)]).path):
        with pytest.warns(UserWarning, match="Where"):
            session = InferenceSession(path, threads=1)
        case.check(session, path.name)
    graphs.repair(refused).save(tmp_path / "repaired.onnx")
    case.check(stock(tmp_path / "repaired.onnx"), "repaired")
