"""How fields become a request, and how they are refused."""

import typing

import pytest
from openai.types import Model, completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from tests.support.web import CHAT, COMPLETIONS, GENERATE, HI, conforms, error_of
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS, SamplingParams

PROMPTS = {CHAT: {"messages": HI}, COMPLETIONS: {"prompt": "hi"}}
SCHEMA = {"type": "object", "properties": {"colour": {"type": "string"}}}
both_routes = pytest.mark.parametrize("path", PROMPTS)


def arrival(web, path, **body):
    web.answer(path, **PROMPTS[path], **body)
    return web.replica.next_arrival()


def user(content, **more):
    return {"messages": [{"role": "user", "content": content, **more}]}


@both_routes
def test_every_option_reaches_the_replica(web, path):
    sampling = {"temperature": 1, "top_k": 5, "top_p": 0.5, "min_p": 0.25}
    sampling |= {"presence_penalty": 0.5, "frequency_penalty": -1, "repetition_penalty": 1.5}
    plain = {"max_tokens": 9, "min_tokens": 2, "ignore_eos": True, "width": 3, "cache_salt": "s"}
    plain |= {"prompt_logprobs": 4}
    parts = [{"type": "text", "text": "x"}, {"type": "text", "text": "y"}]

    request = arrival(
        web,
        path,
        **sampling,
        **plain,
        seed=-1,
        logit_bias={"7": -100, "8": 0.5},
        stop="END",
        stop_token_ids=[3],
        skip_special_tokens=False,
        prediction={"type": "content", "content": parts},
    )

    assert request.sampling == SamplingParams(
        **sampling, seed=2**64 - 1, logit_bias=((7, -100), (8, 0.5))
    )
    assert {name: getattr(request, name) for name in plain} == plain
    assert (request.stop, request.stop_token_ids) == (("END",), {3})
    assert (request.shown_special_ids, request.prediction) == ({256}, (120, 121))


def test_either_name_limits_a_chats_tokens(web):
    assert arrival(web, CHAT, max_completion_tokens=3).max_tokens == 3
    assert arrival(web, CHAT, max_completion_tokens=4, max_tokens=4).max_tokens == 4


@pytest.mark.parametrize(
    "spellings",
    [
        [
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            {"structured_outputs": {"json": SCHEMA}},
            {"guided_json": SCHEMA, "response_format": {"type": "text"}},
            {"json_schema": '{"type": "object", "properties": {"colour": {"type": "string"}}}'},
        ],
        [
            {"response_format": {"type": "json_object"}},
            {"structured_outputs": {"json_object": True}},
        ],
        [{"regex": "a+"}, {"guided_regex": "a+"}, {"structured_outputs": {"regex": "a+"}}],
        [{"guided_choice": ["a", "b"]}, {"structured_outputs": {"choice": ["a", "b"]}}],
    ],
)
def test_all_spellings_of_a_constraint_give_one_grammar(web, spellings):
    [grammar] = {arrival(web, path, **body).grammar for path in PROMPTS for body in spellings}

    assert grammar is not None


@pytest.mark.parametrize(
    ("path", "params"), [(CHAT, chat_create_params), (COMPLETIONS, completion_create_params)]
)
def test_every_field_of_the_openai_package_is_known_and_may_be_null(web, path, params):
    names = typing.get_type_hints(params.CompletionCreateParamsStreaming)

    web.answer(path, **dict.fromkeys(names) | PROMPTS[path])
    harmless = {"metadata", "service_tier", "store", "verbosity"}
    for name in {name for name in names if not name.startswith("prompt_cache")} - harmless:
        error = web.refusal(path, **PROMPTS[path] | {name: [[None]]})
        assert error["param"].startswith(name) and error["code"] != "unknown_parameter"


def test_neutral_values_and_labels_are_accepted(web):
    labels = {
        "user": "u",
        "metadata": {"a": "b"},
        "prompt_cache_key": "k",
        "use_beam_search": False,
    }

    web.chat(**labels, store=False, modalities=["text"], functions=[], tools=[], top_logprobs=0)
    web.complete(**labels, best_of=1, suffix="", length_penalty=1.0, stop=[], logit_bias={})


