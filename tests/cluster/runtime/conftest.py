import pytest

from tests.support.tiny import save_tiny


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return str(save_tiny(tmp_path_factory.mktemp("runtime") / "model"))
