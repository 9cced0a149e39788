"""Tokenizers as published models have them, without their weights."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from hypothesis import strategies as st
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

PUBLISHED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
SENTENCEPIECE = ("llama2", "metaspace")
NAMES = (*PUBLISHED, *SENTENCEPIECE)

_PIECES = [" ", "  ", "\n", "\n\n", "\t", "12", "1.", "'s", "one", " two", "世界", "🎉", "e\u0301"]
_PIECES += ["<|im_end|>", "</s>", "<think>", "<|end_of_role|>", "\x04", "\ufffd", " ,"]
MIXED_TEXT = st.lists(st.sampled_from(_PIECES) | st.text(max_size=4), max_size=12).map("".join)


def tokenizer_folder(name, scratch) -> Path:
    if name in SENTENCEPIECE:
        return save_sentencepiece(scratch, name)
    hf_hub_download(PUBLISHED[name], "tokenizer_config.json")
    return Path(hf_hub_download(PUBLISHED[name], "tokenizer.json")).parent


def save_sentencepiece(folder, style="llama2") -> Path:
    """Under 400 ids. Llama 2 marks spaces with a normalizer, and Mistral with a pre-tokenizer."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>"]
    first = [*special, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=first, show_progress=False)
    learner.train_from_iterator(["one two three, someone's here. 1 2 世"] * 2, trainer)
    model = json.loads(learner.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]

    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(special)
    if style == "llama2":
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Path(folder)
