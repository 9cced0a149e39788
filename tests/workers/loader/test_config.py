from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig

from tests.support.tiny import edit_json
from truedraft_workers.loader.checkpoint import parse_config
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.llama import VARIANTS
from truedraft_workers.utils.startup import SetupError

BANDS = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "original_max_position_embeddings": 512, **BANDS}
DFLASH = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "mask_token_id": 7}


def parse(**values):
    return parse_config(Fields("config.json", values))


@pytest.mark.parametrize("family", VARIANTS)
@pytest.mark.parametrize(
    "values",
    [
        {},
        {"num_attention_heads": 64},
        {"num_attention_heads": 64, "num_key_value_heads": None},
        {"head_dim": 48, "tie_word_embeddings": True},
        {"rope_theta": 500000, "rope_scaling": None},
        {"rope_theta": 500000.0, "rope_scaling": LLAMA3},
        {"rope_scaling": {"type": "llama3", **BANDS}},
        {"rope_theta": 5.0, "rope_parameters": {"rope_theta": 7.0, **LLAMA3}},
        {"rope_scaling": LLAMA3, "rope_parameters": {"rope_type": "default", "rope_theta": 7.0}},
        {"rope_scaling": LLAMA3, "original_max_position_embeddings": 256},
    ],
    ids=str,
)
def test_a_config_reads_as_in_transformers(family, values):
    ours = asdict(parse(model_type=family, **values)[0])
    copied = {key: dict(value) if type(value) is dict else value for key, value in values.items()}
    theirs = AutoConfig.for_model(family, **copied)
    theirs.standardize_rope_params()

    rope = {"rope_theta": ours.pop("rope_theta"), **(ours.pop("rope_scaling") or {})}
    assert rope == {
        key: value for key, value in theirs.rope_parameters.items() if "type" not in key
    }
    derived_head_dim = theirs.hidden_size // theirs.num_attention_heads
    assert ours.pop("head_dim") == getattr(theirs, "head_dim", derived_head_dim)
    # These show in a model's tensors, where test_weight_files checks them.
    for trait in ("qkv_bias", "o_bias", "mlp_bias", "qk_norm"):
        del ours[trait]
    assert (ours.pop("rotary_dim"), ours.pop("windows")) == (None, ())
    assert ours == {key: getattr(theirs, key) for key in ours}


@pytest.mark.parametrize(
    "values",
    [
        {"sliding_window": 4096, "use_sliding_window": False},
        {"sliding_window": None, "use_sliding_window": True},
        {"use_sliding_window": True, "max_window_layers": 32},
    ],
    ids=str,
)
def test_a_window_that_no_layer_uses_is_accepted(values):
    assert set(AutoConfig.for_model("qwen2", **values).layer_types) == {"full_attention"}
    assert parse(model_type="qwen2", **values) == parse(model_type="qwen2")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"model_type": "mamba", "architectures": None}, "mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": None}, "gives no model_type"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "AWQ"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "GPTQ"),
        ({"quantization_config": {"load_in_4bit": True}}, "quantized"),
        ({"quantization": {"bits": 4}}, "quantized"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, "mscale": 0.9}}, "with mscale"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "proportional"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 1e-300}}, "fit in fp32"),
        ({"rope_parameters": {"rope_type": "dynamic", "alpha": 1000.0}}, "with alpha"),
        ({"rope_parameters": {"rope_type": "longrope", "short_factor": [1]}}, "1 entries, for 8"),
        ({"rope_parameters": {"full_attention": {"rope_type": "default"}}}, "each layer type"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "gives no factor"),
        ({"rope_parameters": LLAMA3 | {"low_freq_factor": 9}}, "below low_freq_factor"),
        ({"layer_types": ["full_attention", "sliding_attention"] * 2}, "gives no sliding_window"),
        ({"use_sliding_window": False, "layer_types": ["sliding_attention"] * 4}, "need use_"),
        ({"hidden_act": "relu"}, "relu"),
        ({"is_causal": False}, "bidirectional"),
        ({"architectures": ["LlamaForCausalLMEagle"]}, "EAGLE and EAGLE-2"),
        ({"num_key_value_heads": 3}, "not a multiple"),
        ({"head_dim": 15}, "must be even"),
        ({"hidden_size": "96"}, "hidden_size in config.json must be an integer"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"vocab_size": True}, "vocab_size"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
    ],
    ids=str,
)
def test_an_unservable_config_is_refused_by_name(llama, refusal, changes, cause):
    edit_json(llama / "config.json", **changes)
    assert cause in refusal(llama)


@pytest.mark.parametrize(
    "content", [b"", b'{"a": ', b"[1]", b"\xff\xfe\xfd", b"[" * 100_000], ids=len
)
def test_malformed_json_is_refused(llama, refusal, content):
    (llama / "config.json").write_bytes(content)
    assert "JSON" in refusal(llama)


KEYS = st.sampled_from(
    [
        *VARIANTS["qwen3"].defaults,
        *LLAMA3,
        *DFLASH,
        *(
            "rope_scaling",
            "layer_types",
            "dflash_config",
            "target_layer_ids",
            "quantization_config",
        ),
    ]
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(KEYS, SCALARS, max_size=2)


@settings(max_examples=300)
@given(st.sampled_from([{"model_type": "llama"}, DFLASH | {"num_target_layers": 8}]), KEYS, VALUES)
def test_any_value_gives_a_usable_config_or_a_setup_error(base, key, value):
    try:
        config, _ = parse(**base | {key: value})
    except SetupError:
        return
    assert config.stack.footprint("bf16").page > 0
    assert 0 < config.rope_theta < float("inf")
