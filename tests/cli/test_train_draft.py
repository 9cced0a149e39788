"""`train-draft` in this process, with one worker."""

import csv
import fcntl
import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.dflash_package import package_tokens_per_round
from tests.support.inprocess import inprocess_server
from tests.support.machines import machine_of
from tests.support.published import save_published
from tests.support.speculators import import_speculators
from tests.support.tiny import edit_json, save_tiny, save_tiny_dflash
from tests.support.tiny_families import shared_model
from tests.support.trained import (
    OUTPUT_TOKENS,
    WIDTH,
    trained_draft,
    trained_target,
    training_command,
)
from tests.support.written_gguf import write_llama
from truedraft_cluster.training import loop
from truedraft_cluster.training.options import TrainingOptions
from truedraft_cluster.training.run import prepare
from truedraft_workers.loader.checkpoint import open_checkpoint

PRODUCTS = {"config.json", "model.safetensors", "learning_curve.csv", "train-draft/state.json"}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("target"), num_hidden_layers=2, eos_token_id=None)


@pytest.fixture
def prompts(tmp_path):
    return write_prompts(tmp_path / "prompts.txt", 12)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(truedraft, target, prompts, out):
    """Later flags replace earlier ones, except that `--prompts` may be given only once."""
    paths = ("--model", target, "--out", out)
    brief = ("--steps", 3, "--minutes", 6000, "--max-tokens", 8, "--threads", 1, "--device", "cpu")

    def train(*flags):
        default = () if "--prompts" in flags else ("--prompts", prompts)
        return truedraft("train-draft", *paths, *default, *brief, *flags)

    return train


def write_prompts(path, count):
    path.write_text("".join(f"Question {number}\n" for number in range(count)))
    return path


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def curve_of(folder):
    with (folder / "learning_curve.csv").open() as file:
        return list(csv.DictReader(file))


def refusal(result):
    assert (result.status, result.stdout) == (1, "")
    assert result.errors[-1].startswith("error: ")
    return result.errors[-1]


def served_tokens_per_round(draft, prompts):
    target = trained_target().folder
    with inprocess_server(target, draft, width=WIDTH, draft_quantize="none") as served:
        answers = [
            served.client.generate(prompt, max_tokens=OUTPUT_TOKENS, temperature=0)
            for prompt in prompts
        ]
    return len(prompts) * (OUTPUT_TOKENS - 1) / sum(each.spec_verify_ct for each in answers)


def test_it_leaves_a_checkpoint_a_curve_and_no_answers(run, out):
    result = run()
    assert result.status == 0
    assert f"--draft {out}" in result.stdout
    assert "12 prompts answered, in 96 tokens" in result.errors[-2]
    assert "step 3" in result.errors[-1] and "held-out tokens a round" in result.errors[-1]
    assert contents(out).keys() == PRODUCTS
    assert open_checkpoint(str(out)).kind == "dflash"
    assert [point["step"] for point in curve_of(out)] == ["3"]


def test_the_weights_are_as_readable_as_the_config(run, out):
    before = os.umask(0o027)
    try:
        run()
    finally:
        os.umask(before)
    assert {(out / name).stat().st_mode & 0o777 for name in PRODUCTS} == {0o640}


def test_a_local_target_is_named_by_its_whole_path(run, target, out, monkeypatch):
    monkeypatch.chdir(target.parent)
    run("--model", target.name, "--kind", "dspark")
    config = json.loads((out / "config.json").read_text())
    assert config["speculators_config"]["verifier"]["name_or_path"] == str(target)


def test_a_finished_run_is_left_as_it_is(run, out):
    first = run()
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    again = run("--threads", 2)
    assert (again.status, again.stdout) == (0, first.stdout)
    assert contents(out) == before


