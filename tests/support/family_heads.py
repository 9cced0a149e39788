"""The drafters that families store in their own files, from transformers' layers and no cache.

An MTP head is a model of one layer, whose input is made of a token and a state.
"""

import functools

import torch
from torch import nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

from tests.support.tiny_families import family_model, randomised

_HIDDEN, _VOCABULARY = 96, 257
_QWEN = {
    "body.layers.0.": "mtp.layers.0.",
    "body.norm.": "mtp.norm.",
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
}
_DOTS = {
    "body.layers.0.": "model.layers.4.",
    "body.norm.": "model.layers.4.shared_head.norm.",
    "body.embed_tokens.": "model.mtp.embed_tokens.",
    **{f"{name}.": f"model.layers.4.{name}." for name in ("enorm", "hnorm", "eh_proj")},
}
_GLM = _DOTS | {"body.embed_tokens.": "model.layers.4.embed_tokens."}
_V4_STAGE = {"num_hash_layers": 0, "compress_ratios": [0, 0, 0]}


def text_model(model):
    return getattr(model.model, "language_model", model.model)


class _Stored(nn.Module):
    def tensors(self):
        """Under the names that they have beside their model's."""
        return {
            stored + name.removeprefix(own): tensor
            for name, tensor in self.state_dict().items()
            for own, stored in self.names.items()
            if name.startswith(own)
        }

    def _norm(self):
        return type(self.body.norm)(_HIDDEN, self.body.config.rms_norm_eps)


class Mtp(_Stored):
    """Of Qwen3.5, or of GLM or dots3note, whose heads have an embedding of their own."""

    def __init__(self, family, target, **overrides):
        super().__init__()
        self.names, layer, self.config = {
            "dots3_note": (_DOTS, {"layer_types": ["sliding_attention"]}, {}),
            "glm4_moe": (_GLM, {"first_k_dense_replace": 0}, {"num_nextn_predict_layers": 1}),
        }.get(family, (_QWEN, {"layer_types": ["full_attention"]}, {}))
        self.body = text_model(family_model(family, num_hidden_layers=1, **overrides | layer))
        self.enorm, self.hnorm = self._norm(), self._norm()
        self.eh_proj = nn.Linear(2 * _HIDDEN, _HIDDEN, bias=False)
        randomised(self, 1)
        self._embed = (
            text_model(target) if self.names is _QWEN else self.body
        ).embed_tokens.forward
        self._head = target.lm_head.forward

    def states_of(self, hidden_states):
        return hidden_states[-1]

    def forward(self, states, tokens):
        pair = torch.cat([self.enorm(self._embed(tokens)), self.hnorm(states)], dim=-1)
        normed = self.body(inputs_embeds=self.eh_proj(pair), use_cache=False).last_hidden_state
        return self._head(normed), normed


class _V4Stored(_Stored):
    def __init__(self, target, stages):
        super().__init__()
        self.body = family_model("deepseek_v4", num_hidden_layers=stages, **_V4_STAGE).model
        self._embed, self._head = target.model.embed_tokens.forward, target.lm_head.forward
        self._target_layers = list(target.model.layers)
        self._run_target = target.model.forward

    def streams_after(self, tokens):
        """The target's residual streams after each layer."""
        seen = []
        hooks = [
            layer.register_forward_hook(lambda *args: seen.append(args[-1]))
            for layer in self._target_layers
        ]
        self._run_target(torch.tensor([tokens]), use_cache=False)
        for hook in hooks:
            hook.remove()
        return seen


class V4Mtp(_V4Stored):
    def __init__(self, family, target, **_):
        super().__init__(target, 1)
        self.enorm, self.hnorm = self._norm(), self._norm()
        self.e_proj, self.h_proj = (nn.Linear(_HIDDEN, _HIDDEN, bias=False) for _ in range(2))
        randomised(self, 1)
        own = ("enorm", "hnorm", "e_proj", "h_proj", "body.norm", "body.hc_head")
        self.names = {f"{name}.": f"mtp.0.{name.removeprefix('body.')}." for name in own}
        self.names["body.layers.0."], self.config = "mtp.0.", {"num_nextn_predict_layers": 1}

    def forward(self, states, tokens):
        x = (
            self.h_proj(self.hnorm(states))
            + self.e_proj(self.enorm(self._embed(tokens)))[:, :, None]
        )
        layer, outputs = self.body.layers[0], []
        with (
            layer.register_forward_pre_hook(lambda *_: (x,)),
            layer.register_forward_hook(lambda *args: outputs.append(args[-1])),
        ):
            normed = self.body(tokens, use_cache=False).last_hidden_state
        return self._head(normed), outputs[0]


