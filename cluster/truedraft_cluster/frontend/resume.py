"""Decides whether this server can go on with a stream that another began."""

import hashlib
import json
import re
import reprlib
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace

from truedraft_cluster.protocol.engine import EngineRequest, ReplicaInfo
from truedraft_cluster.protocol.errors import InvalidRequestError, ResumeError
from truedraft_cluster.protocol.limits import check_size, check_tokens
from truedraft_cluster.protocol.request import Progress, Resume
from truedraft_cluster.structured.reply_parser import ReplyShape
from truedraft_workers.protocol.image import Image
from truedraft_workers.protocol.sampling_params import SamplingParams

_DIGEST = re.compile(r"(?:[0-9a-f]{2}){1,64}")


def check_server(resume: Resume, max_tokens: int, replica: ReplicaInfo) -> None:
    if not replica.rank.exact:
        raise ResumeError("this server is inexact, so the rest of the answer could differ")
    if resume.fingerprint != replica.rank.system_fingerprint:
        raise ResumeError(
            f"this server's fingerprint is {replica.rank.system_fingerprint}, "
            f"and the stream's is {resume.fingerprint[:100]!r}"
        )
    longest = max((len(progress.token_ids) for progress in resume.choices), default=0)
    if len(resume.prompt_ids) + min(longest, max_tokens - 1) >= replica.context_length:
        raise out_of_context(replica.context_length)


def out_of_context(context_length: int) -> ResumeError:
    return ResumeError(f"the stream needs more than this server's context of {context_length}")


def check_same_prompt(resume: Resume, ids: tuple[int, ...]) -> None:
    if tuple(resume.prompt_ids) != ids:
        raise ResumeError(
            "this server makes other tokens of the prompt: its chat template or tokenizer differs"
        )


def check_same_key(resume: Resume, key: str) -> None:
    if resume.key != key:
        raise ResumeError(
            "the options or pictures are not those with which the stream began: either the "
            "request has changed, or this server has another generation config, chat template or "
            "reply format"
        )


def resume_key(
    request: EngineRequest,
    shape: ReplyShape,
    tool_format: str,
    eos_token_ids: Collection[int],
    dated_template: str,
) -> str:
    """A hash of all that decides an answer or how it is split, apart from the weights.

    A stream may resume on a later release, so the keys are the API's names, in sorted order, and
    an option at its default is left out.
    """
    defaults = asdict(SamplingParams())
    sampling = {k: v for k, v in asdict(request.sampling).items() if v != defaults[k]}
    settings = sampling | {
        "prompt_ids": request.prompt_ids,
        "chat_template": dated_template,
        "grammar": request.grammar,
        "trace": request.trace,
        "max_tokens": request.max_tokens,
        "min_tokens": request.min_tokens,
        "ignore_eos": request.ignore_eos,
        "eos_token_ids": sorted(eos_token_ids),
        "stop": request.stop,
        "stop_token_ids": sorted(request.stop_token_ids),
        "shown_special_ids": sorted(request.shown_special_ids),
        "reasoning": shape.reasoning,
        "tool_format": shape.calls and tool_format,
        "marker_ids": dict(shape.marker_ids),
    }
    if request.budget:
        settings["reasoning_budget"] = [request.budget.tokens, request.budget.closings]
    if shape.continues:
        settings["continue_final_message"] = True
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:32]


def key_with_images(key: str, images: Sequence[Image]) -> str:
    """It covers the decoded pixels, since another server's decoder or a URL may give others."""
    described = [key, *([image.start, image.digest.hex()] for image in images)]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:32]


def continued(progress: Progress, request: EngineRequest, vocab_size: int) -> EngineRequest:
    """Returns the request with the tokens that the client already has."""
    name, ids = f"resume.choices[{progress.index}]", progress.token_ids
    check_size(name, ids, request.max_tokens, "tokens")
    if len(progress.digests) != (needed := len(ids) if request.trace else 0):
        raise InvalidRequestError(
            f"{name} has {len(progress.digests)} digests, not {needed}: "
            "a traced request has one for each token, and any other has none",
            param=name,
        )
    check_tokens(name, ids, vocab_size)
    for digest in progress.digests:
        if not _DIGEST.fullmatch(digest):
            raise InvalidRequestError(
                f"{name} has {reprlib.repr(digest)}, which is not a digest", param=name
            )
    digests = tuple(map(bytes.fromhex, progress.digests))
    return replace(request, emitted=tuple(ids), emitted_digests=digests)
