"""The child process of `truedraft.LLM` and of `bench`. The SDK's `PrivateServer` is its parent."""

import os
import select
import signal
import threading
import time
from dataclasses import replace

from truedraft._channel import KEY_VARIABLE
from truedraft._private_server import STOP_SECONDS, ready_line
from truedraft_cli import output
from truedraft_cli.connection import private_listener, running_server
from truedraft_cli.flags.engine import EngineFlags
from truedraft_cli.flags.groups import with_flag_groups
from truedraft_cli.flags.serve import ServeFlags
from truedraft_cli.output import CommandError

_PARENT_POLL_SECONDS = 1


@with_flag_groups
def serve_privately(serving: ServeFlags, engine: EngineFlags) -> None:
    """Serve on free ports, with the key in the environment, for as long as the parent lives."""
    if not (key := os.environ.pop(KEY_VARIABLE, "")):
        raise CommandError("only bench and truedraft.LLM run this command: use serve")
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The parent's thread may have blocked some.
    threading.Thread(target=_stop_with_parent, args=(os.getppid(),), daemon=True).start()
    options = replace(engine.options(), replicas=serving.replicas)
    output.show_server_log()
    with running_server(options, private_listener(key), serving.service_options()) as server:
        output.write(ready_line(server.grpc_address, server.http_address))
        server.wait()


def _stop_with_parent(parent: int) -> None:
    """Standard input closes even if the parent is killed, unless a fork of it holds the pipe."""
    while os.getppid() == parent and not select.select([0], [], [], _PARENT_POLL_SECONDS)[0]:
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(STOP_SECONDS)  # Nobody else is left to end a stop that hangs.
    os.kill(os.getpid(), signal.SIGKILL)
