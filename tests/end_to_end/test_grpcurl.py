"""grpcurl, which knows the API only by reflection."""

import base64
import json
import os
import re
import subprocess
from dataclasses import replace

import pytest

from tests.support.scripted import ANY_PORTS, scripted_server
from tests.support.server import PATIENCE_SECONDS
from tests.support.tls import make_tls
from tests.support.tools import find_tool

SERVICE = "truedraft.v1.GenerationService"
OPTIONS = {"max_tokens": 12, "temperature": 0.8, "top_k": 20, "seed": 7, "ignore_eos": True}
REQUEST = {"prompt": {"text": "Hello"}, "options": OPTIONS}


@pytest.fixture(scope="session")
def grpcurl():
    program = find_tool("grpcurl")
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    return lambda *arguments: subprocess.run(
        [program, *arguments], env=direct, capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )


@pytest.fixture
def call(grpcurl, server):
    """Gives the method's responses, or else grpcurl's complaint."""

    def call(method, request, service=SERVICE):
        flags = ("-plaintext", "-emit-defaults", "-d", json.dumps(request))
        ran = grpcurl(*flags, server.grpc_address, f"{service}/{method}")
        if ran.returncode:
            return ran.stderr
        return [json.loads(response) for response in re.split(r"(?m)^(?=\{)", ran.stdout)[1:]]

    return call


def test_reflection_lists_every_method(grpcurl, server):
    listed = grpcurl("-plaintext", server.grpc_address, "list", SERVICE).stdout.split()

    assert {name.removeprefix(f"{SERVICE}.") for name in listed} == {
        *("Generate", "GenerateStream", "GenerateBatch"),
        *("Tokenize", "Detokenize", "Abort", "GetServerInfo"),
    }


def test_health_and_server_info(call, client):
    [info] = call("GetServerInfo", {})

    assert (info["served_model_name"], info["max_width"]) == (
        info["model"],
        client.info().max_width,
    )
    assert call("Check", {}, "grpc.health.v1.Health") == [{"status": "SERVING"}]


def test_generate_and_its_stream_give_the_sdks_answer(call, client):
    request = REQUEST | {"options": OPTIONS | {"n": 2, "logprobs": 1, "logit_bias": {"97": 2}}}
    expected = client.generate("Hello", **request["options"], width=0).choices

    [whole], chunks = call("Generate", request), call("GenerateStream", request)

    for wanted, choice in zip(expected, whole["choices"], strict=True):
        own = [chunk for chunk in chunks if chunk["choice_index"] == choice["index"]]
        assert choice["text"] == "".join(chunk["text"] for chunk in own) == wanted.text
        assert tuple(choice["token_ids"]) == wanted.token_ids
        assert choice["logprobs"] == [entry for chunk in own for entry in chunk["logprobs"]]
        assert [base64.b64decode(entry["token_bytes"]) for entry in choice["logprobs"]] == [
            entry.token_bytes for entry in wanted.logprobs
        ]
        assert own[-1]["finish"]["reason"] == "FINISH_REASON_LENGTH"


def test_a_batch_has_a_result_for_each_request(call, client):
    options = {"constraint": {"choices": {"texts": ["yes", "no"]}}}
    constrained = {"prompt": {"text": "Well?"}, "options": options}

    [batch] = call("GenerateBatch", {"requests": [REQUEST, {}, constrained]})

    free, bad, chosen = batch["results"]
    assert free["response"]["choices"][0]["text"] == client.generate("Hello", **OPTIONS).text
    assert bad["error"]["code"] == 3
    assert chosen["response"]["choices"][0]["text"] in ("yes", "no")


def test_tokenize_and_detokenize(call):
    [tokens] = call("Tokenize", {"chat": {"messages": [{"role": "user", "content": "é"}]}})

    assert call("Detokenize", tokens) == [{"text": "[user] é\n[assistant] "}]


def test_abort_ends_another_clients_request(call, client):
    with client.stream("Hello", ignore_eos=True) as stream:
        next(stream)

        assert call("Abort", {"request_id": stream.request_id}) == [{"found": True}]
        assert list(stream)[-1].completion.finish_reason == "abort"
    assert call("Abort", {"request_id": stream.request_id}) == [{"found": False}]


def test_a_refusal_has_its_status_and_cause(call):
    complaint = call("Generate", REQUEST | {"options": {"top_p": 2}})

    assert "InvalidArgument" in complaint
    assert "top_p" in complaint


def test_tls_and_the_key(grpcurl, tmp_path):
    tls, authority = make_tls(tmp_path)
    with scripted_server(listen=replace(ANY_PORTS, api_keys=("key",), tls=tls)) as served:
        target = ("-cacert", authority, served.address, f"{SERVICE}/GetServerInfo")

        assert "tiny/target" in grpcurl("-H", "authorization: Bearer key", *target).stdout
        assert "Unauthenticated" in grpcurl(*target).stderr
