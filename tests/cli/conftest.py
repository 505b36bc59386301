import pytest

from ort_lite._cli import startup


@pytest.fixture
def no_starts(monkeypatch):
    """For tests of the rest of ``bench``: each start is a new process, which takes a second."""
    monkeypatch.setattr(startup, "measure_start", lambda *unused, **also_unused: startup.Start(0, 0, 0, 0))
