import pytest
from huggingface_hub import constants

from tests.support.hub import MockHub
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
