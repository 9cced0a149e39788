"""SGLang's `/generate`. Each event of a stream holds all of its choice so far."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial

from truedraft_cluster.frontdoor.door import Generation, Service
from truedraft_cluster.frontdoor.http.endpoint import Call
from truedraft_cluster.frontdoor.http.fields import Fields
from truedraft_cluster.frontdoor.http.logprobs import finite, token_text
from truedraft_cluster.frontdoor.http.parts import Part
from truedraft_cluster.frontdoor.http.sglang_request import GenerateBody, read_generate
from truedraft_cluster.frontdoor.http.unread import refuse_unread_options
from truedraft_cluster.frontdoor.http.wire import Json
from truedraft_cluster.messages import Finish
from truedraft_workers.plan import Logprob

_Entry = tuple[float | None, int, str | None]
"""A logprob, its token, and the token's text if that was asked for."""

# Past this size, a reader that has fallen behind is spared events that the next would repeat.
_ALWAYS_SENT_SIZE = 256


def read_call(model_name: str, fields: Fields) -> Call:
    body = read_generate(fields)
    refuse_unread_options(fields)
    reply = partial(_Reply, body, time.monotonic())
    return Call(body.requests, body.stream, reply)


@dataclass
class _Scores:
    tokens: list[_Entry] = field(default_factory=list)
    tops: list[list[_Entry] | None] = field(default_factory=list)


@dataclass
class _Output:
    text: str = ""
    ids: list[int] = field(default_factory=list)
    input_scores: _Scores = field(default_factory=_Scores)
    output_scores: _Scores = field(default_factory=_Scores)


class _Reply:
    def __init__(
        self,
        body: GenerateBody,
        arrival: float,
        service: Service,
        generations: Sequence[Generation],
    ) -> None:
        self._token_bytes = service.token_bytes
        self._body = body
        self._arrival = arrival
        self._generations = generations
        self._outputs: defaultdict[int, _Output] = defaultdict(_Output)
        self._sizes: Counter[int] = Counter()

    def size(self, part: Part) -> int:
        return self._sizes[part.index] + part.size

    def whole(self, choices: Sequence[Part]) -> object:
        for part in choices:
            self._add(part)
        results = [self._result(part) for part in choices]
        return results if self._body.is_list else results[0]

    def events(self, part: Part) -> list[Json]:
        self._add(part)
        if part.overtaken and self._sizes[part.index] > _ALWAYS_SENT_SIZE:
            return []
        return [self._result(part) | ({"index": part.index} if self._body.is_list else {})]

    def last_events(self) -> list[Json]:
        return []

    def _add(self, part: Part) -> None:
        output, update = self._outputs[part.index], part.delta.update
        self._sizes[part.index] += part.size
        output.text += update.text
        output.ids += update.token_ids
        self._score(output.output_scores, update.logprobs)
        start = self._body.logprob_starts[part.prompt]
        prompt_ids = self._generations[part.prompt].prompt_ids
        if part.first and 0 <= start < len(prompt_ids):
            # SGLang gives no logprob for the token at the start, wherever that is.
            output.input_scores = _Scores([self._entry(prompt_ids[start], None)], [None])
            self._score(output.input_scores, update.prompt_logprobs[start:])

    def _score(self, scores: _Scores, logprobs: Sequence[Logprob]) -> None:
        for each in logprobs:
            scores.tokens.append(self._entry(each.token, each.logprob))
            scores.tops.append([self._entry(*top) for top in each.top])

    def _entry(self, token: int, logprob: float | None) -> _Entry:
        text = token_text(self._token_bytes(token)) if self._body.text_in_logprobs else None
        return None if logprob is None else finite(logprob), token, text

    def _result(self, part: Part) -> Json:
        output, update = self._outputs[part.index], part.delta.update
        generation, top = self._generations[part.prompt], self._body.requests[part.prompt].logprobs
        meta: Json = {
            "id": generation.id,
            "finish_reason": None,
            "prompt_tokens": len(generation.prompt_ids),
            "completion_tokens": len(output.ids),
            "cached_tokens": (update.finish or update).cached_tokens,
            "seed": generation.seed,
            "system_fingerprint": generation.rank.system_fingerprint,
            "exact": generation.rank.exact,
        }
        if generation.warnings:
            meta["warnings"] = generation.warnings
        for side, scores in (("input", output.input_scores), ("output", output.output_scores)):
            if top is not None:
                meta[f"{side}_token_logprobs"] = scores.tokens
            if top:
                meta[f"{side}_top_logprobs"] = scores.tops
        if update.finish is not None:
            meta |= self._ending(update.finish)
        return {"text": output.text, "output_ids": output.ids, "meta_info": meta}

    def _ending(self, finish: Finish) -> Json:
        details: dict[str, Json] = {
            "stop": {"matched": finish.matched_stop},
            "length": {"length": finish.completion_tokens},
            "abort": {"message": "the request was aborted"},
        }
        ending: Json = {
            "finish_reason": {"type": finish.reason, **details[finish.reason]},
            "e2e_latency": time.monotonic() - self._arrival,
        }
        if finish.spec.verify_ct:
            ending |= {f"spec_{name}": value for name, value in asdict(finish.spec).items()}
        return ending
