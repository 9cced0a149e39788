import pytest


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    for module in ("shared_memory", "meeting"):
        monkeypatch.setattr(f"truedraft_workers.comm.{module}.WAIT_SECONDS", 60)
