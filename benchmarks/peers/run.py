"""Serves peers on loopback, runs `truedraft bench` against them, and stops them.

Arguments after `--` go to `truedraft bench`. Without any, the peers serve until Ctrl-C.
Their API key is PEERS_API_KEY, or else a random one.
"""

import argparse
import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil

from benchmarks.peers import common, servers
from benchmarks.peers.servers import Server
from benchmarks.peers.settings import ENGINES, Peer, Setup, parse_peer
from truedraft_workers.utils.startup import SetupError

_IDLE_SECONDS = 2
_REMEMBERING_KINDS = ("ngram-mod", "ngram-cache")


def _parser() -> argparse.ArgumentParser:
    settings = "\n".join(
        f"  {name}-{{{','.join(engine.weights)}}}"
        + (f"[-{{{','.join(engine.speculation)}}}]" if engine.speculation else "")
        for name, engine in ENGINES.items()
    )
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.peers.run",
        description=__doc__,
        epilog=f"settings:\n{settings}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    common.add_options(parser)
    parser.add_argument("peers", nargs="+", metavar="PEER", help="'[NAME=]SETTING [FLAGS]'")
    parser.add_argument(
        "--start-timeout", type=float, default=900, help="seconds for each peer (default: 900)"
    )
    return parser


def _check(peers: list[Peer]) -> None:
    names = [peer.name for peer in peers]
    for peer in peers:
        if names.count(peer.name) > 1:
            raise SetupError(f"two peers are named {peer.name}; write one as NAME=SETTING")
        if any(kind in flag for kind in _REMEMBERING_KINDS for flag in peer.flags):
            common.note(f"warning: {peer.name} drafts from earlier answers; send no prompt twice")


def _report_idle(running: list[Server]) -> None:
    before = [server.cpu_seconds() for server in running]
    time.sleep(_IDLE_SECONDS)
    for server, start in zip(running, before, strict=True):
        load = (server.cpu_seconds() - start) / _IDLE_SECONDS
        gigabytes = server.resident_bytes() / 1e9
        common.note(f"{server.name}: {gigabytes:.1f} GB resident, {load:.0%} of a core while idle")
    common.note(f"{psutil.virtual_memory().available / 1e9:.1f} GB of memory is available")


def _bench(running: list[Server], arguments: list[str]) -> int:
    urls = [word for server in running for word in ("--url", f"{server.name}={server.url}")]
    keys = [f"--api-key-env={server.name}={servers.KEY_VARIABLE}" for server in running]
    command = [sys.executable, "-m", "truedraft_cli", "bench", *urls, *keys, *arguments]
    with subprocess.Popen(command, preexec_fn=servers.end_with_parent) as process:
        try:
            status = process.wait()
        finally:
            process.terminate()  # It may have a cluster of its own to stop.
            process.wait()
    return status if status >= 0 else 128 - status


def main() -> int:
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    options, bench_arguments = _parser().parse_intermixed_args(words[:split]), words[split + 1 :]
    setup = Setup(options.folder, options.model, options.draft)
    peers = [parse_peer(text) for text in options.peers]
    _check(peers)
    commands = {peer.name: peer.command(setup) for peer in peers}
    if not (key := os.environ.get(servers.KEY_VARIABLE)):
        key = os.environ[servers.KEY_VARIABLE] = secrets.token_hex()
        if not bench_arguments:
            common.note(f"The peers' API key is {key}")
    with ExitStack() as stack:
        running = []
        # One at a time, so that their peaks of memory while loading do not add up.
        for name, command in commands.items():
            server = stack.enter_context(
                servers.started(name, command, setup.folder.log(name), key)
            )
            server.wait_until_ready(options.start_timeout)
            common.note(f"{name} is ready at {server.url} (process {server.process.pid})")
            running.append(server)
        _report_idle(running)
        while not bench_arguments:
            time.sleep(1)
            for server in running:
                server.check_alive()
        bodies = [
            f"--url-body={peer.name}={json.dumps(peer.engine.body)}"
            for peer in peers
            if peer.engine.body
        ]
        status = _bench(running, [*bodies, *bench_arguments])
        _report_idle(running)  # Again: caches and mapped weights become resident with use.
        return status


if __name__ == "__main__":
    common.exit_with(main)
