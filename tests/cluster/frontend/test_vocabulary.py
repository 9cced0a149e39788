import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from truedraft_cluster.frontend.tokenizer import Vocabulary

TEXT = " a 🎉 世界\n\té b"


def byte_level():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=262, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([TEXT], trainer)
    return backend


def byte_fallback():
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "世"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return backend


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_a_texts_tokens_have_exactly_its_bytes(make):
    backend = make()
    backend.add_tokens([AddedToken("café")])
    backend.add_special_tokens(["<fin é>"])
    text = TEXT + "café<fin é>"
    vocabulary = Vocabulary(PreTrainedTokenizerFast(tokenizer_object=backend), size=300)

    pieces = [vocabulary.token_bytes(token) for token in backend.encode(text).ids]

    assert b"".join(pieces) == text.encode()
    assert any(piece.decode(errors="ignore").encode() != piece for piece in pieces)
    assert vocabulary.token_bytes(299) == b""
    assert vocabulary.decode([299], True) == ""
