"""A server has one of LongRoPE's two sets of factors, which its context length chooses."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.families.test_gguf import LLAMA_NAMES, arrays_of
from tests.support.decoding import LIMITS, Job, random_prompt
from tests.support.logits import decode_logits, error_over_range
from tests.support.published import save_published
from tests.support.ranks import LocalRanks
from tests.support.tiny import longrope
from tests.support.tiny_families import family_model, oracle_logits
from tests.support.tiny_gguf import BYTE_TOKENIZER, TinyGguf
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.checkpoints import open_checkpoints
from truedraft_workers.loader.fingerprint import with_digests
from truedraft_workers.utils.startup import no_progress

ORIGINAL, LONGEST = 64, 1024
ROPE = longrope(9, ORIGINAL)
NAMES = {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"} | LLAMA_NAMES


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    settings = {
        "max_position_embeddings": LONGEST,
        "original_max_position_embeddings": ORIGINAL,
        "rope_scaling": ROPE,
    }
    model = family_model("phi3", **settings)
    folder = save_published(tmp_path_factory.mktemp("phi"), "phi3", model, **settings)
    config, arrays = model.config, arrays_of(folder, NAMES)
    for kind in ("short", "long"):
        arrays[f"rope_factors_{kind}.weight"] = np.array(ROPE[f"{kind}_factor"], np.float32)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": LONGEST,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": 24,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window,
        "rope.dimension_count": 18,
        "rope.scaling.original_context_length": ORIGINAL,
        "rope.scaling.attn_factor": (1 + 4 / 6) ** 0.5,
    }
    file = TinyGguf("phi3", BYTE_TOKENIZER, arrays).changed(keys)
    path = file.write(tmp_path_factory.mktemp("gguf") / "phi.gguf")
    return SimpleNamespace(model=model, safetensors=folder, gguf=path)


def served(path, context):
    return open_checkpoints(EngineOptions(str(path), context_length=context), no_progress)[0]


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
@pytest.mark.parametrize(
    ("context", "limit", "prompt"), [(None, ORIGINAL, 40), (ORIGINAL + 9, LONGEST, ORIGINAL + 1)]
)
def test_logits_match_on_either_side_of_the_original_length(phi, form, context, limit, prompt):
    checkpoint, job = served(getattr(phi, form), context), Job(random_prompt(prompt, 0), 3)
    assert checkpoint.config.max_position_embeddings == limit
    with LocalRanks(checkpoint, None, LIMITS, 1, dtype="float32") as ranks:
        sequence, logits = decode_logits(ranks, job, chunk=37)
    expected = oracle_logits(phi.model, sequence[:-1])[prompt - 1 :]
    assert error_over_range(logits, expected) < 2e-5


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
def test_the_fingerprint_changes_with_the_factors(phi, form):
    usual, short, long, longer = (
        with_digests(served(getattr(phi, form), context)).digests
        for context in (None, ORIGINAL, ORIGINAL + 1, LONGEST)
    )
    assert usual == short != long == longer
