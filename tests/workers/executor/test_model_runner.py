"""A pass takes embeddings beside token ids."""

from types import SimpleNamespace

import pytest

from tests.support.decoding import LIMITS, random_prompt
from tests.support.ranks import LocalRanks
from truedraft_workers.executor.model_runner import ModelRunner
from truedraft_workers.layers.batch import Batch, Feed
from truedraft_workers.protocol.sampling_params import SamplingParams

VISION = SimpleNamespace(rope_axes=())
TOKENS = list(random_prompt(20, 0))


def feed_of(tokens, embeddings=()):
    feed = Feed(embeddings=list(embeddings))
    for row in feed.add_sequence((0, 1), 0, tokens):
        feed.add_output(row, SamplingParams(), row + 1)
    return feed


def logits_of(runner, feed):
    runner.run(feed)
    return runner.logits().tobytes()


def embeddings_of(runner, tokens):
    ops, batch = runner.ops, Batch(LIMITS)
    with ops.record() as look_up:
        embeddings = runner.model.embed(ops, batch)
    batch.load(feed_of(tokens))
    look_up.run()
    return ops.memory.copy(ops.memory.array(embeddings.used()))


@pytest.mark.parametrize("tp", [1, 2])
def test_embeddings_in_place_of_some_token_ids_give_the_same_logits(tiny, tp):
    placeholders = TOKENS[:5] + [0] * 12 + TOKENS[17:]

    def check(rank):
        target = rank.target
        expected = logits_of(target, feed_of(TOKENS))
        given = [(range(5, 17), embeddings_of(target, TOKENS[5:17]))]
        runner = ModelRunner(target.ops, target.model, LIMITS, vision=VISION)
        assert logits_of(runner, feed_of(placeholders, given)) == expected
        assert logits_of(runner, feed_of(placeholders)) != expected
        assert logits_of(runner, feed_of(TOKENS)) == expected

    with LocalRanks(tiny(), None, LIMITS, tp) as ranks:
        ranks.each(check)


def test_embeddings_are_refused_where_they_would_be_lost(tiny):
    with LocalRanks(tiny(), None, LIMITS) as ranks:
        target = ranks.ranks[0].target
        feed = feed_of(TOKENS, [(range(1, 2), embeddings_of(target, [3]))])
        with pytest.raises(ValueError, match="runner takes only token ids"):
            target.run(feed)
        feed.mark_cached(0)
        with pytest.raises(ValueError, match="cached rows"):
            ModelRunner(target.ops, target.model, LIMITS, vision=VISION).run(feed)
