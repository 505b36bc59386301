"""The requests that the benchmark makes of its models."""

import itertools
import runpy

import pytest

from support import ROOT

MODELS = runpy.run_path(ROOT / "benchmarks/zoo.py")["BY_NAME"]


@pytest.mark.parametrize("name", MODELS)
def test_requests_bring_the_smallest_sizes_and_keep_to_their_bounds(name):
    model = MODELS[name]
    requests = list(itertools.islice(model.random_sizes(), 200))
    for axis, size in model.sizes.items():
        drawn, allowed = {sizes[axis] for sizes in requests}, range(0, size.most + 1, size.step)
        assert set(allowed[:4]) <= drawn <= set(allowed)


def test_a_decoders_inputs_agree_with_each_other():
    feeds = MODELS["decoder"].inputs(batch=2, length=3, past=5)
    assert (feeds["attention_mask"].shape, feeds["keys0"].shape) == ((2, 8), (2, 3, 5, 64))
    assert feeds["position_ids"].tolist() == [[5, 6, 7]] * 2
