"""The fingerprint follows all that decides an answer, and a rebuilt rank loads the same or none."""

import os
import shutil

import pytest
from safetensors.torch import load_file, save, save_file

from tests.support.decoding import LIMITS, Job, decode
from tests.support.inprocess import ranks_of
from tests.support.ranks import LocalRanks
from tests.support.tiny import edit_json, save_tiny, save_tiny_dflash
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.engine import plan_engine
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.protocol.rank_config import Group
from truedraft_workers.utils.startup import SetupError
from truedraft_workers.worker.rank import Rank

WEIGHTS = "model.safetensors"
NAME = "layers.1.mlp.up_proj.weight"


@pytest.fixture
def model(tmp_path):
    return save_tiny(tmp_path / "model", num_hidden_layers=2)


def edited(folder):
    tensors = {name: each.clone() for name, each in load_file(folder / WEIGHTS).items()}
    next(each for name, each in tensors.items() if name.endswith(NAME))[80] *= -8
    return tensors


def rename_over(folder):
    save_file(edited(folder), folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / WEIGHTS)


def overwrite(folder):
    """Keeps the inode, the size and the time of modification."""
    path = folder / WEIGHTS
    before, content = path.stat(), save(edited(folder), {"format": "pt"})
    with path.open("r+b") as stream:
        stream.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def change_the_rest(folder):
    edit_json(folder / "config.json", rms_norm_eps=0.5)
    (folder / "tokenizer.json").unlink()


def fingerprint(folder):
    with LocalRanks(open_checkpoint(str(folder)), None, LIMITS) as ranks:
        return ranks.info.system_fingerprint


def plan(folder, **options):
    sizes = {"max_running_requests": 2, "kv_cache_gib": 0.01, "tp": 1}
    return plan_engine(EngineOptions(str(folder), **sizes | options))


def outcome(replica_spec):
    with ranks_of(replica_spec) as ranks:
        (output,) = decode(ranks, [Job((1, 2, 3), 12)], width=replica_spec.limits.width)
        return ranks.info.system_fingerprint, output


@pytest.mark.parametrize(
    "change",
    [
        rename_over,
        overwrite,
        lambda folder: edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"}),
        lambda folder: edit_json(folder / "tokenizer_config.json", add_bos_token=True),
        lambda folder: edit_json(folder / "generation_config.json", eos_token_id=[7, 256]),
        lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"),
    ],
)
def test_the_fingerprint_follows(model, change):
    before = fingerprint(model)
    change(model)
    assert fingerprint(model) != before


def test_the_fingerprint_ignores_the_place_and_what_changes_no_answer(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    edit_json(copy / "config.json", transformers_version="4.0.0", _name_or_path="/elsewhere")
    assert fingerprint(copy) == fingerprint(model)


@pytest.mark.parametrize(
    "change", [rename_over, change_the_rest, shutil.rmtree, lambda at: (at / WEIGHTS).touch()]
)
def test_a_rebuilt_rank_loads_what_the_server_opened(model, change):
    replica_spec = plan(model, draft=None)
    before = outcome(replica_spec)
    change(model)
    assert outcome(replica_spec) == before


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_running_rank_is_unharmed_by_files_that_are_emptied(tmp_path, dtype):
    model = save_tiny(tmp_path / "model", dtype=dtype, num_hidden_layers=2)
    draft = save_tiny_dflash(tmp_path / "draft", model, dtype=dtype)
    with ranks_of(plan(model, draft=str(draft), width=3)) as ranks:
        before = decode(ranks, [Job((1, 2, 3), 12)], width=3)
        for path in (model / WEIGHTS, draft / WEIGHTS):
            path.write_bytes(bytes(path.stat().st_size))
        assert decode(ranks, [Job((1, 2, 3), 12)], width=3) == before


def test_a_drafter_may_be_replaced_by_one_of_another_shape(model, tmp_path):
    draft = save_tiny_dflash(tmp_path / "draft", model)
    replica_spec = plan(model, draft=str(draft), width=3)
    before = outcome(replica_spec)
    for file in save_tiny_dflash(tmp_path / "next", model, num_hidden_layers=1).iterdir():
        file.replace(draft / file.name)
    assert outcome(replica_spec) == before


@pytest.mark.parametrize("which", ["model", "draft"])
def test_a_rank_refuses_a_file_that_was_overwritten_until_it_is_restored(model, tmp_path, which):
    draft = save_tiny_dflash(tmp_path / "draft", model)
    replica_spec, path = plan(model, draft=str(draft), width=3), tmp_path / which / WEIGHTS
    before, content = outcome(replica_spec), path.read_bytes()
    overwrite(path.parent)
    with pytest.raises(SetupError, match=rf"{which} has changed since .* differs in .*{NAME}$"):
        outcome(replica_spec)
    path.write_bytes(content[:5000])
    with pytest.raises(SetupError, match=f"{which} has changed since"):
        outcome(replica_spec)
    path.write_bytes(content)
    assert outcome(replica_spec) == before


def load_while(replica_spec, change):
    pending = [change]

    def progress(label, done, total):
        if pending and label.startswith("Loading"):
            pending.pop()(replica_spec.target.folder)

    rank = Rank(replica_spec.rank_spec(0, Group()), progress)
    rank.close()
    return rank.info.system_fingerprint


def test_a_file_that_changes_during_the_load(model):
    before = fingerprint(model)
    assert load_while(plan(model), rename_over) == before
    with pytest.raises(SetupError, match="changed"):
        load_while(plan(model), overwrite)
