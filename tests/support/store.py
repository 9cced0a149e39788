"""Groups on several hosts that are all this one."""

import threading

from truedraft_workers.protocol.rank_config import Topology


class MemoryStore:
    """For ranks that are threads of one process."""

    def __init__(self, wait_seconds=60):
        self._notes = {}
        self._changed = threading.Condition()
        self._wait_seconds = wait_seconds

    def post(self, key, value):
        with self._changed:
            self._notes[key] = value
            self._changed.notify_all()

    def read(self, key):
        with self._changed:
            if not self._changed.wait_for(lambda: key in self._notes, self._wait_seconds):
                raise TimeoutError(f"nobody posted {key}")
            return self._notes[key]


def topology_of(ranks_per_host, store=None):
    """Each host has a loopback address of its own."""
    rank_hosts = tuple(host for host, ranks in enumerate(ranks_per_host) for _ in range(ranks))
    addresses = tuple(f"127.0.0.{2 + host}" for host in range(len(ranks_per_host)))
    return Topology(rank_hosts, addresses, store or MemoryStore())
