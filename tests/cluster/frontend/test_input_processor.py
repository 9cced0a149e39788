import asyncio
from dataclasses import replace
from math import inf, nan

import pytest

from tests.support.scripted import CONTEXT_LENGTH, WIDEST, ScriptedReplica, scripted_service
from tests.support.tiny import EOS_ID, EOS_TOKEN
from truedraft_cluster.protocol import errors
from truedraft_cluster.protocol.engine import EngineRequest
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.request import (
    Chat,
    GenerationRequest,
    JsonObject,
    Message,
    Regex,
    Tool,
)
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS, SamplingParams

HI = [Message("user", "hi")]
FORCED_CALL = Chat(HI, [Tool("f")], "required")


def request_of(**options):
    sampling = {name: options.pop(name) for name in SAMPLING_OPTIONS if name in options}
    return GenerationRequest(**{"prompt": "hi", "seed": 7, "sampling": sampling, **options})


def resolve(generation=None, **options):
    """The requests that reach the replica."""
    is_forced = options.get("prompt") is FORCED_CALL  # Its prompt describes the tool.

    async def scenario():
        replica = ScriptedReplica(context_length=512) if is_forced else ScriptedReplica()
        async with (
            scripted_service(replica, **generation or {}) as service,
            service.generate(request_of(**options)) as started,
        ):
            await started.choices()
        return list(replica.arrivals.queue)

    return asyncio.run(scenario())


def test_every_option_reaches_the_replica():
    sampling = {
        "temperature": 0.5,
        "seed": 2**64 - 1,
        "top_k": 256,
        "top_p": 0.9,
        "min_p": 1,
        "presence_penalty": -2,
        "frequency_penalty": 2,
        "repetition_penalty": 10,
    }
    same = {
        "max_tokens": 9,
        "min_tokens": 9,
        "ignore_eos": True,
        "trace": True,
        "logprobs": 20,
        "prompt_logprobs": 0,
        "width": WIDEST,
        "cache_salt": "tenant",
    }

    [request] = resolve(
        **sampling,
        **same,
        logit_bias={256: -100, 3: 100, 4: 0},
        stop=["b", "a", "b"],
        stop_token_ids=[0, 0],
        skip_special_tokens=False,
        prediction="é",
    )

    assert request == EngineRequest(
        request.id,
        prompt_ids=tuple(b"hi"),
        sampling=SamplingParams(**sampling, logit_bias=((3, 100), (256, -100))),
        stop=("b", "a"),
        stop_token_ids=frozenset({0}),
        shown_special_ids=frozenset({EOS_ID}),
        prediction=(0xC3, 0xA9),
        continues_prompt=True,
        **same,
    )


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-1e-9, 101, nan, inf]),
        ("top_k", [-2]),
        ("top_p", [-0.1, 1.01, nan, inf]),
        ("min_p", [-0.1, 1.01, nan]),
        ("presence_penalty", [-2.1, 2.1, nan, -inf]),
        ("frequency_penalty", [-2.1, 2.1, nan]),
        ("repetition_penalty", [0, 1e-30, 10.1, nan, 10**400]),
        ("logit_bias", [{1: 101}, {1: -inf}, {1: nan}, {257: 1}, {-1: 1}]),
        ("max_tokens", [0, -1, 2**70]),
        ("min_tokens", [-1, CONTEXT_LENGTH - 1]),
        ("n", [0, -1, 129, 2**70]),
        ("seed", [-1, 2**64]),
        ("stop", [["a"] * 65, ["a" * 1025]]),
        ("stop_token_ids", [[-1], [257], [1] * 1025]),
        ("logprobs", [-1, 21]),
        ("prompt_logprobs", [-1, 21]),
        ("width", [-1, WIDEST + 1]),
        ("prediction", ["a" * (CONTEXT_LENGTH + 1), "a" * 10_000_000]),
        ("cache_salt", ["a" * 257]),
        ("request_id", ["", "a" * 257]),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(name, values):
    async def scenario():
        async with scripted_service(ScriptedReplica()) as service:
            for value in values:
                with pytest.raises(InvalidRequestError, match=rf"\b{name}\b") as refusal:
                    await service.generate(request_of(**{name: value})).__aenter__()
                assert refusal.value.param.partition("[")[0] == name

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": Chat([*HI, Message("king", "hi")])}, "messages[1].role"),
        ({"prompt": Chat(HI, [Tool("f", parameters="[")])}, "tools[0].parameters"),
        ({"prompt": Chat(HI, tool_choice="required")}, "tool_choice"),
        ({"prompt": FORCED_CALL, "constraint": Regex("a\\")}, "constraint"),
        ({"constraint": Regex("(")}, "constraint"),
    ],
)
def test_a_refusal_carries_its_field(options, param):
    with pytest.raises(InvalidRequestError) as refusal:
        resolve(**options)
    assert refusal.value.param == param


