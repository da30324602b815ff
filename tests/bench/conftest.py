import pytest

from slipstream_bench.measures import load


@pytest.fixture(autouse=True)
def short_idle_wait(monkeypatch):
    """Scripted servers do not spin after a request, so the wait would only slow the tests."""
    monkeypatch.setattr(load, "_IDLE_SECONDS", 0.02)
