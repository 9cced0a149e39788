"""Random walks under a grammar's mask, over the tokenizers of `chat_models`."""

from functools import cache

import numpy as np

from tests.support.chat_models import EOS_ID, VOCAB_SIZE
from truedraft_workers.utils.llguidance import load_vocabulary


@cache
def vocabulary(tokenizer):
    size = max(VOCAB_SIZE, len(tokenizer))
    return load_vocabulary(tokenizer.backend_tokenizer.to_str(), size, [EOS_ID])


def walk(tokenizer, matcher, rng, phrases):
    ids, wish = [], []
    while ids[-1:] != [EOS_ID]:
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
        assert not matcher.is_error(), (matcher.get_error(), tokenizer.decode(ids))
        if not wish and rng.random() < 0.8:
            phrase = rng.choice(phrases)
            wish = tokenizer.encode(phrase) if rng.random() < 0.7 else list(phrase.encode())
        if not wish or wish[0] not in allowed:
            wish = [rng.choice(allowed)]
        ids.append(wish.pop(0))
        assert matcher.consume_token(ids[-1]), (matcher.get_error(), tokenizer.decode(ids))
    return ids
