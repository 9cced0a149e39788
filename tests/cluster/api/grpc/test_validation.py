import pytest

import truedraft
from tests.support.scripted import CONTEXT_LENGTH, scripted_server
from truedraft_workers.protocol.sampling_params import SamplingParams


@pytest.fixture(scope="module")
def client():
    with scripted_server() as served:
        yield served.client


def turn(content, role="user"):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompt": ""}, "the prompt is empty"),
        ({"token_ids": []}, "the prompt is empty"),
        ({"messages": []}, "it has no messages"),
        ({"prompt": "a" * 64}, "64 tokens > 63.* maximum context length is 64 tokens"),
        ({"token_ids": [1] * 5000}, "5000 tokens > 63.* maximum context length is 64 tokens"),
        ({"messages": [turn("a" * 60)]}, "80 tokens > 63"),
        ({"messages": [turn("a")] * 1000}, "it has 1000 messages"),
        ({"prompt": "a" * 10_000_000}, "it has 10000000 characters"),
        ({"prompt": "a" * 51_000_000}, "the request is too large"),
        ({"prompt": "a" * 60, "max_tokens": 5}, "is 64 .* 60 tokens plus max_tokens 5 .* for 4"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens must be at least 1, not 0"),
        ({"token_ids": [1, 257]}, "token id 257, at position 1 .* vocabulary of 257"),
        ({"prompt": "a", "temperature": -0.5}, "temperature must be from 0 to 100, not -0.5"),
        ({"prompt": "a", "temperature": float("nan")}, "temperature .* not nan"),
        ({"prompt": "a", "temperature": float("inf")}, "temperature .* not inf"),
        ({"prompt": "a", "temperature": 1e9}, "temperature .* not 1000000000"),
        ({"messages": [turn("a"), turn("b", "User")]}, r"messages\[1\] .* unknown role 'User'"),
        ({"messages": [turn("a", "é\n" * 50_000)]}, "unknown role"),
    ],
)
def test_a_bad_request_gets_one_line_and_the_server_lives_on(client, arguments, cause):
    for call in (client.generate, lambda **arguments: list(client.stream(**arguments))):
        with pytest.raises(truedraft.InvalidRequestError, match=cause) as refusal:
            call(**arguments)
        assert "\n" not in str(refusal.value)

    assert client.generate("hi").text == "aé!"


def test_a_request_may_fill_the_context_exactly(client):
    assert client.generate("a" * 60, max_tokens=4).text == "aé!"
    assert client.generate("a" * 63).text == "aé!"


def test_only_messages_get_the_chat_template(client):
    assert bytes(client.generate("hi").prompt_token_ids) == b"hi"
    chat = client.generate(messages=[turn("be brief", "system"), turn("hi")])
    assert bytes(chat.prompt_token_ids) == b"[system] be brief\n[user] hi\n[assistant] "


def test_without_a_generation_config_a_request_is_greedy_and_gets_the_whole_context(served):
    served.client.generate("hi")

    request = served.replica.next_arrival()
    assert (request.sampling.temperature, request.max_tokens) == (0, CONTEXT_LENGTH - 2)


def test_the_generation_config_fills_in_only_what_is_unset():
    with scripted_server(temperature=0.6, max_new_tokens=10) as served:

        def resolved(prompt, **options):
            served.client.generate(prompt, seed=0, **options)
            request = served.replica.next_arrival()
            return request.sampling, request.max_tokens

        assert resolved("hi") == (SamplingParams(0.6, seed=0), 10)
        assert resolved("hi", temperature=0, max_tokens=20) == (SamplingParams(0, seed=0), 20)
        assert resolved("a" * 60, temperature=1e-300) == (SamplingParams(0, seed=0), 4)


def test_a_drawn_seed_is_fresh_reported_and_safe_in_json(served):
    seeds = [served.client.generate("hi").seed for _ in range(20)]

    assert seeds == [served.replica.next_arrival().sampling.seed for _ in seeds]
    assert len(set(seeds)) == 20
    assert max(seeds) < 2**53
