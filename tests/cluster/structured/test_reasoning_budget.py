"""A budget closes the reasoning in every format, and changes nothing before that."""

from dataclasses import replace
from functools import partial

import pytest

from tests.support.chat_models import EOS_ID, chat_tokenizer, parse_reply, token_pieces
from tests.support.coordinator import metric, run_requests
from tests.support.family_replies import NEXT, family_tokenizer
from tests.support.grid import sampled
from tests.support.inprocess import inprocess_server
from tests.support.oracle import OracleDrafter, TreeOracleDrafter
from tests.support.prompts import prepared, user
from tests.support.tiny import save_tiny
from tests.support.walks import vocabulary
from truedraft_cluster.protocol.request import Chat, JsonObject, Regex, Tool
from truedraft_cluster.scheduler.coordinator import Coordinator
from truedraft_cluster.scheduler.sequence import Output
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.utils.llguidance import new_matcher

TOOLS = [Tool("f", "Does.")]
THINKING = {"template_kwargs": {"enable_thinking": True}}
THINK_END = "\n</think>\n\n"
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = f"{NEXT}<|channel|>final<|message|>"
TO_USER = "<|eom|><|start|>assistant to=user<|message|>"
# The tokenizer, how the model opens its reasoning, and how the server closes it.
FORMATS = {
    "think": (chat_tokenizer("qwen"), "<think>", THINK_END),
    "special think": (chat_tokenizer("qwen", "special"), "<think>", THINK_END),
    "spelled think": (chat_tokenizer("qwen", "bytes"), "<think>", THINK_END),
    "granite": (family_tokenizer("granite"), "<think>", THINK_END),
    "mistral": (family_tokenizer("mistral"), "[THINK]", "[/THINK]"),
    "gemma4": (family_tokenizer("gemma4"), "<|channel>", "<channel|>"),
    "harmony": (family_tokenizer("harmony"), ANALYSIS, FINAL),
    "muse": (chat_tokenizer("muse", "special"), " to=self<|message|>", TO_USER),
}


def written(tokenizer, chat, before, after, prefer=max, **options):
    """The reply of a model that wants to write `before`, and `after` once it has been stopped."""
    request = prepared(tokenizer, chat, **options)
    [choice] = request.choices
    output = Output(choice, tokenizer.backend_tokenizer, frozenset({EOS_ID}), 0.0)
    ids, wish = [], [*tokenizer.encode(before), EOS_ID]
    while not output.reason:
        if forced := output.budget.forced:
            wish = [prefer(forced), *tokenizer.encode(after), EOS_ID]
        ids.append(wish.pop(0))
        output.push(ids[-1])
    if choice.grammar:
        assert new_matcher(vocabulary(tokenizer), choice.grammar).validate_tokens(ids) == len(ids)
    reply, _ = parse_reply(request.shape, ids, token_pieces(tokenizer, ids))
    return tokenizer.decode(ids[:-1]), reply


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("budget", [0, 1, 4])
@pytest.mark.parametrize("constraint", [None, JsonObject(), Regex(r"\{\}")])
def test_the_answer_follows_the_budget(name, budget, constraint):
    tokenizer, opening, closing = FORMATS[name]
    chat = Chat([user("Hi")], reasoning_budget=budget)
    text, reply = written(tokenizer, chat, opening + "abcdefgh", "{}", constraint=constraint)
    assert text == opening + "abcd"[:budget] + closing + "{}"
    assert (reply.reasoning, reply.content) == ("abcd"[:budget], "{}")


@pytest.mark.parametrize("name", FORMATS)
def test_reasoning_within_the_budget_and_a_long_answer_are_left_alone(name):
    tokenizer, opening, closing = FORMATS[name]
    wanted = f"{opening}ab{closing}{'x' * 40}"
    assert written(tokenizer, Chat([user("Hi")], reasoning_budget=12), wanted, "")[0] == wanted


@pytest.mark.parametrize(
    ("name", "after"),
    [
        ("think", '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'),
        ("harmony", " to=functions.f json<|message|>{}"),
        (
            "muse",
            '<atem:function_calls>\n<atem:invoke name="f">\n</atem:invoke>\n</atem:function_calls>',
        ),
    ],
)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_may_follow_the_budget(name, after, choice):
    tokenizer, opening, _ = FORMATS[name]
    chat = Chat([user("Hi")], TOOLS, choice, reasoning_budget=2)
    _, reply = written(tokenizer, chat, opening + "abcdefgh", after, prefer=min)
    assert (reply.reasoning, reply.content, reply.calls) == ("ab", "", [("f", "{}")])


