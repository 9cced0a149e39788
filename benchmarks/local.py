"""What the benchmarks share: prompts, metrics, and a rank and its passes in this process."""

import math
from collections.abc import Sequence
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from truedraft_cli.bench.servers import Child
from truedraft_cli.prompts import read_prompts, refuse_options
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.engine import plan_engine
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.layers.batch import Feed
from truedraft_workers.protocol.plan import CacheState
from truedraft_workers.protocol.rank_config import Group, RankSpec
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.worker.rank import Rank

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def read_texts(path: Path) -> list[str]:
    prompts = read_prompts(path)
    refuse_options(prompts, "in this benchmark, which sets its own")
    for prompt in prompts:
        if not isinstance(prompt.content, str):
            raise SystemExit(prompt.locate("has messages, and only text is timed"))
    return [str(prompt.content) for prompt in prompts]


def read_metric(server: Child, name: str) -> float:
    """The sum of `truedraft_NAME` over all its labels."""
    families = text_string_to_metric_families(server.metrics())
    return sum(s.value for each in families for s in each.samples if s.name == f"truedraft_{name}")


def start_rank(options: EngineOptions) -> tuple[Rank, RankSpec]:
    """Starts a rank with the cores and kernel set that a server would give it."""
    spec = plan_engine(options).rank_spec(0, Group())
    return Rank(spec), spec


def run_pass(rank: Rank, state: CacheState, start: int, tokens: Sequence[int]) -> None:
    """Runs the target over tokens from position `start` on, with logits for every one."""
    feed = Feed()
    for row in feed.resume(state, start, tokens):
        feed.add_output(row, SamplingParams(), 0)
    rank.target.run(feed)


def multiplied_weights(checkpoint: Checkpoint) -> tuple[int, float]:
    """How many weights a pass multiplies, and their share. An untied embedding is left out."""
    config = checkpoint.config
    unread = 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
    weights = sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values())
    return weights - unread, 1 - unread / weights
