"""The work of each section, and its targets."""

import gc
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from itertools import cycle, islice, product
from pathlib import Path
from shlex import quote
from typing import Any, cast

from benchmarks import passes
from benchmarks.limits import Probe, Speeds, Timing, needed_work
from benchmarks.passes import SEED_TOKENS, SHORT_CONTEXT, Target
from benchmarks.peers.common import Folder, checkpoint_folder
from benchmarks.peers.install import make_gguf
from benchmarks.peers.settings import Setup
from benchmarks.random_formats import Layout, layouts
from benchmarks.targets import slots
from benchmarks.targets.client import Endpoint, gaps_beside
from benchmarks.targets.engines import Ours, Peer, Pool, recording_failure, take_turns
from benchmarks.targets.results import OURS, Gaps, Measure, Passes, Race, Row
from truedraft_cluster.placement.machine import inspect_machine
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.loader.tokenizer import load_tokenizer, read_tokenizer
from truedraft_workers.ops import kernel_sets
from truedraft_workers.utils.startup import SetupError

PEERS = ("llama", "ik", "openvino")
_OPENVINO_WEIGHTS = {"bf16": "f16", "q8_0": "int8", "q4_k_m": "int4"}
_CHATS = 16
_CHAT_CONTEXT = 512
_SHORT_PROMPT = 16
_DECODED = {"decode": 24, "moe": 64}
_SPARE_CONTEXT = 256
_PASS_ROUNDS = 5
_FORMAT_ROUNDS = 3


