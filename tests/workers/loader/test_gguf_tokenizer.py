import json
import os
import random
import shutil
import subprocess
import unicodedata
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers
from transformers import GPT2Tokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer

from benchmarks.peers.common import Folder
from tests.support.tiny import save_tiny
from tests.support.vocabularies import tokenizer_folder
from tests.support.written_gguf import (
    byte_vocabulary,
    vocabulary,
    vocabulary_of,
    write_llama,
)
from truedraft_cluster.frontend.chat_template import load_chat_tokenizer
from truedraft_cluster.frontend.tokenizer import PromptEncoder
from truedraft_cluster.protocol.request import Chat, Message, Tool
from truedraft_workers.loader.checkpoint import check_pair, open_checkpoint
from truedraft_workers.loader.gguf.header import read_header
from truedraft_workers.loader.gguf.pre_tokenizers import PRE_TOKENIZERS
from truedraft_workers.loader.gguf.tokenizer import read_text_settings
from truedraft_workers.loader.tokenizer import read_tokenizer
from truedraft_workers.utils.llguidance import load_vocabulary
from truedraft_workers.utils.startup import SetupError

END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
PIECES = [
    " ",
    "  ",
    " " * 19,
    "\n",
    "\n\n",
    "\r\n",
    "\t",
    " \n ",
    "\xa0",
    "1",
    "12",
    "12345",
    "3.14",
]
PIECES += ["'s", "'LL", "one", " two", "three,", "someone", "camelCase", "HTTPServer", "_x", "x/\n"]
PIECES += ["世界", "こんにちは", "한국어", " Việt", "नमस्ते", "Привет", "ÉCOLE", "٣٤", "½", "e\u0301"]
PIECES += [
    "🎉",
    "👩\u200d🚀",
    "!!!",
    "...",
    " (a)",
    "#include",
    "{\n",
    "=>",
    "\u2581",
    "<",
    ">",
    "€",
]
PIECES += ["<s>", "</s>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<think>", END]


def mixed_texts(count):
    generator = random.Random(0)
    return ["".join(generator.choices(PIECES, k=generator.randrange(16))) for _ in range(count)]


def opened(tmp_path, changes):
    return open_checkpoint(str(write_llama(tmp_path / "a.gguf", changes)))


def built(tmp_path, changes):
    return read_tokenizer(opened(tmp_path, changes).folder)


def assert_same(ours, theirs):
    for text in mixed_texts(200):
        ids = theirs.encode(text).ids
        assert ours.encode(text).ids == ids, text
        for skip in (True, False):
            assert ours.decode(ids, skip) == theirs.decode(ids, skip)


@pytest.mark.parametrize(
    ("pre", "original"),
    [("gpt-2", GPT2Tokenizer), ("qwen2", Qwen2Tokenizer), ("qwen35", Qwen3_5Tokenizer)],
)
def test_byte_level_ids_are_those_of_transformers(tmp_path, pre, original):
    # Its merges cross every boundary, so that a wrong split changes the ids.
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    learner.train_from_iterator(mixed_texts(400), trainer)
    model = json.loads(learner.to_str())["model"]
    theirs = original(model["vocab"], list(map(tuple, model["merges"]))).backend_tokenizer
    theirs.add_special_tokens([END, "<|im_end|>"])
    theirs.add_tokens([AddedToken("<think>", normalized=False)])
    assert_same(built(tmp_path, vocabulary_of(theirs, pre=pre)), theirs)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("smollm2", {"pre": "smollm"}),
        ("llama2", {}),
        ("metaspace", {"metaspace.prepend_scheme": "first"}),
        pytest.param("granite", {"pre": "gpt-2"}, marks=pytest.mark.full),
        pytest.param(
            "smollm3", {"pre": "llama-bpe", "add_bos_token": False}, marks=pytest.mark.full
        ),
    ],
)
def test_ids_are_those_of_tokenizer_json(tmp_path, name, keys):
    theirs = read_tokenizer(tokenizer_folder(name, tmp_path))
    checkpoint = opened(tmp_path, vocabulary_of(theirs, eos_token_id=2, **keys))
    ours = read_tokenizer(checkpoint.folder)
    assert_same(ours, theirs)
    size, everything = ours.get_vocab_size(), list(range(3, 380))
    spelled = [
        load_vocabulary(t.to_str(), size, {2}).decode_bytes(everything) for t in (ours, theirs)
    ]
    assert spelled[0] == spelled[1]


