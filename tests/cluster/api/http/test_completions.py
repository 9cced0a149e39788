from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support.scripted import FINISH, answer, saying, stay_queued
from tests.support.web import COMPLETIONS, join_chunks


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [
        ("hi", ["hi"]),
        ([104, 105], ["hi"]),
        (["hi", "é"], ["hi", "é"]),
        ([[104, 105], [0xC3, 0xA9]], ["hi", "é"]),
    ],
)
def test_every_form_of_prompt_is_echoed_before_each_of_its_choices(web, prompt, texts):
    body = web.complete(prompt, n=2, echo=True)

    expected = [f"{text}aé!" for text in texts for _ in range(2)]
    assert [(c["index"], c["text"]) for c in body["choices"]] == list(enumerate(expected))
    assert body["usage"]["prompt_tokens"] == 2 * len(texts)
    assert body["usage"]["completion_tokens"] == 10 * len(texts)
    assert web.replica.next_arrival().max_tokens == 16


def test_prompts_without_a_seed_each_report_their_own(web):
    body = web.complete(["a", "b"])

    seeds = [web.replica.next_arrival().sampling.seed for _ in range(2)]
    assert [choice["seed"] for choice in body["choices"]] == seeds
    assert body["seed"] is None


def test_logprobs_cover_the_echo_and_the_answer(web):
    [choice] = web.complete("hi", echo=True, logprobs=2)["choices"]

    logprobs = choice["logprobs"]
    assert logprobs["tokens"] == ["h", "i", "a", "bytes:\\xc3", "bytes:\\xa9", "!", "<|end|>"]
    assert logprobs["text_offset"] == [0, 1, 2, 3, 3, 4, 5]
    assert logprobs["token_logprobs"] == [None] + [-0.5] * 6
    assert logprobs["top_logprobs"][:2] == [None, {"i": -0.5, "j": -1.5}]


def test_the_chosen_token_is_among_the_top_logprobs_even_with_no_alternatives(web):
    assert web.complete(logprobs=0)["choices"][0]["logprobs"]["top_logprobs"][0] == {"a": -0.5}


def test_no_tokens_with_echo_scores_the_prompt_alone(web):
    web.replica.script = lambda r: [replace(answer(r)[0], finish=FINISH)]

    body = web.complete([104, 105], echo=True, logprobs=1, max_tokens=0)

    [choice] = body["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("hi", "length")
    assert choice["logprobs"]["token_logprobs"] == [None, -0.5]
    assert body["usage"]["completion_tokens"] == 0
    assert web.replica.next_arrival().max_tokens == 1


@pytest.mark.parametrize("echo", [False, True])
def test_chunks_joined_equal_the_unary_answer(web, echo):
    asked = {"n": 2, "seed": 3, "echo": echo, "logprobs": 2, "prompt_logprobs": 2}
    asked |= {"prompt": ["hi", "é?"], "return_token_ids": True}

    whole = web.complete(**asked)
    chunks = web.completion_chunks(**asked, stream_options={"include_usage": True})

    assert join_chunks(chunks) == whole["choices"]
    assert chunks[-1]["usage"] == whole["usage"]


def test_a_choice_that_runs_ahead_of_the_first_still_gets_the_prompts_logprobs(web):
    asked = {"n": 2, "seed": 3, "echo": True, "logprobs": 1}
    web.replica.script = stay_queued
    with ThreadPoolExecutor() as pool:
        chunks = pool.submit(web.completion_chunks, **asked)
        first, second = web.replica.next_arrival(), web.replica.next_arrival()
        web.replica.emit([*answer(second), *answer(first)])
    web.replica.script = answer

    assert join_chunks(chunks.result()) == web.complete(**asked)["choices"]


def test_a_large_answer_is_written_as_a_small_one_is(web):
    text = "é word " * 60
    web.replica.script = saying(text, 5)
    chunks = web.completion_chunks(logprobs=20, seed=1)

    [choice] = web.complete(logprobs=20, seed=1)["choices"]

    assert [choice] == join_chunks(chunks) and choice["text"] == text


def test_a_bad_prompt_starts_none_of_its_batch(web):
    error = web.refusal(COMPLETIONS, prompt=["hi", ""], stream=True)

    assert error["param"] == "prompt" and "[1]: the prompt is empty" in error["message"]
    web.complete("next")
    assert bytes(web.replica.next_arrival().prompt_ids) == b"next"
