from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support.scripted import (
    FINISH,
    ScriptedReplica,
    answer,
    saying,
    scripted_server,
    start_and_stall,
)
from tests.support.web import CHAT, GENERATE, HI, web_client
from truedraft_cluster.protocol.engine import SpecStats

IDS = [97, 0xC3, 0xA9, 33, 256]


def untimed(result):
    assert result["meta_info"].pop("e2e_latency") > 0
    return result


def test_a_result_has_sglangs_meta_info(web):
    web.replica.script = saying("aé!")

    result = web.answer(GENERATE, text="hi", rid="r", sampling_params={"sampling_seed": 5})

    assert untimed(result) == {
        "text": "aé!",
        "output_ids": IDS,
        "meta_info": {
            "id": "r",
            "finish_reason": {"type": "stop", "matched": 256},
            "prompt_tokens": 2,
            "completion_tokens": 5,
            "cached_tokens": 0,
            "seed": 5,
            "system_fingerprint": "fp-scripted",
            "exact": True,
            "spec_verify_ct": 2,
            "spec_num_correct_drafts": 3,
            "spec_num_proposed_drafts": 8,
            "spec_accept_rate": 0.375,
            "spec_accept_length": 2.5,
            "spec_correct_drafts_histogram": [0, 1, 1],
        },
    }
    assert web.replica.next_arrival().max_tokens == 128


@pytest.mark.parametrize("tokens", [0, 1])
def test_an_answer_without_a_verification_has_no_spec_fields(web, tokens):
    finish = replace(
        FINISH, reason="length", completion_tokens=1, spec=SpecStats(0, 0, 0, 0, 0, ())
    )
    web.replica.script = lambda request: [replace(answer(request)[0], finish=finish)]

    result = web.answer(GENERATE, input_ids=[1], sampling_params={"max_new_tokens": tokens})

    assert result["output_ids"] == IDS[:tokens]
    assert result["meta_info"]["finish_reason"] == {"type": "length", "length": tokens}
    assert not any(name.startswith("spec_") for name in result["meta_info"])


def test_the_checkpoint_supplies_unset_sampling_and_the_default_length_fits_the_context():
    with (
        scripted_server(ScriptedReplica(), temperature=0.5, top_k=3) as served,
        web_client(served.server.http_address) as web,
    ):
        web.answer(GENERATE, text="hi", sampling_params={"top_k": -1})
        request = served.replica.next_arrival()

    assert (request.sampling.temperature, request.sampling.top_k, request.max_tokens) == (
        0.5,
        0,
        62,
    )


def test_each_prompt_of_a_batch_has_its_own_options(web):
    params = [{"max_new_tokens": 9, "min_new_tokens": 2}, {"regex": "a+", "stop": "x", "n": 2}]

    results = web.answer(
        GENERATE,
        input_ids=[[1], [2, 3]],
        sampling_params=params,
        rid="r",
        return_logprob=[False, True],
        extra_key=["s", "t"],
    )

    metas = [result["meta_info"] for result in results]
    assert [(m["id"], m["prompt_tokens"]) for m in metas] == [("r_0", 1), ("r_1", 2), ("r_1", 2)]
    assert ["output_token_logprobs" in meta for meta in metas] == [False, True, True]
    first, second = web.replica.next_arrival(), web.replica.next_arrival()
    assert (first.max_tokens, first.min_tokens, first.grammar, first.cache_salt) == (
        9,
        2,
        None,
        "s",
    )
    assert (second.stop, second.cache_salt) == (("x",), "t") and "a+" in second.grammar


def test_a_batch_of_one_and_several_choices_give_lists(web):
    assert len(web.answer(GENERATE, text=["hi"])) == 1
    assert [r["text"] for r in web.answer(GENERATE, text="hi", sampling_params={"n": 2})] == [
        "aé!"
    ] * 2


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (None, []),
        (0, [[None, 120, None], [-0.5, 121, None], [-0.5, 122, None]]),
        (1, [[None, 121, None], [-0.5, 122, None]]),
        (3, []),
    ],
)
def test_input_logprobs_begin_where_asked(web, start, expected):
    meta = web.answer(GENERATE, text="xyz", return_logprob=True, logprob_start_len=start)[
        "meta_info"
    ]

    assert meta["input_token_logprobs"] == expected
    assert meta["output_token_logprobs"] == [[-0.5, token, None] for token in IDS]
    assert "output_top_logprobs" not in meta


