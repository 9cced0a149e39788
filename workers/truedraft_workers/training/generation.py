"""Generates samples: the target answers prompts in a continuous batch, and its states are kept."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from truedraft_workers._native import PICK_CHOICES
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.distributed.communicator import SingleRank
from truedraft_workers.executor.model_runner import ModelRunner
from truedraft_workers.layers.batch import Feed
from truedraft_workers.layers.decoder import Decoder
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.cpu.ops import CpuOps
from truedraft_workers.protocol.plan import NO_SLOT, CacheState, Recurrence, pages_for
from truedraft_workers.protocol.rank_config import Cores, Limits
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.sampling.sampler import Pick
from truedraft_workers.training.data import Sample
from truedraft_workers.training.job import Prompt
from truedraft_workers.utils.startup import SetupError


@dataclass(eq=False)
class _Sequence:
    prompt: Prompt
    pages: list[int]
    slot: int
    tokens: list[int]
    states: NDArray[np.uint16]
    """The bits of bf16 values. Unlike torch, numpy wakes no threads to copy them."""
    processed: int = 0
    choices: list[list[Pick]] = field(default_factory=list)

    def state(self) -> CacheState:
        slots = Recurrence(self.slot if self.processed else NO_SLOT, self.slot)
        return CacheState(tuple(self.pages), self.processed, recurrence=slots)

    def sample(self) -> Sample:
        padded = [[*picks, *[Pick(0, 0.0)] * PICK_CHOICES][:PICK_CHOICES] for picks in self.choices]
        return Sample(
            tokens=torch.tensor(self.tokens),
            states=torch.from_numpy(self.states[: self.processed]).view(torch.bfloat16),
            choices=torch.tensor([[pick.token for pick in picks] for picks in padded]),
            chances=torch.tensor([[pick.confidence for pick in picks] for picks in padded]),
        )


class SampleGenerator:
    """Decodes greedily. A sequence holds the pages for its full length, so none is preempted."""

    def __init__(
        self, target: Checkpoint, taps: Sequence[int], limits: Limits, cores: Cores, isa: str | None
    ) -> None:
        ops = CpuOps(cores, kernel_sets.choose(isa), "auto", SingleRank())
        self._runner = ModelRunner(ops, Decoder(ShardReader(target, 0, 1)), limits, taps)
        self._target = target
        self._limits = limits
        self._free_pages = list(range(limits.pages))
        self._waiting: deque[Prompt] = deque()
        self._running: list[_Sequence] = []

    def add_prompts(self, prompts: Iterable[Prompt]) -> None:
        self._waiting += prompts

    def generate(self, should_stop: Callable[[], bool], max_bytes: int) -> dict[Prompt, Sample]:
        """Returns early with that many bytes of samples, or when the batch needs more prompts."""
        done: dict[Prompt, Sample] = {}
        more_may_come = bool(self._waiting)
        while self._waiting or self._running:
            self._admit()
            for each in self._run_pass():
                done[each.prompt] = sample = self._finish(each)
                max_bytes -= sample.nbytes
            needs_prompts = more_may_come and not self._waiting
            if needs_prompts or max_bytes <= 0 or should_stop():
                break
        return done

    def truncate(self) -> dict[Prompt, Sample]:
        """Ends the answers that have begun, since part of an answer is still a good sample."""
        begun = [each for each in self._running if len(each.choices) > 1]
        return {each.prompt: self._finish(each) for each in begun}

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._limits.sequences:
            prompt = self._waiting[0]
            count = pages_for(prompt.max_length)
            if count > len(self._free_pages):
                return
            pages, self._free_pages = self._free_pages[:count], self._free_pages[count:]
            states = np.empty((prompt.max_length, self._runner.tapped.width), np.uint16)
            slot = min({*range(self._limits.sequences)} - {each.slot for each in self._running})
            self._running.append(
                _Sequence(self._waiting.popleft(), pages, slot, [*prompt.tokens], states)
            )

    def _finish(self, each: _Sequence) -> Sample:
        self._running.remove(each)
        self._free_pages[:0] = each.pages
        return each.sample()

    def _run_pass(self) -> list[_Sequence]:
        """Returns the sequences that have finished."""
        feed, rows, sampled = Feed(), {}, []
        prefill_left = self._limits.prefill_tokens
        for each in self._running:
            new = each.tokens[each.processed :]
            if not each.choices:
                new = new[:prefill_left]
                prefill_left -= len(new)
            if new:
                rows[each] = feed.resume(each.state(), each.processed, new)
                if each.processed + len(new) == len(each.tokens):
                    feed.add_output(rows[each][-1], SamplingParams(), len(each.tokens))
                    sampled.append(each)
        choices = self._runner.choices(feed)
        states = _bf16_bits(self._runner.tapped.used().numpy())
        for each, own in rows.items():
            each.states[each.processed :][: len(own)] = states[own.start : own.stop]
            each.processed += len(own)
        for each, picks in zip(sampled, choices, strict=True):
            if not picks:
                raise SetupError(f"the logits of {self._target.name} are not finite")
            each.tokens.append(picks[0].token)
            each.choices.append(picks)
        eos = self._target.generation.eos_token_ids
        return [e for e in sampled if e.tokens[-1] in eos or len(e.tokens) == e.prompt.max_length]


def _bf16_bits(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    return ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
