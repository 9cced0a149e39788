import pytest

from tests.workers.ops.harness import make_ops


@pytest.fixture
def ops():
    """The best kernel set. `test_same_bytes.py` holds the others to its bytes."""
    return make_ops()
