"""The part of `config.json` that describes how experts are chosen."""

from dataclasses import replace

from truedraft_workers._native import MAX_EXPERTS
from truedraft_workers.checkpoint.decoder_config import require_multiple
from truedraft_workers.checkpoint.fields import Fields
from truedraft_workers.errors import SetupError
from truedraft_workers.parts.mlp import Router


def parse_router(config: Fields, count_key: str) -> Router:
    """transformers may write the number of experts under a key of its own."""
    key = "num_local_experts" if "num_local_experts" in config else count_key
    experts = config.integer(key, maximum=MAX_EXPERTS)
    return Router(
        experts,
        chosen=config.integer("num_experts_per_tok", maximum=experts),
        normalized=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor", 1.0),
    )


def in_groups(config: Fields, router: Router) -> Router:
    groups = config.integer("n_group", 1, maximum=max(router.experts // 2, 1))
    kept = config.integer("topk_group", 1, maximum=groups)
    require_multiple("the number of experts", router.experts, "n_group", groups)
    if router.chosen > router.experts // groups * kept:
        raise SetupError("num_experts_per_tok is more than topk_group groups hold")
    return replace(router, groups=groups, kept_groups=kept)
