"""Turns protocol messages into results."""

from truedraft._results import Chunk, Completion, FinishReason, ServerInfo, TokenTrace
from truedraft.v1 import generation_pb2 as pb

_FINISH_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
}


class StreamDecoder:
    """Decodes one stream's chunks in order, and joins them for the last one."""

    def __init__(self) -> None:
        self._header = pb.Header()
        self._texts: list[str] = []
        self._choice = pb.Choice()

    def decode(self, response: pb.GenerateStreamResponse) -> Chunk:
        if response.HasField("header"):
            self._header = response.header
        self._texts.append(response.text)
        self._choice.token_ids.extend(response.token_ids)
        self._choice.trace.extend(response.trace)

        completion = None
        if response.HasField("finish"):
            self._choice.text = "".join(self._texts)
            self._choice.finish.CopyFrom(response.finish)
            completion = decode_completion(self._header, self._choice)
        return Chunk(
            choice_index=response.choice_index,
            text=response.text,
            token_ids=tuple(response.token_ids),
            accepted_drafts=response.accepted_drafts,
            accepted_text_length=response.accepted_text_length,
            seed=self._header.seed,
            completion=completion,
        )


def decode_completion(header: pb.Header, choice: pb.Choice) -> Completion:
    finish = choice.finish
    return Completion(
        request_id=header.request_id,
        text=choice.text,
        token_ids=tuple(choice.token_ids),
        prompt_token_ids=tuple(header.prompt_token_ids),
        finish_reason=_FINISH_REASONS[finish.reason],
        seed=header.seed,
        cached_tokens=finish.cached_tokens,
        ttft_seconds=finish.ttft_seconds,
        decode_seconds=finish.decode_seconds,
        spec_verify_ct=finish.spec_verify_ct,
        spec_num_correct_drafts=finish.spec_num_correct_drafts,
        spec_num_proposed_drafts=finish.spec_num_proposed_drafts,
        spec_accept_rate=finish.spec_accept_rate,
        spec_accept_length=finish.spec_accept_length,
        spec_correct_drafts_histogram=tuple(finish.spec_correct_drafts_histogram),
        system_fingerprint=header.system_fingerprint,
        exact=header.exact,
        logits_digest=finish.logits_digest if finish.HasField("logits_digest") else None,
        trace=tuple(_decode_trace(position) for position in choice.trace),
    )


def decode_info(info: pb.GetServerInfoResponse) -> ServerInfo:
    return ServerInfo(
        version=info.version,
        model=info.model,
        drafter=info.drafter if info.HasField("drafter") else None,
        drafter_kind=info.drafter_kind,
        width=info.width,
        tp=info.tp,
        transport=info.transport,
        context_length=info.context_length,
        vocab_size=info.vocab_size,
        dtype=info.dtype,
        kernel_set=info.kernel_set,
        numerics_class=info.numerics_class,
        numerics_version=info.numerics_version,
        exact=info.exact,
        matmul=info.matmul,
        system_fingerprint=info.system_fingerprint,
        rank_cores=tuple(tuple(rank.cores) for rank in info.ranks),
        kv_cache_tokens=info.kv_cache_tokens,
        max_running_requests=info.max_running_requests,
        max_queued_requests=info.max_queued_requests,
        has_chat_template=info.has_chat_template,
        quantization=info.quantization if info.HasField("quantization") else None,
        adaptive_width=info.adaptive_width,
    )


def _decode_trace(position: pb.TokenTrace) -> TokenTrace:
    return TokenTrace(
        token_id=position.token_id,
        digest=position.digest,
        top_ids=tuple(position.top_ids),
        top_logits=tuple(position.top_logits),
        margin=position.top_logits[0] - position.top_logits[1],
    )