@pytest.mark.parametrize(
    ("name", "between"),
    [
        ("gemma4", "<channel|>Well.<|channel>"),
        ("harmony", f"{NEXT}<|channel|>commentary<|message|>Well.{NEXT}{ANALYSIS}"),
    ],
)
def test_later_reasoning_shares_the_budget(name, between):
    tokenizer, opening, _ = FORMATS[name]
    chat = Chat([user("Hi")], reasoning_budget=5)
    _, reply = written(tokenizer, chat, f"{opening}ab{between}cdefgh", "")
    assert reply.reasoning == "ab\n\ncd"


def test_a_character_is_finished_first():
    chat = Chat([user("Hi")], reasoning_budget=2, **THINKING)
    assert written(chat_tokenizer(), chat, "a🎉b", "")[1].reasoning == "a🎉"


def test_another_budget_cannot_resume_a_stream():
    chats = (Chat([user("Hi")], reasoning_budget=budget) for budget in (None, 1, 2))
    assert len({prepared(chat_tokenizer(), chat).resume_key for chat in chats}) == 3


@pytest.fixture(scope="module", params=sampled(["think", "gemma4", "harmony"], "gemma4"))
def served(request, tmp_path_factory):
    tokenizer = FORMATS[request.param][0]
    folder = save_tiny(tmp_path_factory.mktemp("chat"), vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    limits = {"context_length": 256, "kv_cache_tokens": 256}
    with inprocess_server(folder, folder, width=8, **limits) as served:
        served.name, served.tokenizer = request.param, tokenizer
        yield served


def run(served, *requests):
    """On a coordinator of its own, so that the test decides what runs together."""
    limits, tokenizer = served.ranks.limits, served.tokenizer.backend_tokenizer
    coordinator = Coordinator(served.ranks, limits, tokenizer, frozenset({EOS_ID}), True)
    return run_requests(coordinator, requests), coordinator


def thinker(served, budget, seed, constraint):
    """A request whose model is keen to open its reasoning, again and again, and never ends it."""
    chat = Chat([user("Hi")], reasoning_budget=budget)
    [opening] = served.tokenizer.encode(FORMATS[served.name][1])[:1]
    [request] = prepared(served.tokenizer, chat, max_tokens=90, constraint=constraint).choices
    bias = tuple(sorted({ord("a"): 100.0, ord("b"): 99.0, opening: 100.0}.items()))
    sampling = SamplingParams(2.0, seed, logit_bias=bias)
    return replace(request, id=str(seed), sampling=sampling, trace=True, width=0)


@pytest.mark.parametrize("constraint", [None, Regex("[ab]{80}")])
def test_the_bits_are_those_of_plain_decoding(served, constraint):
    if served.name == "harmony" and not constraint:
        pytest.skip("only a grammar makes a random model write a header")
    requests = [thinker(served, 5, seed, constraint) for seed in range(4)]
    plain = [run(served, request)[0][0] for request in requests]
    free, _ = run(served, *(replace(request, budget=None) for request in requests))
    end = served.tokenizer.encode(FORMATS[served.name][2])[0]
    closed = [(a, b) for a, b in zip(plain, free, strict=True) if a.token_ids != b.token_ids]
    assert closed
    for budgeted, unbudgeted in closed:
        cut = budgeted.token_ids.index(end)
        assert budgeted.token_ids[:cut] == unbudgeted.token_ids[:cut]
        assert budgeted.trace[: cut + 1] == unbudgeted.trace[: cut + 1]

    # Drafts of the unbudgeted reply would be accepted across the place where the budget acts.
    for outputs, drafter, width in (
        (plain, OracleDrafter, 8),
        (free, OracleDrafter, 8),
        (plain, TreeOracleDrafter, 3),
    ):
        texts = [r.prompt_ids + o.token_ids for r, o in zip(requests, outputs, strict=True)]
        is_wrong = (lambda position: position % 5 == 0) if width == 3 else (lambda _: False)
        served.ranks.use_drafter(partial(drafter, texts, is_wrong))
        together, coordinator = run(served, *(replace(each, width=width) for each in requests))
        assert [each.answer for each in together] == [each.answer for each in plain]
        assert any(each.finish.spec.num_correct_drafts for each in together)
        # Requests with grammars start as those are compiled, and so may never meet.
        assert constraint or metric(coordinator, "preemptions_total")

    whole, request = closed[0][0], requests[plain.index(closed[0][0])]
    cut = whole.token_ids.index(end)
    for count in range(cut - 1, cut + 3):
        digests = tuple(each.digest for each in whole.trace[:count])
        resumed = replace(request, emitted=whole.token_ids[:count], emitted_digests=digests)
        [output], _ = run(served, resumed)
        assert output.token_ids == whole.token_ids
        assert output.finish.logits_digest == whole.finish.logits_digest