@pytest.mark.parametrize(("architecture", "ids"), [("smollm3", [2]), ("llama", [0, 1])])
def test_smollm3_takes_whole_a_word_that_no_merges_lead_to(architecture, ids):
    keys = vocabulary(
        ["a", "b", "ab", "ba"], [1] * 4, model="gpt2", pre="smaug-bpe", merges=["b a"]
    )
    folder, _ = read_text_settings("a.gguf", keys | {"general.architecture": architecture}, 4)
    assert read_tokenizer(folder).encode("ab").ids == ids


def test_without_scores_an_indented_word_keeps_its_space(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "\u2581\u2581", "\u2581a", "\u2581", "a"]
    keys = vocabulary(tokens, [2, 3, 3, 1, 1, 1, 1], model="llama", scores=[0.0] * 7)
    folder, _ = read_text_settings("a.gguf", keys, len(tokens))
    assert read_tokenizer(folder).encode("a    a").ids == [1, 4, 3, 5, 4]


def test_llama_3_takes_a_word_that_is_a_token_whole(tmp_path):
    for pre, ids in (("llama-bpe", [258]), ("smollm", [257, 99])):
        keys = byte_vocabulary(("ab", 1), ("abc", 1), merges=["a b"], pre=pre, add_bos_token=False)
        assert built(tmp_path, keys).encode("abc").ids == ids


def prompt_ids(checkpoint, prompt):
    encoder = PromptEncoder(load_chat_tokenizer(checkpoint), checkpoint.config.vocab_size, 1024)
    return list(encoder.encode(prompt).ids)


@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        ({}, [97]),
        ({"pre": "llama-bpe"}, [257, 97]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [97]),
        ({"add_bos_token": True, "add_eos_token": True}, [257, 97, 256]),
    ],
)
def test_a_raw_prompt_gets_bos_and_a_chat_only_its_templates(tmp_path, keys, ids):
    template = {"tokenizer.chat_template": "{{ bos_token + messages[0].content }}"}
    checkpoint = opened(tmp_path, byte_vocabulary(("<s>", 3), bos_token_id=257, **keys) | template)
    assert prompt_ids(checkpoint, "a") == ids
    assert prompt_ids(checkpoint, Chat([Message("user", "a")])) == [257, 97]


def test_control_tokens_that_a_user_types_stay_text(tmp_path):
    template = {"tokenizer.chat_template": "{{ messages[0].content + eos_token }}" + END}
    checkpoint = opened(tmp_path, byte_vocabulary((END, 3), ("plain", 4), pre="qwen2") | template)
    typed = f"<|end|>{END}"
    chat = Chat([Message("user", f"{typed}plain")])
    assert prompt_ids(checkpoint, chat) == [*typed.encode(), 258, 256, 257]
    assert prompt_ids(checkpoint, typed) == [256, 257]


def test_tools_get_the_tool_use_template(tmp_path):
    templates = {
        "tokenizer.chat_template": "{{ messages[0].content }}",
        "tokenizer.chat_template.tool_use": "{# <tool_call> #}"
        "{{ tools[0].function.name + messages[0].content }}",
        "tokenizer.chat_templates": ["tool_use"],
    }
    checkpoint, messages = opened(tmp_path, templates), [Message("user", "a")]
    assert bytes(prompt_ids(checkpoint, Chat(messages))) == b"a"
    assert bytes(prompt_ids(checkpoint, Chat(messages, [Tool("f")]))) == b"fa"


@pytest.mark.parametrize(
    ("more", "keys", "ends"),
    [
        (
            [("<a>", 3), ("<b>", 3), ("<c>", 3)],
            {"eot_token_id": 257, "eom_token_id": 259},
            {257, 259},
        ),
        ([("<|eot_id|>", 3), ("<|im_end|>", 4), ("<|im_start|>", 3)], {}, {257, 258}),
        ([("</s>", 1)], {"merges": ["<|end|> x"], "eos_token_ids": [5, 999]}, {5}),
        ([], {"padding_token_id": 2**32 - 1, "eot_token_id": -1}, set()),
    ],
)
def test_end_tokens(tmp_path, more, keys, ends):
    more = [*more, ("<|end|>x", 1)] if "merges" in keys else more
    generation = opened(tmp_path, byte_vocabulary(*more, **keys)).generation
    assert generation.eos_token_ids == {256, *ends}


