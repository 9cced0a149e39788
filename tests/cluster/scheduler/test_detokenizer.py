import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from tests.support.coordinator import byte_tokenizer
from tests.support.grid import examples
from truedraft_cluster.scheduler.detokenizer import Detokenizer

WORDS = ["▁", "▁▁", "▁a", "▁the", "b", "世", "\ufffd", "▁▁c"]
SAMPLE_BYTES = [*"a é世🎉\ufffd".encode(), 0xFF, 0xC0, 0xED]


def with_vocabulary(tokens, decoder):
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def byte_level():
    """Single bytes, and merges that begin and end inside characters."""
    letters = [byte_tokenizer().id_to_token(byte) for byte in SAMPLE_BYTES]
    merges = [
        "".join(letters[start : start + size])
        for size in (1, 2, 3, 5)
        for start in range(len(letters))
    ]
    return with_vocabulary(dict.fromkeys(merges), decoders.ByteLevel())


def byte_fallback():
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    byte_tokens = dict.fromkeys(f"<0x{byte:02X}>" for byte in SAMPLE_BYTES)
    decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return with_vocabulary([*WORDS, *byte_tokens], decoder)


def metaspace():
    return with_vocabulary(WORDS, decoders.Metaspace())


def pieces_of(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@pytest.mark.parametrize("tokenizer", [byte_level(), byte_fallback(), metaspace()])
@examples(400)
@given(data=st.data())
def test_pieces_joined_equal_decoding_all_at_once(tokenizer, data):
    # Runs of neighbouring ids spell whole characters. The last ids are beyond the tokenizer.
    starts = st.integers(0, tokenizer.get_vocab_size() + 1)
    runs = data.draw(st.lists(st.tuples(starts, st.integers(1, 5)), max_size=12))
    ids = [token for start, size in runs for token in range(start, start + size)]
    assert "".join(pieces_of(tokenizer, ids)) == tokenizer.decode(ids)


def test_a_character_is_emitted_with_its_last_byte():
    pieces = pieces_of(byte_tokenizer(), "a🎉世".encode())
    assert pieces == ["a", "", "", "", "🎉", "", "", "世", ""]


def test_an_unfinished_character_is_flushed_as_a_replacement_mark():
    assert pieces_of(byte_tokenizer(), "a世".encode()[:-1]) == ["a", "", "", "\ufffd"]


def test_invalid_bytes_keep_streaming():
    assert pieces_of(byte_tokenizer(), [0xFF] * 4) == ["", *["\ufffd"] * 4]


def test_a_space_after_a_special_token_is_kept():
    tokenizer = byte_fallback()
    ids = [tokenizer.token_to_id(token) for token in ("▁the", *["</s>"] * 5, "▁a")]
    assert "".join(pieces_of(tokenizer, ids)) == "the a"


class CountingTokenizer:
    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self.decoded_ids = 0

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)

    def decode(self, ids, **options):
        self.decoded_ids += len(ids)
        return self._tokenizer.decode(ids, **options)


@pytest.mark.parametrize("tokenizer", [byte_level(), byte_fallback()])
def test_work_grows_only_in_proportion_to_the_output(tokenizer):
    for token in range(tokenizer.get_vocab_size() + 1):
        counting = CountingTokenizer(tokenizer)
        pieces_of(counting, [token] * 200)
        assert counting.decoded_ids <= 8 * 200
