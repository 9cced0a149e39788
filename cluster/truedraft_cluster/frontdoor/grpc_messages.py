"""Conversions between `truedraft.v1` messages and the front door's own types."""

from collections.abc import Sequence
from importlib.metadata import version

from google.protobuf.message import DecodeError

from truedraft.v1 import generation_pb2 as pb
from truedraft_cluster.frontdoor.dispatcher import MAX_QUEUED_REQUESTS
from truedraft_cluster.frontdoor.door import Generation, Service
from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.request import Chat, GenerationRequest, Prompt, Tokens
from truedraft_cluster.messages import Finish, Update

_FINISH_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}


def decode_request(
    kind: type[pb.GenerateRequest | pb.GenerateStreamRequest], wire: bytes
) -> GenerationRequest:
    try:
        request = kind.FromString(wire)
    except DecodeError as error:
        raise InvalidRequestError(f"the request is malformed: {error}") from None
    options = request.options
    return GenerationRequest(
        prompt=_decode_prompt(request.prompt),
        max_tokens=options.max_tokens if options.HasField("max_tokens") else None,
        temperature=options.temperature if options.HasField("temperature") else None,
        seed=options.seed if options.HasField("seed") else None,
        ignore_eos=options.ignore_eos,
        trace=options.trace,
    )


def encode_header(generation: Generation) -> pb.Header:
    return pb.Header(
        request_id=generation.request.id,
        seed=generation.request.sampling.seed,
        prompt_token_ids=generation.request.prompt_ids,
        system_fingerprint=generation.rank.system_fingerprint,
        exact=generation.rank.exact,
    )


def encode_chunk(update: Update, header: pb.Header | None) -> pb.GenerateStreamResponse:
    return pb.GenerateStreamResponse(
        header=header,
        text=update.text,
        token_ids=update.token_ids,
        accepted_drafts=update.accepted_drafts,
        accepted_text_length=update.accepted_text_length,
        trace=_encode_trace(update),
        finish=_encode_finish(update.finish),
    )


def encode_choice(updates: Sequence[Update]) -> pb.Choice:
    return pb.Choice(
        text="".join(update.text for update in updates),
        token_ids=[token for update in updates for token in update.token_ids],
        trace=[position for update in updates for position in _encode_trace(update)],
        finish=_encode_finish(updates[-1].finish),
    )


def encode_info(service: Service) -> pb.GetServerInfoResponse:
    engine = service.engine
    replica = engine.replica.info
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
        max_running_requests=replica.max_running_requests,
        max_queued_requests=MAX_QUEUED_REQUESTS,
        has_chat_template=service.prompts.has_chat_template,
        quantization=engine.options.quantize,
        adaptive_width=engine.options.adapts,
    )


def _decode_prompt(prompt: pb.Prompt) -> Prompt:
    match prompt.WhichOneof("kind"):
        case "text":
            return prompt.text
        case "chat":
            return Chat(prompt.chat.messages)
        case "tokens":
            return Tokens(prompt.tokens.ids)
        case _:
            raise InvalidRequestError("the request has no prompt: give text, chat or tokens")


def _encode_trace(update: Update) -> list[pb.TokenTrace]:
    if not update.trace:
        return []
    return [
        pb.TokenTrace(
            token_id=token,
            digest=position.digest.hex(),
            top_ids=position.top_ids,
            top_logits=position.top_logits,
        )
        for token, position in zip(update.token_ids, update.trace, strict=True)
    ]


def _encode_finish(finish: Finish | None) -> pb.Finish | None:
    if finish is None:
        return None
    return pb.Finish(
        reason=_FINISH_REASONS[finish.reason],
        completion_tokens=finish.completion_tokens,
        ttft_seconds=finish.ttft_seconds,
        decode_seconds=finish.decode_seconds,
        logits_digest=finish.logits_digest,
        spec_verify_ct=finish.spec.verify_ct,
        spec_num_correct_drafts=finish.spec.num_correct_drafts,
        spec_num_proposed_drafts=finish.spec.num_proposed_drafts,
        spec_accept_rate=finish.spec.accept_rate,
        spec_accept_length=finish.spec.accept_length,
        spec_correct_drafts_histogram=finish.spec.correct_drafts_histogram,
    )
