"""Turns a GGUF file's metadata into the standard tokenizer files and the generation defaults.

The files are JSON that is written here, and not by `tokenizers`, because fingerprints hash their
bytes. Any change to those bytes changes the `system_fingerprint` of GGUF models.
"""

import atexit
import hashlib
import json
import math
import re
import reprlib
import shutil
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from truedraft_workers.config.checkpoint import GenerationConfig
from truedraft_workers.loader.filenames import TOKENIZER_FILE, TOKENIZER_SETTINGS_FILE
from truedraft_workers.loader.generation_config import parse_generation
from truedraft_workers.loader.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.files import user_cache, write_atomically
from truedraft_workers.utils.startup import SetupError

Json = dict[str, Any]

PADDING = re.compile(r"\[PAD\d+\]|<dummy\d+>")
"""What converters call an id that the model has and its tokenizer lacks."""

_CACHE_FOLDER = "tokenizers-v1"
_KEY = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_SPACE = "\u2581"
_SURROGATE = re.compile("[\ud800-\udfff]")
_LONGEST_PIECE = 512
"""SentencePiece's own limit."""

_IGNORING_MERGES = (("smollm3", "smaug-bpe"), ("gpt-oss", "gpt-4o"))
"""These architectures' own tokenizers set `ignore_merges`, unlike others with the same split."""

_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file has room for few end tokens, so llama.cpp also knows these by their spelling.
_END_TOKENS = frozenset((
    "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>",
    "<|flush|>", "<|calls|>", "<end_of_turn>", "<end_of_utterance>", "<|endoftext|>",
    "<|end_of_text|>", "</s>", "<eos>", "<turn|>", "<|tool_response>", "<EOT>", "_<EOT>", "[EOT]",
    "[EOS]", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<|fim_pad|>", "<fim-pad>", "<fim_pad>",
    "<PAD>", "[PAD]", "<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>",
    "<|file_sep|>",
))  # fmt: skip

_SAMPLING = "general.sampling."
_SAMPLERS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def read_text_settings(
    filename: str, metadata: Mapping[str, Any], vocab_size: int
) -> tuple[Path, GenerationConfig]:
    """Returns a folder with the tokenizer's files, and the end tokens and sampling defaults."""
    fields = Fields(filename, metadata)
    vocabulary = _Vocabulary(fields)
    files = {
        TOKENIZER_FILE: _tokenizer_json(fields, vocabulary),
        TOKENIZER_SETTINGS_FILE: _settings_json(fields, vocabulary),
    }
    generation = _generation(fields, vocabulary.end_ids(), vocab_size)
    encoded = {name: json.dumps(each, ensure_ascii=False).encode() for name, each in files.items()}
    return _stored(encoded), generation


