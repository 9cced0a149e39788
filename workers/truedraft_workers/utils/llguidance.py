"""llguidance, set up one way for the front door's check and for the ranks. It needs no torch."""

from collections.abc import Collection

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# llguidance's budgets for one mask would end an answer in its middle, so these lie far beyond what
# the front door admits. A verbose error would quote the output so far.
_LIMITS = LLParserLimits(
    max_items_in_row=2**17,
    step_max_items=2**23,
    step_lexer_fuel=2**24,
    max_lexer_states=2**20,
    verbose_errors=False,
)


def load_vocabulary(tokenizer_json: str, size: int, eos_token_ids: Collection[int]) -> LLTokenizer:
    """`size` is the model's, which may be padded. Raises `ValueError`."""
    return LLTokenizer(tokenizer_json, n_vocab=size, eos_token=sorted(eos_token_ids))


def new_matcher(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """Lets go of the GIL while it compiles. A bad grammar gives a matcher in its error state."""
    return LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
