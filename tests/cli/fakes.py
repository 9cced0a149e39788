"""A stand-in for the SDK's client, with a model that shouts its prompt back."""

from contextlib import closing
from types import SimpleNamespace

from truedraft import Chunk, Completion, InvalidRequestError, TokenTrace

SERVER = ("--server", "127.0.0.1:50051")
CONTEXT_CHARACTERS = 40


def completion(text, *, digests=None, exact=True, traced=True):
    """A token for each character."""
    token_ids = tuple(map(ord, text))
    trace = tuple(
        TokenTrace(token_id=token, digest=digest, top_ids=(token, 0), top_logits=(3, 1), margin=2)
        for token, digest in zip(token_ids, digests or text, strict=True)
    )
    return Completion(
        request_id="request",
        text=text,
        content=text,
        token_ids=token_ids,
        prompt_token_ids=(1, 2),
        finish_reason="stop",
        seed=5,
        cached_tokens=0,
        ttft_seconds=0.25,
        decode_seconds=0.5,
        spec_verify_ct=len(text) - 1,
        spec_num_correct_drafts=0,
        spec_num_proposed_drafts=0,
        spec_accept_rate=0.0,
        spec_accept_length=1.0,
        spec_correct_drafts_histogram=(len(text) - 1,),
        system_fingerprint="fingerprint",
        exact=exact,
        logits_digest=f"digest of {digests or text}" if traced else None,
        trace=trace if traced else (),
    )


def chunk(text, *, accepted_text_length=0, completion=None):
    return Chunk(
        choice_index=0,
        text=text,
        content=text,
        token_ids=tuple(map(ord, text)),
        accepted_drafts=accepted_text_length,
        accepted_text_length=accepted_text_length,
        seed=5,
        completion=completion,
    )


class FakeClient:
    def __init__(self):
        self.requests = []
        self.prefills = []
        self.exact = True
        self.has_chat_template = True

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def info(self, timeout=None):
        return SimpleNamespace(
            exact=self.exact,
            has_chat_template=self.has_chat_template,
            model="shouter",
            served_model_name="shouter",
            width=4,
        )

    def generate(self, **request):
        self.requests.append(request)
        texts = [request["prompt"]] if "prompt" in request else self.contents(request)
        if len("".join(texts)) > CONTEXT_CHARACTERS:
            raise InvalidRequestError("the prompt is too long")
        return completion(texts[-1].upper(), exact=self.exact, traced=request["trace"])

    def stream(self, on_prefill=None, **request):
        for progress in self.prefills:
            on_prefill(progress)
        return closing(self.chunks(request))

    def chunks(self, request):
        answer = self.generate(**request)
        yield from map(chunk, answer.text[:-1])
        yield chunk(answer.text[-1], completion=answer)

    @staticmethod
    def contents(request):
        return [message["content"] for message in request["messages"]]
