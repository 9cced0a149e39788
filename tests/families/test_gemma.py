"""What is particular to Gemma: its shapes, its published files, and Gemma 4's assistant."""

import copy
import functools
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.families.ggufs import check_damage, draft_logits_of, logits_of, opened
from tests.families.replicas import answers, replica
from tests.families.test_converted import check_quantized, llama_cpp  # noqa: F401
from tests.families.test_invariance import FORMATS, sequences
from tests.families.test_logits import error
from tests.support.coordinator import make_request, metric, run_requests
from tests.support.decoding import LIMITS, Job, decode, random_prompt
from tests.support.drafts import decode_questions
from tests.support.grid import sampled
from tests.support.oracle import TreeOracleDrafter
from tests.support.published import save_published
from tests.support.ranks import LocalRanks
from tests.support.tiny import save_byte_tokenizer
from tests.support.tiny_chains import errors
from tests.support.tiny_families import (
    GEMMA_4_MOE,
    family_model,
    randomised,
    settings_of,
)
from tests.support.tiny_gguf import TinyGguf
from tests.workers.loader.test_lora import adapted, assert_computes, save_lora
from truedraft_cluster.frontend.chat_template import load_chat_tokenizer
from truedraft_cluster.frontend.tokenizer import PromptEncoder
from truedraft_cluster.protocol.request import Chat, Message
from truedraft_workers.loader.checkpoint import parse_config
from truedraft_workers.loader.pairs import check_pair
from truedraft_workers.loader.shapes import model_shapes
from truedraft_workers.loader.tokenizer import load_tokenizer
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.utils.startup import SetupError

JOB = Job(random_prompt(45, 0), 14, SamplingParams(6.0, 0))
REQUEST = make_request("first", random_prompt(65, 1), 40, temperature=6.0, seed=1)
SHAPES = {"small": {}, "experts": GEMMA_4_MOE}
_LEFTOVERS = {"k_proj": (32, 96), "v_proj": (32, 96), "k_norm": (16,)}
LEFTOVERS = {
    f"model.language_model.layers.2.self_attn.{name}.weight": torch.ones(shape)
    for name, shape in _LEFTOVERS.items()
}
"""What the small models' files hold for a layer that reads another's keys and values."""


@pytest.fixture(scope="module")
def gemma_4(tmp_path_factory):
    @functools.cache
    def save(shape):
        model, folder = family_model("gemma4", **SHAPES[shape]), tmp_path_factory.mktemp(shape)
        extra = LEFTOVERS if shape == "small" else {}
        extra = extra | {"model.embed_vision.embedding_projection.weight": torch.ones(96, 8)}
        return save_published(folder, "gemma4", model, extra=extra, **SHAPES[shape]), model

    return save


def save_assistant(folder, shape, heads=4, **overrides):
    text = settings_of("gemma4", **SHAPES[shape]) | {
        "hidden_size": 64,
        "num_attention_heads": heads,
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "enable_moe_block": False,
        "use_double_wide_mlp": False,
        "final_logit_softcapping": None,
    }
    settings = {"text_config": text, "backbone_hidden_size": 96} | overrides
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma4_assistant", **settings))
    copy.deepcopy(randomised(model, 1)).bfloat16().save_pretrained(folder)
    return model


@pytest.mark.parametrize("shape", SHAPES)
def test_gemma_4_matches_with_the_tensors_that_its_files_have_to_spare(gemma_4, shape):
    assert error(*gemma_4(shape), JOB, tp=3) < 2e-5


def parameters(model_type, **text):
    config, _ = parse_config(Fields("config.json", {"model_type": model_type} | text))
    return sum(torch.Size(shape).numel() for shape in model_shapes(config).values())


