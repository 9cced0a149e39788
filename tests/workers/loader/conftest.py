import pytest

from tests.support.tiny import save_tiny, save_tiny_dflash
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.utils.startup import SetupError


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))


@pytest.fixture
def llama(tmp_path):
    return save_tiny(tmp_path / "llama")


@pytest.fixture
def dflash(tmp_path, llama):
    return save_tiny_dflash(tmp_path / "dflash", llama)


@pytest.fixture
def refusal():
    """Opens a checkpoint that must be refused in one line, and gives the cause."""

    def cause(name, revision=None):
        with pytest.raises(SetupError) as caught:
            open_checkpoint(str(name), revision)
        (line,) = str(caught.value).splitlines()
        assert line.startswith(f"{name}: ")
        return line.removeprefix(f"{name}: ")

    return cause
