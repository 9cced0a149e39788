"""Gets answers from a server: one as a stream, or many at once."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from truedraft import Chunk, Client, Completion, TruedraftError
from truedraft_cli import output
from truedraft_cli.errors import CommandError
from truedraft_cli.prompts import Messages, Prompt
from truedraft_cli.settings import Settings


def check_chat_template(client: Client, settings: Settings) -> None:
    if not settings.raw and not client.info().has_chat_template:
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
    return chunk.completion


def answer_all(
    client: Client, prompts: Sequence[Prompt], settings: Settings, concurrency: int
) -> Iterator[Completion | CommandError | TruedraftError]:
    """Yields each prompt's answer, or why it has none, in input order."""

    def answer(prompt: Prompt) -> Completion | CommandError | TruedraftError:
        try:
            return client.generate(**settings.request(prompt.content))
        except (CommandError, TruedraftError) as error:
            return error

    pool = ThreadPoolExecutor(concurrency)
    try:
        yield from pool.map(answer, prompts)
    finally:
        # After an interrupt, the calls in flight end when the client closes.
        pool.shutdown(wait=False, cancel_futures=True)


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
