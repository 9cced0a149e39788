"""Tiny block drafters in the packages that define them, which save them and serve as oracles.

`row(context, block, drafts)` is the logits for the token after some drafts, under the target's
ids, with the confidence head's logit if there is one. None of them keeps a cache.
"""

import copy
import functools
import importlib
import math
from pathlib import Path
from unittest import mock

import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from safetensors.torch import load_file, save_file
from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel, Qwen3Config
from transformers.cache_utils import DFlashCache

from tests.support.logits import load_reference
from tests.support.speculators import import_speculators
from tests.support.tiny_chains import hidden_states_of, in_target_ids, randomise, some_ids
from truedraft_workers.loader.checkpoint import open_checkpoint

MASK = 255
BLOCK_SIZE = 4
_LAYERS = {
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 20000.0},
}


def sliding(size, *types):
    """Keys of a Qwen3 config. Both layers slide unless `types` says otherwise."""
    layer_types = [f"{each}_attention" for each in types or ("sliding", "sliding")]
    return {"use_sliding_window": True, "sliding_window": size, "layer_types": layer_types}


def dflash2(top_k=200, size=2, group=16, rank=40):
    return {
        "conv_kernel_size": size,
        "conv_group_size": group,
        "selector_rank": rank,
        "selector_top_k": top_k,
    }


class _Oracle:
    from_anchor = False

    def __init__(self, target):
        """`target` is a checkpoint, or already a model."""
        self.target = target if callable(target) else load_reference(target.folder)
        self._states_of = functools.cache(functools.partial(hidden_states_of, self.target))

    def checkpoint(self, folder):
        self.save(Path(folder))
        return open_checkpoint(str(folder))

    def save(self, folder):
        self.network.save_pretrained(folder)

    @torch.no_grad()
    def expected(self, committed, path, drafts):
        """For a block of the size that gives so many drafts."""
        states = self._states_of(committed[:-1])
        context = torch.cat([states[tap] for tap in self.taps], dim=-1)
        block = [committed[-1]] + [MASK] * (drafts - self.from_anchor)
        return self.row(context, torch.tensor([block]), path)


class ZLab(_Oracle):
    """`nested` holds keys of `dflash_config`, and with those of DFlash2 it is one."""

    def __init__(self, target, nested=(), *, own_mask=False, **config):
        super().__init__(target)
        nested = {"mask_token_id": MASK, "target_layer_ids": [0, 2], **dict(nested)}
        config |= {"vocab_size": 257, "block_size": BLOCK_SIZE, "num_target_layers": 4}
        kind = DFlash2DraftModel if "selector_rank" in nested else DFlashDraftModel
        settings = copy.deepcopy(_LAYERS) | config
        self.network = _randomise(kind(Qwen3Config(**settings, dflash_config=nested)))
        self.taps = [layer + 1 for layer in nested["target_layer_ids"]]
        self._scale = nested.get("input_embedding_scale", 1.0)
        self._mask = torch.linspace(-2, 2, 96) if own_mask else None

    def save(self, folder):
        super().save(folder)
        tensors = load_file(folder / "model.safetensors")
        published = {name.replace("codebook.weight", "codebook"): t for name, t in tensors.items()}
        save_file(published, folder / "published", {"format": "pt"})
        (folder / "published").replace(folder / "model.safetensors")
        if self._mask is not None:
            stored = {"mask_token_id": MASK, "embedding": self._mask}
            torch.save(stored, folder / "mask_embedding.pt")

    def row(self, context, block, path):
        embedded = self.target.model.embed_tokens(block)
        if self._mask is not None:
            embedded[:, 1:] = self._mask
        states = self.network(
            position_ids=torch.arange(context.shape[1] + block.shape[1])[None],
            noise_embedding=self._scale * embedded,
            target_hidden=context,
        )[:, 1 + len(path), None]
        if not isinstance(self.network, DFlash2DraftModel):
            return self.network.compute_logits(states, self.target.lm_head)[0, 0], None
        # It gives only probabilities, which at this temperature do not underflow.
        previous, temperature = torch.tensor([(block[0, 0], *path)[-1]]), 10
        _, ids, shares = self.network.propose(states, previous, self.target.lm_head, temperature)
        return in_target_ids(temperature * shares[0, 0].log(), ids[0, 0], 257), None


