import gc
import importlib.util
import os
from pathlib import Path

import onnxruntime
import pytest
from hypothesis import HealthCheck, settings

# Never the user's own cache. The processes that tests start inherit it.
os.environ["ORT_LITE_CACHE"] = os.environ.get("ORT_LITE_TEST_CACHE") or str(Path(__file__).parents[1] / "build/cache")
settings.register_profile(
    "quick", max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
onnxruntime.set_default_logger_severity(4)
gc.set_threshold(50_000)  # with so many packages loaded, the usual rate of collection takes a tenth of the time


def pytest_collection_modifyitems(items):
    if not os.environ.get("ORT_LITE_SOAK"):
        items[:] = [item for item in items if not item.get_closest_marker("soak")]


def pytest_runtest_setup(item):
    """A test needs onnxruntime-extensions if it is marked so, or has that host as a parameter."""
    parameters = item.callspec.id.split("-") if hasattr(item, "callspec") else ()
    needs_it = item.get_closest_marker("extensions") or "extensions" in parameters
    if needs_it and not importlib.util.find_spec("onnxruntime_extensions"):
        pytest.skip("onnxruntime-extensions is not installed")


@pytest.fixture
def no_cached_models(monkeypatch):
    """For a test that patches the compiler, which a cached model would not show."""
    monkeypatch.setattr("ort_lite._session.cache_key.key_of", lambda *arguments, **keywords: None)


@pytest.fixture
def every_region_gains(monkeypatch, no_cached_models):
    """Small models would otherwise keep their nodes."""
    from ort_lite.graphs._fusion import planner

    monkeypatch.setattr(planner, "LEAST_GAIN", -1e30)
    monkeypatch.setattr(planner, "LEAST_SHARE", -1e30)
