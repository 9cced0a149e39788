"""How a command reaches a server, and gets answers from it.

The server is either a running one or a private one that the command starts. Either way, the
command talks to it through the SDK.
"""

import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from truedraft import Chunk, Client, Completion, PrefillProgress, TruedraftError
from truedraft._channel import KEY_VARIABLE, SIGNAL_POLL_SECONDS
from truedraft_cli import output
from truedraft_cli.flags.engine import EngineFlags
from truedraft_cli.flags.groups import FlagGroup, usual_spelling
from truedraft_cli.flags.sampling import Settings
from truedraft_cli.output import CommandError, show_progress
from truedraft_cli.prompts import Messages, Prompt
from truedraft_cluster.config import EngineOptions, ListenOptions, ServiceOptions
from truedraft_cluster.runtime.waiting import deferred_signals

if TYPE_CHECKING:
    from truedraft_cluster.server import Server


Outcome = Completion | CommandError | TruedraftError

_CONNECT_TIMEOUT_SECONDS = 10

ServerAddress = Annotated[
    str | None, typer.Option(help="Use a running server's gRPC port.", metavar="HOST:PORT")
]


def _flag(help_text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel="With --server", **settings)


@dataclass(frozen=True, repr=False)
class AccessFlags(FlagGroup):
    """How to get into a running server. What is not given, the SDK takes from the environment."""

    api_key: Annotated[
        str | None, _flag(f"The server's key. Default: ${KEY_VARIABLE}.", metavar="KEY")
    ] = None
    tls: Annotated[bool, _flag("Connect with TLS.", "--tls")] = False
    tls_ca: Annotated[
        Path | None, _flag("Trust these PEM certificates. Implies --tls.", metavar="FILE")
    ] = None
    allow_insecure_key: Annotated[
        bool, _flag("Send a key without TLS beyond loopback.", "--allow-insecure-key")
    ] = False

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
            raise CommandError("--api-key is empty: give the server's key, or remove it")

    def refuse(self, *, but: str | None = None) -> None:
        """Refuses these flags on a command line that names no running server."""
        if unused := [flag for flag in self.given if flag != but]:
            raise CommandError(f"{unused[0]} is for a running server: give --server")


def hide_key(arguments: list[str]) -> list[str]:
    """A command line as it may be shown or saved."""
    shown = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        flag, has_value, _ = argument.partition("=")
        if usual_spelling(previous) == "--api-key":
            shown.append("KEY")
        else:
            is_key = has_value and usual_spelling(flag) == "--api-key"
            shown.append(f"{flag}=KEY" if is_key else argument)
    return shown


@contextmanager
def running_server(
    options: EngineOptions, listen: ListenOptions, service: ServiceOptions
) -> Iterator["Server"]:
    stack = ExitStack()
    try:
        with show_progress() as progress:
            # Ray and transformers take seconds to import, which `--help` and `--server` skip.
            from truedraft_cluster.server import start_server

            server = stack.enter_context(start_server(options, listen, progress, service))
        yield server
    finally:
        with deferred_signals():
            stack.close()


def private_listener(key: str) -> ListenOptions:
    """Even a private server needs a key, since other users of the machine can reach loopback."""
    return ListenOptions(grpc_port=0, http_port=0, api_keys=(key,), private=True)


@contextmanager
def private_client(options: EngineOptions, needs_chat: bool = False) -> Iterator[Client]:
    key = secrets.token_hex()
    with (
        running_server(
            options, private_listener(key), ServiceOptions(needs_chat=needs_chat)
        ) as server,
        Client(server.grpc_address, api_key=key, resume_timeout=0) as client,
    ):
        yield client


@contextmanager
def remote_client(address: str, access: AccessFlags, **settings: Any) -> Iterator[Client]:
    with Client(
        address,
        api_key=access.api_key,
        tls=access.tls,
        root_certificates=access.tls_ca,
        allow_insecure_key=access.allow_insecure_key or None,
        **settings,
    ) as client:
        if not client.info(timeout=_CONNECT_TIMEOUT_SECONDS).exact:
            output.warning(f"{address} is inexact: its output may vary with drafter and batch")
        yield client


def check_one_server(
    engine: EngineFlags, address: str | None, access: AccessFlags, *more: FlagGroup
) -> None:
    """Wants flags for a private server, which `more` are too, or for a running one."""
    if address is None:
        if engine.model is None:
            raise CommandError("give --model to start a server, or --server to use a running one")
        access.refuse()
    elif flags := ", ".join(flag for group in (engine, *more) for flag in group.given):
        raise CommandError(f"{flags} cannot go with --server: a running server has its own engine")


