"""A tiny target and a DFlash drafter that was trained on its output, in a few seconds.

The target counts around a ring of symbols. Its prompt is filler, with one key somewhere in it,
and then the first symbol. The key sets the stride. So the anchor alone says nothing about what
follows, and a drafter can learn the stride only from the target's tapped states. The ring's size
is prime and above the output's length, so no symbol comes twice.
"""

import random
import string
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from tests.support.tiny import save_byte_tokenizer, tiny_dflash_model, tiny_model

BLOCK_SIZE = 6
OUTPUT_TOKENS = 24

_RING = string.ascii_lowercase + "012"
_STRIDES = {"!": 1, "#": 3, "%": 7, "&": 12, "*": 18, "+": 25}
_PROMPT_TOKENS = 6
_TRAINING_PROMPTS = 512
_HELD_OUT_PER_KEY = 2
_BATCH = 16
_ANCHORS = 5
_TARGET_STEPS = 250
_DRAFT_STEPS = 400


@dataclass(frozen=True)
class TrainedPair:
    target: Path
    draft: Path
    zeroed_draft: Path
    """The same drafter, with its tapped states multiplied by zero."""
    held_out_prompts: tuple[str, ...]
    """Raw prompts, whose pairs of key and first symbol the drafter was not trained on."""
    training_texts: tuple[str, ...]
    """All that the drafter saw: prompts, each with the target's greedy output."""


def trained_pair(folder) -> TrainedPair:
    threads = torch.get_num_threads()
    # The matrices are too small to share, and threads that spin on a busy machine are far slower.
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return _train_pair(Path(folder))
    finally:
        torch.set_num_threads(threads)


def _train_pair(folder):
    training, held_out = _split_problems(random.Random(0))

    # Only the drafter is on trial. The target learns every problem, so that it is sure of each.
    target = _train_target(_encode([prompt + answer for prompt, answer in training + held_out * 3]))
    target.save_pretrained(save_byte_tokenizer(folder / "target"))
    texts = target.generate(
        _encode([prompt for prompt, _ in training]), max_new_tokens=OUTPUT_TOKENS, do_sample=False
    )
    # A rare slip by the target could turn a training answer into a held-out one.
    texts = texts[(texts == _encode([prompt + answer for prompt, answer in training])).all(dim=1)]

    draft = tiny_dflash_model(folder / "target", block_size=BLOCK_SIZE, target_layer_ids=[0, 1])
    _train_draft(draft, target, texts)
    draft.save_pretrained(folder / "draft")
    torch.nn.init.zeros_(draft.fc.weight)
    draft.save_pretrained(folder / "zeroed")
    return TrainedPair(
        target=folder / "target",
        draft=folder / "draft",
        zeroed_draft=folder / "zeroed",
        held_out_prompts=tuple(prompt for prompt, _ in held_out),
        training_texts=tuple(bytes(text).decode() for text in texts.tolist()),
    )


def _split_problems(rng):
    def problem(key, first):
        filler = rng.choices(string.ascii_uppercase[:8], k=_PROMPT_TOKENS - 2)
        filler.insert(rng.randrange(len(filler) + 1), key)
        places = range(1 + OUTPUT_TOKENS)
        count = "".join(_RING[(first + place * _STRIDES[key]) % len(_RING)] for place in places)
        return "".join(filler) + count[0], count[1:]

    training, held_out = [], []
    for key in _STRIDES:
        starts = [(key, first) for first in rng.sample(range(len(_RING)), len(_RING))]
        held_out += starts[:_HELD_OUT_PER_KEY]
        training += starts[_HELD_OUT_PER_KEY:]
    return (
        [problem(*start) for start in rng.choices(training, k=_TRAINING_PROMPTS)],
        [problem(*start) for start in held_out],
    )


def _encode(texts):
    return torch.tensor([list(text.encode()) for text in texts])


def _train_target(texts):
    target = tiny_model(
        "qwen3", hidden_size=64, intermediate_size=96, num_hidden_layers=3, eos_token_id=None
    )

    def loss():
        batch = texts[torch.randint(len(texts), (_BATCH,))]
        logits = target(batch[:, :-1], use_cache=False, logits_to_keep=OUTPUT_TOKENS).logits
        return cross_entropy(logits.flatten(0, 1), batch[:, _PROMPT_TOKENS:].flatten())

    _minimise(loss, target, _TARGET_STEPS)
    return target.requires_grad_(False)


def _train_draft(draft, target, texts):
    """Several blocks train in one pass. Each sees the context before its anchor, and itself."""
    states = target(texts, use_cache=False, output_hidden_states=True).hidden_states
    taps = torch.cat([states[layer + 1] for layer in draft.target_layer_ids], dim=-1)
    context = torch.arange(texts.shape[1])
    block_of_row = torch.arange(_ANCHORS).repeat_interleave(BLOCK_SIZE)
    offset_of_row = torch.arange(BLOCK_SIZE).repeat(_ANCHORS)
    is_draft = offset_of_row > 0

    def loss():
        rows = torch.randint(len(texts), (_BATCH,))
        anchors = torch.randint(_PROMPT_TOKENS, len(context) - BLOCK_SIZE + 1, (_ANCHORS,))
        positions = anchors[block_of_row] + offset_of_row
        labels = texts[rows][:, positions]
        sees_context = context < anchors[block_of_row, None]
        sees_block = block_of_row == block_of_row[:, None]
        hidden = draft(
            position_ids=torch.cat([context, positions])[None],
            attention_mask=torch.cat([sees_context, sees_block], dim=1)[None, None],
            noise_embedding=target.model.embed_tokens(labels.where(~is_draft, draft.mask_token_id)),
            target_hidden=taps[rows],
        )
        logits = target.lm_head(hidden[:, is_draft])
        return cross_entropy(logits.flatten(0, 1), labels[:, is_draft].flatten())

    _minimise(loss, draft, _DRAFT_STEPS)


def _minimise(loss, model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 2 * (1 - step / steps), 1)
    )
    for _ in range(steps):
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
