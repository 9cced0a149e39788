"""The HTTP routes over a real model, in this process."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.inprocess import inprocess_server
from tests.support.responses import respond, response_events, said
from tests.support.tiny import save_tiny
from tests.support.web import (
    GENERATE,
    MESSAGES,
    join_chat_chunks,
    join_chunks,
    web_client,
    without_nulls,
)

PROMPT = "One, two, three, four, five, six, seven"
ASCII_ONLY = {str(token): -100 for token in range(128, 257)}
OPTIONS = st.fixed_dictionaries(
    {"seed": st.integers(-(2**63), 2**64 - 1), "max_tokens": st.integers(1, 24)},
    optional={
        "temperature": st.sampled_from([0.5, 1.5]),
        "top_p": st.just(0.9),
        "frequency_penalty": st.just(0.5),
        "n": st.integers(1, 3),
        "stop": st.lists(st.text("aeiou \ufffd", min_size=1, max_size=2), max_size=4),
        "logit_bias": st.sampled_from([{"256": 6}, ASCII_ONLY]),
    },
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    target = save_tiny(tmp_path_factory.mktemp("target"))
    drafter = save_tiny(tmp_path_factory.mktemp("drafter"), rms_norm_eps=0.1)
    with inprocess_server(target, drafter, width=4) as served:
        yield served


@pytest.fixture(scope="module")
def web(served):
    with web_client(served.server.http_address) as web:
        yield web


@given(options=OPTIONS)
def test_a_speculating_chat_stream_equals_the_plain_unary_answer(web, options):
    asked = options | {"logprobs": True, "top_logprobs": 2, "return_token_ids": True}

    plain, chunks = web.chat(**asked, width=0), web.chat_chunks(**asked)

    assert without_nulls(join_chat_chunks(chunks)) == without_nulls(plain["choices"])


@given(options=OPTIONS, echo=st.booleans())
def test_a_speculating_completion_stream_equals_the_plain_unary_answer(web, options, echo):
    asked = options | {"prompt": ["a", "é b"], "logprobs": 2, "echo": echo}

    plain, chunks = web.complete(**asked, width=0), web.completion_chunks(**asked)

    assert join_chunks(chunks) == plain["choices"]


def test_offsets_point_at_their_tokens_past_skipped_tokens_and_possible_stops(web):
    asked = {"temperature": 1, "seed": 1, "max_tokens": 200, "ignore_eos": True}
    asked |= {"logit_bias": {"256": 6}, "stop": [f"{c}zzz" for c in "abcdefghijklmnopqrstuvwxy"]}

    [choice] = web.complete("é!", echo=True, logprobs=0, **asked)["choices"]

    logprobs = choice["logprobs"]
    placed = list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))
    assert "<|end|>" in logprobs["tokens"][:-20]
    assert all(choice["text"][offset] == token for token, offset in placed if len(token) == 1)


def test_scoring_a_text_gives_the_logprobs_with_which_it_was_written(web):
    [written] = web.complete([1, 2], logprobs=1, ignore_eos=True, return_token_ids=True)["choices"]
    ids = [1, 2, *written["token_ids"]]

    [scored] = web.complete(ids, logprobs=1, echo=True, max_tokens=0)["choices"]
    native = web.answer(
        GENERATE,
        input_ids=ids,
        sampling_params={"max_new_tokens": 0},
        return_logprob=True,
        logprob_start_len=1,
    )

    expected = written["logprobs"]["token_logprobs"]
    assert scored["logprobs"]["token_logprobs"][2:] == expected
    assert [entry[0] for entry in native["meta_info"]["input_token_logprobs"]] == [None, *expected]


def test_every_protocol_gives_the_same_tokens(served, web):
    options = {"temperature": 0.8, "top_k": 20}
    grpc = served.client.generate(PROMPT, max_tokens=16, seed=5, **options)

    [choice] = web.complete(PROMPT, seed=5, return_token_ids=True, **options)["choices"]
    params = options | {"sampling_seed": 5, "max_new_tokens": 16}
    native = web.events(GENERATE, text=PROMPT, sampling_params=params)[-1]

    assert list(grpc.token_ids) == choice["token_ids"] == native["output_ids"]
    assert grpc.text == choice["text"] == native["text"]


def test_a_repeated_prompt_is_cached_within_its_salt(web):
    def cached(salt):
        usage = web.complete(PROMPT, max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in "aab"] == [0, 32, 0]


def test_messages_answers_as_chat_completions_does_and_its_next_turn_is_cached(web):
    asked = [{"role": "user", "content": PROMPT}]
    options = {"temperature": 0.8, "seed": 5, "logit_bias": ASCII_ONLY, "max_tokens": 40}
    chat = web.chat([{"role": "system", "content": "Count."}, *asked], **options)

    first = web.answer(MESSAGES, system="Count.", messages=asked, cache_salt="turns", **options)
    history = [*asked, first, *asked]
    second = web.answer(MESSAGES, system="Count.", messages=history, cache_salt="turns", **options)

    assert first["content"] == [{"type": "text", "text": chat["choices"][0]["message"]["content"]}]
    assert first["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]
    # The last token of an answer is never run, and only whole pages are cached.
    assert (
        second["usage"]["cache_read_input_tokens"] == (chat["usage"]["total_tokens"] - 1) // 16 * 16
    )


def test_responses_answers_as_chat_completions_does_and_its_next_turn_is_cached(web):
    options = {"temperature": 0.8, "seed": 5, "logit_bias": ASCII_ONLY, "max_output_tokens": 40}
    options |= {"return_token_ids": True, "cache_salt": "responses"}
    chat = web.chat([said("user", PROMPT)], **options | {"cache_salt": "apart"})

    first = response_events(web, PROMPT, **options)[-1]["response"]
    second = respond(web, "Go on.", previous_response_id=first["id"], **options)

    assert first["prompt_token_ids"] == chat["prompt_token_ids"]
    assert first["token_ids"] == chat["choices"][0]["token_ids"]
    cached = second["usage"]["input_tokens_details"]["cached_tokens"]
    assert cached == (first["usage"]["total_tokens"] - 1) // 16 * 16