class Glimmer(_Oracle):
    taps = (1, 3)

    def __init__(self, target, **config):
        super().__init__(target)
        config = {
            "block_size": BLOCK_SIZE,
            "mask_token_id": MASK,
            "target_layer_ids": [0, 2],
        } | config
        settings = MuseGlimmerAssistantConfig(**copy.deepcopy(_LAYERS) | config)
        self.network = _randomise(MuseGlimmerAssistantModel(settings))

    def row(self, context, block, path):
        # Without this cache its windows are in the wrong place.
        cache = DFlashCache(config=self.network.config)
        cache.activate_past_recording()
        cache.set_previous_accepted_tokens(context.shape[1])
        output = self.network(self.target.model.embed_tokens(block), context, cache=cache)
        return self.target.lm_head(output.last_hidden_state[0, 1 + len(path)]), None


class Speculators(_Oracle):
    """With `own_matrices`, it saves an embedding and a head of its own, as older versions did."""

    taps = (3, 0)

    def __init__(self, target, kind, layers=(), *, own_matrices=False, **config):
        super().__init__(target)
        package = import_speculators()
        self._core = importlib.import_module(f"speculators.models.{kind.lower()}.core")
        geometry = copy.deepcopy(_LAYERS) | dict(layers)
        settings = getattr(self._core, f"{kind}SpeculatorConfig")(
            transformer_layer_config=Qwen3Config(
                **geometry, vocab_size=257, attn_implementation="eager"
            ),
            speculators_config=package.SpeculatorsConfig(
                algorithm=kind.lower(),
                proposal_methods=[package.proposals.GreedyTokenProposalConfig()],
                default_proposal_method="greedy",
                verifier=package.VerifierConfig.from_pretrained(str(target.folder)),
            ),
            aux_hidden_state_layer_ids=list(self.taps),
            mask_token_id=MASK,
            **{"block_size": BLOCK_SIZE, "draft_vocab_size": 257} | config,
        )
        self.network = network = _randomise(getattr(self._core, f"{kind}DraftModel")(settings))
        self.from_anchor = settings.sample_from_anchor
        self._ids = ids = some_ids(257, settings.draft_vocab_size)
        network.load_vocab_mappings(
            torch.isin(torch.arange(257), ids), ids - torch.arange(len(ids))
        )
        if own_matrices:
            network.__dict__["_keys_to_ignore_on_save"] = type(network)._keys_to_ignore_on_save
        else:
            network.embed_tokens.load_state_dict(self.target.model.embed_tokens.state_dict())
            if len(ids) == 257:
                network.lm_head.load_state_dict(self.target.lm_head.state_dict())

    def row(self, context, block, path):
        """From its training pass, over a text whose only anchor is the block's."""
        network, anchor, rows = self.network, context.shape[1], block.shape[1]
        for module in network.modules():
            if hasattr(module, "block_size"):
                module.block_size = rows
        tokens = torch.zeros(1, anchor + rows + 1, dtype=torch.long)
        tokens[0, anchor : anchor + 1 + len(path)] = torch.tensor([block[0, 0], *path])
        inputs = (
            torch.nn.functional.pad(context, (0, 0, 0, rows + 1)),
            tokens,
            (torch.arange(tokens.shape[1]) == anchor)[None],
            torch.zeros(*tokens.shape, 96),
            torch.zeros_like(tokens),
        )
        row = len(path) + (not self.from_anchor)
        if selector := getattr(network, "candidate_selector", None):
            states, logits, *_ = network._backbone_forward(*inputs, max_anchors=1)
            ids, scores = selector.select(
                logits[0, row], states[0, row], tokens[0, anchor + len(path)]
            )
            return in_target_ids(scores, ids, 257), None
        with mock.patch.object(self._core, "compute_metrics", return_value=(0, {})) as metrics:
            network(*inputs, max_anchors=1)
        logits, _, third, *_ = metrics.call_args.args
        confident = getattr(network, "confidence_head", None)
        acceptance = float(third[0, row]) if confident else None
        return in_target_ids(logits[0, row], self._ids, 257), acceptance


@torch.no_grad()
def _randomise(network):
    """Tables are made large enough to matter, and filters start near the identity."""
    for name, parameter in randomise(network, 0).named_parameters():
        if "codebook" in name or "markov_w" in name:
            parameter *= math.sqrt(parameter.shape[1]) / 2
        elif name.endswith("base_kernel"):
            parameter *= 0.3
            parameter[:, 0] += 1
        elif "kernel_projection" in name:
            parameter *= 0.3
        elif "confidence_head" in name:
            parameter *= 3
    return network
