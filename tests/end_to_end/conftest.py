import pytest

from tests.support.server import serve
from tests.support.tiny import save_tiny


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """Its context is so long that a request without a limit runs until it is cancelled."""
    return save_tiny(tmp_path_factory.mktemp("target"), max_position_embeddings=2**16)


@pytest.fixture(scope="session")
def drafter(tmp_path_factory):
    """The target's weights with blunter norms, so that some drafts are right and some are not."""
    return save_tiny(tmp_path_factory.mktemp("drafter"), rms_norm_eps=0.1)


@pytest.fixture(scope="session")
def server(target, drafter):
    engine = ("--model", target, "--draft", drafter, "--width", 4, "--max-running-requests", 3)
    with serve(*engine) as running:
        yield running


@pytest.fixture
def client(server):
    with server.client() as connected:
        yield connected
