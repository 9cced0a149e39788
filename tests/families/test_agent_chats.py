"""A chat hits the cache even where its template rewrites a turn, and only a snapshot can serve."""

import pytest

from tests.support.grid import sampled
from tests.support.inprocess import inprocess_server
from tests.support.prompts import FORGETFUL
from truedraft_cluster.config import ServiceOptions
from truedraft_workers.config.kv_cache import PAGE_TOKENS


@pytest.mark.parametrize("family", sampled(["qwen3_5_moe", "muse_glimmer"], "qwen3_5_moe"))
def test_a_new_turn_and_a_new_chat_hit_up_to_where_they_depart(published, tmp_path, family):
    template = tmp_path / "template.jinja"
    template.write_text(FORGETFUL)
    system = {"role": "system", "content": "Be brief. " * 4}
    loop = [
        system,
        {"role": "user", "content": "Is it raining? " * 10},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "I must look. " * 3},
        {"role": "tool", "content": "Rain. " * 25},
    ]
    service = ServiceOptions(chat_template=template)
    with inprocess_server(published(family), service=service, context_length=512) as served:
        first = served.client.generate(messages=loop, max_tokens=1)
        for earlier in (loop, [system]):
            messages = [*earlier, {"role": "user", "content": "More"}]
            answer = served.client.generate(messages=messages, max_tokens=1)
            pairs = enumerate(zip(first.prompt_token_ids, answer.prompt_token_ids, strict=False))
            shared = next(at for at, (a, b) in pairs if a != b)
            assert answer.cached_tokens == shared // PAGE_TOKENS * PAGE_TOKENS > 0
