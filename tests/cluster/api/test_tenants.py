"""What one API key's holder can learn of another's requests, or do to them."""

from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import truedraft
from tests.support.inprocess import inprocess_server
from tests.support.scripted import ANY_PORTS, answer, scripted_server, start_and_stall
from tests.support.tiny import save_tiny
from tests.support.web import CHAT, COMPLETIONS, GENERATE, HI, web_client
from truedraft.v1 import generation_pb2 as pb
from truedraft.v1.generation_pb2_grpc import GenerationServiceStub

KEYS = ("key-of-ann", "key-of-bob")
NO_PROXY = [("grpc.enable_http_proxy", 0)]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture
def served():
    with scripted_server(listen=replace(ANY_PORTS, api_keys=KEYS)) as served:
        yield served


@pytest.fixture(scope="module")
def real_web(tmp_path_factory):
    target, listen = save_tiny(tmp_path_factory.mktemp("target")), replace(ANY_PORTS, api_keys=KEYS)
    with (
        inprocess_server(target, listen=listen) as served,
        web_client(served.server.http_address) as web,
    ):
        yield web


@pytest.mark.parametrize("apart_by", ["key", "user", "cache_salt"])
def test_a_right_guess_at_anothers_prompt_looks_like_a_wrong_one(real_web, apart_by):
    def cached_tokens(who, pin):
        prompt = f"{apart_by:16}My PIN is {pin}, and nobody else knows it."
        named = {} if apart_by == "key" else {apart_by: who}
        real_web.http.headers.update(bearer(KEYS[0] if named else who))
        usage = real_web.complete(prompt, max_tokens=1, **named)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    ann, bob = KEYS
    assert [cached_tokens(ann, 4821), cached_tokens(ann, 4821)] == [0, 48]
    assert [cached_tokens(bob, pin) for pin in (1111, 2222, 4821)] == [0, 16, 16]


def salts_by_every_path(served, key):
    with (
        truedraft.Client(served.address, api_key=key) as client,
        web_client(served.server.http_address, headers=bearer(key)) as web,
    ):
        client.generate("hi")
        list(client.stream("hi"))
        client.generate_batch(["hi", "ho"])
        web.answer(CHAT, messages=HI)
        web.events(COMPLETIONS, prompt=["hi", "ho"])
        web.answer(GENERATE, text="hi")
    return {served.replica.next_arrival().cache_salt for _ in range(8)}


def test_a_key_has_one_cache_on_every_path_and_after_a_restart(served):
    [ann], [bob] = (salts_by_every_path(served, key) for key in KEYS)

    assert ann != bob and KEYS[0] not in ann
    with scripted_server(listen=replace(ANY_PORTS, api_keys=("new", KEYS[0]))) as restarted:
        assert salts_by_every_path(restarted, KEYS[0]) == {ann}


def test_a_request_id_means_nothing_to_another_tenant(served):
    served.replica.script = start_and_stall
    with (
        served.client.stream("hi", request_id="mine") as anns,
        truedraft.Client(served.address, api_key=KEYS[1]) as bob,
        web_client(served.server.http_address, headers=bearer(KEYS[1])) as web,
    ):
        next(anns)
        served.replica.script = answer

        assert not bob.abort("mine")
        assert web.answer("/abort_request", rid="mine") == {"aborted": False}
        assert bob.generate("hi", request_id="mine").text == "aé!"
        assert served.replica.cancellations.empty()
        web.http.headers.update(bearer(KEYS[0]))
        assert web.answer("/abort_request", rid="mine") == {"aborted": True}


def test_a_stream_id_takes_over_only_the_tenants_own_stream(served):
    served.replica.script = start_and_stall
    with grpc.insecure_channel(served.address, NO_PROXY) as channel:

        def stream(key):
            metadata = [*bearer(key).items(), ("truedraft-stream-id", "same")]
            request = pb.GenerateStreamRequest(prompt=pb.Prompt(text="hi"))
            call = GenerationServiceStub(channel).GenerateStream(request, metadata=metadata)
            next(call)
            return call, served.replica.next_arrival()

        calls = [stream(KEYS[0]), stream(KEYS[1]), stream(KEYS[1])]

        assert served.replica.next_cancellation() == calls[1][1].id


def test_private_servers_share_a_cache_that_one_without_keys_cannot_reach():
    def scope(key, salt=""):
        listen = replace(ANY_PORTS, api_keys=(key,) if key else (), private=bool(key))
        with (
            scripted_server(listen=listen) as served,
            truedraft.Client(served.address, api_key=key) as client,
        ):
            client.generate("hi", cache_salt=salt)
            return served.replica.next_arrival().cache_salt

    private = scope(KEYS[0])
    assert scope(KEYS[1]) == private
    assert private not in (scope(None), scope(None, salt=private))


def test_a_private_server_tells_nothing_without_its_key():
    with (
        scripted_server(listen=replace(ANY_PORTS, api_keys=KEYS[:1], private=True)) as served,
        web_client(served.server.http_address) as web,
        grpc.insecure_channel(served.address, NO_PROXY) as channel,
    ):
        for path in ("/health", "/live", "/metrics"):
            assert web.http.get(path).status_code == 401
            assert web.http.get(path, headers=bearer(KEYS[0])).status_code == 200
        check, request = health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest()
        with pytest.raises(grpc.RpcError, match="the API key is missing"):
            check(request)
        assert check(request, metadata=[*bearer(KEYS[0]).items()]).status == 1
