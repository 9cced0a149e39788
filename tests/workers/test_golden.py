"""Every machine and kernel set gives the committed bytes."""

import itertools
import json

import pytest

from tests.support.decoding import LIMITS
from tests.support.golden import (
    CASES,
    GOLDEN_FILE,
    JOBS,
    TOWERS,
    digests,
    save_golden,
    tower_digest,
)
from tests.support.logits import decode_logits, error_over_range, load_reference, reference_logits
from tests.support.ranks import LocalRanks
from truedraft_workers.ops import kernel_sets

GOLDEN = json.loads(GOLDEN_FILE.read_text())


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {case: save_golden(tmp_path_factory.mktemp(case), case) for case in CASES}


def test_the_digests_belong_to_this_numerics_version():
    assert GOLDEN["numerics_version"] == kernel_sets.NUMERICS_VERSION
    assert GOLDEN["cases"].keys() == CASES.keys()


def cases_on_kernel_sets():
    """Every case runs on the best set by default, and the slower sets take the cases in turn."""
    sets = kernel_sets.available()
    for case, in_turn in zip(CASES, itertools.cycle(sets)):
        for kernel_set in sets:
            marks = [] if kernel_set in (sets[0], in_turn) else [pytest.mark.full]
            yield pytest.param(case, kernel_set, marks=marks)


@pytest.mark.parametrize(("case", "kernel_set"), list(cases_on_kernel_sets()))
def test_output_equals_the_golden_digests(checkpoints, case, kernel_set):
    assert digests(checkpoints[case], case, kernel_set) == GOLDEN["cases"][case]


@pytest.mark.parametrize("family", TOWERS)
def test_an_image_s_embeddings_equal_the_golden_digest(tmp_path, family):
    assert tower_digest(tmp_path, family, kernel_sets.available()[0]) == GOLDEN["towers"][family]


def test_the_golden_output_is_also_right(checkpoints):
    case, job = "llama-bf16-float32", JOBS["sampled"]
    with LocalRanks(checkpoints[case], None, LIMITS, dtype="float32") as ranks:
        sequence, logits = decode_logits(ranks, job)
    tokens = " ".join(map(str, sequence[len(job.prompt) :]))
    assert tokens == GOLDEN["cases"][case]["sampled"]["tokens"]
    expected = reference_logits(load_reference(checkpoints[case].folder), sequence, len(logits))
    assert error_over_range(logits, expected) < 1e-4
