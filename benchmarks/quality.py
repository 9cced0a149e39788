"""What quantized weights cost in quality: `python -m benchmarks.quality --help`.

Each format scores the same text, position by position, against the model's own weights. As in
`llama-perplexity`, the text is cut into chunks, and the second half of each chunk counts.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path
from typing import get_args

import numpy as np
import torch

from benchmarks.local import MODEL, run_pass, start_rank
from benchmarks.peers import common
from truedraft_cluster.config import EngineOptions
from truedraft_workers.config.model import Quantization
from truedraft_workers.loader.tokenizer import read_tokenizer
from truedraft_workers.protocol.plan import CacheState, pages_for
from truedraft_workers.utils.startup import SetupError

_CHUNK = 512
_PASS_ROWS = 64
_SCORED = slice(_CHUNK // 2, _CHUNK - 1)


def log_probabilities(options: EngineOptions, chunks: list[list[int]]) -> torch.Tensor:
    """Over the vocabulary, for each scored position."""
    (rank, _), state = start_rank(options), CacheState(tuple(range(pages_for(_CHUNK))), 0)
    scored = []
    for tokens in chunks:
        rows = []
        for start in range(0, _CHUNK, _PASS_ROWS):
            run_pass(rank, state, start, tokens[start : start + _PASS_ROWS])
            rows.append(torch.from_numpy(rank.target.logits()).log_softmax(1))
        scored.append(torch.cat(rows)[_SCORED])
    return torch.cat(scored)


class LlamaCpp:
    """`llama-perplexity`, which compares each GGUF with the BF16 one."""

    def __init__(self, folder: common.Folder, model: str, text: Path, base: Path) -> None:
        self._folder, self._model, self._base = folder, model, base
        self._run("bf16", "--file", text, "--ctx-size", str(_CHUNK))

    def chunks(self) -> list[list[int]]:
        """The tokens that it scored, which follow a magic word and three sizes in its file."""
        count = int(np.fromfile(self._base, np.int32, 3, offset=8)[2])
        tokens = np.fromfile(self._base, np.int32, count * _CHUNK, offset=20)
        chunks: list[list[int]] = tokens.reshape(count, _CHUNK).tolist()
        return chunks

    def score(self, weights: str) -> tuple[float, float]:
        report = self._run(weights, "--kl-divergence")
        divergence, agreement = (
            float(re.findall(rf"{label}:\s*([\d.]+)", report)[-1])
            for label in (r"Mean\s+KLD", "Same top p")
        )
        return divergence, agreement / 100

    def _run(self, weights: str, *flags: str | Path) -> str:
        program = self._folder.llama_program("llama-perplexity")
        model = ("--model", self._folder.gguf(self._model, weights))
        shared = ("--threads", str(common.cores()), "--kl-divergence-base", self._base)
        done = subprocess.run([program, *model, *shared, *flags], capture_output=True, text=True)
        if done.returncode:
            raise SetupError(f"llama-perplexity failed on {weights}:\n{done.stderr[-2000:]}")
        return done.stdout + done.stderr


def _report(name: str, divergence: float, agreement: float) -> None:
    print(f"{name}: mean KL {divergence:.4f} nats, top-1 agreement {agreement:.1%}", flush=True)


def _compare(options: argparse.Namespace, peer: LlamaCpp | None) -> None:
    tokenizer = read_tokenizer(common.checkpoint_folder(options.model))
    tokens = tokenizer.encode(options.text.read_text(), add_special_tokens=False).ids
    chunks = [tokens[end - _CHUNK : end] for end in range(_CHUNK, len(tokens) + 1, _CHUNK)]
    if not chunks:
        raise SetupError(f"{options.text} has fewer than {_CHUNK} tokens")
    if peer and peer.chunks() != chunks:
        raise SetupError("llama.cpp scored other tokens, so the figures could not be compared")
    expected = log_probabilities(EngineOptions(options.model), chunks)
    print(f"{len(expected)} positions")
    for weights in options.weights:
        if is_gguf := weights in common.GGUF_TYPES:
            engine = EngineOptions(str(options.peers.gguf(options.model, weights)))
        else:
            engine = EngineOptions(options.model, quantize=weights)
        actual = log_probabilities(engine, chunks)
        divergence = (expected.exp() * (expected - actual)).sum(1).double().mean()
        agreement = (expected.argmax(1) == actual.argmax(1)).double().mean()
        _report(weights, float(divergence), float(agreement))
        if peer and is_gguf:
            _report(f"{weights} in llama.cpp", *peer.score(weights))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of plain text")
    choices = (*get_args(Quantization), *common.GGUF_TYPES)
    parser.add_argument("weights", nargs="+", choices=choices, help="--quantize's, or a GGUF type")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--peers", type=common.folder_named, help="the folder with llama.cpp and the GGUF files"
    )
    options = parser.parse_args()
    has_gguf = not set(options.weights).isdisjoint(common.GGUF_TYPES)
    if has_gguf and not options.peers:
        parser.error("a GGUF type needs --peers")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(scratch, "base")
        peer = LlamaCpp(options.peers, options.model, options.text, base) if has_gguf else None
        _compare(options, peer)
    return 0


if __name__ == "__main__":
    common.exit_with(main)