class V4DSpark(_V4Stored):
    """Three stages. Each row sees the whole block, and a window of context before the block."""

    def __init__(self, family, target, **_):
        super().__init__(target, 3)
        self.main_proj, self.main_norm = nn.Linear(2 * _HIDDEN, _HIDDEN, bias=False), self._norm()
        self.markov_head = nn.ModuleDict(
            {
                "markov_w1": nn.Embedding(_VOCABULARY, 24),
                "markov_w2": nn.Linear(24, _VOCABULARY, bias=False),
            }
        )
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(_HIDDEN + 24, 1, bias=False)})
        randomised(self, 1)
        self.names = {
            **{f"body.layers.{stage}.": f"mtp.{stage}." for stage in range(3)},
            **{f"{name}.": f"mtp.0.{name}." for name in ("main_proj", "main_norm")},
            **{f"body.{name}.": f"mtp.2.{name}." for name in ("norm", "hc_head")},
            **{f"{name}.": f"mtp.2.{name}." for name in ("markov_head", "confidence_head")},
        }
        self.config = {
            "dspark_block_size": 5,
            "dspark_noise_token_id": 255,
            "dspark_target_layer_ids": [1, 3],
            "dspark_markov_rank": 24,
        }
        # All the paths through a block share its states.
        self._states = functools.cache(self._run_block)

    @torch.no_grad()
    def expected(self, committed, proposed, drafts):
        """The logits after `proposed`, and the probability that their best token is accepted."""
        state = self._states(tuple(committed), drafts)[len(proposed)]
        before = self.markov_head.markov_w1.weight[(committed[-1], *proposed)[-1]]
        logits = self._head(self.body.norm(state)) + self.markov_head.markov_w2(before)
        return logits, float(self.confidence_head.proj(torch.cat([state, before])).sigmoid())

    def _run_block(self, committed, drafts):
        streams = self.streams_after(committed[:-1])
        taps = torch.cat([streams[layer].mean(dim=2) for layer in (1, 3)], dim=-1)
        context = self.main_norm(self.main_proj(taps))[0, -self.body.config.sliding_window :]
        block = torch.tensor([[committed[-1]] + [255] * (drafts - 1)])
        positions = torch.arange(-len(context), drafts)[None] + len(committed) - 1
        turn = self.body.rotary_emb(context, positions, "main")
        x = self._embed(block)[:, :, None].repeat(1, 1, 4, 1)
        for layer in self.body.layers:
            write, mix, read = layer.attn_hc(x)
            update = _attend(layer.self_attn, layer.input_layernorm(read)[0], context, turn)
            x = write[..., None] * update[None, :, None] + mix.mT @ x
            write, mix, read = layer.ffn_hc(x)
            update = layer.mlp(layer.post_attention_layernorm(read))
            x = write[..., None] * update[:, :, None] + mix.mT @ x
        return self.body.hc_head(x)[0]


def _attend(attention, x, context, turn):
    cos, sin = turn
    own_cos, own_sin = cos[:, len(context) :], sin[:, len(context) :]
    keys = attention.kv_norm(attention.kv_proj(torch.cat([context, x])))
    keys = apply_rotary_pos_emb(keys[None, None], cos, sin)
    q = attention.q_b_proj(attention.q_a_norm(attention.q_a_proj(x)))
    q = attention.q_b_norm(q.view(1, len(x), attention.num_heads, -1).transpose(1, 2))
    scores = apply_rotary_pos_emb(q, own_cos, own_sin) @ keys.mT * attention.scaling
    sinks = attention.sinks.view(1, -1, 1, 1).expand(1, -1, len(x), 1)
    mixed = torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1] @ keys
    mixed = apply_rotary_pos_emb(mixed, own_cos, -own_sin)[0].transpose(0, 1)
    grouped = mixed.reshape(len(x), attention.config.o_groups, -1)
    return attention.o_b_proj(attention.o_a_proj(grouped).flatten(1))