@dataclass(frozen=True)
class Sizes:
    """In tokens, but for the last."""

    short_prefill: int = 512
    long_prefill: int = 4096
    depth: int = 16_000
    context: int = 8000
    beside: int = 4000
    answer: int = 64
    random_bytes: int = passes.RANDOM_MEGABYTES * 10**6

    def shrunk(self, factor: int) -> "Sizes":
        return Sizes(*(max(size // factor, 2) for size in astuple(self)))


@dataclass(frozen=True)
class Weights:
    model: str
    type: str

    def __str__(self) -> str:
        name = Path(self.model).name.removesuffix("-Instruct").removesuffix("-instruct")
        return f"{name}, {'16-bit' if self.type == 'bf16' else self.type.upper()}"


@dataclass(frozen=True)
class Job:
    section: str
    weights: Weights
    measure: Callable[[Weights], Row]


@dataclass
class Run:
    folder: Folder
    model: str
    long_model: str
    moe_model: str
    prompts: list[str]
    sizes: Sizes
    rounds: int
    peers: Sequence[str]
    peer_flags: Mapping[str, str]

    def __post_init__(self) -> None:
        self.pool = Pool()
        self._loaded: dict[Weights, Target] = {}
        self._texts: dict[str, list[int]] = {}

    def jobs(self) -> Iterator[Job]:
        """In an order that starts each server and loads each model as seldom as possible."""
        short, long = self.sizes.short_prefill, self.sizes.long_prefill
        for weights in (Weights(self.model, each) for each in _OPENVINO_WEIGHTS):
            targets: dict[Measure, float] = {"best": 1.2, "llama": 2.5}
            if weights.type == "bf16":
                targets = {"peak": 0.8, "best": 1.2, "llama": 1.7}
            yield Job("decode", weights, partial(self._decode, "decode", {}))
            for tokens, rounds in ((short, self.rounds), (long, 1)):
                prefill = partial(self._prefill, "prefill", targets, tokens, rounds)
                yield Job("prefill", weights, prefill)
            if weights.type == "bf16":
                yield Job("stall", weights, self._stall)
            if weights.type == "q4_k_m":
                yield Job("chats", weights, self._chats)
        for weights in (Weights(self.moe_model, each) for each in ("bf16", "q4_k_m")):
            yield Job("moe", weights, partial(self._decode, "moe", {"llama": 1.2}))
            prefill = partial(self._prefill, "moe", {"llama": 1.5}, short, self.rounds)
            yield Job("moe", weights, prefill)
            yield Job("moe", weights, self._experts)
        yield Job("depth", Weights(self.long_model, "q4_k_m"), self._depth)
        for weights in (Weights(self.long_model, "q4_k_m"), Weights(self.model, "bf16")):
            yield Job("context", weights, self._context)
        for layout in layouts():
            yield Job("formats", Weights(self.model, "bf16"), partial(self._format, layout))

    def convert(self, job: Job) -> None:
        """Makes the GGUFs that a job reads, unless they exist."""
        self._file(job.weights)
        quantizer = self.folder.llama_program("llama-quantize")
        if job.section in ("decode", "prefill", "moe") and quantizer.exists():
            for peer, decoding in product({"llama", "ik"} & {*self.peers}, (False, True)):
                make_gguf(self.folder, job.weights.model, _peer_type(peer, job.weights, decoding))

    def _decode(self, section: str, targets: dict[Measure, float], weights: Weights) -> Race:
        def turn(name: str, endpoint: Endpoint, index: int) -> float:
            return endpoint.decode_speed(
                self._text(weights, _SHORT_PROMPT, index), _DECODED[section]
            )

        race = Race(section, f"Plain decoding, {weights}", targets)
        return self._race(race, weights, turn, self.rounds, decoding=True)

    def _prefill(
        self,
        section: str,
        targets: dict[Measure, float],
        tokens: int,
        rounds: int,
        weights: Weights,
    ) -> Race:
        race = Race(section, f"Prefill of {tokens:,}, {weights}", targets)

        def turn(name: str, endpoint: Endpoint, index: int) -> float:
            prefill = partial(endpoint.prefill_speed, self._text(weights, tokens, index))
            return self._probed(race, weights, tokens, 0, prefill) if name == OURS else prefill()

        return self._race(race, weights, turn, rounds)

    def _chats(self, weights: Weights) -> Race:
        tokenizer, tokens = load_tokenizer(checkpoint_folder(weights.model)), self.sizes.answer
        chats = [
            [{"role": "user", "content": each}] for each in islice(cycle(self.prompts), _CHATS)
        ]
        encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)
        prompts = cast(Any, encoded)["input_ids"]
        if max(map(len, prompts)) + tokens >= _CHAT_CONTEXT:
            raise SetupError(f"the first {_CHATS} prompts must fit chats of {_CHAT_CONTEXT} tokens")

        def turn(name: str, endpoint: Endpoint, index: int) -> float:
            return endpoint.throughput(prompts, tokens)

        race = Race("chats", f"{_CHATS} chats at once, {weights}", {"best": 1.5})
        return self._race(
            race, weights, turn, 1, Setup(self.folder, weights.model, "", _CHAT_CONTEXT, _CHATS)
        )

    def _stall(self, weights: Weights) -> Gaps:
        server, tokens = Ours(self._file(weights)), self.sizes.beside
        self._keep_only(server)
        opening = self._text(weights, _SHORT_PROMPT)
        endpoint = self.pool.endpoint(server, opening)
        prefill = partial(endpoint.prefill_speed, self._text(weights, tokens))
        with closing(endpoint.chunks(opening, tokens)) as chunks:
            gaps, speed = gaps_beside(chunks, prefill)
        return Gaps("stall", f"A stream beside a prefill of {tokens:,}, {weights}", gaps, speed, 1)

    def _depth(self, weights: Weights) -> Race:
        """No server of ours takes keys and values from outside, so our side is in this process."""
        depth, tokens = self.sizes.depth, self.sizes.short_prefill
        text, seed = self._text(weights, depth + tokens), self._text(weights, SEED_TOKENS)
        work = f"Prefill of {tokens:,} at {depth:,} of context, {weights}"
        race, target = Race("depth", work, {"llama": 2}), self._target(weights, depth + tokens)
        target.fill(seed, depth)

        def ours() -> float:
            started = time.perf_counter()
            target.prefill(depth, text[depth:])
            return tokens / (time.perf_counter() - started)

        turns = {OURS: lambda _: self._probed(race, weights, tokens, depth, ours)}
        with tempfile.TemporaryDirectory() as folder, closing(self.pool):
            if "llama" in self.peers:
                with recording_failure(race, "llama"):
                    setup = Setup(self.folder, weights.model, "", len(text) + _SPARE_CONTEXT)
                    flags = f"--slot-save-path {quote(folder)}"
                    peer = self._peer("llama", weights.type, setup, flags)
                    llama = replace(self.pool.endpoint(peer, seed), body={"cache_prompt": True})
                    llama.post("/slots/0?action=save", {"filename": "seed"})
                    slots.stretch(
                        Path(folder, "seed"), Path(folder, "long"), text[:depth], PAGE_TOKENS
                    )
                    llama.post("/slots/0?action=restore", {"filename": "long"})
                    Path(folder, "long").unlink()  # Or it would be written to disk during a turn.
                    turns["llama"] = lambda _: llama.prefill_speed(text, cached=depth)
            return take_turns(race, turns, 1)

    def _context(self, weights: Weights) -> Passes:
        context = self.sizes.context
        target = self._target(weights, max(context, SEED_TOKENS) + 9)
        text = self._text(weights, SEED_TOKENS + 9)
        target.fill(text[:SEED_TOKENS], context)
        timings = target.time_passes(text[SEED_TOKENS:], context, (1, 9), _PASS_ROUNDS, self._probe)
        return Passes("context", f"{weights}, at {context:,} of context", timings, 1.3)

    def _experts(self, weights: Weights) -> Passes:
        rounds = 3 * _PASS_ROUNDS  # They differ in their experts.
        text = self._text(weights, SHORT_CONTEXT + 9 * rounds)
        target = self._target(weights, len(text))
        target.prefill(0, text[:SHORT_CONTEXT])
        timings = target.time_passes(
            text[SHORT_CONTEXT:], SHORT_CONTEXT, (1, 9), rounds, self._probe
        )
        return Passes("moe", str(weights), timings, 1.25, least_bandwidth=0.8)

    def _format(self, layout: Layout, like: Weights) -> Passes:
        self._keep_only()
        rows, size = (1, 9, 16, 64), self.sizes.random_bytes
        target = passes.random_target(like.model, layout, size, SHORT_CONTEXT + rows[-1], rows[-1])
        timings = passes.time_varied_tokens(
            target, SHORT_CONTEXT, rows, _FORMAT_ROUNDS, self._probe
        )
        return Passes("formats", layout.name, timings, 1.5)

    def _race(
        self,
        race: Race,
        weights: Weights,
        turn: Callable[[str, Endpoint, int], float],
        rounds: int,
        setup: Setup | None = None,
        decoding: bool = False,
    ) -> Race:
        setup = setup or Setup(
            self.folder, weights.model, "", self.sizes.long_prefill + _SPARE_CONTEXT
        )
        wanted: dict[str, Ours | Peer] = {OURS: Ours(self._file(weights))}
        for name in self.peers:
            if name != "openvino" or race.section != "moe":
                wanted[name] = self._peer(name, _peer_type(name, weights, decoding), setup)
        self._keep_only(*wanted.values())
        turns = {}
        for name, server in wanted.items():
            with recording_failure(race, name):
                endpoint = self.pool.endpoint(server, self._text(weights, 2 * _SHORT_PROMPT))
                turns[name] = partial(turn, name, endpoint)
        return take_turns(race, turns, rounds)

    def _peer(self, name: str, kind: str, setup: Setup, flags: str = "") -> Peer:
        return Peer(f"{name}-{kind} {flags} {self.peer_flags.get(name, '')}", setup)

    def _probed(
        self, race: Race, weights: Weights, tokens: int, context: int, prefill: Callable[[], float]
    ) -> float:
        """Also records the prefill beside the better of the probes before and after it."""
        before, speed, after = self._probe(), prefill(), self._probe()
        work = needed_work(open_checkpoint(self._file(weights)), tokens, context, prefill=True)
        speeds = Speeds(*map(max, astuple(before), astuple(after)))
        race.timings.append(Timing(tokens / speed, work, speeds))
        return speed

    @cached_property
    def _probe(self) -> Probe:
        return Probe(inspect_machine().physical_cores)

    def _file(self, weights: Weights) -> str:
        if weights.type == "bf16":
            return weights.model
        return str(make_gguf(self.folder, weights.model, weights.type))

    def _text(self, weights: Weights, tokens: int, index: int = 0) -> list[int]:
        """Piece `index` of the joined prompts, which start again if they run out."""
        if weights.model not in self._texts:
            tokenizer = read_tokenizer(checkpoint_folder(weights.model))
            self._texts[weights.model] = tokenizer.encode("\n\n".join(self.prompts)).ids
        return list(islice(cycle(self._texts[weights.model]), index * tokens, (index + 1) * tokens))

    def _target(self, weights: Weights, tokens: int) -> Target:
        target = self._loaded.get(weights)
        if not target or target.runner.limits.context_length < tokens:
            self._keep_only()
            target = self._loaded[weights] = passes.load_target(self._file(weights), tokens, 9)
        return target

    def _keep_only(self, *servers: Ours | Peer) -> None:
        self._loaded.clear()
        gc.collect()  # A model's recorded passes refer to it.
        self.pool.keep_only(*servers)


def _peer_type(peer: str, weights: Weights, decoding: bool) -> str:
    """The peer's fastest type for these weights."""
    if peer == "openvino":
        return _OPENVINO_WEIGHTS[weights.type]
    if weights.type != "bf16" or "avx512bf16" in kernel_sets.available():
        return weights.type
    return "bf16" if peer == "llama" and not decoding else "f16"
