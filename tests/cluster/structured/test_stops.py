"""Where a chat's answer ends, through a real coordinator."""

from contextlib import contextmanager
from unittest import mock

import pytest

from tests.support.chat_models import EOS_ID, chat_tokenizer
from tests.support.coordinator import run_requests
from tests.support.fake_ranks import FakeRanks, scripted_model
from tests.support.family_replies import NEXT, family_tokenizer
from tests.support.scripted import ScriptedReplica, scripted_server
from tests.support.walks import vocabulary
from tests.support.web import join_chat_chunks, web_client
from truedraft_cluster.frontend.input_processor import InputProcessor
from truedraft_cluster.protocol.request import Chat, GenerationRequest, Message, Regex, Tool
from truedraft_cluster.scheduler.coordinator import Coordinator
from truedraft_cluster.structured.detect import detect_formats
from truedraft_workers.config.checkpoint import GenerationConfig
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.utils.llguidance import new_matcher

MUSE = " to=self<|message|>a.\nb<|eom|><|start|>assistant to=user<|message|>one. two"


@contextmanager
def saying(tokenizer, reply):
    def script(request):
        limits = Limits(context_length=256, sequences=1, width=3, prefill_tokens=256, pages=32)
        tokens = [*tokenizer.encode(reply), EOS_ID, *[0] * 8]
        ranks = FakeRanks(limits, scripted_model(len(request.prompt_ids), tokens))
        backend = tokenizer.backend_tokenizer
        coordinator = Coordinator(ranks, limits, backend, frozenset({EOS_ID}), True)
        return run_requests(coordinator, [request])[0].updates

    with (
        mock.patch("truedraft_cluster.api.front_door.load_chat_tokenizer", return_value=tokenizer),
        mock.patch("tests.support.scripted.VOCAB_SIZE", len(tokenizer)),
        scripted_server(ScriptedReplica(script, context_length=256)) as served,
        web_client(served.server.http_address) as web,
    ):
        yield web


@pytest.mark.parametrize("markers", ["bytes", "special"])
@pytest.mark.parametrize(
    ("family", "reply", "thinking", "stop", "expected"),
    [
        ("qwen", "<think>a.\nb</think>\n\none. two", None, ".", ("a.\nb", "one")),
        ("qwen", "\n<think>\na\nb\n</think>\n\none\ntwo", None, "\n", ("a\nb", "one")),
        ("qwen", "a.</think>one. two", True, ".", ("a.", "one")),
        ("qwen", "a</think>b ab c", True, ["ab", ">b", "<"], ("a", "b ")),
        ("qwen", "a</think>one", True, "</think>", ("a", "")),
        ("qwen", " one. two", None, ".", (None, " one")),
        ("qwen", "\none", None, "\n", (None, "")),
        ("qwen", "<thinker", None, "hi", (None, "<t")),
        ("qwen", "one. two", False, ".", (None, "one")),
        ("muse", MUSE, None, [".", "user", "\n"], ("a.\nb", "one")),
    ],
)
def test_stop_strings_are_sought_in_the_answer(markers, family, reply, thinking, stop, expected):
    body = {"stop": stop}
    if thinking is not None:
        body["chat_template_kwargs"] = {"enable_thinking": thinking}

    with saying(chat_tokenizer(family, markers), reply) as web:
        [whole], [streamed] = web.chat(**body)["choices"], join_chat_chunks(web.chat_chunks(**body))

    for message in (whole["message"], streamed["message"]):
        assert (message.get("reasoning_content"), message["content"]) == expected
    assert whole["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("harmony", f"<|channel|>analysis<|message|>a.{NEXT}<|channel|>final<|message|>one. two"),
        ("gemma4", "<|channel>thought\na.\n<channel|>one. two"),
        ("mistral", "[THINK]a.[/THINK]one. two"),
        ("granite", "<think>a.</think><response>one. two</response>"),
    ],
)
def test_stop_strings_are_not_sought_in_other_families_framing(family, reply):
    with saying(family_tokenizer(family), reply) as web:
        [choice] = web.chat(stop=[".", "final", "thought", "resp", "\n"], max_tokens=99)["choices"]

    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("a.", "one")


def test_stop_strings_are_not_sought_in_a_thought_that_gemma_was_not_asked_for():
    with saying(family_tokenizer("gemma4"), "<|channel>thought\na.\n<channel|>one. two") as web:
        [choice] = web.chat(stop=".", max_tokens=99, reasoning_effort="none")["choices"]

    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("a.", "one")


def test_a_stop_that_never_matches_changes_nothing():
    with saying(chat_tokenizer(), "<think>\na <\n</think>\n\none <") as web:
        plain, stopping = web.chat(), web.chat(stop="<x")

    assert (stopping["choices"], stopping["usage"]) == (plain["choices"], plain["usage"])


@pytest.mark.parametrize(("ignore_eos", "content"), [(False, "one"), (True, "one two")])
def test_a_turn_ends_at_the_token_with_which_the_template_ends_it(ignore_eos, content):
    tokenizer = chat_tokenizer.__wrapped__("none")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|eot|>"]})
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} <|eot|>\n{% endfor %}"

    with saying(tokenizer, "one<|eot|> two") as web:
        [choice] = web.chat(ignore_eos=ignore_eos, max_tokens=8)["choices"]

    assert choice["message"]["content"] == content


@pytest.mark.parametrize(
    ("options", "allowed"),
    [({}, [257]), ({"stop": ["<|other|>"]}, [257, 258]), ({"stop_token_ids": [258]}, [257, 258])],
)
@pytest.mark.parametrize(
    ("tool_format", "constraint"), [("generic", None), ("qwen", None), ("lfm2", Regex("one"))]
)
def test_a_grammar_lets_an_answer_reach_its_special_stops(
    tool_format, constraint, options, allowed
):
    tokenizer = chat_tokenizer.__wrapped__("none", "bytes")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|eot|>", "<|other|>"]})
    tokenizer.chat_template = "{{ tools }}{% for m in messages %}{{ m.content }}<|eot|>{% endfor %}"
    formats = detect_formats(tokenizer, tool_format, "auto")
    defaults = GenerationConfig(eos_token_ids=frozenset({EOS_ID}))
    info = ScriptedReplica(context_length=512).info
    processor = InputProcessor(tokenizer, len(tokenizer), formats, defaults, info, None)
    chat = Chat([Message("user", "Hi")], [Tool("f", strict=True)])
    request = GenerationRequest(chat, constraint=constraint, **options)

    [choice] = processor.process(request, ("id",), 0).choices

    matcher = new_matcher(vocabulary(tokenizer), choice.grammar)
    assert matcher.consume_tokens(list(b"one"))
    assert [id_ for id_ in (257, 258) if matcher.compute_logit_bias()[id_]] == allowed
