import itertools
import random

import pytest
import torch

from truedraft_workers.training.data import Sample, pick_anchors


def picked_from(prompt_tokens, answer_tokens, rows):
    nothing, choices = torch.empty(0), torch.zeros(answer_tokens, 4)
    sample = Sample(torch.zeros(prompt_tokens + answer_tokens), nothing, choices, nothing)
    return pick_anchors(itertools.repeat(sample), rows, 7, random.Random(0))


def test_ordinary_answers_fill_a_pass():
    assert sum(len(anchors) for _, anchors in picked_from(100, 200, rows=1024)) == 128


@pytest.mark.parametrize(("rows", "answers"), [(1024, 2), (64, 1)])
def test_long_prompts_with_short_answers_make_a_pass_of_few_answers(rows, answers):
    assert len(picked_from(4000, 3, rows)) == answers
