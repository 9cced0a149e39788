"""Tiny MTP heads and EAGLE-3 drafters in plain torch, and their checkpoints.

Both have `states_of(the target's hidden states)`, and map [batch, length] states and tokens to
logits in the target's ids and the states to feed back. Neither has a cache.
"""

import copy
import functools
import json
import math
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import LlamaConfig
from transformers.modeling_layers import MtpModel
from transformers.models.llama.modeling_llama import (
    LlamaDecoderLayer,
    LlamaRMSNorm,
    LlamaRotaryEmbedding,
)

from tests.support.logits import error_over_range, load_reference
from tests.support.tiny import edit_json
from truedraft_workers.loader.checkpoint import open_checkpoint

CHAINS = ("mtp", "eagle3")

_MTP_NAMES = {
    "deepseek": {
        "post_norm.": "model.layers.{layers}.shared_head.norm.",
        "mtp_block.": "model.layers.{layers}.",
        "enorm.": "model.layers.{layers}.enorm.",
        "hnorm.": "model.layers.{layers}.hnorm.",
        "eh_proj.": "model.layers.{layers}.eh_proj.",
        "embed_tokens.": "model.layers.{layers}.embed_tokens.",
        "lm_head.": "model.layers.{layers}.shared_head.head.",
    },
    "qwen": {
        "post_norm.": "mtp.norm.",
        "mtp_block.": "mtp.layers.0.",
        "enorm.": "mtp.pre_fc_norm_embedding.",
        "hnorm.": "mtp.pre_fc_norm_hidden.",
        "eh_proj.": "mtp.fc.",
    },
}
_MTP_COUNT_KEYS = {"deepseek": "num_nextn_predict_layers", "qwen": "mtp_num_hidden_layers"}
_GEOMETRY = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


class TinyMtp(nn.Module):
    """transformers' `MtpModel`, which drafts only one token unless it is given its own states."""

    def __init__(self, target, seed=0, *, own_vocabulary=False):
        super().__init__()
        twin = copy.deepcopy(target)
        twin.config.num_mtp_layers = 1
        if hasattr(twin.config, "layer_types"):
            twin.config.mtp_layer_types = ["full_attention"]
        self.model = MtpModel(twin, 1).eval()
        self.model.tie_with_main_model(target)
        layer = self.model.layers[0]
        if own_vocabulary:
            layer.embed_tokens = self.model.embed_tokens = twin.model.embed_tokens
            layer.lm_head = self.model.shared_head = twin.lm_head
        self.own = randomise(layer, seed)

    def states_of(self, hidden_states):
        return hidden_states[-1]

    def forward(self, states, tokens):
        positions = torch.arange(1, 1 + tokens.shape[1])[None]
        normed = self.model.forward_layer(0, states, positions, None, input_ids=tokens)
        return self.model.shared_head(normed), normed

    def save(self, folder, target_folder, layout="deepseek", dtype=torch.float32):
        """A copy of the target with this head in its file."""
        folder = Path(shutil.copytree(target_folder, folder, dirs_exist_ok=True))
        layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
        tensors = load_file(Path(target_folder) / "model.safetensors")
        for name, tensor in self.own.state_dict().items():
            part = name[: name.index(".") + 1]
            published = _MTP_NAMES[layout][part].format(layers=layers) + name.removeprefix(part)
            tensors[published] = tensor.to(dtype)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        edit_json(folder / "config.json", **{_MTP_COUNT_KEYS[layout]: 1})
        return folder


