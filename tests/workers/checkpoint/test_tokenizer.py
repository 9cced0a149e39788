import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from tests.support.tiny import edit_json
from truedraft_workers.checkpoint.load import open_checkpoint
from truedraft_workers.checkpoint.tokenizer import load_tokenizer
from truedraft_workers.errors import SetupError

PIECES = st.sampled_from([" ", "  ", "\n", "12", "'s", "word", "<|im_end|>"]) | st.text(max_size=4)


@pytest.fixture(scope="module")
def smollm2():
    folder = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    return load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)


@given(st.lists(PIECES).map("".join))
@example(">>> add(1, 2)\n    3")  # tokenizer.json alone splits these spaces differently.
@example("a🎉世界 , don 't")
def test_smollm2_tokenizes_as_with_auto_tokenizer(smollm2, text):
    ours, theirs = smollm2
    ids = theirs.encode(text)
    messages = [{"role": "user", "content": text}]
    assert ours.encode(text) == ours.backend_tokenizer.encode(text).ids == ids
    assert ours.decode(ids) == theirs.decode(ids)
    assert ours.apply_chat_template(messages) == theirs.apply_chat_template(messages)


@pytest.mark.parametrize("name", [None, "LlamaTokenizerFast", "Qwen2Tokenizer", "Unheard"])
def test_a_declared_class_is_followed_as_by_auto_tokenizer(llama, name):
    edit_json(llama / "tokenizer_config.json", tokenizer_class=name)
    text = "cafe\u0301 au lait<|end|>"
    assert load_tokenizer(llama).encode(text) == AutoTokenizer.from_pretrained(llama).encode(text)


def test_the_checkpoints_own_code_is_not_run(llama):
    (llama / "custom.py").write_text("raise SystemExit('the checkpoint ran code')")
    auto_map = {"AutoTokenizer": ["custom.Custom", "custom.Custom"]}
    edit_json(llama / "tokenizer_config.json", tokenizer_class="Custom", auto_map=auto_map)
    assert load_tokenizer(llama).encode("é") == [0xC3, 0xA9]


def test_saved_truncation_and_padding_are_dropped(llama):
    path = str(llama / "tokenizer.json")
    saved = Tokenizer.from_file(path)
    saved.enable_truncation(2)
    saved.enable_padding(length=8, pad_id=256, pad_token="<|end|>")
    saved.save(path)
    assert load_tokenizer(llama).backend_tokenizer.encode("abcd").ids == list(b"abcd")


@pytest.mark.parametrize(
    ("filename", "content"),
    [("tokenizer.json", '{"mod'), ("tokenizer.json", "{}"), ("tokenizer_config.json", "[")],
)
def test_a_broken_tokenizer_gets_one_line(llama, filename, content):
    (llama / filename).write_text(content)
    with pytest.raises(SetupError, match=r"\Acannot read the tokenizer in .+\Z"):
        load_tokenizer(llama)
