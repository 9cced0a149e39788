"""The entry point. It imports little, so that signals are handled from the very start."""

import os
import signal
import sys

from truedraft_cli import interrupts
from truedraft_workers.utils.startup import importing


def main() -> int:
    # gRPC would write a line of its own to stderr for every failed TLS handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Its fork handlers would run, to no purpose, each time that Ray starts a process.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    arguments = with_command(sys.argv[1:])
    try:
        with interrupts.raised():
            # Imported only now, so that a Ctrl-C during the import is as quiet as any other.
            with importing():
                from truedraft_cli.app import run

            return run(arguments)
    except interrupts.Interrupted as interrupt:
        # SIGTERM is how supervisors stop a server, and they take any other status for a crash.
        is_server = arguments[:1] in (["serve"], ["head"], ["worker"])
        return 0 if is_server and interrupt.number == signal.SIGTERM else 128 + interrupt.number


def with_command(arguments: list[str]) -> list[str]:
    """Puts `serve` before a launch line of SGLang, which is known by its `--model-path`."""
    flags = [argument.partition("=")[0] for argument in arguments]
    launches = "--model-path" in flags and arguments[0].startswith("--")
    return ["serve", *arguments] if launches else arguments
