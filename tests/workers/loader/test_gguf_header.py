import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from tests.support.written_gguf import byte_vocabulary, llama_tensors, write_gguf, write_llama
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.loader.gguf import header
from truedraft_workers.loader.gguf.header import read_header
from truedraft_workers.loader.tokenizer import read_tokenizer
from truedraft_workers.loader.weight_files import read_pieces
from truedraft_workers.utils.startup import SetupError

Type = gguf.GGMLQuantizationType
FLOATS = "F32 F16 BF16 I32 I64"
QUANTIZED = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4"
GRIDS = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S"


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, kind, value):
    return text(name) + struct.pack("<I", kind) + value


def entry(name, shape=(8,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def raw(keys=(), entries=(), version=3, counts=None):
    start = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(entries), len(keys))))
    return b"".join((start, *keys, *entries, bytes(256)))


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_every_type_is_found_where_the_gguf_package_wrote_it(tmp_path, alignment):
    tensors, generator = {}, np.random.default_rng(0)
    for name in f"{FLOATS} {QUANTIZED} {GRIDS}".split():
        weights, size = gguf.GGML_QUANT_SIZES[Type[name]]
        tensors[name] = (
            generator.integers(0, 256, (2, 3, 256 // weights * size), np.uint8),
            Type[name],
        )
    metadata = {"general.alignment": alignment} if alignment else {}
    found = read_header(write_gguf(tmp_path / "a.gguf", metadata, tensors)).tensors
    assert list(found) == list(tensors)
    for name, tensor in found.items():
        assert tensor.dtype == (f"GGML_{name}" if name.endswith("FP4") else name)
        assert tensor.shape == (2, 3, 256)
        assert b"".join(read_pieces(tensor)) == tensors[name][0].tobytes()


def test_values_of_every_kind_are_read_across_reads_of_any_size(tmp_path, monkeypatch):
    metadata = {"flag": True, "low": -3, "high": 2**40, "epsilon": 1e-5, "text": "héllo"}
    metadata |= {"texts": ["", "a", "世界" * 9], "ids": [1, -2], "halves": [0.5], "flags": [False]}
    file = write_gguf(tmp_path / "a.gguf", metadata, {})
    for size in (1, 7, 1000):
        monkeypatch.setattr(header, "_READ_BYTES", size)
        assert read_header(file).metadata == {"general.architecture": "llama"} | metadata


def test_version_2_is_read(tmp_path):
    (tmp_path / "a").write_bytes(raw(entries=[entry(b"w", (4, 2))], version=2))
    assert read_header(tmp_path / "a").tensors["w"].shape == (2, 4)


def test_text_that_is_not_utf8_does_not_stop_a_model(tmp_path):
    changes = byte_vocabulary(("<half\x7f>", 4), ("", 1), ("<last>", 3))
    file = write_llama(tmp_path / "a.gguf", changes | {"general.name": b"caf\xe9"})
    file.write_bytes(file.read_bytes().replace(b"half\x7f", b"half\xe2"))
    assert read_header(file).metadata["general.name"] == "caf\ufffd"
    assert read_tokenizer(open_checkpoint(str(file)).folder).encode("a<last>").ids == [97, 259]


DAMAGE = {
    "it ends at byte 6, within its version": b"GGUF\3\0",
    "it ends at byte 0": b"",
    "not a GGUF file: it starts with b'<!DO'": b"<!DOCTYPE html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1",
    "GGUF version 1,": raw(version=1),
    "GGUF version 4,": raw(version=4),
    "big-endian": raw(version=3 << 24),
    f"{2**60} tensors cannot fit": raw(counts=(2**60, 0)),
    f"{2**40} metadata keys cannot fit": raw(counts=(0, 2**40)),
    "within note": raw([key(b"note", 8, struct.pack("<Q", 2**63))]),
    "within notes": raw([key(b"notes", 9, struct.pack("<IQQ", 8, 1, 2**64 - 1))]),
    "values in ids cannot fit": raw([key(b"ids", 9, struct.pack("<IQ", 4, 2**32))]),
    "deep holds nested arrays": raw([key(b"deep", 9, struct.pack("<IQ", 9, 1) * 2000)]),
    "odd has the unknown value type 13": raw([key(b"odd", 13, b"")]),
    "the key a twice": raw([key(b"a", 0, b"\1")] * 2),
    r"a metadata key is b'a\nb'": raw([key(b"a\nb", 0, b"\1")]),
    "alignment is 0,": raw([key(b"general.alignment", 4, bytes(4))]),
    "alignment is 24,": raw([key(b"general.alignment", 0, b"\x18")]),
    "alignment is 'x',": raw([key(b"general.alignment", 8, text(b"x"))]),
    "the tensor w twice": raw(entries=[entry(b"w"), entry(b"w", offset=32)]),
    "w has 5 dimensions": raw(entries=[entry(b"w", (1,) * 5)]),
    "w has the empty shape": raw(entries=[entry(b"w", (0, 2**63))]),
    "w ends at byte": raw(entries=[entry(b"w", (2**63, 2**63))]),
    "v ends at byte": raw(entries=[entry(b"v", offset=2**63)]),
    "w does not start at a multiple of 32": raw(entries=[entry(b"w", offset=4)]),
    "v overlaps w": raw(entries=[entry(b"v", offset=32), entry(b"w", (16,))]),
    "rows of 48 weights, and a block of Q8_0 holds 32": raw(entries=[entry(b"w", (48, 2), 8)]),
    "GGML type TQ1_0,": raw(entries=[entry(b"w", (256,), 34)]),
    "GGML type number 139,": raw(entries=[entry(b"w", kind=139)]),
    "holds no tensors": raw(),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(tmp_path, refusal, cause):
    (tmp_path / "a.gguf").write_bytes(DAMAGE[cause])
    assert cause in refusal(tmp_path / "a.gguf")


@pytest.mark.parametrize(
    "start",
    [
        raw(counts=(10**7, 0)),
        raw(counts=(0, 10**7)),
        raw([struct.pack("<Q", 10**9)]),
        raw([key(b"a", 8, struct.pack("<Q", 10**9))]),
        raw([key(b"a", 9, struct.pack("<IQ", 0, 10**8))]),
        raw([key(b"a", 9, struct.pack("<IQ", 8, 10**8))]),
    ],
    ids=["tensors", "keys", "name", "string", "numbers", "strings"],
)
def test_a_large_file_cannot_make_the_reader_allocate(tmp_path, refusal, start):
    with (tmp_path / "a.gguf").open("wb") as stream:
        stream.write(start)
        stream.truncate(4 << 30)
    tracemalloc.start()
    try:
        assert "is too large" in refusal(tmp_path / "a.gguf")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def opens(file):
    """Either the model is whole, or one printable line says why not."""
    try:
        checkpoint = open_checkpoint(str(file))
    except SetupError as error:
        cause = str(error).removeprefix(f"{file}: ")
    else:
        read_tokenizer(checkpoint.folder).encode("Hello 世界")
        assert sum(len(piece) for t in checkpoint.tensors.values() for piece in read_pieces(t))
        return True
    assert cause.isprintable()
    assert 10 < len(cause) < 1500
    return False


def test_fuzzed_bytes(tmp_path):
    file = write_llama(tmp_path / "a.gguf", byte_vocabulary(("ab", 1), merges=["a b"]))
    whole, generator = file.read_bytes(), random.Random(0)
    end = min(tensor.offset for tensor in read_header(file).tensors.values())
    # Most of the header is the vocabulary, and most of its structure is before and after that.
    places = [*range(end), *range(500), *range(500), *range(end - 900, end), *range(end - 900, end)]
    words = [struct.pack("<Q", n) for n in (0, 1, 2**31 - 1, 2**32 - 1, 2**63, 2**64 - 1)]
    opened = 0
    for _ in range(600):
        damaged, at = bytearray(whole), generator.choice(places)
        match generator.randrange(5):
            case 0:
                del damaged[generator.choice((at, generator.randrange(len(whole) - 32))) :]
            case 1:
                damaged[at : at + generator.randrange(9)] = generator.randbytes(
                    generator.randrange(9)
                )
            case 2:
                size = generator.choice((4, 8))
                damaged[at : at + size] = generator.choice(words)[:size]
            case _:
                damaged[at] ^= 1 << generator.randrange(8)
        file.unlink()
        file.write_bytes(damaged)
        opened += opens(file)
    assert 0 < opened < 300


ABSURD = (None, 0, -1, 3, 2**31 - 1, 4 * 10**9, 2**63, 0.5, float("nan"), float("inf"), True, "x")
ABSURD += ([7], [0.5] * 300, ["x", "x"], [True] * 300, [b"\xff"] * 300)
OPTIONAL_KEYS = [
    "general.type", "general.name", "split.count", "split.no", "split.tensors.count",
    "llama.rope.freq_base", "llama.rope.dimension_count", "llama.attention.key_length",
    "llama.expert_count", "llama.nextn_predict_layers", "tokenizer.chat_template.tool_use",
    "general.sampling.temp", "general.sampling.top_k", "general.sampling.penalty_repeat",
    "general.sampling.mirostat",
]  # fmt: skip
OPTIONAL_KEYS += [
    f"tokenizer.ggml.{name}"
    for name in ["scores", "bos_token_id", "eos_token_ids", "add_bos_token", "suppress_tokens"]
]


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_fuzzed_values(tmp_path, model):
    valid = byte_vocabulary(("ab", 1), merges=["a b"], model=model)
    keys = [*read_header(write_llama(tmp_path / "a.gguf", valid)).metadata, *OPTIONAL_KEYS]
    cases = [(name, value) for name in keys for value in ABSURD]
    tensors, opened = llama_tensors(258), 0
    for index, (name, value) in enumerate(random.Random(model).sample(cases, 300)):
        opened += opens(
            write_llama(tmp_path / f"{index}.gguf", valid | {name: value}, tensors=tensors)
        )
    assert 0 < opened < 150


@pytest.mark.parametrize("count", [2, 2**31 - 1, 4 * 10**9, "1"])
def test_a_wrong_block_count_is_named(tmp_path, refusal, count):
    file = write_llama(tmp_path / "a.gguf", {"llama.block_count": count})
    assert "llama.block_count" in refusal(file)
