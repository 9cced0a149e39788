"""What `--quantize` costs in quality: `python -m benchmarks.quality --help`.

Each format scores the same answers, position by position, against the weights as stored.
"""

import argparse
import json
from pathlib import Path

import torch

from benchmarks.local import MODEL, run_pass, start_rank
from truedraft_cluster.config import EngineOptions
from truedraft_workers.protocol.plan import CacheState, pages_for
from truedraft_workers.worker.rank import Rank

_CHUNK = 64


def log_probabilities(rank: Rank, prompt: list[int], answer: list[int]) -> torch.Tensor:
    """Over the vocabulary, for each position of the answer."""
    tokens = prompt + answer[:-1]
    state, chunks = CacheState(tuple(range(pages_for(len(tokens)))), 0), []
    for start in range(0, len(tokens), _CHUNK):
        run_pass(rank, state, start, tokens[start : start + _CHUNK])
        chunks.append(torch.from_numpy(rank.target.logits()).double().log_softmax(1))
    return torch.cat(chunks)[-len(answer) :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answers", type=Path, help="the output of `truedraft generate --json`")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    torch.set_num_threads(1)
    reference, _ = start_rank(EngineOptions(options.model))
    ranks = {
        "int8": start_rank(EngineOptions(options.model, quantize="int8"))[0],
        "int4": start_rank(EngineOptions(options.model, quantize="int4"))[0],
    }
    divergence, agreed, positions = dict.fromkeys(ranks, 0.0), dict.fromkeys(ranks, 0), 0
    for answer in map(json.loads, options.answers.read_text().splitlines()):
        tokens = answer["prompt_token_ids"], answer["token_ids"]
        expected = log_probabilities(reference, *tokens)
        positions += len(expected)
        for name, rank in ranks.items():
            actual = log_probabilities(rank, *tokens)
            divergence[name] += float((expected.exp() * (expected - actual)).sum())
            agreed[name] += int((expected.argmax(1) == actual.argmax(1)).sum())
    for name in ranks:
        print(
            f"{name}: mean KL {divergence[name] / positions:.4f} nats, "
            f"top-1 agreement {agreed[name] / positions:.1%}, over {positions} positions"
        )


if __name__ == "__main__":
    main()
