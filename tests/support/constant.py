"""A model whose logits are chosen by the test, and are the same at every position."""

import torch

from tests.support.tiny import save_byte_tokenizer, tiny_model
from truedraft_workers.loader.checkpoint import open_checkpoint


@torch.no_grad()
def constant_model(folder, logits):
    model = tiny_model(
        vocab_size=len(logits),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        # Too small to change a mean square of one, so that the last norm gives exactly one.
        rms_norm_eps=1e-12,
    )
    for parameter in model.parameters():
        parameter.zero_()
    model.model.embed_tokens.weight.fill_(1)
    model.model.norm.weight.fill_(1)
    model.lm_head.weight[:, 0] = torch.as_tensor(logits)
    model.save_pretrained(folder)
    return open_checkpoint(str(save_byte_tokenizer(folder, with_eos=False)))
