"""What a client in another language sees."""

import threading

import grpc
import pytest
from google.protobuf.wrappers_pb2 import BytesValue
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support.scripted import PATIENCE_SECONDS, ScriptedReplica, scripted_server
from truedraft.v1 import generation_pb2 as pb
from truedraft.v1.generation_pb2_grpc import GenerationServiceStub
from truedraft_cluster.api.grpc import requests, responses
from truedraft_cluster.frontend import executors
from truedraft_cluster.protocol.errors import InvalidRequestError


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
        refuses_unknown_fields=True,
        max_tokens=arrival.max_tokens,
        resume_key=chunks[0].header.resume_key,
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


def extended(message):
    """With a field of a later release: number 99, with the value 1."""
    message.MergeFromString(b"\x98\x06\x01")
    return message


def chat_request(**chat):
    chat.setdefault("messages", [pb.ChatMessage(role="user", content="hi")])
    return pb.GenerateRequest(prompt=pb.Prompt(chat=pb.Chat(**chat)))


def text_request(text="hi", **options):
    return pb.GenerateRequest(prompt=pb.Prompt(text=text), options=pb.GenerationOptions(**options))


def refusal_of(call, request):
    with pytest.raises(grpc.RpcError) as refusal:
        list(call(request))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    return refusal.value.details()


@pytest.mark.parametrize(
    "method",
    list(pb.DESCRIPTOR.services_by_name["GenerationService"].methods),
    ids=lambda m: m.name,
)
def test_every_method_refuses_a_field_that_it_does_not_know(channel, method):
    call = getattr(GenerationServiceStub(channel), method.name)
    kind = method.input_type.name

    assert f"field 99 of {kind}," in refusal_of(call, extended(getattr(pb, kind)()))


def test_a_bad_request_is_refused_alone_and_harms_no_batch_mate(channel):
    newer = text_request(logit_bias={1: 1})
    extended(newer.options)
    bad = {
        "field 99 of GenerationOptions": newer,
        "field 99 of ChatMessage": chat_request(messages=[extended(pb.ChatMessage(role="user"))]),
        "tool mode 9": chat_request(tool_choice=pb.ToolChoice(mode=9)),
        "must be a JSON object": chat_request(template_kwargs_json="[]"),
        "chat_template_kwargs": chat_request(template_kwargs_json="{"),
        "the constraint is empty": text_request(constraint=pb.Constraint()),
        "n must be": text_request(n=0),
    }
    stub = GenerationServiceStub(channel)

    batch = pb.GenerateBatchRequest(requests=[*bad.values(), text_request()])
    *failed, good = stub.GenerateBatch(batch).results

    assert good.response.choices[0].text == "aé!"
    for (cause, request), result in zip(bad.items(), failed, strict=True):
        assert cause in result.error.message
        assert result.error == pb.BatchError(code=3, message=refusal_of(stub.Generate, request))


def test_an_empty_batch_and_nothing_to_tokenize_are_invalid(channel):
    stub = GenerationServiceStub(channel)

    assert "not 0" in refusal_of(stub.GenerateBatch, pb.GenerateBatchRequest())
    assert "give text or chat" in refusal_of(stub.Tokenize, pb.TokenizeRequest())


def test_fields_are_counted_at_every_depth(channel, monkeypatch):
    request = chat_request(messages=[pb.ChatMessage(role="user", content="hi")] * 3)
    request.options.CopyFrom(pb.GenerationOptions(top_p=0.5, top_k=-1, stop_token_ids=range(200)))
    fields = 2 + 3 * 3 + 1 + 3
    stub = GenerationServiceStub(channel)

    monkeypatch.setattr(executors, "INLINE_BYTES", 0)
    monkeypatch.setattr(requests, "MAX_PROTO_FIELDS", fields)
    assert stub.Generate(request).choices[0].text == "aé!"
    generate = channel.unary_unary("/truedraft.v1.GenerationService/Generate")
    assert "malformed" in refusal_of(generate, b"\xff" * 100)
    monkeypatch.setattr(requests, "MAX_PROTO_NUMBERS", 199)
    assert "over 199 token ids" in refusal_of(stub.Generate, request)
    monkeypatch.setattr(requests, "MAX_PROTO_FIELDS", fields - 1)
    assert f"over {fields - 1} fields" in refusal_of(stub.Generate, request)


def nested(*numbers, wire):
    """`wire` as the message at that path of field numbers."""
    for number in reversed(numbers):
        as_field_1 = BytesValue(value=wire).SerializeToString()
        wire = bytes([number << 3 | 2]) + as_field_1[1:]
    return wire


@pytest.mark.parametrize(
    ("wire", "cause"),
    [
        (nested(1, 2, wire=b"\x0a\x00" * (2**20 + 1)), "over 1048576 fields"),
        (nested(1, 2, wire=b"\x0a\x00" * 8_000_000), "too many parts to parse in 512 MiB"),
        (b"\x98\x06\x01" * 2**20, "a field, which this server does not know"),
    ],
    ids=["messages", "memory", "unknown fields"],
)
def test_a_flood_of_fields_is_refused_without_being_parsed_in_the_server(wire, cause, monkeypatch):
    monkeypatch.delattr(requests, "_from_bytes")

    with pytest.raises(InvalidRequestError, match=cause):
        requests.compact(pb.GenerateRequest, wire)


def test_only_what_was_counted_is_kept_of_a_long_request():
    overwritten = nested(1, 2, wire=b"\x0a\x00" * 2**21)
    request = text_request().SerializeToString()

    assert requests.compact(pb.GenerateRequest, overwritten + request)[0] == request


@pytest.mark.parametrize(
    ("module", "name"), [(requests, "decode_generate"), (responses, "encode_answer")]
)
def test_converting_a_large_message_holds_up_no_other_call(module, name, monkeypatch):
    converting, may_go_on = threading.Event(), threading.Event()
    convert = getattr(module, name)

    def held(*arguments):
        converting.set()
        assert may_go_on.wait(PATIENCE_SECONDS)
        return convert(*arguments)

    monkeypatch.setattr(module, name, held)
    with (
        scripted_server(ScriptedReplica(context_length=2**16)) as served,
        grpc.insecure_channel(served.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        large = GenerationServiceStub(channel).Generate.future(text_request("a" * 2**15))
        assert converting.wait(PATIENCE_SECONDS)
        assert list(served.client.stream("hi"))[-1].completion.text == "aé!"
        may_go_on.set()

        assert large.result().choices[0].text == "aé!"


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