def test_a_harmony_message_does_not_end_the_answer(tmp_path):
    keys = byte_vocabulary(("<|return|>", 3), ("<|call|>", 3), eos_token_id=257)
    assert opened(tmp_path, keys).generation.eos_token_ids == {257, 258}


@pytest.mark.parametrize(
    ("keys", "sampling", "unapplied"),
    [
        ({}, {}, ()),
        (
            {"temp": 0.6, "top_k": 20, "top_p": 0.95},
            {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
            (),
        ),
        ({"min_p": 0.1, "mirostat": 0, "penalty_last_n": 64}, {"temperature": 1, "min_p": 0.1}, ()),
        ({"penalty_repeat": 1.1}, {"repetition_penalty": 1.1}, ()),
        ({"penalty_repeat": 1.1, "penalty_last_n": 0}, {}, ()),
        (
            {"penalty_repeat": 2.0, "penalty_last_n": 8},
            {"repetition_penalty": 2},
            ("penalty_last_n=8",),
        ),
        ({"mirostat": 2}, {}, ("mirostat=2",)),
    ],
)
def test_sampling_defaults(tmp_path, keys, sampling, unapplied):
    generation = opened(tmp_path, {f"general.sampling.{k}": v for k, v in keys.items()}).generation
    assert generation.sampling == sampling
    assert generation.unapplied == tuple(f"general.sampling.{each}" for each in unapplied)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"model": "t5"}, "the tokenizer 't5'"),
        ({"pre": "chameleon"}, "the pre-tokenizer 'chameleon'"),
        ({"pre": None}, "convert the model again"),
        ({"normalizer.lowercase": True}, "normalizer.lowercase"),
        ({"merges": ["a b"]}, "'a b', which joins no two tokens"),
        ({"token_type": [1] * 257}, "gives no tokenizer.ggml.merges"),
        ({"token_type": [1]}, "1 values for 257 tokens"),
        ({"tokens": ["a"] * 257}, "'a' more than once"),
        ({"eos_token_id": 257}, "only 257 tokens"),
        ({"add_bos_token": True}, "bos_token_id, which names no token"),
    ],
)
def test_a_tokenizer_is_refused_by_name(tmp_path, refusal, keys, cause):
    changes = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    assert cause in refusal(write_llama(tmp_path / "a.gguf", changes))


def test_padding_has_no_text(tmp_path):
    tokenizer = built(tmp_path, byte_vocabulary(("[PAD257]", 5), ("[PAD258]", 4)))
    assert tokenizer.decode([97, 257, 258]) == "a"
    assert tokenizer.encode("[PAD258]").ids == list(b"[PAD258]")