def test_the_package_gets_the_servers_acceptance():
    target, draft = trained_target(), trained_draft().folder
    prompts = [list(prompt.encode()) for prompt in target.held_out_prompts]
    theirs = package_tokens_per_round(str(target.folder), str(draft), prompts, OUTPUT_TOKENS)
    assert theirs > 2
    assert served_tokens_per_round(draft, target.held_out_prompts) == pytest.approx(
        theirs, rel=0.03
    )


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
@pytest.mark.full
def test_the_reported_tokens_a_round_are_the_servers(truedraft, out, kind):
    """A drafter that is often wrong, because a perfect one would hide a miscount."""
    flags = ("--kind", kind, "--width", WIDTH, "--layers", 1, "--steps", 50)
    assert truedraft(*training_command(out, *flags)).status == 0
    target = trained_target()
    options = TrainingOptions(str(target.folder), out, raw=True)
    _, prompt_set = prepare(
        options, [("", line) for line in target.prompts_file.read_text().split()]
    )
    encoded = map(prompt_set.get, range(len(prompt_set)))
    held_out = [bytes(prompt.tokens).decode() for prompt in encoded if prompt.held_out]
    reported = max(float(point["tokens_per_round"]) for point in curve_of(out))
    assert 1.2 < reported < WIDTH
    assert served_tokens_per_round(out, held_out) == pytest.approx(reported, rel=0.03)


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
@pytest.mark.full
def test_init_starts_as_good_as_its_drafter(truedraft, out, kind):
    init = trained_draft().folder
    before = contents(init)
    result = truedraft(*training_command(out, "--init", init, "--kind", kind, "--steps", 2))
    assert result.status == 0
    first = curve_of(out)[0]
    assert first["step"] == "0"
    best = max(float(point["tokens_per_round"]) for point in curve_of(init))
    assert float(first["tokens_per_round"]) == pytest.approx(best, rel=0.03)
    assert (open_checkpoint(str(out)).kind, contents(init)) == (kind, before)


@pytest.mark.full
def test_the_folder_keeps_the_best_drafter_and_not_the_last(truedraft, out):
    init = trained_draft().folder
    truedraft(*training_command(out, "--init", init, "--steps", 4, "--learning-rate", 5))
    first, last = (float(point["tokens_per_round"]) for point in curve_of(out))
    assert last < first
    kept, given = load_file(out / "model.safetensors"), load_file(init / "model.safetensors")
    assert all(torch.equal(kept[name], given[name]) for name in given)


@pytest.mark.full
def test_dspark_learns_both_heads():
    tensors = load_file(trained_draft("dspark").folder / "model.safetensors")
    # Both start at zero.
    assert tensors["markov_head.markov_w2.weight"].any()
    assert tensors["confidence_head.proj.weight"].any()


@pytest.mark.full
def test_speculators_loads_the_dspark_drafter(monkeypatch):
    package = import_speculators()
    monkeypatch.setitem(sys.modules, "loguru", mock.MagicMock())
    folder = trained_draft("dspark").folder
    model = package.SpeculatorModel.from_pretrained(str(folder))
    loaded = model.state_dict()
    for name, tensor in load_file(folder / "model.safetensors").items():
        assert torch.equal(loaded[name].float(), tensor.float()), name
    assert tuple(model.target_layer_ids) == open_checkpoint(str(folder)).dflash.taps
    assert model.config.sample_from_anchor
    assert not loaded["lm_head.weight"].isnan().any()


