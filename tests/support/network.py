"""Hosts that are network namespaces, joined to nothing or to each other by a cable."""

import asyncio
import ctypes
import os
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import pytest

_CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class NetHost:
    pid: int
    """Of a process that holds the namespace, which has no name and so cannot be left behind."""
    address: str

    @property
    def prefix(self):
        """Before a command, to run it on this host."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def ip(self, *arguments):
        subprocess.run([*self.prefix, "ip", *arguments], check=True, capture_output=True)

    def plug(self, plugged):
        self.ip("link", "set", "cable", "up" if plugged else "down")

    def enter(self):
        """Moves the calling thread here. A socket stays in the namespace that it was made in."""
        with open(f"/proc/{self.pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0

    @contextmanager
    def forwarded(self, address):
        """Yields an address on the test's loopback that leads to this one on the host's."""
        listener = socket.create_server(("127.0.0.1", 0))
        with _relaying(listener, address, self.enter):
            yield f"127.0.0.1:{listener.getsockname()[1]}"

    def reaching(self, address, port):
        """Within the block, this port of the host's loopback leads to an address on the test's."""
        with ThreadPoolExecutor(1, initializer=self.enter) as inside:
            listener = inside.submit(socket.create_server, ("127.0.0.1", port)).result()
        return _relaying(listener, address)


@contextmanager
def _relaying(listener, address, on_thread_start=lambda: None):
    host, port = address.split(":")
    loop, over = asyncio.new_event_loop(), asyncio.Event()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(host, port)
        await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))

    async def serve():
        async with await asyncio.start_server(relay, sock=listener):
            await over.wait()

    def run():
        on_thread_start()
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(serve())

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(over.set)
        thread.join()


async def _copy(reader, writer):
    with suppress(OSError, asyncio.CancelledError):
        while data := await reader.read(2**16):
            writer.write(data)
    writer.close()


@contextmanager
def _namespace():
    if os.geteuid() or not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("network namespaces need root, iproute2 and util-linux")
    command = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as holder:
        if holder.stdout.readline() != "up\n":
            pytest.skip(f"cannot make a network namespace: {holder.stderr.read().strip()}")
        yield holder.pid


@contextmanager
def lone_host():
    """It has only loopback."""
    with _namespace() as pid:
        yield NetHost(pid, "127.0.0.1")


@contextmanager
def two_hosts():
    with ExitStack() as stack:
        hosts = [NetHost(stack.enter_context(_namespace()), f"10.77.0.{n}") for n in (1, 2)]
        peer = ("peer", "name", "cable", "netns", str(hosts[1].pid))
        try:
            hosts[0].ip("link", "add", "cable", "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make a veth pair: {error.stderr.decode().strip()}")
        for host in hosts:
            host.ip("address", "add", f"{host.address}/24", "dev", "cable")
            host.plug(True)
        yield hosts
