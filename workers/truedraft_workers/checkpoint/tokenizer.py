"""A checkpoint's tokenizer, loaded without torch and without running the checkpoint's code."""

from pathlib import Path

from transformers import (
    GPT2Tokenizer,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
    Qwen2Tokenizer,
    Qwen3_5Tokenizer,
)

from truedraft_workers.checkpoint.fields import Fields
from truedraft_workers.checkpoint.source import CONFIG_FILE, TOKENIZER_FILE, TOKENIZER_SETTINGS_FILE
from truedraft_workers.errors import SetupError

# AutoTokenizer imports torch, so its choice of class is repeated here. The choice matters: these
# classes keep the vocabulary of tokenizer.json but split text by rules of their own.
_CLASSES: dict[str, type[PreTrainedTokenizerFast]] = {
    "GPT2Tokenizer": GPT2Tokenizer,
    "LlamaTokenizer": LlamaTokenizer,
    "Qwen2Tokenizer": Qwen2Tokenizer,
    "Qwen3_5Tokenizer": Qwen3_5Tokenizer,
}


def load_tokenizer(folder: Path) -> PreTrainedTokenizerFast:
    if not (folder / TOKENIZER_FILE).is_file():
        raise SetupError(f"{folder} has no {TOKENIZER_FILE}")
    try:
        tokenizer: PreTrainedTokenizerFast = _tokenizer_class(folder).from_pretrained(
            folder, local_files_only=True
        )
    except Exception as error:  # The tokenizers library raises nothing narrower.
        cause = " ".join(str(error).split())
        raise SetupError(f"cannot read the tokenizer in {folder}: {cause}") from error
    # Left on by the training run that saved the file, these would cut or pad prompts.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _tokenizer_class(folder: Path) -> type[PreTrainedTokenizerFast]:
    if not (folder / TOKENIZER_SETTINGS_FILE).is_file():
        return PreTrainedTokenizerFast
    name = (
        Fields.read(folder / TOKENIZER_SETTINGS_FILE)
        .text("tokenizer_class", "")
        .removesuffix("Fast")
    )
    # Some byte-level vocabularies name this class, which would drop all their spaces.
    if name == "LlamaTokenizer" and b'"ByteLevel"' in (folder / TOKENIZER_FILE).read_bytes():
        return PreTrainedTokenizerFast
    # Qwen3.5's files name the class of Qwen2, which would split combining marks off their letters.
    if name == "Qwen2Tokenizer" and _model_type(folder).startswith("qwen3_5"):
        return Qwen3_5Tokenizer
    return _CLASSES.get(name, PreTrainedTokenizerFast)


def _model_type(folder: Path) -> str:
    config = folder / CONFIG_FILE
    return Fields.read(config).text("model_type", "") if config.is_file() else ""
