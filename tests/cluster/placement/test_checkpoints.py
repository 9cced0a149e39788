"""Which drafter a server takes."""

import pytest

from tests.support.inprocess import inprocess_server
from tests.support.logits import load_reference
from tests.support.tiny import save_tiny
from tests.support.tiny_chains import TinyEagle3, TinyMtp
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.engine import plan_engine
from truedraft_workers.utils.startup import SetupError


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    bare = save_tiny(root / "bare")
    reference = load_reference(bare)
    folders = {
        "bare": bare,
        "headed": TinyMtp(reference).save(root / "headed", bare),
        "eagle3": TinyEagle3(reference, draft_vocab_size=200).save(root / "eagle3"),
    }
    return {name: str(folder) for name, folder in folders.items()}


def plan(models, model, draft, **options):
    return plan_engine(EngineOptions(models[model], draft=models.get(draft, draft), **options))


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
    spec = plan(models, model, draft, width=40)
    assert (spec.drafter_kind, spec.options.looks_up) == (kind, looks_up)
    assert (spec.lockstep, spec.limits.width) == (kind in ("mtp", "eagle3"), 40)


def test_a_head_takes_memory_only_if_it_drafts(models):
    bare = plan(models, "bare", None).memory
    assert plan(models, "headed", None).memory == bare
    assert plan(models, "headed", "auto").memory.weight_bytes > bare.weight_bytes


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
