import shutil

import pytest
import torch
from dflash.model import DFlash2DraftModel
from safetensors.torch import load_file, save_file
from transformers import Qwen3Config

from tests.support.logits import load_reference
from tests.support.tiny import edit_json, save_tiny, save_tiny_dflash
from tests.support.tiny_chains import TinyEagle3, TinyMtp
from truedraft_workers.config.drafter import OwnVocabulary
from truedraft_workers.loader.checkpoint import check_pair, open_checkpoint, outline_checkpoint
from truedraft_workers.loader.drafter_tensors import without_copies
from truedraft_workers.loader.fingerprint import with_digests
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.utils.startup import SetupError

EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    target = load_reference(save_tiny(root / "target"))
    TinyEagle3(target, draft_vocab_size=200).save(root / "eagle3")
    save_file(torch.load(root / "eagle3/pytorch_model.bin"), root / "eagle3/model.safetensors")
    for layout in ("deepseek", "qwen"):
        TinyMtp(target).save(root / layout, root / "target", layout)
    save_tiny_dflash(root / "dflash", root / "target")
    return root


@pytest.fixture
def edited(saved, tmp_path):
    """A copy whose tensors `change` has edited in place."""

    def copy(name, change=lambda tensors: None, **config):
        folder = shutil.copytree(saved / name, tmp_path / name, dirs_exist_ok=True)
        tensors = load_file(saved / name / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")
        edit_json(folder / "config.json", **config)
        return folder

    return copy


def opened(folder):
    return open_checkpoint(str(folder))


def rename(tensors, old, new):
    tensors.update({name.replace(old, new): tensors.pop(name) for name in list(tensors)})


@pytest.mark.parametrize("prefix", ["midlayer.", "layers.0."])
def test_eagle3_is_read_under_one_set_of_names(saved, edited, prefix):
    stored = load_file(saved / "eagle3/model.safetensors")
    folder = edited("eagle3", lambda each: rename(each, "midlayer.", prefix), draft_vocab_size=None)
    draft = opened(folder)
    assert (draft.kind, draft.lockstep, draft.most_drafts) == ("eagle3", True, None)
    assert draft.drafter.vocabulary == OwnVocabulary(head=True, reduced_size=200)
    reader = ShardReader(draft, 0, 1)
    assert torch.equal(reader.floats("layers.0.hidden_norm"), stored["midlayer.hidden_norm.weight"])
    assert torch.equal(reader.draft_ids(), stored["t2d"].nonzero().flatten())


@pytest.mark.parametrize("suffix", ["", ".weight"])
def test_dflash2_s_bare_tensors_are_read_as_weights(saved, tmp_path, suffix):
    config = Qwen3Config.from_pretrained(saved / "dflash")
    config.dflash_config |= {"conv_kernel_size": 2, "conv_group_size": 16}
    config.dflash_config |= {"selector_rank": 8, "selector_top_k": 4}
    tensors = DFlash2DraftModel(config).state_dict()
    kernel = tensors["layers.1.mlp_conv.base_kernel"].normal_()
    rename(tensors, "_codebook.weight", f"_codebook{suffix}")
    config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    reader = ShardReader(opened(tmp_path), 0, 1)
    assert reader.checkpoint.kind == "dflash2"
    assert torch.equal(reader.floats("layers.1.mlp_conv.base_kernel"), kernel)
    codebook = tensors[f"candidate_selector.successor_codebook{suffix}"]
    assert torch.equal(reader.floats("candidate_selector.successor_codebook"), codebook)


def put(name, value):
    return lambda tensors: tensors.update({name: value(tensors.get(name))})


def drop(name):
    return lambda tensors: tensors.pop(name)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("eagle3", drop("midlayer.hidden_norm.weight"), "lack midlayer.hidden_norm.weight"),
        ("eagle3", drop("d2t"), "lack d2t"),
        ("eagle3", drop("lm_head.weight"), "lack lm_head.weight"),
        ("eagle3", put("fc.bias", lambda _: torch.ones(96)), "account for fc.bias"),
        ("eagle3", put("fc.weight", lambda old: old[:48]), "fc.weight has shape [48, 288]"),
        ("eagle3", put("d2t", lambda old: old.float()), "d2t has dtype F32"),
        ("eagle3", put("d2t", lambda old: old + torch.arange(200)), "each id minus its index"),
        ("eagle3", put("d2t", lambda old: old - 300), "outside the vocabulary"),
        ("eagle3", put("d2t", lambda _: -torch.arange(200)), "repeats an id"),
        ("eagle3", put("t2d", lambda old: old.roll(1)), "t2d does not mark"),
        ("eagle3", put("t2d", lambda old: old[:-1]), "t2d has shape [256]"),
        ("dflash", put("d2t", lambda _: torch.ones(257).long()), "outside the vocabulary"),
        ("dflash", put("markov_head.markov_w1.weight", lambda _: torch.ones(2)), "markov_w1"),
        ("deepseek", drop("model.layers.4.enorm.weight"), "lack model.layers.4.enorm.weight"),
        ("deepseek", put("model.layers.4.gate", lambda _: torch.ones(2)), "model.layers.4.gate"),
        ("qwen", put("mtp.fc.weight", lambda old: old[:48]), "mtp.fc.weight has shape [48, 192]"),
        ("qwen", put("mtp.layers.1.up", lambda _: torch.ones(2)), "account for mtp.layers.1.up"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_a_bad_tensor_is_refused_by_its_published_name(edited, refusal, name, change, cause):
    assert cause in refusal(edited(name, change))


@pytest.mark.parametrize("layout", ["deepseek", "qwen"])
def test_an_mtp_head_is_no_part_of_its_model(saved, layout):
    bare, model = opened(saved / "target"), opened(saved / layout)
    assert bare.mtp_head is None
    assert with_digests(model).digests == with_digests(bare).digests
    assert model.weight_bytes == bare.weight_bytes
    head = model.mtp_head
    assert (head.kind, head.taps_in(model.config)) == ("mtp", (4,))
    stored = load_file(saved / layout / "model.safetensors")
    assert model.weight_bytes + head.weight_bytes == sum(each.nbytes for each in stored.values())
    check_pair(model, head)


def test_the_config_may_count_more_heads_only_if_it_has_all_or_none(edited, refusal):
    def add_second(tensors):
        first = [name for name in tensors if name.startswith("model.layers.4.")]
        tensors.update({name.replace(".4.", ".5."): tensors[name] + 1 for name in first})

    assert opened(edited("target", num_nextn_predict_layers=1)).mtp_head is None
    assert opened(edited("deepseek", num_nextn_predict_layers=None)).mtp_head
    assert "lack model.layers.5." in refusal(edited("deepseek", num_nextn_predict_layers=2))
    assert "account for model.layers.4." in refusal(edited("deepseek", num_nextn_predict_layers=0))
    head = opened(edited("deepseek", add_second, num_nextn_predict_layers=2)).mtp_head
    assert head.tensors["enorm.weight"].stored_as == "model.layers.4.enorm.weight"


@pytest.mark.parametrize("differs", [False, True])
def test_a_copy_of_the_target_s_embedding_or_head_is_not_loaded_again(saved, edited, differs):
    target = load_file(saved / "target/model.safetensors")
    embedding, head = target[EMBEDDING].clone(), target["lm_head.weight"]
    embedding[-1, -1] += differs
    copies = {"embed_tokens.weight": embedding, "lm_head.weight": head}
    draft = opened(edited("dflash", lambda tensors: tensors.update(copies)))
    assert draft.drafter.vocabulary == OwnVocabulary(embedding=True, head=True)
    shared = without_copies(draft, opened(saved / "target"))
    assert shared.drafter.vocabulary == OwnVocabulary(embedding=differs)
    assert shared.weight_bytes == draft.weight_bytes - (2 - differs) * head.nbytes

    copies = {
        "model.layers.4.embed_tokens.weight": embedding,
        "model.layers.4.shared_head.head.weight": head,
    }
    mtp = opened(edited("deepseek", lambda tensors: tensors.update(copies))).mtp_head
    assert mtp.drafter.vocabulary == OwnVocabulary(embedding=differs)


def test_a_mask_embedding_comes_from_a_file_of_its_own(edited, refusal):
    folder, vector = edited("dflash"), torch.randn(96).bfloat16()
    for content in ({"mask_token_id": 255, "embedding": vector}, vector[None]):
        torch.save(content, folder / "mask_embedding.pt")
        draft = opened(folder)
        assert draft.drafter.mask_embedding
        assert torch.equal(ShardReader(draft, 0, 1).floats("mask_embedding"), vector.float())
    torch.save({"embedding": torch.ones(17, 96)}, folder / "mask_embedding.pt")
    assert "mask_embedding.pt has shape [17, 96]" in refusal(folder)


@pytest.mark.parametrize(
    ("taps", "cause"), [([0, 1, 5], "taps layer 4"), ([0, 1, 4], "before the final norm")]
)
def test_eagle3_for_a_deeper_target_is_refused(saved, edited, taps, cause):
    draft = opened(edited("eagle3", eagle_aux_hidden_state_layer_ids=taps))
    with pytest.raises(SetupError, match=cause):
        check_pair(opened(saved / "target"), draft)
    with pytest.raises(SetupError, match="is an EAGLE-3 drafter; give it as --draft"):
        check_pair(draft, None)


def test_eagle3_and_mtp_are_outlined_and_fetched_from_the_hub(hub, saved, edited):
    eagle3 = edited("eagle3")
    (eagle3 / "model.safetensors").unlink()
    hub.publish("owner/eagle3", eagle3)
    hub.publish("owner/model", saved / "qwen")
    outlines = outline_checkpoint("owner/eagle3", None), outline_checkpoint("owner/model", None)
    assert not [name for name in hub.downloads() if "model." in name]
    for outline, real in (
        (outlines[0], opened("owner/eagle3")),
        (outlines[1].mtp_head, opened("owner/model").mtp_head),
    ):
        assert (outline.config, outline.drafter) == (real.config, real.drafter)
        assert outline.tensors.keys() == real.tensors.keys()


def test_an_outlined_eagle3_of_another_width_fits(hub, saved, edited):
    eagle3 = edited("eagle3", hidden_size=64, target_hidden_size=96)
    (eagle3 / "model.safetensors").unlink()
    hub.publish("owner/eagle3", eagle3)
    outline = outline_checkpoint("owner/eagle3", None)
    check_pair(opened(saved / "target"), outline)
    assert outline.tensors["embed_tokens.weight"].shape == (257, 64)