def test_a_variable_that_the_template_never_reads_is_logged_once(caplog, monkeypatch):
    monkeypatch.setattr(errors, "_logged", set())
    for _ in range(2):
        resolve(prompt=Chat(HI, template_kwargs={"enable_thinking": True, "my\nsecret": "secret"}))

    assert caplog.text.count("chat_template_kwargs.enable_thinking") == 1
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "1025 entries, over the limit of 1024"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens .* max_tokens, which is 4, not 5"),
        ({"prediction": "a", "width": 0}, "prediction .* width cannot be 0"),
        ({"constraint": JsonObject(), "ignore_eos": True}, "cannot have ignore_eos"),
        ({"prompt": FORCED_CALL, "ignore_eos": True}, "cannot have ignore_eos"),
        ({"constraint": JsonObject(), "generation": {"eos_token_ids": ()}}, "model has none"),
    ],
)
def test_what_cannot_work_together_is_refused(options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        resolve(**options)


@pytest.mark.parametrize(
    ("options", "top_k"),
    [({"top_k": -1}, 0), ({"top_k": 257}, 0), ({"top_k": 2**70}, 0), ({"top_p": 0, "top_k": 9}, 1)],
)
def test_filters_at_their_edges(options, top_k):
    assert resolve(**options)[0].sampling == SamplingParams(seed=7, top_k=top_k)


def test_the_checkpoint_fills_in_only_what_is_unset():
    sampling = {
        "top_k": 20,
        "top_p": 0.8,
        "min_p": 0.1,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.25,
        "repetition_penalty": 1.05,
    }
    generation = {**sampling, "min_new_tokens": 6, "stop_strings": ("END",)}
    neutral = {name: getattr(SamplingParams(), name) for name in sampling}

    [unset] = resolve(generation, max_tokens=4)
    [given] = resolve(generation, **neutral, min_tokens=0, stop=["."])

    assert unset.sampling == SamplingParams(seed=7, **sampling)
    assert (unset.min_tokens, unset.stop) == (4, ("END",))
    assert (given.sampling, given.min_tokens, given.stop) == (SamplingParams(seed=7), 0, (".",))


@pytest.mark.parametrize(
    ("options", "max_tokens"),
    [
        ({"default_max_tokens": 16}, 16),
        ({"default_max_tokens": 128}, CONTEXT_LENGTH - 2),
        ({"default_max_tokens": 16, "max_tokens": 20}, 20),
        ({"default_max_tokens": 16, "min_tokens": 30}, 30),
        ({"min_tokens": 3}, 10),
    ],
)
def test_a_default_length_gives_way_to_the_context_and_the_request(options, max_tokens):
    assert resolve({"max_new_tokens": 10}, **options)[0].max_tokens == max_tokens


def test_a_special_token_that_the_text_leaves_out_stops_by_its_id():
    [hidden] = resolve(stop=[EOS_TOKEN, "!"])
    [shown] = resolve(stop=[EOS_TOKEN], skip_special_tokens=False)

    assert (hidden.stop, hidden.stop_token_ids) == (("!",), {EOS_ID})
    assert (shown.stop, shown.stop_token_ids) == ((EOS_TOKEN,), set())


def test_a_stop_that_holds_a_hidden_special_token_and_more_is_refused():
    stop = (EOS_TOKEN + "user",)
    with pytest.raises(InvalidRequestError, match=r"stop\[1\] contains the special token <"):
        resolve(stop=["!", *stop])

    [shown] = resolve(stop=stop, skip_special_tokens=False)
    [by_default] = resolve({"stop_strings": stop})
    assert shown.stop == by_default.stop == stop


def test_choices_differ_only_in_id_index_and_prompt_logprobs():
    first, *others = resolve(n=3, seed=None, prompt_logprobs=2, constraint=JsonObject())

    assert first.prompt_logprobs == 2 and first.grammar
    assert len({first.id, *(other.id for other in others)}) == 3
    assert others == [
        replace(first, id=o.id, sampling=replace(first.sampling, choice=i), prompt_logprobs=None)
        for i, o in zip((1, 2), others, strict=True)
    ]
