"""One real server, as its clients and its monitoring see it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support.server import wait_until
from truedraft import DeadlineExceededError
from truedraft.v1 import generation_pb2 as pb
from truedraft.v1.generation_pb2_grpc import GenerationServiceStub

SERVICE = "truedraft.v1.GenerationService"
ENDLESS = {"prompt": "Go on", "ignore_eos": True}


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


def wait_until_idle(server):
    load = ("running_requests", "queued_requests", "kv_cache_used_tokens")
    wait_until(lambda: not any(server.metric(f"truedraft_{name}") for name in load))


def cancellations(server):
    return server.metric("truedraft_finished_requests_total", reason="cancelled")


def test_health_and_reflection(server, channel):
    for service in ("", SERVICE):
        health = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        assert health.status == health_pb2.HealthCheckResponse.SERVING
    server.http_get("/health")
    reflection = ProtoReflectionDescriptorDatabase(channel)
    assert {SERVICE, "grpc.health.v1.Health"} <= set(reflection.get_services())
    assert reflection.FindFileContainingSymbol(SERVICE).package == "truedraft.v1"


def test_the_server_says_what_it_runs(server, client, target):
    info = client.info()
    assert (info.model, info.drafter_kind, info.width, info.tp) == (str(target), "model", 4, 1)
    assert (info.adaptive_width, info.quantization) == (False, None)
    assert info.exact and server.metric("truedraft_inexact") == 0


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_streamed_and_batched_answers_equal_solo_ones(client, temperature):
    settings = {"max_tokens": 40, "temperature": temperature, "seed": 3, "trace": True}
    prompts = ["a", "Two words", "🎉世界" * 30, "x" * 200, "The last one waits"]

    def stream(prompt):
        chunks = list(client.stream(prompt, **settings))
        return "".join(chunk.text for chunk in chunks), chunks[-1].completion.logits_digest

    solo = [client.generate(prompt, **settings) for prompt in prompts]
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(stream, prompts)) == [(a.text, a.logits_digest) for a in solo]


def test_metrics_agree_with_the_responses(server, client):
    def totals():
        names = ("verify_passes", "proposed_drafts", "accepted_drafts")
        return [
            *(server.metric(f"truedraft_spec_{name}_total") for name in names),
            server.metric("truedraft_generation_tokens_total"),
            server.metric("truedraft_spec_position_accepted_drafts_total", position="2"),
            server.metric("truedraft_time_to_first_token_seconds_count"),
        ]

    client.generate("Makes the labelled series appear", max_tokens=8, ignore_eos=True)
    wait_until_idle(server)
    before = totals()
    answers = [client.generate(text, max_tokens=60, ignore_eos=True) for text in ("one", "two")]
    passes, proposed, accepted, *others = (a - b for a, b in zip(totals(), before, strict=True))

    assert 0 < accepted < proposed
    assert passes == sum(answer.spec_verify_ct for answer in answers)
    assert proposed == sum(answer.spec_num_proposed_drafts for answer in answers)
    assert accepted == sum(answer.spec_num_correct_drafts for answer in answers)
    two_or_more = sum(sum(answer.spec_correct_drafts_histogram[2:]) for answer in answers)
    assert others == [120, two_or_more, 2]
    for answer in answers:
        histogram = answer.spec_correct_drafts_histogram
        assert sum(histogram) == answer.spec_verify_ct
        assert sum(k * n for k, n in enumerate(histogram)) == answer.spec_num_correct_drafts
        assert answer.spec_accept_length == 60 / answer.spec_verify_ct
    assert 0 < server.metric("truedraft_spec_accept_rate") < 1
    assert 1 < server.metric("truedraft_spec_accept_length") < 5


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (None, {}, "no prompt"),
        ({"text": ""}, {}, "empty"),
        ({"text": "x" * 2**16}, {}, "too long"),
        ({"tokens": {"ids": [1, 257]}}, {}, "outside the vocabulary"),
        ({"chat": {"messages": [{"role": "narrator", "content": "Hi"}]}}, {}, "role"),
        ({"text": "Hi"}, {"max_tokens": 0}, "max_tokens"),
        ({"text": "Hi"}, {"max_tokens": 2**16}, "context length"),
        ({"text": "Hi"}, {"temperature": float("nan")}, "temperature"),
    ],
)
def test_a_bad_request_is_refused_and_the_server_lives_on(channel, client, prompt, options, cause):
    with pytest.raises(grpc.RpcError) as refusal:
        GenerationServiceStub(channel).Generate(pb.GenerateRequest(prompt=prompt, options=options))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in refusal.value.details()
    assert len(client.generate("Hi", max_tokens=3, ignore_eos=True).token_ids) == 3


def test_cancelling_after_one_chunk_frees_the_request(server, client):
    wait_until_idle(server)
    before = cancellations(server)
    with client.stream(**ENDLESS) as stream:
        next(stream)
        assert server.metric("truedraft_running_requests") == 1
        assert server.metric("truedraft_kv_cache_used_tokens") > 0
    wait_until_idle(server)
    assert cancellations(server) == before + 1


def test_cancelling_a_queued_request_frees_it_and_spares_the_running_ones(server, client):
    wait_until_idle(server)
    before, slots = cancellations(server), client.info().max_running_requests
    with ExitStack() as running:
        for _ in range(slots):
            next(running.enter_context(client.stream(**ENDLESS)))
        with client.stream(**ENDLESS):
            wait_until(lambda: server.metric("truedraft_queued_requests") == 1)
        wait_until(lambda: server.metric("truedraft_queued_requests") == 0)
        assert server.metric("truedraft_running_requests") == slots
    wait_until_idle(server)
    assert cancellations(server) == before + slots + 1


def test_a_passed_deadline_frees_the_request(server, client):
    wait_until_idle(server)
    before = cancellations(server)
    with pytest.raises(DeadlineExceededError):
        client.generate(**ENDLESS, timeout=2)
    wait_until_idle(server)
    assert cancellations(server) == before + 1
