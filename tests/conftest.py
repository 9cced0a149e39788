import logging
import signal

import pytest
from hypothesis import settings

from tests.support import grid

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