class _Vocabulary:
    """The tokens by id, without the padding at the end, which no tokenizer.json has either."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self.model = fields.text(f"{_KEY}model")
        if self.model not in ("gpt2", "llama", "gemma4"):
            raise SetupError(
                f"the tokenizer {reprlib.repr(self.model)} ({_KEY}model) is not supported; "
                "use a model with gpt2, llama or gemma4"
            )
        tokens = list(fields.texts(f"{_KEY}tokens"))
        types = self.column("token_type", len(tokens), _NORMAL)
        for id_, token in enumerate(tokens):
            if not token or _SURROGATE.search(token):
                tokens[id_], types[id_] = f"[PAD{id_}]", _UNUSED  # No text can stand for it.
            elif types[id_] != _NORMAL and PADDING.fullmatch(token):
                types[id_] = _UNUSED
        self.tokens, self.types = tokens, types
        last_named = max(self.named_id(role) or 0 for role in (*_NAMED.values(), *_END_ROLES))
        while len(tokens) > last_named + 1 and types[-1] == _UNUSED:
            del tokens[-1], types[-1]
        self.ids = {token: id_ for id_, token in enumerate(tokens)}
        if not tokens:
            raise SetupError(f"{fields.filename} gives no {_KEY}tokens")
        if len(self.ids) < len(tokens):
            [(twice, _)] = Counter(tokens).most_common(1)
            raise SetupError(f"{_KEY}tokens has {reprlib.repr(twice)} more than once")

    def column(self, name: str, count: int, default: float) -> list[float]:
        """A number for each of the first `count` tokens."""
        if _KEY + name not in self._fields:
            return [default] * count
        values = self._fields.numbers(_KEY + name)
        if len(values) < count:
            raise SetupError(f"{_KEY}{name} has {len(values)} values for {count} tokens")
        return list(values[:count])

    def named_id(self, role: str) -> int | None:
        """Converters write -1 and the like for a token that the model lacks."""
        key = f"{_KEY}{role}_token_id"
        default = _SENTENCEPIECE_IDS.get(role, -1) if self.model == "llama" else -1
        id_ = self._fields.integer(key, default, minimum=-1, maximum=2**32 - 1)
        if role == "eos" and key in self._fields and len(self.tokens) <= id_ < 2**32 - 1:
            raise SetupError(f"{key} is {id_}, and there are only {len(self.tokens)} tokens")
        return id_ if 0 <= id_ < len(self.tokens) else None

    def added_ids(self) -> list[int]:
        kinds = (_UNKNOWN, _CONTROL, _USER_DEFINED)
        return [id_ for id_, kind in enumerate(self.types) if kind in kinds]

    def end_ids(self) -> set[int]:
        """Unlike llama.cpp, this never takes an ordinary token, such as Qwen's `</s>`, for one."""
        spelled = _END_TOKENS.intersection(self.tokens[id_] for id_ in self.added_ids())
        # In these chat formats, the first ends only a message, and the second is HTML.
        if spelled & {"<|call|>", "<|calls|>"} and spelled & {"<|return|>", "<|flush|>"}:
            spelled -= {"<|end|>"}
        if spelled & {"<|tool_response>", "<end_of_turn>"}:
            spelled -= {"</s>"}
        named = {id_ for role in _END_ROLES if (id_ := self.named_id(role)) is not None}
        listed = self._fields.ids(f"{_KEY}eos_token_ids")  # Ollama's.
        return named.union(listed, (self.ids[token] for token in spelled))


def _tokenizer_json(fields: Fields, vocabulary: _Vocabulary) -> Json:
    for key in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"):
        if fields.flag(_KEY + key):
            raise SetupError(f"a tokenizer with {_KEY}{key} is not supported")
    if vocabulary.model == "gpt2":
        pre = _pre_tokenizer(fields)
        normalizers, pre_tokenizer, decoder = _byte_level(pre)
    else:
        pre = PreTokenizer((), add_bos=True)
        normalizers, pre_tokenizer, decoder = _marked_spaces(fields, vocabulary)
    if fields.flag(f"{_KEY}normalizer.nfc", pre.nfc):
        normalizers.insert(0, {"type": "NFC"})
    has_byte_tokens = vocabulary.model != "gpt2"
    unknown = vocabulary.named_id("unknown") if has_byte_tokens else None
    merges = (
        _scored_merges(vocabulary) if vocabulary.model == "llama" else _merges(fields, vocabulary)
    )
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(fields, vocabulary),
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": _post_processor(fields, vocabulary, pre.add_bos),
        "decoder": decoder,
        "model": {
            "type": "BPE",
            "unk_token": None if unknown is None else vocabulary.tokens[unknown],
            "byte_fallback": has_byte_tokens,
            "ignore_merges": pre.ignore_merges,
            "vocab": vocabulary.ids,
            "merges": merges,
        },
    }


