"""Two workers on threads, connected by gloo."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support.ranks import some_cores
from tests.support.store import MemoryStore
from tests.support.tiny import save_tiny
from tests.support.trained import seeded_on_one_thread
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.loader.tokenizer import load_tokenizer
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.training.drafter_config import new_drafter_config
from truedraft_workers.training.job import Job, Prompt, WorkerContext
from truedraft_workers.training.worker import Worker


def test_workers_answer_their_own_prompts_and_take_the_same_steps(tmp_path):
    target = open_checkpoint(str(save_tiny(tmp_path / "target", eos_token_id=None)))
    drafter = new_drafter_config(
        target, load_tokenizer(target.folder), dspark=True, width=4, layers=1
    )
    job = Job(target, None, drafter, 0, Limits(64, 4, 0, 16, 16), some_cores(1), workers=2)
    prompts = [[Prompt(n, (n, n + 1), 20) for n in range(first, 6, 2)] for first in (0, 1)]
    store = MemoryStore()
    with seeded_on_one_thread(), ThreadPoolExecutor(2) as threads:

        def each(function):
            return list(threads.map(function, workers))

        contexts = [WorkerContext(index, 2, "127.0.0.1", store) for index in (0, 1)]
        workers = list(threads.map(lambda context: Worker(job, context, tmp_path), contexts))
        # Threads share torch's generator, which processes do not.
        first, second = workers
        second.model.load_state_dict(first.model.state_dict())

        each(Worker.load_target)
        each(lambda worker: worker.generate(prompts, 0, 1 << 30, False, 0))
        results = each(lambda worker: worker.generate([[], []], 600, 1 << 30, False, 0))
        assert [result.finished for result in results] == [(0, 2, 4), (1, 3, 5)]
        shards = [shard for result in results for shard in result.shards]
        each(lambda worker: worker.initialize(shards))
        before = first.model.fc.weight.clone()
        for number in (1, 2):
            each(lambda worker, number=number: worker.step(number, 0.01, shards))
        assert not torch.equal(first.model.fc.weight, before)
        assert all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))
        assert [tokens for tokens, _ in each(lambda worker: worker.evaluate(shards))] == [51, 51]
        each(Worker.close)
