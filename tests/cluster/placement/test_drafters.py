"""Which drafter a server takes, and what it says of one that is never right."""

import logging
from dataclasses import replace

import pytest

from tests.support.inprocess import inprocess_server
from tests.support.logits import load_reference
from tests.support.tiny import save_tiny, save_tiny_dflash
from tests.support.tiny_chains import TinyEagle3, TinyMtp
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.engine import plan_engine
from truedraft_cluster.protocol.engine import EngineRequest, Update
from truedraft_cluster.replicas.metrics import DrafterWatch
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.utils.startup import SetupError

ENOUGH_GUESSES = 21
REQUEST = EngineRequest("id", (1,), 10, SamplingParams())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    bare = save_tiny(root / "bare")
    reference = load_reference(bare)
    folders = {
        "bare": bare,
        "headed": TinyMtp(reference).save(root / "headed", bare),
        "eagle3": TinyEagle3(reference, draft_vocab_size=200).save(root / "eagle3"),
        "dflash": save_tiny_dflash(root / "dflash", bare),
    }
    return {name: str(folder) for name, folder in folders.items()}


def plan(models, model, draft, **options):
    return plan_engine(EngineOptions(models[model], draft=models.get(draft, draft), **options))


def misfit_warnings(caplog):
    return [each for each in caplog.records if "belongs to another model" in each.getMessage()]


@pytest.mark.parametrize(
    ("model", "draft", "kind", "looks_up"),
    [
        ("bare", "auto", "lookup", True),
        ("headed", "auto", "mtp", False),
        ("headed", "mtp", "mtp", False),
        ("headed", "lookup", "lookup", True),
        ("headed", "self", "self", False),
        ("headed", "eagle3", "eagle3", False),
        ("bare", "headed", "model", False),
    ],
)
def test_a_model_s_own_head_is_the_default_drafter(models, model, draft, kind, looks_up):
    replica_spec = plan(models, model, draft, width=40)
    assert (replica_spec.drafter_kind, replica_spec.options.looks_up) == (kind, looks_up)
    assert (replica_spec.lockstep, replica_spec.limits.width) == (kind in ("mtp", "eagle3"), 40)


def test_a_head_takes_memory_only_if_it_drafts(models):
    bare = plan(models, "bare", None).needs
    assert plan(models, "headed", None).needs == bare
    assert plan(models, "headed", "auto").needs.weight_bytes > bare.weight_bytes


@pytest.mark.parametrize(
    ("model", "draft", "options", "cause"),
    [
        ("bare", "mtp", {}, "needs an MTP head"),
        ("bare", "auto", {"draft_quantize": "int4"}, "needs a drafter with weights"),
        ("headed", "mtp", {"draft_revision": "v"}, "needs a drafter with a checkpoint"),
        ("bare", "eagle3", {"draft_kind": "dspark"}, "is an EAGLE-3 drafter; give EAGLE3"),
    ],
)
def test_a_drafter_that_is_not_there_is_refused(models, model, draft, options, cause):
    with pytest.raises(SetupError, match=cause):
        plan(models, model, draft, **options)


def test_a_server_names_the_head_and_answers_as_without_it(models):
    answers = []
    for model, kind in (("headed", "mtp"), ("bare", "lookup")):
        with inprocess_server(models[model], draft="auto", width=3) as served:
            info = served.client.info()
            answer = served.client.generate("Hello", max_tokens=16, trace=True)
            assert info.drafter_kind == kind
            assert f'drafter="{kind}"' in served.coordinator.metrics.render().decode()
        answers.append((answer.system_fingerprint, answer.logits_digest))
    assert answers[0] == answers[1]


@pytest.mark.parametrize(("draft", "warnings"), [("dflash", 1), ("bare", 0), ("lookup", 0)])
def test_only_a_stranger_gets_a_warning_and_only_one(models, caplog, draft, warnings):
    with inprocess_server(models["bare"], draft=models.get(draft, draft), width=1) as served:
        served.client.generate("Hello", max_tokens=4 * ENOUGH_GUESSES, ignore_eos=True)
    assert [each.levelno for each in misfit_warnings(caplog)] == [logging.WARNING] * warnings


@pytest.mark.parametrize(
    "steered",
    [
        replace(REQUEST, grammar="start: /a+/"),
        replace(REQUEST, sampling=SamplingParams(temperature=1.5)),
        replace(REQUEST, sampling=SamplingParams(logit_bias=((3, 100.0),))),
    ],
    ids=["grammar", "temperature", "bias"],
)
def test_a_steered_request_neither_blames_nor_clears_a_drafter(caplog, steered):
    watch = DrafterWatch()
    for right in (False, True):
        for _ in range(2 * ENOUGH_GUESSES):
            watch.observe(steered, Update("id", first_guess_right=right))
            watch.observe(REQUEST, Update("id"))
    assert not misfit_warnings(caplog)
    for _ in range(ENOUGH_GUESSES):
        watch.observe(REQUEST, Update("id", first_guess_right=False))
    assert len(misfit_warnings(caplog)) == 1


def test_a_weak_drafter_that_fits_gets_no_warning(caplog):
    watch = DrafterWatch()
    for index in range(10 * ENOUGH_GUESSES):
        watch.observe(REQUEST, Update("id", first_guess_right=index % 8 == 7))
    assert not misfit_warnings(caplog)