def _pre_tokenizer(fields: Fields) -> PreTokenizer:
    name = fields.text(f"{_KEY}pre", "default")
    if name == "default":
        raise SetupError(
            f"{fields.filename} does not say how its tokenizer splits text ({_KEY}pre), so prompts "
            "would get the wrong tokens; convert the model again with a recent llama.cpp"
        )
    if name not in PRE_TOKENIZERS:
        raise SetupError(
            f"the pre-tokenizer {reprlib.repr(name)} ({_KEY}pre) is not supported; "
            f"use a model with one of {', '.join(sorted(PRE_TOKENIZERS))}"
        )
    if (fields.values.get("general.architecture"), name) in _IGNORING_MERGES:
        return replace(PRE_TOKENIZERS[name], ignore_merges=True)
    return PRE_TOKENIZERS[name]


def _byte_level(pre: PreTokenizer) -> tuple[list[Json], Json | None, Json]:
    """The normalizers, the pre-tokenizer and the decoder."""
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre.patterns
    ]
    as_bytes = {"type": "ByteLevel"} | dict.fromkeys(
        ("add_prefix_space", "trim_offsets", "use_regex"), False
    )
    return [], {"type": "Sequence", "pretokenizers": [*splits, as_bytes]}, as_bytes


def _marked_spaces(fields: Fields, vocabulary: _Vocabulary) -> tuple[list[Json], Json | None, Json]:
    """The same for SentencePiece. Without a scheme, a space follows each added token too."""
    prefixed = vocabulary.model == "llama" and fields.flag(f"{_KEY}add_space_prefix", True)
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    pre_tokenizer = None
    if scheme := fields.text(key := f"{_KEY}metaspace.prepend_scheme", ""):
        if scheme not in ("first", "always", "never"):
            raise SetupError(f"{key} {reprlib.repr(scheme)} is not supported")
        prefixed = scheme != "never"
        pre_tokenizer = {
            "type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False,
        }  # fmt: skip
    elif prefixed:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if prefixed:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return normalizers, pre_tokenizer, {"type": "Sequence", "decoders": decoders}


