"""A fused session gives the stock runtime's results on generated models, with old opsets, stale shapes and options."""

import os

import numpy as np
import onnxruntime
import pytest
from generated_models import OLD_OPSETS, OPSETS, Options, generate, make_stale

from ort_lite import InferenceSession, graphs
from support import IS_SOAK

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("error:nothing is fused")]

SEEDS = range(int(os.environ.get("ORT_LITE_SEEDS", 150 if IS_SOAK else 3)))


class Stock:
    """What the stock runtime gives. There is nothing to test if it fails."""

    def __init__(self, model, options, all_feeds):
        self.all_feeds = all_feeds
        try:
            self.session = onnxruntime.InferenceSession(model.SerializeToString(), options)
            self.results = [self.session.run(None, feeds) for feeds in all_feeds]
        except Exception as error:
            pytest.skip(f"the stock runtime fails: {error}")

    def check(self, session, what):
        for listing in ("get_inputs", "get_outputs", "get_overridable_initializers"):
            found, wanted = ([x.name for x in getattr(one, listing)()] for one in (session, self.session))
            assert sorted(found) == sorted(wanted), what
        for feeds, results in zip(self.all_feeds, self.results, strict=True):
            for found, wanted in zip(session.run(None, feeds), results, strict=True):
                np.testing.assert_allclose(found, wanted, 1e-4, 1e-4, err_msg=what, strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_fusion_changes_no_result(seed, tmp_path, every_region_gains):
    is_old, is_stale, saves = seed % 3 == 0, seed % 2 == 1, seed % 5 == 2
    model, all_feeds = generate(seed, opsets=OLD_OPSETS if is_old else OPSETS)
    if is_stale:
        make_stale(model, seed)
    maker = Options(model, all_feeds[0], seed)
    stock, options = Stock(model, maker.make(), all_feeds), maker.make()
    if saves:
        options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    for what in ("at first", "with used options, from the cache"):
        session = InferenceSession(model, options, fuse=True)
        stock.check(session, what)
        assert session.get_session_options().graph_optimization_level == maker.level
    if saves:
        stock.check(InferenceSession(tmp_path / "saved.onnx", maker.make(injects=False)), "saved")
    stock.check(onnxruntime.InferenceSession(model.SerializeToString(), options), "on stock, with used options")


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_a_fused_file_may_have_stale_shapes(seed, every_region_gains):
    model, all_feeds = generate(seed)
    make_stale(model, seed)
    stock, file = Stock(model, None, all_feeds), graphs.optimize(model, fuse=True).model
    stock.check(InferenceSession(file, threads=1), "compiled")
    stock.check(onnxruntime.InferenceSession(file.SerializeToString()), "on stock")