E2B = {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35}
E2B |= {"num_key_value_heads": 1, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
E2B |= {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
A4B = {"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16}
A4B |= GEMMA_4_MOE | {"num_key_value_heads": 8, "num_global_key_value_heads": 2}
A4B |= {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
FOUR_B = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
FOUR_B |= {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}


@pytest.mark.parametrize(("name", "text"), [("gemma3", FOUR_B), ("gemma4", E2B), ("gemma4", A4B)])
def test_published_sizes_have_as_many_weights_as_in_transformers(name, text):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(f"{name}_text", **text))
    weights = {key: each.numel() for key, each in model.state_dict().items()}
    assert parameters(name, **text) == sum(weights.values()) - weights["lm_head.weight"]


def test_layers_that_share_keys_and_values_take_no_pages():
    config, _ = parse_config(Fields("config.json", {"model_type": "gemma4_text"} | E2B))
    footprint = config.stack.footprint("bf16")
    assert (footprint.page, footprint.window_page) == (16 * 3 * 4 * 512, 16 * 12 * 4 * 256)


def test_a_prompt_skips_the_layers_that_cache_nothing(gemma_4):
    rows = []
    with LocalRanks(opened(gemma_4("small")[0]), None, LIMITS) as ranks:
        target = ranks.ranks[0].target
        whole = target._batch
        narrowed = whole.followers[0].__self__
        whole.followers.append(lambda _: rows.append((whole.rows.get(), narrowed.rows.get())))
        decode(ranks, [replace(JOB, max_tokens=2)], chunk=30)
    assert rows == [(30, 0), (15, 1), (1, 1)]


@pytest.mark.parametrize("shape", sampled(SHAPES, "small"))
def test_a_copy_drafts_and_changes_no_byte(gemma_4, shape):
    folder, _ = gemma_4(shape)
    with replica(folder) as coordinator:
        expected = answers(run_requests(coordinator, [REQUEST]))
    for draft in ("self", str(folder)):
        with replica(folder, draft=draft, width=4, tp=2, prefill_chunk=23) as coordinator:
            assert answers(run_requests(coordinator, [REQUEST])) == expected
            assert metric(coordinator, "spec_accepted_drafts_total") > 20


@pytest.mark.full
@pytest.mark.parametrize("form", ["bf16", "int8 kv", "int4"])
def test_the_experts_change_no_byte_under_trees_ranks_and_preemption(gemma_4, form):
    folder, _ = gemma_4("experts")
    with replica(folder, prefix_cache=False, **FORMATS[form]) as coordinator:
        expected = run_requests(coordinator, [REQUEST])
    oracle = TreeOracleDrafter(sequences(expected, [REQUEST]), lambda position: position % 3 == 0)
    options = {"draft": "lookup", "width": 9, "oracle": oracle, "tp": 3, "prefill_chunk": 7}
    options |= {"context_length": 128, "kv_cache_tokens": 176} | FORMATS[form]
    requests = [replace(REQUEST, id=name, cache_salt=name[0]) for name in ("a", "b", "c", "a2")]
    with replica(folder, **options) as coordinator:
        assert answers(run_requests(coordinator, requests)) == answers(expected) * 4
        assert metric(coordinator, "preemptions_total") > 0


@pytest.mark.parametrize("adds_bos", [False, True])
def test_every_prompt_gets_one_bos(published, tmp_path, adds_bos):
    folder = shutil.copytree(published("gemma2"), tmp_path / "model")
    saved = load_tokenizer(folder)
    saved.bos_token, saved.add_bos_token = saved.eos_token, adds_bos
    saved.chat_template = "{{ bos_token }}{{ messages[0].content }}"
    saved.save_pretrained(folder)
    encoder = PromptEncoder(load_chat_tokenizer(opened(folder)), 257, 64)
    expected = (saved.bos_token_id, *saved.encode("hi", add_special_tokens=False))
    for prompt in ("hi", f"{saved.bos_token}hi", Chat((Message("user", "hi"),))):
        assert encoder.encode(prompt).ids == expected


@pytest.mark.full
@pytest.mark.parametrize("family", ["gemma2", "gemma3", "gemma4_unified"])
def test_the_others_draft_too(published, family):
    folder = published(family)
    with replica(folder, quantize="int8") as coordinator:
        expected = answers(run_requests(coordinator, [REQUEST]))
    for draft in ("self", str(folder)):
        with replica(folder, quantize="int8", draft=draft, width=4, tp=2) as coordinator:
            assert answers(run_requests(coordinator, [REQUEST])) == expected
            assert metric(coordinator, "spec_accepted_drafts_total") > 20


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "overrides", "settings"),
    [
        ("gemma2", {}, {}),
        ("gemma3", {}, {"target_modules": ["q_proj", "down_proj", "embed_tokens"]}),
        ("gemma4", {}, {}),
        ("gemma4", GEMMA_4_MOE, {"target_parameters": ["experts.down_proj"]}),
    ],
)
def test_an_adapter_is_merged(tmp_path, family, overrides, settings):
    base = family_model(family, **overrides)
    base.save_pretrained(tmp_path / "base")
    tuned = save_lora(tmp_path / "lora", family_model(family, **overrides), **settings)
    assert_computes(adapted(save_byte_tokenizer(tmp_path / "base"), tmp_path / "lora"), tuned, base)


def assisted(target, assistant):
    """transformers' logits after some drafts. Its window is given only the tokens that ours has."""

    @functools.cache
    @torch.no_grad()
    def run(committed, path):
        if path:
            _, state, shared = run(committed, path[:-1])
        else:
            tokens = torch.tensor([committed[:-1]])
            out = target.model.language_model(tokens, use_cache=False, return_shared_kv_states=True)
            state, shared = out.last_hidden_state[:, -1:], dict(out.shared_kv_states)
            shared["sliding_attention"] = [x[:, :, -23:] for x in shared["sliding_attention"]]
        embedded = target.get_input_embeddings()(torch.tensor([[(*committed, *path)[-1]]]))
        out = assistant(
            inputs_embeds=torch.cat([embedded, state], -1),
            position_ids=torch.tensor([[len(committed) - 1]]),
            shared_kv_states=shared,
        )
        return out.logits[0, 0], out.last_hidden_state, shared

    return lambda committed, path: run(committed, path)[0]


@pytest.mark.parametrize(
    ("shape", "heads", "tp"),
    [
        ("small", 2, 3),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [("small", 4, 1), ("small", 6, 5), ("experts", 4, 2), ("experts", 2, 3)]
        ),
    ],
)
def test_an_assistant_s_logits_match(gemma_4, tmp_path, shape, heads, tp):
    folder, target = gemma_4(shape)
    expected = assisted(target, save_assistant(tmp_path, shape, heads))
    with LocalRanks(opened(folder), opened(tmp_path), LIMITS, tp, dtype="float32") as ranks:
        rounds, asked = decode_questions(ranks, [JOB], width=3, chunk=11)
    accepted = [len(round_.tokens) - 1 for round_ in rounds]
    assert max(accepted) > 0 and min(accepted[:-1]) < 3
    assert max(errors(asked, expected)) < 1e-4