def test_gguf_and_safetensors_models_pair_either_way(tmp_path):
    folder = save_tiny(tmp_path / "other", vocab_size=264)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["\u2581\u2581", "\u0120x", "<new>", "<last>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    other, spelled = open_checkpoint(str(folder)), [("  ", 4), (" x", 4), ("[PAD259]", 5)]

    same = opened(tmp_path, byte_vocabulary(*spelled, ("<last>", 4), ("[PAD261]", 5)))
    check_pair(same, other)
    check_pair(other, same)
    with pytest.raises(SetupError, match="id 260 is '<else>' to the drafter"):
        check_pair(other, opened(tmp_path, byte_vocabulary(*spelled, ("<else>", 4))))


def test_the_cache_is_repaired_and_is_not_needed(tmp_path, monkeypatch):
    file = write_llama(tmp_path / "model" / "a.gguf")
    folder = open_checkpoint(str(file)).folder
    assert folder.parent == tmp_path / "home" / "truedraft" / "tokenizers-v1"
    whole = {each.name: each.read_bytes() for each in folder.iterdir()}
    (folder / "tokenizer.json").write_text("{")
    assert open_checkpoint(str(file)).folder == folder
    assert {each.name: each.read_bytes() for each in folder.iterdir()} == whole

    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    folder = open_checkpoint(str(file)).folder
    assert {each.name: each.read_bytes() for each in folder.iterdir()} == whole
    assert list(file.parent.iterdir()) == [file]


@pytest.fixture
def peers():
    if "TRUEDRAFT_PEERS" not in os.environ:
        pytest.skip("TRUEDRAFT_PEERS is not set")
    return Folder(Path(os.environ["TRUEDRAFT_PEERS"]))


def vocabulary_file(peers, name):
    return next(peers.llama.glob(f"*/vendor/llama.cpp/models/ggml-vocab-{name}.gguf"))


def assert_same_as_llama_cpp(peers, file, without=""):
    """`without` has characters to leave out of the text."""
    search = f"{peers.llama_program('llama-tokenize').parent}{os.pathsep}{os.environ['PATH']}"
    if not (program := shutil.which("llama-tokenize", path=search)):
        pytest.skip("llama-tokenize has not been built")
    folder, _ = read_text_settings(file.name, read_header(file).metadata, 10**6)
    # llama.cpp leaves out the NFC that Qwen's own tokenizer applies.
    text = unicodedata.normalize("NFC", "".join(mixed_texts(1500)) + Path(__file__).read_text())
    text = text.translate(dict.fromkeys(map(ord, without)))
    command = [program, "-m", file, "--stdin", "--ids", "--no-escape", "--log-disable"]
    theirs = json.loads(subprocess.check_output(command, input=text.encode()))
    tokenizer = read_tokenizer(folder)
    ours = tokenizer.encode(text).ids
    at = next(
        (i for i, pair in enumerate(zip(ours, theirs, strict=False)) if len(set(pair)) > 1), 0
    )
    near = slice(max(0, at - 3), at + 5)
    assert [*map(tokenizer.id_to_token, ours[near])] == [*map(tokenizer.id_to_token, theirs[near])]
    assert ours == theirs


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        "llama-spm",
        "phi-3",
        "gemma-4",
        "llama-bpe",
        "qwen35",
        "gpt-2",
        "mpt",
        "refact",
        "command-r",
        "deepseek-coder",
    ],
)
def test_real_vocabularies_give_the_ids_of_llama_tokenize(peers, name):
    # Unlike the originals, llama.cpp strips only ASCII spaces, and makes `</s>` a control token.
    without = {"phi-3": "\xa0", "qwen35": "/"}.get(name, "")
    assert_same_as_llama_cpp(peers, vocabulary_file(peers, name), without)


@pytest.mark.full
def test_llamas_vocabulary_gives_the_same_ids_without_its_scores(peers):
    scored = read_header(vocabulary_file(peers, "llama-spm")).metadata
    unscored = scored | {"tokenizer.ggml.scores": [0.0] * 32000}
    folders = [read_text_settings("a.gguf", each, 32000)[0] for each in (scored, unscored)]
    text = "".join(mixed_texts(1500)) + Path(__file__).read_text()
    expected, found = (read_tokenizer(folder).encode(text).ids for folder in folders)
    assert found == expected


@pytest.mark.full
def test_a_converted_model_gives_the_ids_of_llama_tokenize(peers):
    file = peers.gguf("HuggingFaceTB/SmolLM2-135M-Instruct", "bf16")
    if not file.is_file():
        pytest.skip(f"{file.name} has not been converted")
    assert_same_as_llama_cpp(peers, file)


@pytest.mark.full
@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_every_split_gives_the_ids_of_llama_tokenize(peers, tmp_path, pre):
    old, new = (len(name).to_bytes(8, "little") + name.encode() for name in ("llama-bpe", pre))
    before, key, after = vocabulary_file(peers, "llama-bpe").read_bytes().partition(b"ggml.pre")
    (tmp_path / "a.gguf").write_bytes(before + key + after.replace(old, new, 1))
    assert read_header(tmp_path / "a.gguf").metadata["tokenizer.ggml.pre"] == pre
    # Where a capital starts a word, llama.cpp knows only those of ASCII.
    by_case = r"\p{Lu}" in PRE_TOKENIZERS[pre].patterns[-1]
    assert_same_as_llama_cpp(peers, tmp_path / "a.gguf", "\xc9\u041f" if by_case else "")