def _merges(fields: Fields, vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    merges, ids = [], vocabulary.ids
    for merge in fields.texts(f"{_KEY}merges"):
        cut = merge.find(" ", 1)
        left, right = merge[:cut], merge[cut + 1 :]
        if cut < 0 or left not in ids or right not in ids or left + right not in ids:
            raise SetupError(f"{_KEY}merges has {reprlib.repr(merge)}, which joins no two tokens")
        merges.append((left, right))
    if not merges and any(
        len(t) > 1 and k == _NORMAL for t, k in zip(ids, vocabulary.types, strict=True)
    ):
        raise SetupError(f"{fields.filename} gives no {_KEY}merges")
    return merges


def _scored_merges(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best piece, and the leftmost in a tie."""
    tokens, ids = vocabulary.tokens, vocabulary.ids
    scores = vocabulary.column("scores", len(tokens), 0.0)
    if any(map(math.isnan, scores)):
        raise SetupError(f"{_KEY}scores holds a NaN")
    pieces = [id_ for id_, kind in enumerate(vocabulary.types) if kind == _NORMAL]
    if len({scores[id_] for id_ in pieces}) == 1:
        # A file that was made from tokenizer.json alone has no true scores. Ids are in their order,
        # except that Llama and Mistral join runs of spaces last, to leave one for the next word.
        scores = [-id_ if token.strip(_SPACE) else -math.inf for id_, token in enumerate(tokens)]
    ranked = []
    for id_ in pieces:
        if len(token := tokens[id_]) > _LONGEST_PIECE:
            raise SetupError(f"token {id_} is longer than {_LONGEST_PIECE} characters")
        # Runs of spaces share a score, and the longer left half is the one that started first.
        ranked += [
            (-scores[id_], -cut, id_)
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        ]
    return [(tokens[id_][:-cut], tokens[id_][-cut:]) for _, cut, id_ in sorted(ranked)]


def _added_tokens(fields: Fields, vocabulary: _Vocabulary) -> list[Json]:
    ends = vocabulary.end_ids()
    # Phi-3's tokens swallow the space after them, which only the model's name gives away.
    is_phi3 = bool(re.search("phi-?3", str(fields.values.get("general.name")).lower()))
    return [
        {
            "id": id_,
            "content": vocabulary.tokens[id_],
            "single_word": False,
            "lstrip": False,
            "rstrip": is_phi3 and vocabulary.tokens[id_] not in ("<unk>", "<s>", "<|endoftext|>"),
            "normalized": False,
            "special": vocabulary.types[id_] != _USER_DEFINED or id_ in ends,
        }
        for id_ in vocabulary.added_ids()
    ]


def _post_processor(fields: Fields, vocabulary: _Vocabulary, add_bos: bool) -> Json | None:
    """Adds BOS and EOS to a raw prompt. A chat gets only those that its template writes."""
    tokens: Json = {}
    for role, default in (("bos", add_bos), ("eos", False)):
        if fields.flag(f"{_KEY}add_{role}_token", default):
            if (id_ := vocabulary.named_id(role)) is None:
                raise SetupError(f"its prompts need {_KEY}{role}_token_id, which names no token")
            tokens[role] = {"id": role, "ids": [id_], "tokens": [vocabulary.tokens[id_]]}

    def template(text: str) -> list[Json]:
        return [
            {"Sequence" if part == text else "SpecialToken": {"id": part, "type_id": 0}}
            for part in ("bos", text, "eos")
            if part == text or part in tokens
        ]

    pair = template("A") + template("B")
    processor = {"single": template("A"), "pair": pair, "special_tokens": tokens}
    return {"type": "TemplateProcessing"} | processor if tokens else None


def _settings_json(fields: Fields, vocabulary: _Vocabulary) -> Json:
    ids = {name: vocabulary.named_id(role) for name, role in _NAMED.items()}
    settings: Json = {name: vocabulary.tokens[id_] for name, id_ in ids.items() if id_ is not None}
    # Chats use no named template other than these two.
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = {name: text for name, key in keys.items() if (text := fields.text(key, ""))}
    if "tool_use" in templates:
        settings["chat_template"] = [{"name": n, "template": t} for n, t in templates.items()]
    elif templates:
        settings["chat_template"] = templates["default"]
    return settings


def _generation(fields: Fields, end_ids: set[int], vocab_size: int) -> GenerationConfig:
    """The converter drops `do_sample`, so a file that sets up a sampler is taken to want one."""
    given = {
        key.removeprefix(_SAMPLING): value
        for key, value in fields.values.items()
        if key.startswith(_SAMPLING)
    }
    settings = {ours: given[theirs] for theirs, ours in _SAMPLERS.items() if theirs in given}
    settings["do_sample"] = bool(settings)
    if given.get("penalty_last_n") != 0:
        settings["repetition_penalty"] = given.get("penalty_repeat")
    settings["suppress_tokens"] = fields.values.get(f"{_KEY}suppress_tokens")
    generation = parse_generation(Fields(fields.filename, settings), end_ids, vocab_size)

    harmless: dict[str, tuple[int, ...]] = {
        "mirostat": (0,),
        "xtc_probability": (0,),
        "sequence": (),
    }
    if "repetition_penalty" in generation.sampling:
        harmless["penalty_last_n"] = (-1,)
    unapplied = (
        f"{_SAMPLING}{key}={reprlib.repr(given[key])}"
        for key, values in harmless.items()
        if key in given and given[key] not in values
    )
    return replace(generation, unapplied=(*generation.unapplied, *unapplied))


def _stored(files: Mapping[str, bytes]) -> Path:
    """The folder is named after its content, so it is never stale, and quantizations share it."""
    digest = hashlib.sha256(b"\0".join(files.values())).hexdigest()

    def store(root: Path) -> Path:
        folder = root / digest
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, content in files.items():
            write_atomically(folder / name, content)
        return folder

    try:
        return store(user_cache() / _CACHE_FOLDER)
    except (OSError, RuntimeError):
        return store(_temporary_folder())


@cache
def _temporary_folder() -> Path:
    """Stands in for the cache while this process lives, if the home folder is read-only."""
    folder = tempfile.mkdtemp(prefix="truedraft-tokenizers-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
