"""`GenerateStreamRequest.resume`, as a client without the SDK writes it."""

import grpc
import pytest

from tests.support.chat_models import save_chat_model
from tests.support.inprocess import inprocess_server
from truedraft.v1 import generation_pb2 as pb
from truedraft.v1.generation_pb2_grpc import GenerationServiceStub

INVALID, REFUSED = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION
DIGEST = "ab" * 16
DONE = pb.ChoiceProgress(finished=True)


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    folder = save_chat_model(tmp_path_factory.mktemp("chat"), max_position_embeddings=2048)
    with (
        inprocess_server(folder) as served,
        grpc.insecure_channel(served.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        yield GenerationServiceStub(channel)


def resumed(stub, second, fields=None, **options):
    """The chunks that follow, where choice 0 has finished and choice 1 has got to `second`."""
    chat = pb.Chat(
        messages=[pb.ChatMessage(role="user", content="hi")],
        template_kwargs_json='{"enable_thinking": true}',
    )
    options = pb.GenerationOptions(**{"n": 2, "max_tokens": 3, "seed": 5} | options)
    request = pb.GenerateStreamRequest(prompt=pb.Prompt(chat=chat), options=options)
    call = stub.GenerateStream(request)
    header = next(call).header
    call.cancel()
    names = "seed", "prompt_token_ids", "system_fingerprint", "max_tokens", "resume_key"
    given = {name: getattr(header, name) for name in names} | {"choices": [DONE, second]}
    request.resume.CopyFrom(pb.Resume(**given | (fields or {})))
    return list(stub.GenerateStream(request))


@pytest.mark.parametrize("tokens", [3, 1500])
def test_ids_that_end_the_choice_get_only_its_ending(stub, tokens):
    [chunk] = resumed(stub, pb.ChoiceProgress(token_ids=[97] * tokens), max_tokens=tokens)
    assert (chunk.header.resumed, chunk.choice_index, chunk.text) == (True, 1, "")
    assert (chunk.finish.completion_tokens, chunk.finish.reasoning_tokens) == (tokens, tokens)


@pytest.mark.parametrize(
    ("second", "fields", "options", "status", "cause"),
    [
        ({"token_ids": [97] * 4}, {}, {}, INVALID, "has 4 tokens, over the limit of 3"),
        ({"token_ids": [9999]}, {}, {}, INVALID, "9999, at position 0 of resume.choices[1]"),
        ({"token_ids": [97]}, {}, {"trace": True}, INVALID, "0 digests, not 1"),
        ({"token_ids": [97], "digests": [DIGEST]}, {}, {}, INVALID, "1 digests, not 0"),
        ({"token_ids": [97], "digests": ["xy"]}, {}, {"trace": True}, INVALID, "not a digest"),
        ({"finished": True}, {}, {}, INVALID, "every choice has finished"),
        ({}, {"choices": []}, {}, INVALID, "0 choices, and n is 2"),
        ({}, {"seed": 6}, {}, INVALID, "resume.seed differs"),
        ({}, {"max_tokens": 2}, {}, INVALID, "resume.max_tokens differs"),
        ({}, {"system_fingerprint": "x" * 9999}, {}, REFUSED, "fingerprint"),
        ({}, {"prompt_token_ids": [1]}, {}, REFUSED, "other tokens of the prompt"),
        ({}, {"resume_key": ""}, {}, REFUSED, "the options or pictures are not those"),
        ({"token_ids": [256, 97]}, {}, {}, grpc.StatusCode.INTERNAL, "ends after 1 of the 2 ids"),
    ],
)
def test_a_bad_resume_names_its_fault(stub, second, fields, options, status, cause):
    with pytest.raises(grpc.RpcError) as failure:
        resumed(stub, pb.ChoiceProgress(**second), fields, **options)
    assert (failure.value.code(), cause in failure.value.details()) == (status, True)