class TinyEagle3(nn.Module):
    """Under the authors' tensor names. Overrides are `config.json` keys.

    With a `draft_vocab_size` below the target's, the head is for `ids`, or for random ones.
    """

    def __init__(self, target, seed=0, *, own_embedding=False, ids=None, **overrides):
        super().__init__()
        settings = {key: getattr(target.config, key, None) for key in _GEOMETRY}
        settings |= {"num_hidden_layers": 1, "rms_norm_eps": 1e-5, "max_position_embeddings": 2048}
        settings |= {"draft_vocab_size": target.config.vocab_size, "tie_word_embeddings": False}
        self.config = config = LlamaConfig(**settings | overrides, attn_implementation="sdpa")
        hidden, tapped = config.hidden_size, target.config.hidden_size
        depth = target.config.num_hidden_layers
        self.taps = (2, depth // 2, depth - 3)
        if own_embedding:
            self.embed_tokens = nn.Embedding(config.vocab_size, hidden)
        self._embed = (self.embed_tokens if own_embedding else target.model.embed_tokens).forward
        self.fc = nn.Linear(len(self.taps) * tapped, hidden, bias=False)
        self.midlayer = layer = LlamaDecoderLayer(config, 0)
        layer.hidden_norm = LlamaRMSNorm(hidden, config.rms_norm_eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * hidden, outputs, bias=False))
        self.norm = LlamaRMSNorm(hidden, config.rms_norm_eps)
        self.lm_head = nn.Linear(hidden, config.draft_vocab_size, bias=False)
        self.rotary_emb = LlamaRotaryEmbedding(config)
        self.ids = some_ids(config.vocab_size, config.draft_vocab_size) if ids is None else ids
        self.register_buffer("d2t", self.ids - torch.arange(len(self.ids)))
        self.register_buffer("t2d", torch.isin(torch.arange(config.vocab_size), self.ids))
        randomise(self, seed)

    def states_of(self, hidden_states):
        return self.fc(torch.cat([hidden_states[tap] for tap in self.taps], dim=-1))

    def forward(self, states, tokens):
        layer = self.midlayer
        pair = [layer.input_layernorm(self._embed(tokens)), layer.hidden_norm(states)]
        angles = self.rotary_emb(states, torch.arange(tokens.shape[1])[None])
        y = states + layer.self_attn(torch.cat(pair, dim=-1), angles, attention_mask=None)[0]
        y = y + layer.mlp(layer.post_attention_layernorm(y))
        return in_target_ids(self.lm_head(self.norm(y)), self.ids, self.config.vocab_size), y

    def save(self, folder, dtype=torch.float32):
        """As the authors publish it: a plain Llama's config, and a pickle."""
        self.config.architectures = ["LlamaForCausalLM"]
        self.config.save_pretrained(folder)
        tensors = {
            name: tensor.to(dtype) if tensor.is_floating_point() else tensor
            for name, tensor in self.state_dict().items()
        }
        torch.save(tensors, Path(folder) / "pytorch_model.bin")
        return Path(folder)


def tiny_chain(kind, folder, target_folder, **eagle3_overrides):
    """The `Checkpoint` of a random drafter of `CHAINS`, for the target in that folder."""
    target = load_reference(target_folder)
    if kind == "mtp":
        saved = TinyMtp(target).save(folder, target_folder, dtype=torch.bfloat16)
        return open_checkpoint(str(saved)).mtp_head
    settings = {"draft_vocab_size": target.config.vocab_size * 7 // 8} | eagle3_overrides
    return open_checkpoint(str(TinyEagle3(target, **settings).save(folder, torch.float16)))


def hidden_states_of(target, tokens):
    return target(torch.tensor([tokens]), output_hidden_states=True).hidden_states


def chained(network, target):
    """Gives the logits for the token after some drafts, from nothing but the tokens."""

    @functools.cache
    @torch.no_grad()
    def run(committed, path):
        if path:
            _, states = run(committed, path[:-1])
        else:
            states = network.states_of(hidden_states_of(target, committed[:-1]))
        logits, fed_back = network(states, torch.tensor([[*committed[1:], *path]]))
        return logits[0, -1], torch.cat([states, fed_back[:, -1:]], dim=1)

    return lambda committed, path: run(committed, path)[0]


def errors(asked, expected):
    """For each `Asked`, how far its logits are from `expected(committed, drafts)`."""
    for each in asked:
        logits = expected(each.committed, each.path)
        mapped = logits.isfinite()
        assert (each.logits[~mapped] == -math.inf).all()
        yield error_over_range(each.logits[None, mapped], logits[None, mapped])


def some_ids(vocabulary, count):
    shuffled = torch.randperm(vocabulary, generator=torch.Generator().manual_seed(0))
    return shuffled[:count].sort().values


def in_target_ids(logits, ids, vocabulary):
    return logits.new_full((*logits.shape[:-1], vocabulary), -math.inf).index_copy(-1, ids, logits)


@torch.no_grad()
def randomise(model, seed):
    """Norms of one would hide a swap, and a head's logits should spread as the target's do."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name in ("norm.weight", "post_norm.weight"):
            parameter.copy_(0.25 * noise)
        elif parameter.dim() == 1:
            parameter.copy_(0.2 * noise if name.endswith(".bias") else 1 + 0.25 * noise)
        elif name in ("embed_tokens.weight", "lm_head.weight"):
            parameter.copy_(noise)
        else:
            gain = 1.5 if "q_proj" in name or "k_proj" in name else 1.0
            parameter.copy_(gain * noise / parameter.shape[1] ** 0.5)
    return model.eval()
