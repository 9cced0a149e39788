"""The commands, and how their failures become one line and an exit status."""

import os
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from truedraft import TruedraftError
from truedraft._private_server import COMMAND as CHILD_COMMAND
from truedraft_cli import output
from truedraft_cli.commands.batch import batch
from truedraft_cli.commands.bench import bench
from truedraft_cli.commands.chat import chat
from truedraft_cli.commands.demo import demo
from truedraft_cli.commands.doctor import doctor
from truedraft_cli.commands.generate import generate
from truedraft_cli.commands.parity import parity
from truedraft_cli.commands.serve import head, serve, worker
from truedraft_cli.commands.serve_privately import serve_privately
from truedraft_cli.commands.train_draft import train_draft
from truedraft_cli.flags.groups import usual_spelling
from truedraft_cli.flags.help import Command, Root
from truedraft_cli.output import CommandError
from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_workers.utils.startup import SetupError

app = typer.Typer(
    cls=Root,
    add_completion=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": usual_spelling,
    },
)
for command in (
    serve,
    generate,
    chat,
    batch,
    parity,
    bench,
    demo,
    train_draft,
    doctor,
    head,
    worker,
):
    app.command(cls=Command)(command)
app.command(CHILD_COMMAND, hidden=True)(serve_privately)


def _show_version(asked: bool) -> None:
    if asked:
        output.write(f"truedraft {version('truedraft')}\n")
        raise typer.Exit


@app.callback()
def _root(
    show_version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """LLM serving with speculative decoding that never changes a bit of the output."""


def run(arguments: list[str]) -> int:
    """Runs a command line and returns its exit status."""
    output.set_up()
    if arguments[:1] == [CHILD_COMMAND]:
        output.set_format("json")  # Its parent reads the log, a refused flag included.
    group = typer.main.get_command(app)
    try:
        # Calling `app` would draw errors in boxes, and take every signal for Ctrl-C.
        with group.make_context("truedraft", arguments or ["--help"]) as context:
            group.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    except typer.TyperException as error:
        output.error(error.format_message())
        return error.exit_code
    except BrokenPipeError:
        _discard_stdout()
        return 128 + signal.SIGPIPE
    except OSError as error:
        _discard_stdout()
        output.error(str(error))
        return 1
    except (CommandError, SetupError, ReplicaLostError, TruedraftError) as error:
        output.error(str(error))
        return 1
    return 0


def _discard_stdout() -> None:
    """Python flushes at exit, and would complain about what could not be written."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
