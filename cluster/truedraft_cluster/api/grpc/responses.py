"""Writes the front door's answers as `truedraft.v1` messages."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version

import grpc

from truedraft.v1 import generation_pb2 as pb
from truedraft_cluster.api import auth
from truedraft_cluster.frontend.service import Generation, Service
from truedraft_cluster.protocol import errors
from truedraft_cluster.protocol.engine import Finish, Update
from truedraft_cluster.protocol.limits import MAX_QUEUED_REQUESTS
from truedraft_cluster.protocol.outputs import Delta
from truedraft_cluster.protocol.request import Resume
from truedraft_workers.protocol.plan import Logprob

_FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "abort": pb.FINISH_REASON_ABORT,
}
_STATUSES = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    auth.AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    auth.ForeignOriginError: grpc.StatusCode.PERMISSION_DENIED,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.ResumeError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
}
KEEP_ALIVE = pb.GenerateStreamResponse(keep_alive=pb.KeepAlive()).SerializeToString()

_TokenBytes = Callable[[int], bytes]


class GrpcError(errors.RequestError):
    """A failure that only gRPC has a status for."""

    def __init__(self, status: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, slots=True)
class Answer:
    generation: Generation
    choices: Sequence[Delta]

    @property
    def size(self) -> int:
        return len(self.generation.prompt_ids) + sum(size_of(each.update) for each in self.choices)


def size_of(update: Update) -> int:
    """About how many bytes it takes on the wire."""
    entries = len(update.trace) + sum(
        len(logprobs) * (1 + len(logprobs[0].top))
        for logprobs in (update.logprobs, update.prompt_logprobs)
        if logprobs
    )
    return len(update.token_ids) + 16 * entries


def status_of(error: errors.RequestError) -> grpc.StatusCode:
    if isinstance(error, GrpcError):
        return error.status
    matching = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return next(matching, grpc.StatusCode.INTERNAL)


class ChunkEncoder:
    """Encodes one stream's deltas, in order."""

    def __init__(
        self, generation: Generation, token_bytes: _TokenBytes, resume: Resume | None = None
    ) -> None:
        self._header: pb.Header | None = _header(generation, resumed=resume is not None)
        # A request that was aborted before it was resolved counts only its unfinished choices.
        self._renumbered = resume.choices if resume and not generation.prompt_ids else None
        self._token_bytes = token_bytes
        self._reasoning_tokens: dict[int, int] = {}

    def encode(self, delta: Delta) -> bytes | None:
        """Returns None for a replayed delta, which the client has had already."""
        if prefill := delta.update.prefill:
            progress = pb.PrefillProgress(
                done_tokens=prefill.done, total_tokens=prefill.total, cached_tokens=prefill.cached
            )
            return pb.GenerateStreamResponse(prefill=progress).SerializeToString()
        if self._renumbered:
            delta = replace(delta, choice=self._renumbered[delta.choice].index)
        reasoning_tokens = self._reasoning_tokens.get(delta.choice, 0) + delta.reasoning_tokens
        self._reasoning_tokens[delta.choice] = reasoning_tokens
        if delta.update.replayed:
            return None
        update, header, self._header = delta.update, self._header, None
        chunk = pb.GenerateStreamResponse(
            header=header,
            choice_index=delta.choice,
            text=update.text,
            token_ids=update.token_ids,
            accepted_drafts=update.accepted_drafts,
            accepted_text_length=update.accepted_text_length,
            finish=_finish(update.finish, reasoning_tokens),
            content=delta.content,
            reasoning=delta.reasoning,
        )
        for call in delta.tool_calls:
            chunk.tool_calls.add(
                index=call.index, id=call.id, name=call.name, arguments_json=call.arguments
            )
        _add_positions(chunk, update, self._token_bytes)
        return chunk.SerializeToString()


def encode_answer(answer: Answer, token_bytes: _TokenBytes) -> bytes:
    response = pb.GenerateResponse()
    _fill(response, answer, token_bytes)
    return response.SerializeToString()


def encode_batch(
    outcomes: Iterable[Answer | errors.RequestError], token_bytes: _TokenBytes
) -> bytes:
    # Messages laid end to end merge, so no one call has to hold the GIL for the whole batch.
    return b"".join(_batch_of_one(outcome, token_bytes) for outcome in outcomes)


