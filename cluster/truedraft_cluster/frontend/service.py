"""The service that every transport calls: it admits, processes and starts requests."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from transformers import PreTrainedTokenizerFast

from truedraft_cluster.config import ServiceOptions
from truedraft_cluster.engine import Engine
from truedraft_cluster.frontend import executors
from truedraft_cluster.frontend.admission import Dispatcher, RequestHandle
from truedraft_cluster.frontend.chat_template import check_chat_size
from truedraft_cluster.frontend.grammar_check import GrammarChecker
from truedraft_cluster.frontend.images import ImageReader, image_tokens, split_off_pictures
from truedraft_cluster.frontend.input_processor import (
    InputProcessor,
    ProcessedRequest,
    check_admissible,
    choose_seed,
)
from truedraft_cluster.frontend.memory import ID_BYTES, Account, Memory
from truedraft_cluster.frontend.process_pool import (
    FAST_CPU_SECONDS,
    FAST_WORKERS,
    ForkServer,
    OverLimitError,
    ProcessPool,
)
from truedraft_cluster.frontend.reasoning_controls import log_unread_options
from truedraft_cluster.frontend.resume import out_of_context
from truedraft_cluster.frontend.tokenizer import PromptEncoder, Vocabulary
from truedraft_cluster.protocol.errors import (
    InvalidRequestError,
    blaming,
)
from truedraft_cluster.protocol.limits import MAX_BATCH, MAX_TEMPLATE_SECONDS
from truedraft_cluster.protocol.outputs import Delta, join_deltas
from truedraft_cluster.protocol.request import Chat, GenerationRequest, Picture, Prompt
from truedraft_cluster.replicas.pool import ReplicaPool
from truedraft_cluster.structured.detect import detect_formats
from truedraft_cluster.structured.reply_parser import ReplyParser
from truedraft_workers.protocol.rank_config import RankInfo

_LONG_REPLAY_TOKENS = 1024
"""Parsing more than this at once would hold up the event loop."""
_FAST_REQUEST_BYTES = 2**16
_SLOW_WORKERS = 2
_MESSAGE_BYTES = 128
"""Reading one message is about as much work as parsing this many bytes."""

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Generation:
    """A request in flight, as a transport reads it."""

    id: str
    """The client's `request_id`, or else one that the server made. Either can abort it."""
    seed: int
    prompt_ids: tuple[int, ...]
    """Empty if the request was aborted before it had been tokenized."""
    rank: RankInfo
    """Has the system fingerprint, and says whether the answer is exact."""
    parsed: bool
    """Whether reasoning or tool calls are being split out of the text."""
    deltas: AsyncIterator[Delta]
    """Of all choices. It ends when all have finished, or raises a `RequestError`.

    A resumed choice starts with a replayed update, which its client has had already.
    """
    max_tokens: int = 0
    resume_key: str = ""
    """Empty if the answer cannot be resumed."""
    warnings: tuple[str, ...] = ()
    """The parts of a schema that the grammar does not enforce."""

    async def choices(self) -> list[Delta]:
        """Waits for the whole answer, and returns one joined delta for each choice."""
        unfinished: dict[int, list[Delta]] = {}
        choices = []
        async for delta in self.deltas:
            unfinished.setdefault(delta.choice, []).append(delta)
            if delta.update.finish:
                choices.append(join_deltas(unfinished.pop(delta.choice)))
        return sorted(choices, key=lambda delta: delta.choice)


