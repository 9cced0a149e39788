"""vLLM's tokenizer routes, and the calls that lm-evaluation-harness makes of them."""

import pytest

from tests.support.scripted import VOCAB_SIZE
from tests.support.web import HI

TOOLS = [{"type": "function", "function": {"name": "look"}}]
BEGUN = [*HI, {"role": "assistant", "content": "Well,"}]


def test_text_becomes_tokens_and_comes_back(web):
    answer = web.answer("/tokenize", prompt="é<|end|>", return_token_strs=True)
    assert answer == {
        "count": 3,
        "max_model_len": 2**17,
        "tokens": [0xC3, 0xA9, 256],
        "token_strs": ["Ã", "©", "<|end|>"],
    }
    assert web.answer("/detokenize", tokens=answer["tokens"]) == {"prompt": "é<|end|>"}
    assert web.answer("/tokenize", prompt="")["tokens"] == []
    assert web.answer("/detokenize", tokens=[]) == {"prompt": ""}


def test_a_prompt_need_not_fit_the_context(web):
    assert web.answer("/tokenize", prompt="a" * (2**17 + 1))["count"] == 2**17 + 1


@pytest.mark.parametrize(
    "body",
    [
        {"messages": HI, "temperature": 0.5},
        {"messages": HI, "tools": TOOLS, "response_format": {"type": "json_object"}},
        {"messages": HI, "add_generation_prompt": False},
        {"messages": BEGUN, "continue_final_message": True, "add_generation_prompt": False},
    ],
)
def test_a_chat_gets_the_prompt_that_its_completion_would(web, body):
    tokens = web.answer("/tokenize", **body)["tokens"]
    assert tokens == web.chat(return_token_ids=True, **body)["prompt_token_ids"]
    assert tokens != web.answer("/tokenize", messages=BEGUN)["tokens"]


def test_the_info_names_an_end_token_that_is_one_token(parsing):
    info = parsing.http.get("/tokenizer_info").json()
    answer = parsing.answer("/tokenize", prompt=info["eos_token"], add_special_tokens=False)
    assert answer["tokens"] == [256]
    assert "{{ mood }}" in info["chat_template"]
    assert (info["bos_token"], info["tool_format"]) == (None, "qwen")


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": ["a"]}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HI}, "prompt"),
        ("/tokenize", {"prompt": "a" * (2**21 + 1)}, "prompt"),
        ("/tokenize", {"messages": []}, "messages"),
        ("/tokenize", {"messages": HI, "add_special_tokens": True}, "add_special_tokens"),
        ("/tokenize", {"messages": HI, "chat_template": "x"}, "chat_template"),
        (
            "/tokenize",
            {"messages": BEGUN, "continue_final_message": True, "add_generation_prompt": True},
            "continue_final_message",
        ),
        ("/detokenize", {}, "tokens"),
        ("/detokenize", {"tokens": [VOCAB_SIZE]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
    ids=range(11),
)
def test_a_bad_field_is_named(web, path, body, param):
    assert web.refusal(path, **body)["param"] == param
