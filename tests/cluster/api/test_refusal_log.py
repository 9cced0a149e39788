import asyncio
import logging
from dataclasses import replace
from unittest import mock

import grpc
import pytest

import truedraft
from tests.support.scripted import ANY_PORTS, scripted_server
from tests.support.web import CHAT, COMPLETIONS, HI, web_client
from truedraft.v1 import generation_pb2 as pb
from truedraft.v1.generation_pb2_grpc import GenerationServiceStub
from truedraft_cluster.api.grpc import requests
from truedraft_cluster.protocol import errors

SECRET = "hunter2 is the user text"


@pytest.fixture(scope="module")
def keyed():
    with scripted_server(listen=replace(ANY_PORTS, api_keys=("k",))) as served:
        yield served


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "truedraft_cluster")
    yield lambda: [line for line in caplog.messages if line.startswith("refused")]
    everything = str([vars(record) for record in caplog.get_records("call")])
    assert "hunter2" not in everything and "user text" not in everything


@pytest.mark.parametrize(
    ("path", "body", "line"),
    [
        (COMPLETIONS, {"prompt": SECRET, "n": 4821}, "400: n is out of range"),
        (COMPLETIONS, {"prompt": SECRET * 9}, "context length"),
        (COMPLETIONS, {"prompt": "a", "suffix": SECRET}, "400: suffix is not supported"),
        (COMPLETIONS, {"prompt": "a", "seed": SECRET}, "400: seed must be an integer"),
        (COMPLETIONS, {"prompt": "a", "logit_bias": {SECRET: 1}}, "token ids as its keys"),
        (COMPLETIONS, {"prompt": "a", "logit_bias": {"hunter2": "x"}}, "token ids as its keys"),
        (COMPLETIONS, {"prompt": "a", "model": SECRET}, "404: the model is not served"),
        (CHAT, {"messages": [{"role": SECRET, "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": HI, "structured_outputs": {"regex": f"({SECRET}"}}, "constraint is"),
        (CHAT, {"messages": HI, "response_format": {"type": SECRET}}, "type must be 'text'"),
        (CHAT, {"messages": HI, "structured_outputs": {SECRET: 1}}, "a field is not supp"),
        (COMPLETIONS, {"prompt": "a", "logit_bias": {"4821": "x"}}, "a field must be a number"),
        (COMPLETIONS, {"prompt": "a", "Temprature": SECRET}, "a field is not a known field"),
        (f"/{SECRET}", {}, "an HTTP request with 404: there is no route"),
    ],
)
def test_an_http_refusal_is_logged_in_the_servers_own_words(keyed, logged, path, body, line):
    with web_client(keyed.server.http_address, headers={"authorization": "Bearer k"}) as web:
        web.post(path, **body)

    [refusal] = logged()
    assert line in refusal


def test_grpc_refusals_are_logged_too_and_so_are_wrong_keys(keyed, logged):
    with pytest.raises(truedraft.InvalidRequestError):
        keyed.client.generate(SECRET, top_p=7)
    with grpc.insecure_channel(keyed.address, [("grpc.enable_http_proxy", 0)]) as channel:
        batch = [{"prompt": {"text": text}} for text in ("hi", SECRET * 9)]
        GenerationServiceStub(channel).GenerateBatch(
            pb.GenerateBatchRequest(requests=batch), metadata=[("authorization", "Bearer k")]
        )
    with (
        truedraft.Client(keyed.address, api_key="hunter2") as client,
        pytest.raises(truedraft.AuthenticationError),
    ):
        client.info()
    with web_client(keyed.server.http_address, headers={"authorization": "hunter2"}) as web:
        web.post(CHAT)

    assert [line.split(": ")[0] for line in logged()] == [
        "refused Generate with INVALID_ARGUMENT",
        "refused GenerateBatch with INVALID_ARGUMENT",
        "refused GetServerInfo with UNAUTHENTICATED",
        "refused /v1/chat/completions with 401",
    ]
    assert "top_p is out of range" in logged()[0] and "the API key is wrong" in logged()[2]


def test_a_bug_behind_grpc_is_logged_without_the_prompt(keyed, logged, caplog):
    with (
        mock.patch.object(requests, "decode_generate", side_effect=KeyError(SECRET)),
        pytest.raises(truedraft.InternalError, match="failed with KeyError"),
    ):
        keyed.client.generate(SECRET)

    assert "KeyError at" in caplog.text


def test_a_flood_of_refusals_is_counted_and_not_listed(logged, monkeypatch):
    async def flood():
        log = errors.RefusalLog()
        for _ in range(errors.MAX_LOGGED_REFUSALS + 7):
            log.write("Generate", 400, errors.InvalidRequestError("it is wrong"))
        await asyncio.sleep(0.001)
        log.write("Generate", 400, errors.OverloadedError("it is late"))

    monkeypatch.setattr(errors, "LOG_WINDOW_SECONDS", 0)
    asyncio.run(flood())

    assert logged()[errors.MAX_LOGGED_REFUSALS :] == [
        "refused 7 more in the last 0 s",
        "refused Generate with 400: it is late",
    ]
