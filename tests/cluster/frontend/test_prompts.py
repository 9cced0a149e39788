import re

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from truedraft_cluster.frontend.tokenizer import PromptEncoder
from truedraft_cluster.protocol.errors import ContextLengthError, InvalidRequestError
from truedraft_cluster.protocol.request import Chat, Message, Tokens

BOS, HI = 1, 2
CHAT = Chat([Message("user", "hi")])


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


def ids(prompts, prompt):
    return prompts.encode(prompt).ids


def test_a_prediction_gets_no_bos_and_may_be_as_long_as_the_context():
    assert encoder().encode_prediction("hi " * 16) == (HI,) * 16


def test_tokenize_adds_a_bos_only_to_text_and_only_if_asked():
    prompts = encoder("{{ bos_token }} {{ messages[0].content }}")

    assert prompts.tokenize("hi " * 100, False) == (HI,) * 100
    for prompt in ("hi", CHAT):
        assert prompts.tokenize(prompt, True) == (BOS, HI)


def test_text_and_chat_each_get_one_bos():
    prompts = encoder("{{ bos_token }} {{ messages[0].content }}")

    assert ids(prompts, "hi") == ids(prompts, CHAT) == (BOS, HI)


def test_an_empty_text_is_not_rescued_by_its_bos():
    with pytest.raises(InvalidRequestError, match="empty"):
        ids(encoder(), "")


def test_chat_needs_a_template():
    assert not encoder().has_chat_template
    with pytest.raises(InvalidRequestError, match="no chat template"):
        ids(encoder(), CHAT)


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
        ids(encoder(template), CHAT)


def test_a_token_that_the_tokenizer_has_and_the_model_lacks_is_refused():
    with pytest.raises(InvalidRequestError, match=r"token id 2, .* vocabulary of 2"):
        ids(encoder(vocab_size=2), "hi")


def test_a_huge_text_is_refused_after_tokenizing_only_its_start():
    with pytest.raises(InvalidRequestError, match="too long") as refusal:
        ids(encoder(), "hi " * 500_000)

    assert int(re.search(r"over (\d+) tokens", str(refusal.value))[1]) < 50_000


def test_a_text_far_beyond_the_context_is_refused_however_few_tokens_it_has():
    with pytest.raises(InvalidRequestError, match="over the limit of 2097152"):
        ids(encoder(), "hi" + " " * 2**21)


def test_a_long_text_with_few_tokens_is_kept_whole():
    assert ids(encoder(), "hi" + " " * 600_000 + "hi") == (BOS, HI, HI)


@pytest.mark.parametrize(
    ("prompt", "size"),
    [
        ("hi " * 15, "16 tokens > 15 maximum"),
        (Tokens([HI] * 20), "20 tokens > 15"),
        (Chat([Message("user", "hi " * 17)]), "17 tokens > 15"),
        (Chat([Message("user", "hi")] * 16), "it has 16 messages"),
        ("hi " * 50_000, r"over \d+ tokens > 15 maximum"),
        (" " * 2**22, "it has 4194304 characters"),
    ],
    ids=range(6),
)
def test_a_long_prompt_is_refused_in_the_words_that_clients_know(prompt, size):
    words = f"prompt is too long: {size}.*This model's maximum context length is 16 tokens"
    with pytest.raises(ContextLengthError, match=words):
        ids(encoder("{{ messages[0].content }}"), prompt)


def test_the_encoder_knows_which_variables_the_template_reads():
    prompts = encoder({"default": "effort {{ messages }}", "tool_use": "{{ style }}"})

    assert prompts.template_variables == {"messages", "style"}
    assert not encoder().template_variables and not encoder("{% if %}").template_variables
