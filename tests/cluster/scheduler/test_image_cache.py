"""How prompts with images share the rounds with others."""

import random
from dataclasses import replace

import pytest

from tests.support.coordinator import (
    Output,
    assert_no_page_in_use,
    make_coordinator,
    make_request,
    metric,
    run_requests,
)
from tests.support.fake_ranks import TOWER_LAYERS, FakeRanks, plain_tokens
from truedraft_workers.protocol.image import Image
from truedraft_workers.protocol.rank_config import Limits

TOKENS = 24


def start(prefill_tokens=16, pages=64, whole_image=0):
    limits = Limits(256, 4, 0, prefill_tokens, pages, whole_image=whole_image)
    ranks = FakeRanks(limits)
    return make_coordinator(ranks, limits, has_drafter=False), ranks


def ask(name, *parts, max_tokens=3):
    """A part is a length of text, or an image's pixels."""
    tokens, images = [], []
    for part in parts:
        if isinstance(part, bytes):
            images.append(Image(len(tokens), 1, TOKENS, 1, 1, part))
        tokens += [255] * TOKENS if isinstance(part, bytes) else range(part)
    return make_request(name, tokens, max_tokens, images=tuple(images))


@pytest.mark.parametrize("choices", [1, 6])
def test_text_starts_while_the_tower_works_and_choices_are_prefilled_once(choices):
    coordinator, ranks = start(prefill_tokens=64)
    first = ask(0, 20, b"one", b"two", 5)
    coordinator.send([replace(first, id=str(index)) for index in range(choices)])
    coordinator.run_round()
    coordinator.send([ask("text", 30, max_tokens=1)])
    [update] = coordinator.run_round()
    assert (update.request_id, update.finish.cached_tokens) == ("text", 16)
    run_requests(coordinator, [])
    assert metric(coordinator, "vision_runs_total") == 2
    assert metric(coordinator, "cached_prompt_tokens_total") == 16 + 64 * (choices - 1)
    assert sum(bool(plan.tower) for plan in ranks.plans) == 2 * TOWER_LAYERS


def test_pixels_reach_the_ranks_once():
    coordinator, ranks = start(prefill_tokens=5)
    run_requests(coordinator, [ask(0, b"one", 3, b"one"), ask(1, 2, b"one")])
    carriers = [each for plan in ranks.plans for each in (*plan.steps, plan.tower) if each]
    assert [each.image.pixels for each in carriers if each.image and each.image.pixels] == [b"one"]


@pytest.mark.parametrize("seed", range(30))
def test_any_traffic_ends_with_each_answer_and_few_embeddings(seed, monkeypatch):
    room = 2 * TOKENS
    monkeypatch.setattr(
        "truedraft_cluster.scheduler.image_cache.image_cache_tokens", lambda _: room
    )
    chance = random.Random(seed)
    shape = chance.choice([1, 16, 64]), chance.choice([9, 64]), chance.choice([0, TOKENS])
    coordinator, ranks = start(*shape)
    parts = [1, 16, 21, b"one", b"two", b"three"]
    prompts = [chance.choices(parts, k=chance.randint(1, 4)) for _ in range(6)]
    requests = [ask(name, *chance.choice(prompts), max_tokens=30) for name in range(12)]
    outputs, unsent = {request.id: Output() for request in requests}, list(requests)
    while unsent or not coordinator.idle:
        if unsent and (coordinator.idle or chance.random() < 0.3):
            coordinator.send([unsent.pop()])
        rounds = len(ranks.plans)
        ranks.during_round = lambda: coordinator.send(cancelled=[str(chance.randrange(400))])
        updates = coordinator.run_round()
        for update in updates:
            outputs[update.request_id].updates.append(update)
        assert updates or len(ranks.plans) > rounds
        assert len(ranks.images) * TOKENS <= room and len(ranks.plans) < 2000
    assert_no_page_in_use(coordinator)
    for request in requests:
        output = outputs[request.id]
        kept = len(output.token_ids) if output.finish.reason == "abort" else None
        assert output.token_ids == plain_tokens(request)[:kept]
