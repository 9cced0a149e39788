"""What a client in another language sees."""

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support.scripted import ScriptedReplica, scripted_server
from truedraft.v1 import generation_pb2 as pb
from truedraft.v1.generation_pb2_grpc import GenerationServiceStub


@pytest.fixture
def channel(served):
    with grpc.insecure_channel(served.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


def test_only_the_first_chunk_has_the_header_and_only_the_last_the_finish(served, channel):
    request = pb.GenerateStreamRequest(prompt=pb.Prompt(text="hi"))
    chunks = list(GenerationServiceStub(channel).GenerateStream(request))

    arrival = served.replica.next_arrival()
    assert chunks[0].header == pb.Header(
        request_id=arrival.id,
        seed=arrival.sampling.seed,
        prompt_token_ids=b"hi",
        system_fingerprint="fp-scripted",
        exact=True,
    )
    assert [chunk.HasField("header") for chunk in chunks] == [True, False, False]
    assert [chunk.HasField("finish") for chunk in chunks] == [False, False, True]


def test_a_request_without_a_prompt_is_invalid(channel):
    with pytest.raises(grpc.RpcError, match="no prompt") as refusal:
        GenerationServiceStub(channel).Generate(pb.GenerateRequest())

    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_prompt_that_is_not_utf8_is_invalid(channel, caplog):
    wire = pb.GenerateRequest(prompt=pb.Prompt(text="hi")).SerializeToString()
    generate = channel.unary_unary("/truedraft.v1.GenerationService/Generate")

    with pytest.raises(grpc.RpcError, match="malformed") as refusal:
        generate(wire.replace(b"hi", b"h\xe9"))

    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert not caplog.records


def test_reflection_describes_every_service(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    services = database.get_services()

    assert {"truedraft.v1.GenerationService", "grpc.health.v1.Health"} <= set(services)
    for name in services:
        [service] = database.FindFileContainingSymbol(name).service
        assert name.endswith(service.name)


def test_an_inexact_server_says_so_everywhere():
    with scripted_server(ScriptedReplica(exact=False, matmul="vendor")) as served:
        info = served.client.info()

        assert (info.exact, info.matmul) == (False, "vendor")
        assert not served.client.generate("hi").exact
        assert not list(served.client.stream("hi"))[-1].completion.exact
