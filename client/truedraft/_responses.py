"""Turns protocol messages into results."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import Any

from truedraft._results import (
    Chunk,
    Completion,
    FinishReason,
    PrefillProgress,
    ServerInfo,
    TokenLogprob,
    TokenTrace,
    ToolCall,
    ToolCallDelta,
)
from truedraft.v1 import generation_pb2 as pb

_FINISH_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_ABORT: "abort",
}


class StreamDecoder:
    """Decodes one stream's chunks in order, and gives each choice's last chunk its completion."""

    def __init__(self) -> None:
        self.header = pb.Header()
        """The header of the first call. It is empty until the first chunk arrives."""
        self.finish_reasons: dict[int, FinishReason] = {}
        self._chunks: defaultdict[int, list[Chunk]] = defaultdict(list)
        self._traces: defaultdict[int, list[pb.TokenTrace]] = defaultdict(list)

    def progress(self, index: int) -> pb.ChoiceProgress:
        return pb.ChoiceProgress(
            token_ids=[token for chunk in self._chunks[index] for token in chunk.token_ids],
            digests=[position.digest for position in self._traces[index]],
            finished=index in self.finish_reasons,
        )

    def decode(self, response: pb.GenerateStreamResponse) -> Chunk:
        if response.HasField("header") and not response.header.resumed:
            self.header = response.header
        index = response.choice_index
        chunk = _decode_chunk(response, self.header.seed)
        self._chunks[index].append(chunk)
        self._traces[index].extend(response.trace)
        if not response.HasField("finish"):
            return chunk
        last = pb.Choice(index=index, trace=self._traces.pop(index), finish=response.finish)
        completion = _joined(_decode_choice(self.header, last), self._chunks.pop(index))
        self.finish_reasons[index] = completion.finish_reason
        return replace(chunk, completion=completion)


def decode_response(response: pb.GenerateResponse) -> Completion:
    first, *others = (_decode_choice(response.header, choice) for choice in response.choices)
    return replace(first, other_choices=tuple(others))


def decode_prefill(progress: pb.PrefillProgress) -> PrefillProgress:
    return PrefillProgress(
        done_tokens=progress.done_tokens,
        total_tokens=progress.total_tokens,
        cached_tokens=progress.cached_tokens,
    )


def decode_info(info: pb.GetServerInfoResponse) -> ServerInfo:
    values: dict[str, Any] = {
        "drafter": info.drafter if info.HasField("drafter") else None,
        "quantization": info.quantization if info.HasField("quantization") else None,
        "rank_cores": tuple(tuple(rank.cores) for rank in info.ranks),
    }
    # Every other field is the proto's field of the same name.
    names = {field.name for field in fields(ServerInfo)} - values.keys()
    return ServerInfo(**values, **{name: getattr(info, name) for name in names})


def _decode_chunk(response: pb.GenerateStreamResponse, seed: int) -> Chunk:
    return Chunk(
        choice_index=response.choice_index,
        text=response.text,
        token_ids=tuple(response.token_ids),
        accepted_drafts=response.accepted_drafts,
        accepted_text_length=response.accepted_text_length,
        seed=seed,
        completion=None,
        content=response.content if response.HasField("content") else response.text,
        reasoning=response.reasoning,
        tool_calls=tuple(_decode_call_delta(delta) for delta in response.tool_calls),
        logprobs=_decode_logprobs(response.logprobs),
        prompt_logprobs=_decode_logprobs(response.prompt_logprobs),
    )


def _joined(last: Completion, chunks: Sequence[Chunk]) -> Completion:
    calls: defaultdict[int, list[ToolCallDelta]] = defaultdict(list)
    for chunk in chunks:
        for delta in chunk.tool_calls:
            calls[delta.index].append(delta)
    return replace(
        last,
        text="".join(chunk.text for chunk in chunks),
        token_ids=tuple(token for chunk in chunks for token in chunk.token_ids),
        content="".join(chunk.content for chunk in chunks),
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tool_calls=tuple(_joined_call(deltas) for deltas in calls.values()),
        logprobs=tuple(entry for chunk in chunks for entry in chunk.logprobs),
        prompt_logprobs=tuple(entry for chunk in chunks for entry in chunk.prompt_logprobs),
    )


def _joined_call(deltas: Sequence[ToolCallDelta]) -> ToolCall:
    arguments = "".join(delta.arguments for delta in deltas)
    return ToolCall(id=deltas[0].id or "", name=deltas[0].name or "", arguments=arguments)


def _decode_choice(header: pb.Header, choice: pb.Choice) -> Completion:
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
        content=choice.content if choice.HasField("content") else choice.text,
        reasoning=choice.reasoning,
        reasoning_tokens=finish.reasoning_tokens,
        tool_calls=tuple(
            ToolCall(id=call.id, name=call.name, arguments=call.arguments_json)
            for call in choice.tool_calls
        ),
        matched_stop=_decode_matched_stop(finish),
        logprobs=_decode_logprobs(choice.logprobs),
        prompt_logprobs=_decode_logprobs(choice.prompt_logprobs),
        choice_index=choice.index,
        warnings=tuple(header.warnings),
    )


def _decode_trace(position: pb.TokenTrace) -> TokenTrace:
    return TokenTrace(
        token_id=position.token_id,
        digest=position.digest,
        top_ids=tuple(position.top_ids),
        top_logits=tuple(position.top_logits),
        margin=position.top_logits[0] - position.top_logits[1],
    )


def _decode_logprobs(entries: Iterable[pb.TokenLogprob]) -> tuple[TokenLogprob, ...]:
    return tuple(
        TokenLogprob(
            token_id=entry.token_id,
            logprob=entry.logprob,
            token_bytes=entry.token_bytes,
            top=_decode_logprobs(entry.top),
        )
        for entry in entries
    )


def _decode_call_delta(delta: pb.ToolCallDelta) -> ToolCallDelta:
    return ToolCallDelta(
        index=delta.index,
        arguments=delta.arguments_json,
        id=delta.id if delta.HasField("id") else None,
        name=delta.name if delta.HasField("name") else None,
    )


def _decode_matched_stop(finish: pb.Finish) -> str | int | None:
    if finish.HasField("matched_stop_text"):
        return finish.matched_stop_text
    return finish.matched_stop_token_id if finish.HasField("matched_stop_token_id") else None