@both_routes
@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"temprature": 1}, "temprature", "not a known field"),
        ({"temperature": True}, "temperature", "must be a number, not a boolean"),
        ({"temperature": -1}, "temperature", "must be from 0"),
        ({"temperature": 10**400}, "temperature", "64 bits"),
        ({"max_tokens": "5"}, "max_tokens", "must be an integer, not a string"),
        ({"max_tokens": 5.5}, "max_tokens", "must be an integer"),
        ({"max_tokens": -1}, "max_tokens", "-1"),
        ({"max_tokens": 2**17}, "max_tokens", "exceed the context length"),
        ({"stream": 1}, "stream", "must be a boolean"),
        ({"n": 0}, "n", "must be from 1"),
        ({"seed": 2**64}, "seed", "64 bits"),
        ({"stop": ["a", 1]}, "stop[1]", "must be a string"),
        ({"stop": ["a"] * 65}, "stop", "at most 64"),
        ({"stop_token_ids": [True]}, "stop_token_ids[0]", "must be an integer"),
        ({"logit_bias": {"٧": 1}}, "logit_bias", "must have token ids as its keys"),  # noqa: RUF001
        ({"logit_bias": {"999": 1}}, "logit_bias", "outside the vocabulary"),
        ({"best_of": 2}, "best_of", "not supported, except as 1"),
        ({"best_of": True}, "best_of", "not supported"),
        ({"use_beam_search": True}, "use_beam_search", "not supported"),
        ({"response_format": {"type": "xml"}}, "response_format.type", "not 'xml'"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
        ({"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar", "not supported"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "with guided_regex"),
        ({"guided_json": "{"}, "guided_json", "not valid JSON"),
        ({"guided_json": {"enum": [0] * 2**17}}, "guided_json", "over the limit"),
        ({"guided_choice": []}, "guided_choice", "empty"),
    ],
)
def test_a_bad_option_is_refused_by_name(web, path, body, param, cause):
    error = web.refusal(path, **PROMPTS[path] | body)

    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"messages": None}, "messages", "is required"),
        ({"messages": []}, "messages", "no messages"),
        ({"messages": ["hi"]}, "messages[0]", "must be an object"),
        (user(None), "messages[0].content", "is required"),
        (user("a", role="robot"), "messages[0].role", "'robot'"),
        (user("a", role="assistant", audio={"id": "a"}), "messages[0].audio", "not supported"),
        (user([{"type": "image_url"}]), "messages[0].content[0].image_url", "required"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type", "'custom'"),
        ({"tool_choice": "any"}, "tool_choice", "'any'"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice.type", "'allowed_tools'"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs is true"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "at most 20, not 21"),
        ({"max_tokens": 0}, "max_tokens", "at least 1"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "differs"),
        ({"web_search_options": {}}, "web_search_options", "not supported"),
    ],
)
def test_a_bad_chat_is_refused_by_name_before_any_stream(web, body, param, cause):
    error = web.refusal(CHAT, **{"messages": HI, "stream": True} | body)

    assert error["param"] == param and cause in error["message"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": 1}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt[1]"),
        ({"prompt": [[1], [1.5]]}, "prompt[1][0]"),
        ({"prompt": [10**30]}, "prompt"),
        ({"prompt": ["a"] * 1025}, "prompt"),
        ({"suffix": "end"}, "suffix"),
        ({"logprobs": True}, "logprobs"),
        ({"echo": True, "logprobs": 1, "prompt_logprobs": 2}, "prompt_logprobs"),
    ],
)
def test_a_bad_completion_is_refused_by_name(web, body, param):
    assert web.refusal(COMPLETIONS, **{"prompt": "hi"} | body)["param"] == param


def test_a_long_prompt_has_the_code_that_clients_look_for(web):
    error = web.refusal(CHAT, **user("a" * 2**17))

    assert (error["param"], error["code"]) == ("messages", "context_length_exceeded")


def test_the_one_model_is_listed_and_others_are_not_found(web):
    listing = web.http.get("/v1/models").json()

    [model] = conforms(listing["data"], list[Model])
    assert (listing["object"], model["id"]) == ("list", "tiny/target")
    assert web.http.get("/v1/models/tiny/target").json() == model
    assert web.openai.models.retrieve("tiny/target").max_model_len == 2**17
    errors = [web.refusal(path, 404, model="gpt", **PROMPTS[path]) for path in PROMPTS]
    for error in [*errors, error_of(web.http.get("/v1/models/gpt"), 404)]:
        assert (error["code"], error["param"]) == ("model_not_found", "model")


@pytest.mark.parametrize("name", SAMPLING_OPTIONS)
def test_every_dialect_takes_every_sampling_option_under_each_of_its_names(web, name):
    option = SAMPLING_OPTIONS[name]
    value = 7 if option.kind is int else (option.low + 3 * min(option.high, 1)) / 4
    for spelling in (name, *option.aliases):
        given = {"temperature": 1, spelling: value}
        web.chat(**given)
        web.complete(**given)
        web.answer(GENERATE, text="hi", sampling_params=given)
        too_low = web.refusal(GENERATE, text="hi", sampling_params={spelling: option.low - 1})

        assert [getattr(web.replica.next_arrival().sampling, name) for _ in range(3)] == [value] * 3
        assert too_low["param"] == f"sampling_params.{spelling}"
