import pytest

from truedraft_cluster.scheduler.block_manager import PageTable
from truedraft_cluster.scheduler.block_pool import PagePool


def test_freed_pages_are_reused_before_untouched_ones():
    pool = PagePool(1000)
    first, second, third = PageTable(pool), PageTable(pool), PageTable(pool)
    first.resize(33)
    second.resize(1)
    first.resize(0)
    third.resize(64)
    assert second.pages == (3,)
    assert third.pages == (0, 1, 2, 4)


def test_shrinking_a_table_shortens_its_valid_length():
    table = PageTable(PagePool(4))
    table.resize(40)
    table.length = 40
    table.resize(16)
    assert (table.pages, table.length) == ((0,), 16)


def test_a_pool_never_hands_out_more_than_it_has():
    with pytest.raises(IndexError):
        PageTable(PagePool(2)).resize(33)
