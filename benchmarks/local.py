"""What the benchmarks share: prompts, a rank in this process, and the weights of a pass."""

import math
from pathlib import Path

from truedraft_cli.prompts import read_prompts, refuse_options
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.engine import plan_engine
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.protocol.rank_config import Group, RankSpec
from truedraft_workers.worker.rank import Rank

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def read_texts(path: Path) -> list[str]:
    prompts = read_prompts(path)
    refuse_options(prompts, "in this benchmark, which sets its own")
    for prompt in prompts:
        if not isinstance(prompt.content, str):
            raise SystemExit(prompt.locate("has messages, and only text is timed"))
    return [str(prompt.content) for prompt in prompts]


def start_rank(options: EngineOptions) -> tuple[Rank, RankSpec]:
    """With the cores and kernel set that a server would give it."""
    spec = plan_engine(options).rank_spec(0, Group())
    return Rank(spec), spec


def multiplied_weights(checkpoint: Checkpoint) -> tuple[int, float]:
    """Their number, and their share of all weights. An untied embedding is only looked up."""
    config = checkpoint.config
    unread = 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
    weights = sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values())
    return weights - unread, 1 - unread / weights