class Service:
    """Sends requests to an engine. Every refusal is a `RequestError`."""

    def __init__(
        self, engine: Engine, tokenizer: PreTrainedTokenizerFast, options: ServiceOptions
    ) -> None:
        self.replica_pool = ReplicaPool(engine.replicas, engine.rebuild, options)
        info, defaults = self.replica_pool.info, engine.target.generation
        vocab_size = engine.target.config.vocab_size
        self.engine = engine
        self.tokenizer = tokenizer
        self.model_name = options.model_name or engine.target.name
        self.formats = detect_formats(tokenizer, options.tool_format, options.reasoning_format)
        self.prompts = PromptEncoder(tokenizer, vocab_size, info.context_length)
        self.dispatcher = Dispatcher(self.replica_pool, options.log_requests)
        self.vocabulary = Vocabulary(tokenizer, vocab_size)
        tokens = image_tokens(engine.target, tokenizer.backend_tokenizer)
        self.images = None if isinstance(tokens, str) else tokens
        settings = vocab_size, self.formats, defaults, info, MAX_TEMPLATE_SECONDS, self.images
        stack = engine.target.stack
        branches = info.prefix_cache and (stack.is_recurrent or stack.reach is not None)
        self._server = ForkServer(partial(InputProcessor, tokenizer, *settings, branches))
        self._server.start()
        self._fast = ProcessPool(
            self._server, FAST_WORKERS, FAST_CPU_SECONDS, _FAST_REQUEST_BYTES, reuse=True
        )
        self._slow = ProcessPool(self._server, _SLOW_WORKERS)
        self._pictures = ImageReader(self._server, tokens, options.allowed_media_domains)
        self._grammars = GrammarChecker(
            tokenizer.backend_tokenizer.to_str(), vocab_size, defaults.eos_token_ids
        )

    @asynccontextmanager
    async def generate(
        self, request: GenerationRequest, account: Account | None = None, stream: bool = True
    ) -> AsyncIterator[Generation]:
        """Starts all the choices of a request, which leaving the block cancels."""
        async with self.generate_all([request], account, stream) as [generation]:
            yield generation

    @asynccontextmanager
    async def generate_all(
        self,
        requests: Sequence[GenerationRequest],
        account: Account | None = None,
        stream: bool = True,
    ) -> AsyncIterator[list[Generation]]:
        """Starts all the requests or none. In a batch, a refusal gives the index of the bad one.

        They belong to the account's tenant. Unless they `stream`, a delta may hold many rounds.
        """
        if account:
            each = executors.in_turns(requests)
            requests = [replace(request, tenant=account.tenant) async for request in each]
        seeds = await _check_batch(requests)
        with ExitStack() as admitted:
            # Admission comes first, so that it bounds the backlog of tokenizing too.
            handles: list[RequestHandle] = []
            for index, request in enumerate(requests):
                with _naming_index(index, requests):
                    slot = self.dispatcher.admit(request.n, request.request_id, account, stream)
                    handles.append(admitted.enter_context(slot))
            # One at a time, so that a large batch takes turns with everyone else.
            outcomes: list[ProcessedRequest | None] = []
            for index, handle in enumerate(handles):
                with _naming_index(index, requests):
                    process = partial(self._process, requests[index], handle, seeds[index])
                    outcomes.append(await handle.unless_ended(process))
            ready = executors.in_turns(zip(requests, handles, seeds, outcomes, strict=True))
            yield [self._start(*arguments) async for arguments in ready]

    def abort(self, request_id: str, tenant: str = "") -> bool:
        """Whether the tenant had it in flight. Its choices end with the reason `abort`."""
        return self.dispatcher.abort(request_id, tenant)

    async def tokenize(
        self, prompt: str | Chat, add_special_tokens: bool, account: Account | None = None
    ) -> tuple[int, ...]:
        """The ids that `generate` would use, even if they are too many for the context."""
        bare, pictures = await self._before_copying(prompt, check_chat_size)

        async def work() -> tuple[int, ...]:
            layouts = (await self._pictures.measure(pictures, account or Account(Memory()))).layouts
            return await self._in_worker(InputProcessor.tokenize, bare, add_special_tokens, layouts)

        return await self._queued(work)

    async def count_tokens(self, request: GenerationRequest, account: Account | None = None) -> int:
        """The length of a chat request's prompt, which a constraint may change."""
        assert isinstance(request.prompt, Chat)
        chat = replace(request.prompt, constrained=request.constraint is not None)
        return len(await self.tokenize(chat, False, account))

    async def detokenize(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        work = partial(self._in_worker, InputProcessor.detokenize, ids, skip_special_tokens)
        return await self._queued(work)

    def token_bytes(self, token_id: int) -> bytes:
        return self.vocabulary.token_bytes(token_id)

    def close(self) -> None:
        self._fast.close()
        self._server.close()
        self._grammars.close()

    async def _before_copying(
        self, prompt: Prompt, check_size: Callable[[Chat], None]
    ) -> tuple[Prompt, dict[str, Picture]]:
        """Refuses an oversized chat and takes out any pictures, since a worker gets a copy."""
        size = 0
        if isinstance(prompt, Chat):
            reasons = self.formats.reasoning != "none"
            log_unread_options(prompt, self.prompts.template_variables, reasons)
            size = _MESSAGE_BYTES * len(prompt.messages)
            await executors.parse(size, partial(check_size, prompt))
        return await executors.parse(size, partial(split_off_pictures, prompt))

    async def _process(
        self, request: GenerationRequest, handle: RequestHandle, seed: int
    ) -> ProcessedRequest:
        bare, pictures = await self._before_copying(request.prompt, self.prompts.check_chat_fits)
        measured = await self._pictures.measure(pictures, handle.account)
        arguments = replace(request, prompt=bare), handle.choice_ids, seed, measured.layouts
        processed = await self._in_worker(InputProcessor.process, *arguments)
        first, account = processed.choices[0], handle.account
        ids = len(first.prompt_ids) + len(first.prediction)
        ids += sum(len(choice.emitted) for choice in processed.choices)
        account.take(account.memory.requests, ID_BYTES * ids + len(first.grammar or ""))
        if first.grammar is not None:
            with blaming("constraint" if request.constraint else "tools"):
                await self._grammars.check(first.grammar)
        if pictures:
            images = await self._pictures.decode(measured, processed.image_starts, account)
            return processed.with_images(images, request.resume)
        return processed

    def _start(
        self,
        request: GenerationRequest,
        handle: RequestHandle,
        seed: int,
        processed: ProcessedRequest | None,
    ) -> Generation:
        rank = self.replica_pool.info.rank
        if processed is None:  # It was aborted first.
            endings = (Delta(index, update, "") async for index, update in handle.updates())
            return Generation(handle.name, seed, (), rank, False, endings)
        self.dispatcher.submit(handle, processed.choices)
        # The ids of tool calls come from the seed, so that a repeated request gets the same ones.
        parser = ReplyParser(processed.shape, str(seed), request.skip_special_tokens)
        return Generation(
            id=handle.name,
            seed=seed,
            prompt_ids=processed.choices[0].prompt_ids,
            rank=rank,
            parsed=processed.shape.parsed,
            deltas=_deltas(handle, processed, parser),
            max_tokens=processed.max_tokens,
            resume_key=processed.resume_key if rank.exact else "",
            warnings=processed.warnings,
        )

    async def _in_worker(self, method: Callable[..., _T], *args: object) -> _T:
        """Calls a method of `InputProcessor`. Large or slow requests wait only for each other."""
        for pool in (self._fast, self._slow):
            with suppress(OverLimitError):
                return await pool.run(method, *args)
        raise InvalidRequestError(
            f"the chat template took more than {MAX_TEMPLATE_SECONDS} s over these messages",
            param="messages",
            loggable="the chat template took too long",
        )

    async def _queued(self, work: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        with self.dispatcher.admit() as handle:
            result = await handle.unless_ended(work)
        assert result is not None, "nobody knows the name by which to abort it"
        return result


async def _deltas(
    handle: RequestHandle, processed: ProcessedRequest, parser: ReplyParser
) -> AsyncIterator[Delta]:
    async for position, update in handle.updates():
        request = processed.choices[position]
        index, finish = request.sampling.choice, update.finish
        # A resumed choice has run out of this server's context. Even if it ended with a stop,
        # that may only be because the limit flushed text that was being held back.
        if finish and finish.completion_tokens == request.max_tokens < processed.max_tokens:
            raise out_of_context(len(request.prompt_ids) + request.max_tokens)
        if len(update.token_ids) > _LONG_REPLAY_TOKENS:
            yield await asyncio.to_thread(parser.feed, index, update)
        else:
            yield parser.feed(index, update)


async def _check_batch(requests: Sequence[GenerationRequest]) -> list[int]:
    """Returns each request's seed."""
    if not requests:
        raise InvalidRequestError("the batch is empty")
    if len(requests) > MAX_BATCH:
        raise InvalidRequestError(
            f"the batch has {len(requests)} requests, over the limit of {MAX_BATCH}"
        )
    seeds = []
    async for index, request in executors.in_turns(enumerate(requests)):
        with _naming_index(index, requests):
            check_admissible(request)
            seeds.append(choose_seed(request.seed))
    if (choices := sum(request.n for request in requests)) > MAX_BATCH:
        raise InvalidRequestError(f"the batch has {choices} choices, over the limit of {MAX_BATCH}")
    return seeds


@contextmanager
def _naming_index(index: int, requests: Sequence[GenerationRequest]) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        if len(requests) == 1:
            raise
        message = f"requests[{index}]: {error}"
        raise type(error)(message, param=error.param, loggable=error.loggable) from None