def connect(
    engine: EngineFlags, address: str | None, access: AccessFlags, needs_chat: bool = False
) -> AbstractContextManager[Client]:
    """Checks the options now, and starts or reaches the server on entry."""
    check_one_server(engine, address, access)
    if address is None:
        return private_client(engine.options(), needs_chat)
    return remote_client(address, access)


def are_chats(settings: Settings, prompts: Iterable[Prompt] = ()) -> bool:
    return not any([each.options.get("raw", settings.raw) for each in prompts] or [settings.raw])


def check_chat_template(client: Client, settings: Settings, prompts: Iterable[Prompt] = ()) -> None:
    if are_chats(settings, prompts) and not client.info().has_chat_template:
        raise CommandError("this model has no chat template: use generate or parity with --raw")


@contextmanager
def _stream(client: Client, request: dict[str, Any]) -> Iterator[Iterator[Chunk]]:
    """On a terminal, a long prefill gets a bar, which is gone before the first chunk."""
    bar, progress, is_waiting = ExitStack(), None, sys.stderr.isatty()

    def show(prefill: PrefillProgress) -> None:
        nonlocal progress
        if is_waiting:  # A resumed stream prefills again, in the middle of a line.
            progress = progress or bar.enter_context(show_progress("{} of {} tokens".format, None))
            progress("Reading the prompt", prefill.done_tokens, prefill.total_tokens)

    def read(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        nonlocal is_waiting
        for chunk in chunks:
            is_waiting = False
            bar.close()
            yield chunk

    with bar, client.stream(**request, on_prefill=show) as chunks:
        yield read(chunks)


def stream_answer(
    client: Client,
    content: str | Messages,
    settings: Settings,
    render: Callable[[Chunk], str] = lambda chunk: chunk.text,
) -> Completion:
    """Writes the answer to stdout as it comes, and ends the line however the answer ends."""
    chunk = None
    try:
        with _stream(client, settings.request(content)) as chunks:
            for chunk in chunks:
                output.write(render(chunk))
    finally:
        if chunk is not None:
            output.write("\n")
    assert chunk is not None and chunk.completion is not None
    output.warn_once(chunk.completion.warnings)
    return chunk.completion


def answer_all(
    client: Client,
    prompts: Sequence[Prompt],
    settings: Settings,
    concurrency: int,
    take: Callable[[int, Outcome], None],
) -> None:
    """Gives `take` each prompt's index with its answer, or with why it has none, in input order.

    If this is cut short, `take` still gets the answers that were waiting for an earlier one.
    """

    def answer(prompt: Prompt) -> Outcome:
        try:
            request = settings.of(prompt).request(prompt.content)
            if len(prompts) > 1 or not sys.stderr.isatty():
                return client.generate(**request)
            with _stream(client, request) as chunks:
                return next(chunk.completion for chunk in chunks if chunk.completion)
        except (CommandError, TruedraftError) as error:
            return error

    def deliver(index: int) -> None:
        with deferred_signals():  # A signal must not leave an answer half written.
            outcome = futures.pop(index).result()
            take(index, outcome)
        if isinstance(outcome, Completion):
            output.warn_once(outcome.warnings, prompts[index].origin)

    pool = ThreadPoolExecutor(concurrency)
    futures: dict[int, Future[Outcome]] = {}
    try:
        for index, prompt in enumerate(prompts):
            futures[index] = pool.submit(answer, prompt)
        for index in range(len(prompts)):
            while not futures[index].done():
                wait([futures[index]], SIGNAL_POLL_SECONDS)
            deliver(index)
    finally:
        with deferred_signals():
            # The calls in flight end when the client closes.
            pool.shutdown(wait=False, cancel_futures=True)
            for index, future in list(futures.items()):
                if future.done() and not (future.cancelled() or future.exception()):
                    with suppress(CommandError):  # The first cause is the one to report.
                        deliver(index)


def tokens_per_second(completion: Completion) -> float | None:
    """Decoding speed. The first token comes from prefill, so one token alone has no speed."""
    decoded = len(completion.token_ids) - 1
    return decoded / completion.decode_seconds if decoded else None


def describe_speed(completion: Completion) -> str:
    speed = tokens_per_second(completion)
    if speed is None:
        return "1 token, too few to time"
    text = f"{len(completion.token_ids)} tokens, {speed:.1f} tokens/s"
    if completion.spec_num_proposed_drafts == 0:
        return text
    return f"{text}, {completion.spec_accept_length:.2f} tokens a round"