@pytest.mark.parametrize("shape", sampled(SHAPES, "small"))
def test_an_assistant_changes_no_byte_and_drafts_alike_after_a_cache_hit(gemma_4, tmp_path, shape):
    folder, _ = gemma_4(shape)
    save_assistant(tmp_path, shape, use_ordered_embeddings=True, num_centroids=1)
    requests = [REQUEST, make_request("one token", (7,), 9, temperature=6.0, seed=2)]
    with replica(folder) as coordinator:
        expected = answers(run_requests(coordinator, requests))
    options = {"draft": str(tmp_path), "width": 4, "tp": 2, "cache_dir": tmp_path / "cache"}
    with replica(folder, **options) as coordinator:
        (first,) = run_requests(coordinator, [REQUEST])
        (again,) = run_requests(coordinator, [replace(REQUEST, id="again")])
    with replica(folder, **options) as coordinator:
        (restarted,) = run_requests(coordinator, [REQUEST])
    assert answers([first, again, restarted]) == expected[:1] * 3
    assert again.finish.cached_tokens == restarted.finish.cached_tokens == 64
    assert again.finish.spec == restarted.finish.spec
    with replica(folder, draft=str(tmp_path)) as coordinator:
        assert answers(run_requests(coordinator, requests)) == expected


def test_an_assistant_for_another_model_is_refused(gemma_4, published, tmp_path):
    save_assistant(tmp_path, "experts")
    for target, cause in (gemma_4("small")[0], "1 KV heads of 48"), (published("gemma2"), "gemma2"):
        with pytest.raises(SetupError, match=cause):
            check_pair(opened(target), opened(tmp_path))
    with pytest.raises(SetupError, match="give it as --draft"):
        check_pair(opened(tmp_path), None)


@pytest.mark.full
@pytest.mark.parametrize("shape", SHAPES)
def test_gguf_files_give_the_bits_of_their_sources(llama_cpp, gemma_4, tmp_path, shape):  # noqa: F811
    folder, _ = gemma_4(shape)
    save_assistant(save_byte_tokenizer(tmp_path / "assistant"), shape)
    sources = folder, tmp_path / "assistant"
    files = [llama_cpp.convert(each, tmp_path / f"{each.name}.gguf") for each in sources]
    assert torch.equal(logits_of(opened(files[0]), tp=3), logits_of(opened(folder)))
    expected = draft_logits_of(*map(opened, sources))
    assert torch.equal(draft_logits_of(*map(opened, files), tp=2), expected)
    clusters = {"masked_embd_centroids.weight": torch.ones(4, 64).numpy()}
    clusters["masked_embd_ordering"] = torch.arange(257, dtype=torch.int32).numpy()
    clustered = TinyGguf.read(files[1]).changed(tensors=clusters).write(tmp_path / "clusters.gguf")
    assert opened(clustered).tensors.keys() == opened(files[1]).tensors.keys()
    for file in files:
        check_damage(file)


@pytest.mark.full
def test_q4_k_m_with_heads_of_the_published_size(llama_cpp, tmp_path):  # noqa: F811
    wide = dict.fromkeys(("hidden_size", "intermediate_size", "head_dim"), 256)
    wide |= {"global_head_dim": 512, "hidden_size_per_layer_input": 256, "num_key_value_heads": 1}
    model = family_model("gemma4", **wide)
    folder = save_published(tmp_path / "source", "gemma4", model, **wide)
    assert error(folder, model, JOB, tp=2) < 1e-4
    file = llama_cpp.quantize(llama_cpp.convert(folder, tmp_path / "model.gguf"), "Q4_K_M")
    assert opened(file).tensors["model.embed_tokens_per_layer.weight"].dtype.endswith("_K")
    assert torch.equal(logits_of(opened(file), tp=3), logits_of(opened(file)))
    check_quantized(file)
