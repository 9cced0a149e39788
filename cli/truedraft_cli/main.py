"""The entry point."""

import signal
import sys

from truedraft_cli import interrupts


def main() -> int:
    try:
        with interrupts.raised():
            # Imported only now, so that a Ctrl-C during the import is as quiet as any other.
            from truedraft_cli.app import run

            return run(sys.argv[1:])
    except interrupts.Interrupted as interrupt:
        # SIGTERM is how supervisors stop a server, and they take any other status for a crash.
        stopped_server = sys.argv[1:2] == ["serve"] and interrupt.number == signal.SIGTERM
        return 0 if stopped_server else 128 + interrupt.number
