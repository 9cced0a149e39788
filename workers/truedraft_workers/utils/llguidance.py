"""llguidance, with the same settings in the front door and the ranks. It does not import torch."""

import json
from collections.abc import Collection

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# Running out of a budget for one mask would cut an answer short, so these lie far beyond what the
# front door admits. A verbose error would quote the output so far.
_LIMITS = LLParserLimits(
    max_items_in_row=2**17,
    step_max_items=2**23,
    step_lexer_fuel=2**24,
    max_lexer_states=2**20,
    verbose_errors=False,
)
_AFTER = "//after "


def load_vocabulary(tokenizer_json: str, size: int, eos_token_ids: Collection[int]) -> LLTokenizer:
    """`size` is the model's, which may be padded. Raises `ValueError`."""
    return LLTokenizer(tokenizer_json, n_vocab=size, eos_token=sorted(eos_token_ids))


def starting_after(text: str, lark: str) -> str:
    """The same grammar, with a comment by which its matchers start as if they had read the text."""
    return f"{_AFTER}{json.dumps(text)}\n{lark}"


def new_matcher(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """Releases the GIL while it compiles. A bad grammar gives a matcher in its error state."""
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
    if grammar.startswith(_AFTER):
        text = json.loads(grammar[len(_AFTER) : grammar.index("\n")])
        matcher.consume_tokens(vocabulary.greedy_tokenize(text))
    return matcher
