"""What a fixed width's start-up times."""

import pytest

from tests.support.ranks import LocalRanks
from truedraft_workers.protocol.plan import pages_for
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.worker.warmup import sketch_costs


@pytest.mark.parametrize(
    ("context_length", "width", "rows"),
    [(2, 1, (1, 2, 12, 24)), (64, 11, (1, 12, 24)), (64, 40, (1, 12, 24, 32))],
)
def test_a_fixed_width_times_a_few_passes_and_stays_fixed(tiny, context_length, width, rows):
    limits = Limits(context_length, 1, width, prefill_tokens=1, pages=pages_for(context_length))
    with LocalRanks(tiny(), None, limits) as ranks:
        costs = ranks.info.sketched_costs
    assert ranks.info.costs is None
    assert costs.verify.rows == rows and min(costs.verify.seconds) > 0


def test_plain_decoding_times_nothing():
    assert sketch_costs(None, 0, Limits(64, 1, 0, prefill_tokens=1, pages=4)) is None
