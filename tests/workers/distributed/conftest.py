import pytest

from tests.workers.distributed.groups import wait_at_most


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    wait_at_most(monkeypatch, 60)
