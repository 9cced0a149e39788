import re
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.prompts import PromptEncoder
from truedraft_cluster.frontdoor.request import Chat

BOS, HI = 1, 2
CHAT = Chat([SimpleNamespace(role="user", content="hi")])


def word_tokenizer(chat_template=None):
    """Adds BOS to every text, as Llama's does, and drops white space."""
    backend = Tokenizer(models.WordLevel({"?": 0, "<s>": BOS, "hi": HI}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", chat_template=chat_template
    )


def encoder(chat_template=None, vocab_size=3):
    return PromptEncoder(word_tokenizer(chat_template), vocab_size, context_length=16)


def test_text_and_chat_each_get_one_bos():
    prompts = encoder("{{ bos_token }} {{ messages[0].content }}")

    assert prompts.encode("hi") == prompts.encode(CHAT) == (BOS, HI)


def test_an_empty_text_is_not_rescued_by_its_bos():
    with pytest.raises(InvalidRequestError, match="empty"):
        encoder().encode("")


def test_chat_needs_a_template():
    assert not encoder().has_chat_template
    with pytest.raises(InvalidRequestError, match="no chat template"):
        encoder().encode(CHAT)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must\nalternate') }}", "roles must alternate"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_failing_template_is_quoted_on_one_line(template, cause):
    with pytest.raises(InvalidRequestError, match=f"chat template failed: .*{cause}"):
        encoder(template).encode(CHAT)


def test_a_token_that_the_tokenizer_has_and_the_model_lacks_is_refused():
    with pytest.raises(InvalidRequestError, match=r"token id 2, .* vocabulary of 2"):
        encoder(vocab_size=2).encode("hi")


def test_a_huge_text_is_refused_after_tokenizing_only_its_start():
    with pytest.raises(InvalidRequestError, match="15000000 characters") as refusal:
        encoder().encode("hi " * 5_000_000)

    assert int(re.search(r"over (\d+) tokens", str(refusal.value))[1]) < 50_000


def test_a_long_text_with_few_tokens_is_kept_whole():
    assert encoder().encode("hi" + " " * 600_000 + "hi") == (BOS, HI, HI)
