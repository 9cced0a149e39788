import logging
import signal

import pytest
from huggingface_hub import constants
from hypothesis import settings

from tests.support import grid
from tests.support.hub import MockHub

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the big grids whole")


def pytest_configure(config):
    """Background jobs ignore SIGINT and `nohup` ignores SIGHUP, but several tests send them."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    grid.is_full = config.getoption("--full")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--full"):
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
    items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(autouse=True)
def quiet_server_log():
    """A command that ran in this process may have let the server's info lines through."""
    logging.getLogger("truedraft_cluster").setLevel(logging.NOTSET)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Points the hub client at a mock, with an empty cache and no token."""
    hub = MockHub()
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield hub
    hub.stop()
