"""Every family, alone and with each of its drafters, through the Triton back end."""

import pytest

from tests.gpu import model_work as work
from tests.support.coordinator import make_request
from tests.support.decoding import random_prompt
from tests.support.published import save_published
from tests.support.tiny_families import CACHE_FAMILIES, shared_model

pairs = pytest.importorskip("tests.families.pairs", reason="it needs the drafters' own packages")
pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

# It ends past the windows and the first compressed entries.
REQUEST = make_request("sampled", random_prompt(29, 0), 7, temperature=12.0, seed=1)


@pytest.fixture(scope="module", params=pairs.PAIRS)
def family(request, tmp_path_factory):
    pair = pairs.make_pair(request.param, tmp_path_factory.mktemp("pair"))
    return str(pair.target.folder), {"draft": pair.flag, "width": 3}


@pytest.mark.parametrize("name", [*CACHE_FAMILIES, "granitemoe", "phi3", "glm4"])
def test_a_prompt_has_the_cpu_s_logits(device, name, tmp_path):
    """A family that has no drafter of its own is checked only here.

    The other plain families use the ops as these do.
    """
    target = str(save_published(tmp_path, name, shared_model(name)))
    request = make_request("short", random_prompt(5, 0), 1)
    (ours,), (theirs,) = (
        device(work.generate, target, [request], dtype="float32", **options).traces[0]
        for options in ({}, {"device": "cpu"})
    )
    assert ours.top_logits == pytest.approx(theirs.top_logits, abs=1e-3)


def test_it_has_the_cpu_s_logits_and_drafts_and_the_bytes_of_its_plain_decoding(device, family):
    target, drafter = family
    options = {"dtype": "float32", "draft_quantize": "none", **drafter}
    drafted = device(work.generate, target, [REQUEST], prefill_chunk=20, **options)
    assert drafted.answers == device(work.generate, target, [REQUEST], dtype="float32").answers
    cpu = device(work.generate, target, [REQUEST], device="cpu", **options)
    assert (drafted.tokens, drafted.proposed) == (cpu.tokens, cpu.proposed)
    assert drafted.accepted == cpu.accepted > 0
    for ours, theirs in zip(drafted.traces[0], cpu.traces[0], strict=True):
        assert ours.top_logits == pytest.approx(theirs.top_logits, abs=1e-3)


def test_a_side_branch_has_the_bytes_of_a_chain(device, family):
    branch, chain = device(work.logits_down_a_branch, family[0], kv_dtype="int8")
    assert branch == chain


def test_two_ranks_change_no_byte(device, family):
    target, drafter = family
    request = make_request("short", random_prompt(5, 0), 3, temperature=12.0)
    split = device(work.generate, target, [request], tp=2, **drafter)
    assert split.answers == device(work.generate, target, [request]).answers


def test_the_plan_holds_what_a_rank_allocates(interpreter, family):
    target, drafter = family
    options = {"max_running_requests": 32, **drafter}
    planned, allocated = interpreter(work.planned_and_allocated, target, **options)
    assert allocated <= planned
