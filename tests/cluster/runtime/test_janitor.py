"""A process that holds an engine is stopped at each stage of its life."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from truedraft_cluster.runtime import janitor
from truedraft_cluster.runtime.waiting import deferred_signals

DRIVER = """
import logging, signal, sys, time
from truedraft_cluster.engine import start_engine
from truedraft_cluster.config import EngineOptions

logging.getLogger("truedraft_cluster").setLevel(logging.ERROR)
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    with start_engine(EngineOptions(sys.argv[1], tp=2)):
        print("serving", flush=True)
        time.sleep(600)
except KeyboardInterrupt:
    sys.exit(7)
"""


class Driver:
    def __init__(self, model, temp_root):
        self.temp_root = Path(temp_root)
        self.process = subprocess.Popen(
            [sys.executable, "-c", DRIVER, model],
            env=os.environ | {"TMPDIR": temp_root},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def session(self):
        """The living processes that it started, orphans included, and itself."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.process.pid and process.status() != "zombie":
                    found.append((process, process.name()))
        return found

    def wait_for(self, stage):
        if stage == "serving":
            assert self.process.stdout.readline() == "serving\n"
            return
        name = {"starting Ray": "gcs_server", "loading": "ray::RankActor"}[stage]
        while not any(found.startswith(name) for _, found in self.session()):
            assert self.process.poll() is None
            time.sleep(0.02)


@pytest.fixture
def driver(model):
    # Not pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="td", dir="/tmp") as temp_root:
        driver = Driver(model, temp_root)
        with driver.process:
            yield driver
            for process, _ in driver.session():
                process.kill()


@pytest.mark.parametrize(
    ("stage", "number"),
    [
        ("starting Ray", signal.SIGTERM),
        pytest.param("loading", signal.SIGINT, marks=pytest.mark.full),
        pytest.param("starting Ray", signal.SIGINT, marks=pytest.mark.full),
        pytest.param("loading", signal.SIGTERM, marks=pytest.mark.full),
        pytest.param("serving", signal.SIGINT, marks=pytest.mark.full),
        pytest.param("serving", signal.SIGTERM, marks=pytest.mark.full),
    ],
)
def test_a_signal_to_the_process_group_leaves_nothing_behind(driver, stage, number):
    driver.wait_for(stage)
    (folder,) = driver.temp_root.glob("truedraft-*")
    # As if a rank had been caught between making the rendezvous file and removing it.
    rendezvous_file = Path("/dev/shm") / folder.name
    if stage == "starting Ray":
        rendezvous_file.touch()
    os.killpg(driver.process.pid, number)
    assert driver.process.wait() == 7
    assert driver.session() == []
    assert driver.process.stdout.read() == ""
    assert not folder.exists()
    assert not rendezvous_file.exists()


@pytest.mark.parametrize("stage", ["loading", pytest.param("serving", marks=pytest.mark.full)])
def test_a_driver_that_is_killed_outright_leaves_nothing_behind(driver, stage):
    driver.wait_for(stage)
    (folder,) = driver.temp_root.glob("truedraft-*")
    driver.process.kill()
    deadline = time.monotonic() + 120
    while driver.session() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert driver.session() == []
    assert not folder.exists()


def test_the_janitor_removes_its_paths_and_imports_neither_ray_nor_torch(tmp_path):
    for name in ("node", "node-0", "other"):
        (tmp_path / name).touch()
    command = [sys.executable, "-P", "-X", "importtime", janitor.__file__, tmp_path / "node"]
    log = subprocess.run(command, input="", capture_output=True, text=True, check=True).stderr
    imported = {line.split()[-1] for line in log.splitlines()}
    assert "psutil" in imported and imported.isdisjoint({"ray", "torch"})
    assert [path.name for path in tmp_path.iterdir()] == ["other"]


def test_a_deferred_signal_arrives_after_the_block():
    events = []
    previous = signal.signal(signal.SIGTERM, lambda *_: events.append("signal"))
    try:
        with deferred_signals():
            signal.raise_signal(signal.SIGTERM)
            events.append("work")
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert events == ["work", "signal"]
