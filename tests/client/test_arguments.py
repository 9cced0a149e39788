import numpy as np
import pytest

import truedraft
from tests.support.scripted import scripted_server
from truedraft._requests import encode_chat


@pytest.fixture(scope="module")
def client():
    with scripted_server() as served:
        yield served.client


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "exactly one of .* got none"),
        ({"prompt": "a", "token_ids": [1]}, "got prompt and token_ids"),
        ({"prompt": b"a"}, "prompt must be a string, not bytes"),
        ({"prompt": ["a"]}, "prompt must be a string, not list"),
        ({"prompt": "ab\ud83d"}, r"character 2 is the lone surrogate U\+D83D"),
        ({"messages": "hi"}, "messages must be a list, not str"),
        ({"messages": {"role": "user", "content": "hi"}}, "messages must be a list, not dict"),
        ({"messages": ["hi"]}, r"messages\[0\] must be a dict"),
        ({"messages": [{"role": "user"}]}, r"\['content'\] must be a string"),
        ({"messages": [{"content": "a"}]}, "lacks the key 'role'"),
        ({"messages": [{"role": "user", "content": "a", "nam": "b"}]}, "unknown key 'nam'"),
        ({"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}, "or 'image', not"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}, "key 'function'"),
        ({"messages": [], "tools": [{"name": "add"}]}, r"tools\[0\] lacks the key 'function'"),
        ({"messages": [], "tool_choice": "add"}, "tool_choice must be 'auto', .* not 'add'"),
        ({"messages": [], "chat_template_kwargs": {"a": {1}}}, "cannot be written as JSON"),
        ({"prompt": "a", "tools": []}, "tools needs messages"),
        ({"prompt": "a", "json_schema": {"const": float("nan")}}, "cannot be written as JSON"),
        ({"prompt": "a", "json_schema": int}, "json_schema must be a dict, JSON text or a pyd"),
        ({"prompt": "a", "regex": "a", "choices": ["a"]}, "at most one .* got regex and choices"),
        ({"prompt": "a", "choices": "yes"}, "choices must be a list, not str"),
        ({"prompt": "a", "stop": [1]}, r"stop\[0\] must be a string"),
        ({"prompt": "a", "logprobs": True}, "logprobs must be an integer, not bool"),
        ({"prompt": "a", "top_k": 2**31}, "top_k must fit 32 bits"),
        ({"prompt": "a", "logit_bias": {"one": 1}}, "a key of logit_bias must be an integer"),
        ({"prompt": "a", "logit_bias": {"1": 1, 1: 2}}, "token 1 twice"),
        ({"messages": [{"role": "user", "content": None}]}, r"\['content'\] must be a string"),
        ({"messages": [{"role": "user", "content": "\udc00"}]}, "lone surrogate"),
        ({"token_ids": 5}, "token_ids must be a list, not int"),
        ({"token_ids": [1, -1]}, r"token_ids\[1\] must not be negative"),
        ({"token_ids": [2**32]}, r"below 2\*\*32"),
        ({"token_ids": [1.0]}, "must be an integer, not float"),
        ({"prompt": "a", "max_tokens": -1}, "max_tokens must not be negative"),
        ({"prompt": "a", "max_tokens": True}, "max_tokens must be an integer, not bool"),
        ({"prompt": "a", "seed": -1}, "seed must not be negative"),
        ({"prompt": "a", "seed": 2**64}, r"seed must be below 2\*\*64"),
        ({"prompt": "a", "temperature": "0.5"}, "temperature must be a number, not str"),
        ({"prompt": "a", "temperature": 10**400}, "too large"),
        ({"prompt": "a", "ignore_eos": "no"}, "ignore_eos must be True or False"),
        ({"prompt": "a", "timeout": -1}, "timeout must be 0 or more"),
        ({"prompt": "a", "timeout": float("nan")}, "timeout must be 0 or more"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(client, arguments, cause):
    for call in (client.generate, client.stream):
        with pytest.raises(truedraft.InvalidRequestError, match=cause):
            call(**arguments)


def test_what_other_clients_note_in_a_conversation_changes_nothing():
    def chat(**notes):
        call = {"id": "a", "function": {"name": "f", "arguments": "{}", **notes}}
        messages = [
            {"role": "user", "content": [{"type": "text", "text": "hi", **notes}], **notes},
            {"role": "assistant", "content": None, "reasoning_content": "so", **notes},
            {"role": "assistant", "tool_calls": [notes | call], **notes},
        ]
        return encode_chat({"messages": messages, "tools": [{"function": {"name": "f"}, **notes}]})

    noted = chat(id="b", annotations=[], cache_control={}, provider_specific_fields={"a": 1})
    assert noted == chat() and noted.messages[2].tool_calls[0].id == "a"
    with pytest.raises(truedraft.InvalidRequestError, match="unknown key 'images'"):
        encode_chat({"messages": [{"role": "user", "content": "hi", "images": ["a.png"]}]})


@pytest.mark.parametrize("method", ["generate", "stream", "generate_batch", "tokenize"])
def test_an_unknown_keyword_is_a_type_error(client, method):
    with pytest.raises(TypeError, match=rf"{method}\(\) got an unexpected .* 'topk'"):
        getattr(client, method)("a", topk=None)


def test_a_bad_option_for_a_whole_batch_is_raised(client):
    with pytest.raises(truedraft.InvalidRequestError, match="seed must not be negative"):
        client.generate_batch(["a"], seed=-1)
    with pytest.raises(truedraft.InvalidRequestError, match="requests must be a list, not str"):
        client.generate_batch("abc")


@pytest.mark.parametrize("kind", [truedraft.Client, truedraft.AsyncClient])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"api_key": "key\n"}, "api_key must be .* printable ASCII"),
        ({"tls": "yes"}, "tls must be True or False"),
        ({"root_certificates": "no/such.pem"}, "no/such.pem: no such file"),
        ({"root_certificates": __file__}, "test_arguments.py has no PEM certificate"),
        ({"root_certificates": b""}, "root_certificates has no PEM certificate"),
        ({"max_retries": -1}, "max_retries must not be negative"),
    ],
)
def test_bad_settings_are_refused_when_a_client_is_made(kind, arguments, cause):
    with pytest.raises(truedraft.InvalidRequestError, match=cause):
        kind(**arguments)


def test_numpy_values_and_iterators_are_accepted(client):
    completion = client.generate(
        token_ids=np.arange(3), seed=np.int64(4), temperature=np.float32(1)
    )

    assert (completion.prompt_token_ids, completion.seed) == ((0, 1, 2), 4)
    assert client.generate(token_ids=iter([5, 6])).prompt_token_ids == (5, 6)


@pytest.mark.parametrize("kind", [truedraft.Client, truedraft.AsyncClient])
@pytest.mark.parametrize(
    "address", ["", "localhost", "http://localhost:1", "localhost:0", "localhost:65536", "::1", 80]
)
def test_an_address_must_be_a_host_and_a_port(kind, address):
    with pytest.raises(truedraft.InvalidRequestError, match="HOST:PORT"):
        kind(address)
