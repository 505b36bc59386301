"""Every rewrite keeps the stock runtime's results on generated models, also when it is applied twice.

ORT_LITE_SEEDS=3000 tries that many.
"""

import os
import random

import numpy as np
import pytest
from generated_models import generate, save

from ort_lite import InferenceSession, graphs
from support import stock

# A function from a model to a Rewrite joins here.
REWRITES = [
    graphs.optimize,
    graphs.lower,
    graphs.move_to_domain,
]
QUICK_SEEDS, ALL_SEEDS = 12, int(os.environ.get("ORT_LITE_SEEDS", 60))
SEEDS = [pytest.param(seed, marks=[pytest.mark.sweep] if seed >= QUICK_SEEDS else []) for seed in range(ALL_SEEDS)]


class Case:
    def __init__(self, seed, folder):
        model, self.feeds = generate(seed)
        self.path = save(model, folder / "source.onnx", seed)
        session = stock(self.path)
        self.names = [output.name for output in session.get_outputs()]
        try:
            self.expected = [session.run(None, feeds) for feeds in self.feeds]
        except Exception as error:
            assert "Subgraph must have the shape set" in str(error)
            pytest.skip("as for about one seed in a hundred, the runtime cannot infer the rank that a Scan gives")

    def check(self, session, what):
        assert [output.name for output in session.get_outputs()] == self.names, what
        for feeds, expected in zip(self.feeds, self.expected, strict=True):
            for found, wanted in zip(session.run(None, feeds), expected, strict=True):
                np.testing.assert_allclose(found, wanted, 1e-5, 1e-5, err_msg=what, strict=True)


def rewritten(path, rewrite):
    rewrite(path).save(result := path.with_name(f"{path.stem}-{rewrite.__name__}.onnx"))
    return result


@pytest.mark.parametrize("seed", SEEDS)
def test_a_rewrite_keeps_the_results_with_the_library_and_without(seed, tmp_path):
    case = Case(seed, tmp_path)
    for rewrite in REWRITES:
        once = rewritten(case.path, rewrite)
        another = random.Random(seed).choice([other for other in REWRITES if other is not rewrite])
        for path in (once, rewritten(once, rewrite), rewritten(once, another)):
            case.check(InferenceSession(path, threads=1), path.name)
            case.check(stock(path), f"{path.name} on the stock runtime")


@pytest.mark.parametrize("seed", SEEDS)
def test_the_fallback_keeps_the_results_also_after_a_rewrite(seed, tmp_path):
    case = Case(seed, tmp_path)
    refused = save(generate(seed, needs_fallback=True)[0], tmp_path / "refused.onnx", seed)
    for path in (refused, rewritten(refused, REWRITES[seed % len(REWRITES)])):
        with pytest.warns(UserWarning, match="Where"):
            session = InferenceSession(path, threads=1)
        case.check(session, path.name)
