"""What an earlier release stored still opens. Add a run for each version, and change none.

Each is a run of `OPTIONS`, killed after its save at step 2, on the tiny random `target`. A folder
holds only the files that it does not share with `version-1`. The run with `--init` went on from
the drafter of `version-1`.
"""

import dataclasses
import shutil
from pathlib import Path

import pytest

from tests.support.decoding import LIMITS, Job, decode
from tests.support.ranks import LocalRanks
from tests.support.tiny import edit_json
from tests.support.tiny_families import SETTINGS, settings_of
from truedraft_cluster.training import version_1
from truedraft_cluster.training.options import TrainingOptions
from truedraft_cluster.training.run import prepare, train
from truedraft_cluster.training.state import VERSION, OutputDir
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.loader.checkpoint import check_pair, open_checkpoint, parse_config
from truedraft_workers.loader.fingerprint import digest_of
from truedraft_workers.loader.weight_files import start_of, stored_bytes
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.startup import SetupError

STORED = Path(__file__).with_name("stored")
PROMPTS = [("", f"{number}") for number in range(4)]
OPTIONS = {"kind": "dspark", "steps": 4, "minutes": 6000, "max_tokens": 4, "raw": True}
RUNS = {f"version-{version}": {} for version in range(1, VERSION + 1)}
RUNS["version-1-init"] = {"init": str(STORED / "version-1")}
CONFIG_DIGESTS = {
    "llama": ("b5bd425884298024", "fd659d4a39837af9"),
    "qwen2": ("a3561ad83a8963a6", "d6b51f7c087903eb"),
    "qwen3": ("faa28b97b5e71899", "0d5eb349e6304a90"),
    "qwen3_moe": ("d352a826a9b85740", "310dec4440d44eba"),
    "qwen3_5": ("cb67591b68f9735f", "9d8a0d3b23433bcc"),
    "qwen3_5_moe": ("5566c3f6136ebd7b", "800c5b3e193c0ba5"),
    "muse_glimmer": ("de298db53e9713e4", "7782444158a17b24"),
    "dots3_note": ("2ad308f1e4f60c4a", "a41b81aa8c6decf2"),
    "deepseek_v4": ("88d5c03c8c412131", "e2ac410bad433df8"),
}
"""How the digests of each family's config start, in version 1 and since."""


@pytest.fixture
def target(tmp_path):
    return shutil.copytree(STORED / "target", tmp_path / "target")


def resume(target, run):
    out = target.with_name("out")
    for name in ("version-1", run):
        shutil.copytree(STORED / name, out, dirs_exist_ok=True)
    options = TrainingOptions(str(target), out, threads=1, device="cpu", **OPTIONS | RUNS[run])
    said = []
    train(options, *prepare(options, PROMPTS), said.append, 0, lambda: 0)
    return OutputDir(out), said


@pytest.mark.parametrize("run", RUNS)
def test_it_resumes(target, run):
    folder, said = resume(target, run)
    assert said[0].startswith("Resuming at step 2")
    state = folder.read()
    assert (state.finished, state.answers, state.curve[-1].step) == (True, 4, 4)
    assert (state.version, state.settings["--model"][:16]) == (VERSION, "633be49f48a959eb")
    assert folder.work.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("change", ["config", "weights"])
def test_it_refuses_another_target(target, run, change):
    if change == "config":
        edit_json(target / "config.json", rms_norm_eps=0.5)
    else:
        tensor = open_checkpoint(str(target)).tensors["model.layers.0.mlp.up_proj.weight"]
        with tensor.file.open("r+b") as stream:
            # Version 1 knows only the first and last row.
            stream.seek(start_of(tensor) + (0 if "version-1" in run else stored_bytes(tensor) // 2))
            stream.write(b"\1\2")
    with pytest.raises(SetupError, match="holds a run with a different --model or --lora;"):
        resume(target, run)
    state = "train-draft/state.json"
    assert (target.with_name("out") / state).read_text() == (STORED / run / state).read_text()


def test_its_drafter_drafts_under_a_fingerprint_that_stays():
    target, draft = (open_checkpoint(str(STORED / name)) for name in ("target", "version-1"))
    check_pair(target, draft)
    with LocalRanks(target, draft, LIMITS) as ranks:
        (plain,), (drafted,) = (decode(ranks, [Job((1, 2), 8)], width=w) for w in (0, 4))
    assert drafted == plain and drafted.proposed > 0
    assert ranks.info.system_fingerprint.endswith("-f78413b829fb1644")


def reshaped(value):
    """As if every class were renamed, had its fields reversed and had got a new one."""
    if isinstance(value, tuple):
        return tuple(map(reshaped, value))
    if not dataclasses.is_dataclass(value):
        return value
    fields = dataclasses.fields(value)[::-1]
    specs = [
        (each.name, object, dataclasses.field(default=reshaped(each.default))) for each in fields
    ]
    same = {"__eq__": lambda a, b: vars(a) == getattr(b, "__dict__", None), "__hash__": id}
    other = dataclasses.make_dataclass(
        "Other", [*specs, ("added", int, 0)], kw_only=True, eq=False, namespace=same
    )
    return other(**{each.name: reshaped(getattr(value, each.name)) for each in fields})


@pytest.mark.parametrize("family", CONFIG_DIGESTS)
def test_the_identity_of_a_config_follows_none_of_our_classes(family):
    settings = settings_of(family) if family in SETTINGS else {}
    config, _ = parse_config(Fields("config.json", settings | {"model_type": family}))
    for each in (config, reshaped(config)):
        old = version_1.identity(Checkpoint(family, Path(), each, {}, 0))
        assert (old[:16], digest_of(each)[:16]) == CONFIG_DIGESTS[family]
