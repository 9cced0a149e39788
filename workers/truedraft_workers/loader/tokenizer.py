"""A checkpoint's tokenizer, loaded without torch and without running the checkpoint's code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import AddedToken, Tokenizer, models

from truedraft_workers.loader.filenames import TOKENIZER_FILE, TOKENIZER_SETTINGS_FILE
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.startup import SetupError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_END_TOKENS = ("eos_token", "eot_token")


def read_tokenizer(folder: Path) -> Tokenizer:
    """`tokenizer.json` as written, whatever class or options the other files name."""
    with _reading(folder):
        tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        # Left on by the training run that saved the file, these would cut, pad or vary prompts.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if isinstance(tokenizer.model, models.BPE) and tokenizer.model.dropout:
            tokenizer.model.dropout = None
        # Some authors number further tokens in the settings alone, and their templates use them.
        listed = _settings(folder, TOKENIZER_SETTINGS_FILE).section("added_tokens_decoder")
        size = tokenizer.get_vocab_size()
        while str(size) in listed:
            token = listed.section(str(size))
            flags = {flag: token.flag(flag) for flag in _TOKEN_FLAGS}
            if tokenizer.token_to_id(content := token.text("content")) is not None:
                break
            tokenizer.add_tokens([AddedToken(content, **flags)])
            size += 1
    return tokenizer


def load_tokenizer(folder: Path) -> "PreTrainedTokenizerFast":
    """Wraps `read_tokenizer` with the chat template and the names of the special tokens."""
    # A host that only runs ranks can do without this slow import.
    from transformers import PreTrainedTokenizerFast

    backend = read_tokenizer(folder)
    with _reading(folder):
        tokenizer: PreTrainedTokenizerFast = PreTrainedTokenizerFast.from_pretrained(
            folder, local_files_only=True
        )
        if not tokenizer.chat_template:
            # The processor of a multimodal model saves it in this file.
            tokenizer.chat_template = _settings(folder, "chat_template.json").values.get(
                "chat_template"
            )
    # transformers has edited its own copy to fit the settings.
    tokenizer._tokenizer, tokenizer.split_special_tokens = backend, False
    return tokenizer


def end_token_ids(folder: Path) -> set[int]:
    """The ids of the tokens that the tokenizer's settings name as the end of a text or a turn."""
    tokenizer, ids = read_tokenizer(folder), set()
    for filename in (TOKENIZER_SETTINGS_FILE, "special_tokens_map.json"):
        named = dict(_settings(folder, filename).values)
        if isinstance(extra := named.get("extra_special_tokens"), dict):
            named = extra | named
        for token in map(named.get, _END_TOKENS):
            text = token.get("content") if isinstance(token, dict) else token
            if isinstance(text, str) and (id_ := tokenizer.token_to_id(text)) is not None:
                ids.add(id_)
    return ids


def _settings(folder: Path, filename: str) -> Fields:
    return Fields.read(folder / filename) if (folder / filename).is_file() else Fields(filename, {})


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    if not (folder / TOKENIZER_FILE).is_file():
        raise SetupError(f"{folder} has no {TOKENIZER_FILE}")
    try:
        yield
    except Exception as error:  # The tokenizers library raises nothing narrower.
        cause = " ".join(str(error).split())
        raise SetupError(f"cannot read the tokenizer in {folder}: {cause}") from error