@pytest.mark.full
def test_a_kill_at_any_moment_changes_nothing(run, out, tmp_path, monkeypatch):
    """A kill leaves what the folder held just before or after some file was put in place."""
    monkeypatch.setattr(loop, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(loop, "_TRAINING_PER_OVERHEAD", 0)
    moments, replace = [], Path.replace

    def watched_replace(source, place):
        moments.append(shutil.copytree(out, tmp_path / f"before-{len(moments)}"))
        replace(source, place)
        moments.append(shutil.copytree(out, tmp_path / f"after-{len(moments)}"))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", watched_replace)
        assert run("--layers", 1).status == 0
    assert any("train-draft/weights-2.safetensors" in contents(moment) for moment in moments)
    for moment in moments:
        if (moment / "model.safetensors").exists():
            open_checkpoint(str(moment))
        assert run("--layers", 1, "--out", moment).status == 0, moment
        assert contents(moment).keys() == PRODUCTS
        assert contents(moment)["model.safetensors"] == contents(out)["model.safetensors"], moment


def test_a_changed_option_is_refused_by_name(run, out):
    run()
    before = contents(out)
    for change in ("--minutes 5", "--kind dspark", "--max-tokens 9", "--seed 1", "--raw"):
        flag, *value = change.split()
        assert f"holds a run with {flag} " in refusal(run(flag, *value))
        assert contents(out) == before


def test_a_run_resumes_only_with_its_adapter(run, truedraft, target, tmp_path):
    (lora := tmp_path / "lora").mkdir()
    (lora / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1}')
    factors = {"A": torch.full((1, 96), 0.1), "B": torch.full((257, 1), 0.1)}
    save_file(
        {f"base_model.model.lm_head.lora_{name}.weight": t for name, t in factors.items()},
        lora / "adapter_model.safetensors",
    )
    assert f"{lora}, which fits" in truedraft("doctor", "--model", target, "--lora", lora).stdout
    assert f"--lora {lora} --draft" in run("--lora", lora).stdout
    assert "a different --model or --lora" in refusal(run())


def test_changed_prompts_or_weights_are_refused_by_name(run, prompts, tmp_path):
    run()
    other = save_tiny(tmp_path / "other", seed=1, num_hidden_layers=2)
    assert "a different --model" in refusal(run("--model", other))
    write_prompts(prompts, 13)
    assert "a different --prompts" in refusal(run())


@pytest.mark.parametrize("name", ["config.json", "train-draft/answers-1.safetensors"])
def test_an_unrelated_folder_is_refused_and_untouched(run, out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("mine")
    assert f"holds {name} and no run to resume" in refusal(run())
    assert contents(out) == {name: b"mine"}


def test_a_folder_in_use_is_refused(run, out):
    (out / "train-draft").mkdir(parents=True)
    descriptor = os.open(out / "train-draft", os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    assert "another train-draft is using" in refusal(run())
    os.close(descriptor)


def test_a_state_that_cannot_be_read_is_refused(run, out):
    run()
    state = out / "train-draft/state.json"
    edit_json(state, version=3)
    assert "has version 3" in refusal(run())
    edit_json(state, version=1, shards=[{"number": "../x"}])
    assert "is damaged" in refusal(run())
    state.write_text("{")
    assert "is damaged" in refusal(run())


def test_bad_input_gets_one_line_and_does_not_block_the_next_try(run):
    for flags, cause in [
        (("--minutes", "0"), "--minutes must be a number above 0"),
        (("--minutes", "nan"), "--minutes must be a number above 0"),
        (("--learning-rate", "-1"), "--learning-rate must be"),
        (("--disk-gib", "1e9"), "--disk-gib 1e+09 is more than"),
        (("--init", "x", "--width", "4"), "--width cannot be used with --init"),
        (("--model", "/no/such/folder"), "no such folder"),
        (("--prompts", "/no/such/file"), "cannot read /no/such/file"),
        (("--prompts", "a", "--prompts", "b"), "--prompts is given twice"),
        (("--hosts", "2"), "--hosts needs a cluster"),
        (("--ray-address", "auto"), "--ray-address must be HOST or HOST:PORT"),
        (("--out", ""), "--out is empty"),
        (("--out", __file__), "is not a folder"),
        (("--minutes", "1e-9"), "ran out before the first answers"),
    ]:
        assert cause in refusal(run(*flags)), flags
    assert run().status == 0


def test_divergence_is_named(run):
    assert "diverged at step 2; try a lower --learning-rate" in refusal(
        run("--learning-rate", 1e30)
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_named(run):
    assert "--device cuda needs a GPU" in refusal(run("--device", "cuda"))


def test_an_init_that_cannot_be_trained_is_refused(run, target, tmp_path, capsys):
    other = trained_draft().folder
    capsys.readouterr()  # The first test to ask for it trains it.
    assert "needs a DFlash or DSpark drafter" in refusal(run("--init", target))
    capped = save_tiny_dflash(tmp_path / "capped", target, final_logit_softcapping=5.0)
    assert "has final_logit_softcapping" in refusal(run("--init", capped))
    assert "does not fit" in refusal(run("--init", other))


def test_an_init_whose_result_could_not_be_served_is_refused(run, target, tmp_path):
    init = save_tiny_dflash(tmp_path / "init", target, target_layer_ids=[0, 1])
    assert "taps the last layer" in refusal(run("--init", init, "--kind", "dspark"))
    assert run("--init", init).status == 0


def test_an_init_may_tap_the_embedding(run, out, tmp_path):
    run("--kind", "dspark", "--out", tmp_path / "init")
    config, weights = tmp_path / "init/config.json", tmp_path / "init/model.safetensors"
    heads = ("markov_rank", "enable_confidence_head", "confidence_head_with_markov")
    changes = {"aux_hidden_state_layer_ids": [0], "sample_from_anchor": False}
    edit_json(config, remove=heads, speculators_model_type="dflash", **changes)
    save_file({k: v for k, v in load_file(weights).items() if "_head." not in k}, weights)
    assert run("--init", tmp_path / "init").status == 0
    assert open_checkpoint(str(out)).dflash.taps == (0,)


def test_an_init_may_hold_a_copy_of_the_targets_head(run, target, tmp_path, hub):
    weights = save_tiny_dflash(tmp_path / "init", target) / "model.safetensors"
    head = load_file(target / "model.safetensors")["lm_head.weight"]
    save_file(load_file(weights) | {"lm_head.weight": head + 1}, weights)
    assert "LM head of its own" in refusal(run("--init", weights.parent))
    save_file(load_file(weights) | {"lm_head.weight": head}, weights)
    hub.publish("acme/init", weights.parent)
    assert run("--init", "acme/init").status == 0


def test_repeated_prompts_count_once(run, prompts):
    prompts.write_text("Same\n" * 20)
    assert "at least 2 different prompts" in refusal(run())


def test_a_prompt_that_is_too_long_is_skipped_by_name(run, tmp_path, caplog):
    chats = [{"messages": [{"role": "user", "content": f"Hi {n}"}]} for n in range(20)]
    path = tmp_path / "chats.jsonl"
    path.write_text("\n".join(map(json.dumps, [*chats, {"prompt": "x" * 2000}])))
    result = run("--prompts", path)
    assert result.status == 0
    assert f"{path} line 21 is skipped: the prompt is too long" in caplog.text
    assert any("20 prompts answered" in line for line in result.errors)


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_moe",
        *(pytest.param(each, marks=pytest.mark.full) for each in ("muse_glimmer", "deepseek_v4")),
    ],
)
def test_a_drafter_is_trained_for_a_model_with_other_kinds_of_state(run, out, tmp_path, family):
    model = save_published(tmp_path / "model", family, shared_model(family))
    assert run("--model", model).status == 0
    with inprocess_server(model, out, width=3, context_length=64) as served:
        answer = served.client.generate("Question", max_tokens=9, ignore_eos=True)
    assert answer.spec_num_proposed_drafts > 0


def test_a_gguf_target_is_named_by_its_path(run, out, tmp_path):
    file = write_llama(tmp_path / "target.gguf")
    run("--model", file, "--kind", "dspark")
    verifier = json.loads((out / "config.json").read_text())["speculators_config"]["verifier"]
    assert verifier == {"name_or_path": str(file), "architectures": ["LlamaForCausalLM"]}


@pytest.mark.parametrize("fault", ["has no chat template", "does not fit", "training needs"])
def test_a_refusal_comes_before_the_download(run, hub, tmp_path, monkeypatch, fault):
    hub.publish("acme/model", model := save_tiny(tmp_path / "model"))
    hub.publish("acme/init", init := save_tiny_dflash(tmp_path / "init", model))
    if fault == "has no chat template":
        (model / "chat_template.jinja").unlink()
    elif fault == "does not fit":
        edit_json(init / "config.json", num_target_layers=6)
    else:
        machine = replace(machine_of(4), memory_available_bytes=1)
        monkeypatch.setattr("truedraft_cluster.training.run.inspect_machine", lambda: machine)

    assert fault in refusal(run("--model", "acme/model", "--init", "acme/init"))
    assert "model.safetensors" not in hub.downloads()
