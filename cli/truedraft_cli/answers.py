"""Gets answers from a server: one as a stream, or many at once."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

from truedraft import Chunk, Client, Completion, TruedraftError
from truedraft_cli import output
from truedraft_cli.errors import CommandError
from truedraft_cli.prompts import Messages, Prompt
from truedraft_cli.settings import Settings
from truedraft_cluster.runtime.signals import deferred_signals

Outcome = Completion | CommandError | TruedraftError

# A signal that the kernel hands to another thread is acted on only once the main thread wakes.
SIGNAL_POLL_SECONDS = 0.25


def check_chat_template(client: Client, settings: Settings, prompts: Iterable[Prompt] = ()) -> None:
    raw = [prompt.options.get("raw", settings.raw) for prompt in prompts] or [settings.raw]
    if not any(raw) and not client.info().has_chat_template:
        raise CommandError("this model has no chat template: use generate or parity with --raw")


def stream_answer(
    client: Client,
    content: str | Messages,
    settings: Settings,
    render: Callable[[Chunk], str] = lambda chunk: chunk.text,
) -> Completion:
    """Writes the answer to stdout as it comes, and ends the line however the answer ends."""
    chunk = None
    try:
        with client.stream(**settings.request(content)) as chunks:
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
            return client.generate(**settings.of(prompt).request(prompt.content))
        except (CommandError, TruedraftError) as error:
            return error

    def deliver(index: int) -> None:
        with deferred_signals():  # Or an answer could be written by half, or not at all.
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