def encode_info(service: Service) -> pb.GetServerInfoResponse:
    engine = service.engine
    replica = service.replica_pool.info
    return pb.GetServerInfoResponse(
        version=version("truedraft"),
        model=engine.target.name,
        drafter=engine.draft.name if engine.draft else None,
        drafter_kind=replica.drafter_kind,
        width=replica.width,
        tp=replica.tp,
        transport=replica.transport,
        context_length=replica.context_length,
        vocab_size=engine.target.config.vocab_size,
        dtype=engine.options.dtype,
        kernel_set=replica.rank.kernel_set,
        numerics_class=replica.rank.numerics_class,
        numerics_version=replica.rank.numerics_version,
        exact=replica.rank.exact,
        matmul=replica.rank.matmul,
        system_fingerprint=replica.rank.system_fingerprint,
        ranks=[pb.Rank(cores=cores) for cores in replica.rank_cores],
        kv_cache_tokens=replica.kv_cache_tokens,
        max_running_requests=service.replica_pool.max_running_requests,
        max_queued_requests=MAX_QUEUED_REQUESTS,
        has_chat_template=service.prompts.has_chat_template,
        quantization=engine.options.quantize,
        adaptive_width=engine.options.adapts,
        served_model_name=service.model_name,
        max_width=replica.widest,
        prefix_cache=replica.prefix_cache,
        tool_format=service.formats.tool,
        reasoning_format=service.formats.reasoning,
        replicas=len(engine.replicas),
        hosts=len({host for each in engine.replicas for host in each.info.rank_hosts}) or 1,
        takes_images=service.images is not None,
        max_image_tokens=service.images.processing.max_tokens if service.images else 0,
    )


def _batch_of_one(outcome: Answer | errors.RequestError, token_bytes: _TokenBytes) -> bytes:
    batch = pb.GenerateBatchResponse()
    if isinstance(outcome, Answer):
        _fill(batch.results.add().response, outcome, token_bytes)
    else:
        error = pb.BatchError(code=status_of(outcome).value[0], message=str(outcome))
        batch.results.add(error=error)
    return batch.SerializeToString()


def _fill(response: pb.GenerateResponse, answer: Answer, token_bytes: _TokenBytes) -> None:
    response.header.CopyFrom(_header(answer.generation))
    for choice in answer.choices:
        update = choice.update
        message = response.choices.add(
            index=choice.choice,
            text=update.text,
            token_ids=update.token_ids,
            finish=_finish(update.finish, choice.reasoning_tokens),
            content=choice.content,
            reasoning=choice.reasoning,
        )
        for call in choice.tool_calls:
            message.tool_calls.add(id=call.id, name=call.name, arguments_json=call.arguments)
        _add_positions(message, update, token_bytes)


def _header(generation: Generation, resumed: bool = False) -> pb.Header:
    return pb.Header(
        request_id=generation.id,
        seed=generation.seed,
        prompt_token_ids=generation.prompt_ids,
        system_fingerprint=generation.rank.system_fingerprint,
        exact=generation.rank.exact,
        refuses_unknown_fields=True,
        max_tokens=generation.max_tokens,
        resume_key=generation.resume_key,
        resumed=resumed,
        warnings=generation.warnings,
    )


def _add_positions(
    message: pb.Choice | pb.GenerateStreamResponse, update: Update, token_bytes: _TokenBytes
) -> None:
    """Adds entry by entry, because one long copy would hold the GIL and stall the event loop."""
    for token, position in zip(update.token_ids, update.trace, strict=bool(update.trace)):
        message.trace.add(
            token_id=token,
            digest=position.digest.hex(),
            top_ids=position.top_ids,
            top_logits=position.top_logits,
        )
    for logprob in update.logprobs:
        _fill_logprob(message.logprobs.add(), logprob, token_bytes)
    for logprob in update.prompt_logprobs:
        _fill_logprob(message.prompt_logprobs.add(), logprob, token_bytes)


def _fill_logprob(entry: pb.TokenLogprob, logprob: Logprob, token_bytes: _TokenBytes) -> None:
    entry.token_id, entry.logprob = logprob.token, logprob.logprob
    entry.token_bytes = token_bytes(logprob.token)
    for token, value in logprob.top:
        entry.top.add(token_id=token, logprob=value, token_bytes=token_bytes(token))


def _finish(finish: Finish | None, reasoning_tokens: int) -> pb.Finish | None:
    if finish is None:
        return None
    message = pb.Finish(
        reason=_FINISH_REASONS[finish.reason],
        completion_tokens=finish.completion_tokens,
        cached_tokens=finish.cached_tokens,
        ttft_seconds=finish.ttft_seconds,
        decode_seconds=finish.decode_seconds,
        logits_digest=finish.logits_digest,
        spec_verify_ct=finish.spec.verify_ct,
        spec_num_correct_drafts=finish.spec.num_correct_drafts,
        spec_num_proposed_drafts=finish.spec.num_proposed_drafts,
        spec_accept_rate=finish.spec.accept_rate,
        spec_accept_length=finish.spec.accept_length,
        spec_correct_drafts_histogram=finish.spec.correct_drafts_histogram,
        reasoning_tokens=reasoning_tokens,
    )
    if isinstance(finish.matched_stop, str):
        message.matched_stop_text = finish.matched_stop
    elif finish.matched_stop is not None:
        message.matched_stop_token_id = finish.matched_stop
    return message