def test_top_logprobs_may_have_text(web):
    asked = {"logprob_start_len": 0, "top_logprobs_num": 2, "return_text_in_logprobs": True}

    meta = web.answer(GENERATE, text="xy", return_logprob=True, **asked)["meta_info"]

    assert meta["input_top_logprobs"] == [None, [[-0.5, 121, "y"], [-1.5, 122, "z"]]]
    assert meta["output_top_logprobs"][0] == [[-0.5, 97, "a"], [-1.5, 98, "b"]]


def test_a_stream_is_cumulative_and_ends_with_the_unary_result(web):
    asked = {"text": "hi", "rid": "r", "sampling_params": {"sampling_seed": 1}}
    asked |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}

    *running, last = web.events(GENERATE, **asked)

    assert [(e["text"], e["output_ids"]) for e in running] == [("a", IDS[:1]), ("a", IDS[:2])]
    assert [e["meta_info"]["finish_reason"] for e in running] == [None, None]
    assert untimed(last) == untimed(web.answer(GENERATE, **asked))


def test_a_batchs_events_have_indices_and_a_backlog_is_not_repeated(web):
    web.replica.script = saying("x" * 200)

    events = web.events(GENERATE, text=["a", "b"], return_logprob=True, top_logprobs_num=20)

    assert {e["index"]: e["text"] for e in events} == {0: "x" * 200, 1: "x" * 200}
    assert len(events) < 2 * 200


def test_a_request_is_aborted_by_its_id_and_keeps_what_it_has(web):
    web.replica.script = start_and_stall
    with ThreadPoolExecutor() as pool:
        native = pool.submit(web.answer, GENERATE, text="hi", rid="r")
        chat = pool.submit(web.answer, CHAT, messages=HI, request_id="c")
        web.replica.next_arrival(), web.replica.next_arrival()

        taken = web.post(GENERATE, text="hi", rid="r")
        aborted = [web.answer("/abort_request", rid=rid)["aborted"] for rid in ("r", "c", "x")]

    assert (taken.status_code, aborted) == (400, [True, True, False])
    assert native.result()["text"] == "a"
    assert native.result()["meta_info"]["finish_reason"]["type"] == "abort"
    assert (chat.result()["id"], chat.result()["choices"][0]["finish_reason"]) == ("c", "abort")
    assert web.refusal("/abort_request", abort_all=True)["param"] == "abort_all"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"text": None}, "text"),
        ({"text": []}, "text"),
        ({"text": [1]}, "text[0]"),
        ({"input_ids": [1]}, "input_ids"),
        ({"text": None, "input_ids": ["a"]}, "input_ids[0]"),
        ({"text": ["a", "b"], "sampling_params": [{}]}, "sampling_params"),
        ({"rid": ["a", "b"]}, "rid"),
        ({"rid": ""}, "rid"),
        ({"image_data": "cat.png"}, "image_data"),
        ({"top_logprobs_num": 2}, "top_logprobs_num"),
        ({"logprob_start_len": -2}, "logprob_start_len"),
        ({"sampling_params": {"max_tokens": 1}}, "sampling_params.max_tokens"),
        ({"sampling_params": {"ebnf": "a"}}, "sampling_params.ebnf"),
        ({"sampling_params": {"no_stop_trim": True}}, "sampling_params.no_stop_trim"),
        ({"sampling_params": {"regex": "a", "json_schema": "{}"}}, "sampling_params.regex"),
    ],
)
def test_a_bad_field_is_refused_by_name(web, body, param):
    error = web.refusal(GENERATE, **{"text": "hi"} | body)

    assert error["param"] == param and error["message"].startswith(param)


@pytest.mark.parametrize(
    "params", [{"min_new_tokens": 4, "max_new_tokens": 1}, {"top_p": 2}, {"max_new_tokens": 10**9}]
)
def test_a_value_out_of_range_is_named_as_the_client_named_it(web, params):
    error = web.refusal(GENERATE, input_ids=[1], sampling_params=params)

    assert all(name in error["message"] for name in params)
    assert error["param"] in (f"sampling_params.{next(iter(params))}", "input_ids")
