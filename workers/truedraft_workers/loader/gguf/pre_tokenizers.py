"""How each value of `tokenizer.ggml.pre` splits text before byte-level BPE.

A GGUF file has only the name. The patterns are those of the models' own `tokenizer.json`.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]
    """Each in turn splits the pieces that the one before left."""
    ignore_merges: bool = False
    """Whether a piece that is a token is taken whole, even if no merges lead to it."""
    nfc: bool = False
    add_bos: bool = False
    """For files that do not say."""


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_word(number: str, letter: str = r"\p{L}") -> str:
    other = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return f"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}|{other}|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_CL100K = PreTokenizer((_by_word(_DIGITS),))
_DEEPSEEK_V3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    _DIGIT,
)

_TABLE = {
    "gpt-2 phi-2 olmo mpt granite-docling": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r": PreTokenizer((_DIGIT, _GPT2)),
    "dbrx smaug-bpe chatglm-bpe": _CL100K,
    "glm4 glm5": replace(_CL100K, ignore_merges=True),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": replace(_CL100K, ignore_merges=True, add_bos=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_by_word(_DIGIT),), nfc=True),
    "qwen35": PreTokenizer((_by_word(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT),), ignore_merges=True, add_bos=True),
    "gpt-4o llama4": PreTokenizer((_by_case(_DIGITS, f"{_CONTRACTION}?"),)),
    "deepseek-v3 joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
}
PRE_TOKENIZERS = {name: each for names, each in _TABLE.items() for name in names.split()}
