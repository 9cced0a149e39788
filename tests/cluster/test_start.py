"""A start puts off the front door's imports, and still listens before it waits for long."""

import subprocess
import sys

import pytest

from tests.support.tiny import save_tiny
from truedraft_cluster.config import EngineOptions, ListenOptions
from truedraft_cluster.server import start_server
from truedraft_workers.loader import fingerprint

RUNTIME = "truedraft_cluster.runtime"


class ListeningError(Exception):
    pass


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        (
            f"truedraft_cli.app, truedraft_cluster.server, {RUNTIME}.launcher",
            {"torch", "transformers", "fastapi"},
        ),
        ("truedraft_workers.worker.rank", {"transformers", "huggingface_hub"}),
    ],
    ids=["the coordinator, and the server until its ranks load", "a rank"],
)
def test_a_process_imports_no_large_library_that_it_does_without(modules, unwanted):
    code = f"import sys, {modules}; print(*sys.modules)"
    assert not unwanted & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


@pytest.mark.parametrize("wait", ["Downloading", "Hashing"])
def test_the_ports_open_before_a_long_wait_is_reported(wait, hub, tmp_path, monkeypatch):
    def serve_grpc(*arguments):
        raise ListeningError

    monkeypatch.setattr("truedraft_cluster.api.front_door.serve_grpc", serve_grpc)
    monkeypatch.setattr(fingerprint, "_LARGE_BYTES", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    hub.publish("acme/model", folder := save_tiny(tmp_path / "model"))
    options = EngineOptions("acme/model" if wait == "Downloading" else str(folder))
    labels = []
    with (
        pytest.raises(ListeningError),
        start_server(
            options, ListenOptions(grpc_port=0, http_port=0), lambda *r: labels.append(r[0])
        ),
    ):
        pass
    assert not [each for each in labels if each.endswith(".safetensors") or "Hashing" in each]
