"""`truedraft chat`: a conversation with a model, at a terminal or from a pipe."""

import io
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

from truedraft import Chunk, Client, InvalidRequestError, TruedraftError
from truedraft_cli import output
from truedraft_cli.connection import (
    AccessFlags,
    ServerAddress,
    check_chat_template,
    connect,
    stream_answer,
)
from truedraft_cli.flags.engine import EngineFlags
from truedraft_cli.flags.groups import with_flag_groups, with_model_argument
from truedraft_cli.flags.sampling import (
    Images,
    MaxTokens,
    SamplingFlags,
    Seed,
    Settings,
    Temperature,
)
from truedraft_cli.interrupts import Interrupted
from truedraft_cli.output import CommandError
from truedraft_cli.prompts import Messages, Picture, read_pictures, standard_input, with_pictures

_GOODBYES = ("/bye", "/exit", "/quit")
_HELP = (
    "/clear  Forget the conversation, and keep the system message and the pictures",
    "/bye    Leave, as Ctrl-D does",
    "/help   Show this. Ctrl-C stops an answer, and any other line goes to the model",
)


@with_model_argument
@with_flag_groups
def chat(
    sampling: SamplingFlags,
    access: AccessFlags,
    engine: EngineFlags,
    server: ServerAddress = None,
    system: Annotated[str | None, typer.Option(help="A system message.", metavar="TEXT")] = None,
    images: Images = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.0,
    seed: Seed = None,
) -> None:
    """Talk with a model. /help lists the commands, and /bye leaves."""
    settings = Settings(max_tokens, temperature, seed, options=sampling.keywords())
    pictures, failed = read_pictures(images), False
    standard_input()  # A flag may have used it up.
    with connect(engine, server, access, needs_chat=True) as client:
        check_chat_template(client, settings)
        conversation = _Conversation(client, settings, system, pictures)
        for line in _read_lines():
            command = line.strip().lower()
            if command in _GOODBYES:
                break
            if command == "/clear":
                conversation = _Conversation(client, settings, system, pictures)
                output.note("The conversation starts again.")
            elif command in ("/help", "/?"):
                for text in _HELP:
                    output.note(text)
            elif command:
                try:
                    conversation.say(line)
                except (CommandError, InvalidRequestError) as error:
                    failed = True
                    output.error(str(error))
                except TruedraftError as error:
                    # A person can try again, but a script would go on without this answer.
                    if not _at_a_terminal():
                        raise
                    output.error(str(error))
                except Interrupted as interrupt:
                    if interrupt.number != signal.SIGINT:
                        raise
    if failed and not _at_a_terminal():
        raise typer.Exit(1)


class _Conversation:
    def __init__(
        self, client: Client, settings: Settings, system: str | None, pictures: list[Picture]
    ) -> None:
        self._client = client
        self._settings = settings
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._exchanges: list[Messages] = []
        self._pictures = pictures

    def say(self, text: str) -> None:
        """Streams the answer, forgetting the oldest exchanges if the context has no room.

        A message that the server refuses even by itself raises, and costs no history.
        """
        keep = len(self._exchanges)
        while keep:
            with suppress(InvalidRequestError):
                return self._ask(text, forgotten=len(self._exchanges) - keep)
            keep //= 2  # Forgetting only what must go would leave the answer no room.
        return self._ask(text, forgotten=len(self._exchanges))

    def _ask(self, text: str, forgotten: int) -> None:
        kept = self._exchanges[forgotten:]
        question = {"role": "user", "content": text}
        if not kept:  # The pictures outlast the exchange that first had them.
            [question] = with_pictures([question], self._pictures)
        messages = [*self._opening, *(message for pair in kept for message in pair), question]
        pieces: list[str] = []

        def record(chunk: Chunk) -> str:
            if forgotten and not pieces:
                output.warning(f"the context is full: forgot the oldest {2 * forgotten} messages")
            pieces.append(chunk.text)
            return chunk.text

        try:
            completion = stream_answer(self._client, messages, self._settings, record)
        finally:
            if pieces:  # What the user saw of a stopped answer is part of the conversation.
                answer = {"role": "assistant", "content": "".join(pieces)}
                self._exchanges = [*kept, [question, answer]]
        if completion.finish_reason == "length":
            output.warning(f"the answer was cut off after {len(completion.token_ids)} tokens")


def _at_a_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def _read_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        # A line that is not UTF-8 then fails by itself, and the chat goes on.
        sys.stdin.reconfigure(errors="surrogateescape", newline=None)
    if not _at_a_terminal():
        for number, line in enumerate(sys.stdin, start=1):
            if "\0" in line:
                raise CommandError(f"standard input line {number}: not UTF-8 text")
            yield line.rstrip("\r\n").removeprefix("\ufeff")
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)
    output.note("Ctrl-C stops an answer, /bye leaves, and /help shows more.")
    while True:
        try:
            line = input("> ")
        except EOFError:
            output.write("\n")
            return
        except Interrupted as interrupt:
            # A Ctrl-C that comes just after an answer has ended must not end the chat.
            if interrupt.number != signal.SIGINT:
                raise
            output.write("\n")
        else:
            yield line
