"""Each family with each of its drafters, as saved checkpoints and as references."""

import functools
from types import SimpleNamespace

import torch

from tests.support import tiny_blocks
from tests.support.family_heads import Mtp, V4DSpark, V4Mtp, text_model
from tests.support.published import save_published
from tests.support.tiny_chains import TinyEagle3, chained
from tests.support.tiny_families import shared_model
from truedraft_workers.loader.checkpoint import open_checkpoint

_STORED = {
    "qwen3_5 mtp": Mtp,
    "qwen3_5_moe mtp": Mtp,
    "qwen3_next mtp": Mtp,
    "dots3_note mtp": Mtp,
    "glm4_moe mtp": Mtp,
    "deepseek_v4 mtp": V4Mtp,
    "deepseek_v4 dspark": V4DSpark,
}
PLAIN_PAIRS = ("glm4_moe mtp", "qwen3_next mtp")
"""They add no kind of cache or of drafter to the others."""
CHAIN_PAIRS = (
    "qwen3_moe eagle3",
    *(name for name in _STORED if name.endswith("mtp") and name not in PLAIN_PAIRS),
)
BLOCK_PAIRS = (
    "qwen3_moe dflash",
    "qwen3_5 dflash",
    "qwen3_5_moe dflash2",
    "muse_glimmer assistant",
    "deepseek_v4 dspark",
)
PAIRS = (*CHAIN_PAIRS, *BLOCK_PAIRS)


def make_pair(name, folder):
    """`.flag` is what `--draft` takes, and `.expected` gives the drafter's logits."""
    family, kind = name.split()
    model = shared_model(family)
    if name in _STORED:
        network = _STORED[name](family, model)
        save_published(folder, family, model, extra=network.tensors(), config=network.config)
        target = open_checkpoint(str(folder))
        draft, flag = target.mtp_head, "mtp"
    else:
        target = open_checkpoint(str(save_published(folder / "target", family, model)))
        network, flag = _separate(kind, model), str(folder / "draft")
        network.save(folder / "draft")
        draft = open_checkpoint(flag)
    return SimpleNamespace(
        target=target, draft=draft, flag=flag, expected=_expected(name, network, model)
    )


def _separate(kind, model):
    if kind == "eagle3":
        return TinyEagle3(model, draft_vocab_size=230)
    if kind == "assistant":
        oracle = tiny_blocks.Glimmer(_Borrowed(model), sliding_window=19, block_size=16)
    else:
        oracle = tiny_blocks.ZLab(
            _Borrowed(model), tiny_blocks.dflash2() if kind == "dflash2" else ()
        )
    return oracle


class _Borrowed:
    """What a block drafter uses of its target: the raw table, and the head with its scaling."""

    def __init__(self, model):
        self._model, config = model, model.config.get_text_config()
        table = text_model(model).embed_tokens.weight
        self.model = SimpleNamespace(embed_tokens=lambda tokens: table[tokens])
        self.lm_head = model.lm_head
        if cap := getattr(config, "final_logit_softcapping", None):
            self.lm_head = lambda x: (
                cap * torch.tanh(model.lm_head(x) * config.output_multiplier / cap)
            )

    def __call__(self, tokens, **options):
        return self._model(tokens, use_cache=False, **options)


def _expected(name, network, model):
    if name in BLOCK_PAIRS:
        return network.expected
    if isinstance(network, V4Mtp):
        network.states_of = lambda states: states[-1]
        streams = functools.partial(_streams, network)
        return chained(network, streams)
    return chained(network, model)


def _streams(network, tokens, **_):
    return SimpleNamespace(hidden_states=network.streams_after(tokens[0].tolist()))
