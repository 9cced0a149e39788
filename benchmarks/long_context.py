"""Fills a small Glimmer's context with int8 KV, with its drafter and without, and compares.

It also sets the growth of this process's memory beside the KV cache that `doctor` would report.
"""

import argparse
import gc
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

import psutil
from tokenizers import Tokenizer

from benchmarks.random_weights import Config, save_random
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.engine import plan_engine
from truedraft_cluster.protocol.engine import EngineRequest, Finish
from truedraft_cluster.scheduler.coordinator import Coordinator
from truedraft_workers.protocol.rank_config import Group
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.worker.rank import Rank

_NEW_TOKENS = 256
_LAYERS = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "sliding_window": 2048,
    "max_position_embeddings": 262144,
}
TARGET: Config = _LAYERS | {
    "model_type": "muse_glimmer",
    "vocab_size": 1024,
    "num_hidden_layers": 4,
}
ASSISTANT: Config = _LAYERS | {
    "model_type": "muse_glimmer_assistant",
    "num_hidden_layers": 1,
    "block_size": 16,
    "mask_token_id": 1023,
    "target_layer_ids": [0, 2],
}


@dataclass(frozen=True)
class Outcome:
    finish: Finish
    predicted_bytes: int
    grown_bytes: int
    seconds: float


def _anonymous_bytes() -> int:
    """Pages of mapped files do not count, since the kernel may drop them during a long run."""
    gc.collect()
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)


def fill(options: EngineOptions, context: int) -> Outcome:
    replica_spec = plan_engine(options)
    rank = Rank(replica_spec.rank_spec(0, Group()))
    tokenizer = Tokenizer.from_file(str(replica_spec.target.folder / "tokenizer.json"))
    drafts = replica_spec.draft is not None
    coordinator = Coordinator(
        rank, replica_spec.limits, tokenizer, frozenset(), drafts, lockstep=drafts
    )
    prompt = tuple(Random(0).choices(range(1023), k=context - _NEW_TOKENS))
    before, started, finish = _anonymous_bytes(), time.perf_counter(), None
    # The noise that they share makes a random drafter agree with its target.
    coordinator.send(
        [EngineRequest("long", prompt, _NEW_TOKENS, SamplingParams(1.0, 1), trace=True)]
    )
    while finish is None:
        for update in coordinator.run_round():
            if update.error:
                sys.exit(update.error)
            finish = update.finish
    predicted = replica_spec.memory.cache([0], replica_spec.limits)
    return Outcome(finish, predicted, _anonymous_bytes() - before, time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=262144)
    context = parser.parse_args().context
    digests = set()
    with tempfile.TemporaryDirectory() as folder:
        model = save_random(Path(folder) / "target", TARGET)
        plain = EngineOptions(
            model, context_length=context, max_running_requests=1, kv_dtype="int8"
        )
        drafted = replace(plain, draft=save_random(Path(folder) / "draft", ASSISTANT), width=15)
        for name, options in (("With the drafter", drafted), ("Plain", plain)):
            outcome = fill(options, context)
            digests.add(outcome.finish.logits_digest)
            print(
                f"{name}: {outcome.seconds:.0f} s, "
                f"{outcome.finish.spec.accept_length:.2f} tokens a round. "
                f"Memory grew by {outcome.grown_bytes / 2**20:.1f} MiB, "
                f"{outcome.grown_bytes / outcome.predicted_bytes:.3f} of the predicted KV cache",
                flush=True,
            )
    if len(digests) > 1:
        sys.exit("The logits differ")
    print("The logits are equal")


if __name__ == "__main__":
    main()
