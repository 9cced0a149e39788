from tests.support.toy_pool import ROOM, toy_pool
from truedraft_cluster.replicas.router import TOKENS_PER_REQUEST
from truedraft_workers.protocol.image import Image


def prompt(token, length=2 * TOKENS_PER_REQUEST):
    return [token] * length + [0]


def home_of(toy, key):
    (index,) = (i for i, each in enumerate(toy.replicas) if key in {r.id for r in each.arrivals})
    return index


async def one_by_one(toy, prompts, **fields):
    homes = []
    for each in prompts:
        toy.submit(key := str(len(toy.updates)), 1, each, **fields)
        await toy.endings(key)
        homes.append(home_of(toy, key))
    return homes


async def together(toy, prompts):
    keys = [f"together {number}" for number in range(len(prompts))]
    for key, each in zip(keys, prompts, strict=True):
        toy.submit(key, 1, each)
    await toy.endings(*keys)
    return [home_of(toy, key) for key in keys]


async def test_unrelated_requests_are_spread_evenly():
    async with toy_pool(3) as toy:
        homes = await together(toy, [prompt(token) for token in range(18)])
    assert [homes.count(index) for index in range(3)] == [6, 6, 6]


async def test_a_conversation_stays_where_its_prefix_is():
    async with toy_pool(3) as toy:
        first = await one_by_one(toy, [prompt(token) for token in (1, 2, 3)])
        later = await one_by_one(toy, [prompt(token) + prompt(9) for token in (3, 1, 2)])
    assert sorted(first) == [0, 1, 2]
    assert later == [first[2], first[0], first[1]]


async def test_a_prefix_counts_only_under_its_salt_and_from_its_start():
    async with toy_pool(3) as toy:
        assert await one_by_one(toy, [prompt(1), prompt(2, 16)[:-1] + prompt(1)]) == [0, 1]
        assert await one_by_one(toy, [prompt(1)], cache_salt="other") == [2]


async def test_pictures_of_one_size_are_told_apart():
    async with toy_pool(2) as toy:
        shown = [(Image(3, 20, 20, 1, 1, pixels),) for pixels in (b"one", b"two", b"two", b"one")]
        homes = [await one_by_one(toy, [prompt(1)], images=images) for images in shown]
    assert homes == [[0], [1], [1], [0]]


async def test_load_outweighs_a_short_prefix_and_a_full_replica_any():
    async with toy_pool(2) as toy:
        assert await together(toy, [prompt(1, 32)] * 2) == [0, 1]
    async with toy_pool(2) as toy:
        assert await together(toy, [prompt(1, 4000)] * (ROOM + 1)) == [0] * ROOM + [1]


async def test_a_prefix_is_forgotten_with_the_cache_that_held_it():
    async with toy_pool(2) as toy:
        whole_cache = prompt(1, toy.pool.info.kv_cache_tokens)
        assert await one_by_one(toy, [prompt(1), prompt(2, 32), whole_cache]) == [0, 1, 0]
        toy.replicas[0].death = "rank 0 died"
        await toy.until(lambda: not toy.replicas[0].death)
        assert await together(toy, [prompt(3), whole_cache]) == [0, 1]


async def test_metrics_name_their_replica_only_if_there_are_several():
    async with toy_pool(1) as one, toy_pool(2) as two:
        assert await one.metric("spec_accept_length") == {None: 2.5}
        assert await two.metric("spec_accept_length") == {"0": 2.5, "1": 2.5}
        assert (await two.pool.metrics()).count(b"# TYPE truedraft_spec_accept_length ") == 1
