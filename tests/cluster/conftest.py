import pytest

from tests.support.scripted import scripted_server


@pytest.fixture
def served():
    with scripted_server() as served:
        yield served
