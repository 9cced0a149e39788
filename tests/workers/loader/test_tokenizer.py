import pytest
from tokenizers import Tokenizer

from tests.support.tiny import CHAT_TEMPLATE, edit_json
from tests.support.vocabularies import save_sentencepiece, tokenizer_folder
from truedraft_workers.loader.tokenizer import load_tokenizer
from truedraft_workers.utils.startup import SetupError


def test_smollm2_keeps_two_newlines_together_before_a_digit(tmp_path):
    tokenizer = load_tokenizer(tokenizer_folder("smollm2", tmp_path))
    assert tokenizer.encode("Steps:\n\n1. Mix") == [21831, 42, 1116, 33, 30, 18212]


def test_a_leading_space_counts_in_a_llama_2_vocabulary(tmp_path):
    tokenizer = load_tokenizer(save_sentencepiece(tmp_path))
    assert tokenizer.tokenize("one") == ["▁one"]
    assert tokenizer.tokenize(" one") == ["▁", "▁one"]


@pytest.mark.parametrize(
    "settings",
    [
        *({"tokenizer_class": f"{name}Tokenizer"} for name in ("Llama", "Qwen2", "GPT2", "New")),
        {"add_prefix_space": True, "add_eos_token": True},
        {"split_special_tokens": True},
        {"pad_token": "[PAD]", "additional_special_tokens": ["au"]},
        {"added_tokens_decoder": {"256": {"content": "<|end|>", "lstrip": True, "special": True}}},
        {"added_tokens_decoder": {"5": {"content": "lait", "special": True}}},
    ],
)
def test_no_setting_overrules_the_file(llama, settings):
    edit_json(llama / "tokenizer_config.json", **settings)
    text = "cafe\u0301 au lait [PAD] <|end|>"
    expected = Tokenizer.from_file(str(llama / "tokenizer.json")).encode(text).ids
    assert load_tokenizer(llama).backend_tokenizer.encode(text).ids == expected


def test_tokens_that_only_the_settings_number_follow_the_files_last(llama):
    added = {
        "258": {"content": "<b>", "special": False},
        "257": {"content": "<a>", "special": True},
    }
    edit_json(llama / "tokenizer_config.json", added_tokens_decoder=added)
    backend = load_tokenizer(llama).backend_tokenizer
    assert backend.encode("<a><b>").ids == [257, 258]
    assert backend.decode([257, 258]) == "<b>"


def test_a_processors_template_serves_if_the_tokenizer_has_none(llama):
    (llama / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    assert load_tokenizer(llama).chat_template == CHAT_TEMPLATE
    (llama / "chat_template.jinja").unlink()
    assert load_tokenizer(llama).chat_template == "{{ messages }}"


def test_saved_dropout_is_dropped(tmp_path):
    path = str(save_sentencepiece(tmp_path) / "tokenizer.json")
    saved = Tokenizer.from_file(path)
    saved.model.dropout = 1.0
    saved.save(path)
    assert load_tokenizer(tmp_path).tokenize("one") == ["▁one"]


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
