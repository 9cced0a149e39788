"""One rank: a shard of the target and of the drafter, which runs the coordinator's plans.

Builds the drafter that a checkpoint describes.
"""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace

from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.drafter import Eagle3Config, MtpConfig
from truedraft_workers.executor.backend import Backend, open_backend
from truedraft_workers.executor.model_runner import ModelRunner
from truedraft_workers.layers.decoder import Decoder
from truedraft_workers.loader.fingerprint import digest_of, unchanged
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops import kernel_sets
from truedraft_workers.protocol.draft_counts import count_drafts
from truedraft_workers.protocol.plan import Plan, RoundResult, StepResult
from truedraft_workers.protocol.rank_config import Quantization, RankInfo, RankSpec
from truedraft_workers.quantization.packed import Quantizer
from truedraft_workers.sampling.grammar import GrammarStore
from truedraft_workers.spec_decode.adaptive_search import AdaptiveSearch
from truedraft_workers.spec_decode.dflash import block_drafter
from truedraft_workers.spec_decode.dflash_model import DFlash
from truedraft_workers.spec_decode.draft_model import (
    ModelDrafter,
    SelfDrafter,
    with_room_to_catch_up,
)
from truedraft_workers.spec_decode.drafter import Drafter, NoNetwork
from truedraft_workers.spec_decode.eagle import ChainDrafter, Eagle3, Mtp
from truedraft_workers.spec_decode.search import FixedSearch
from truedraft_workers.spec_decode.verify import verify
from truedraft_workers.utils.startup import Progress, SetupError, no_progress
from truedraft_workers.worker import warmup


def taps_of(spec: RankSpec) -> tuple[int, ...]:
    """The target's hidden states that the drafter reads."""
    return spec.draft.taps_in(spec.target.config) if spec.draft else ()


def load_drafter(spec: RankSpec, reader: ShardReader, target: ModelRunner) -> Drafter:
    draft, limits = reader.checkpoint, spec.limits.for_drafter
    if draft.dflash:
        network = DFlash(reader, draft.dflash, target.model)
        return block_drafter(target.ops, network, target.tapped, limits)
    if isinstance(draft.drafter, MtpConfig):
        mtp = Mtp(reader, draft.drafter, target.model)
        return ChainDrafter(target.ops, mtp, target.tapped, limits)
    if isinstance(draft.drafter, Eagle3Config):
        eagle = Eagle3(reader, draft.drafter, target.model)
        return ChainDrafter(target.ops, eagle, target.tapped, limits)
    model = Decoder(reader)
    limits = with_room_to_catch_up(spec.limits if spec.drafts_itself else limits)
    if spec.drafts_itself:
        return SelfDrafter(ModelRunner(target.ops, model, limits, cache=target.cache))
    return ModelDrafter(
        ModelRunner(target.ops, model, limits, ids_below=target.model.config.vocab_size)
    )


class Rank:
    """All ranks of a group are constructed at the same time, and run the same plans in order."""

    def __init__(self, spec: RankSpec, progress: Progress = no_progress) -> None:
        self._backend = open_backend(spec)
        self.grammars = GrammarStore(spec.target, spec.tokenizer_json, spec.limits.widest > 0)
        try:
            limits = warmup.with_room_for_probe(spec.limits, max(warmup.ROWS))
            if spec.target.stack.is_recurrent:
                limits = replace(limits, states=max(limits.states, 1))
            with (
                unchanged(spec.target, progress) as target,
                unchanged(spec.draft, progress) if spec.draft else nullcontext() as draft,
            ):
                self._load(replace(spec, target=target, draft=draft, limits=limits), progress)
        except BaseException:
            self.close()
            raise

    def _load(self, spec: RankSpec, progress: Progress) -> None:
        backend = self._backend
        reader = _reader(spec, backend, spec.target, spec.quantize, progress)
        self.target, exact, warnings = _checked_target(spec, reader, backend)
        self.packed_bytes = reader.packed_bytes
        kernel_set = self.target.ops.kernel_set
        numerics_class = backend.numerics_class(kernel_set)
        weight_bytes = reader.bytes_read
        network = None
        if spec.draft:
            draft_reader = _reader(spec, backend, spec.draft, spec.draft_quantize, progress)
            network = load_drafter(spec, draft_reader, self.target)
            weight_bytes += draft_reader.bytes_read
        self.drafter: Drafter = network or NoNetwork()
        costs = None
        if spec.adaptive:
            costs = warmup.measure_costs(self.target, self.packed_bytes, network, spec.limits)
        self.info = RankInfo(
            kernel_set=kernel_set,
            matmul=self.target.ops.matmul_kind,
            exact=exact,
            numerics_class=numerics_class,
            numerics_version=kernel_sets.NUMERICS_VERSION,
            system_fingerprint=_fingerprint(spec, backend, numerics_class if exact else "inexact"),
            weight_bytes=weight_bytes,
            warnings=(*warnings, *backend.caveats(kernel_set)),
            costs=costs,
            sketched_costs=(
                None if costs else warmup.sketch_costs(self.target, self.packed_bytes, spec.limits)
            ),
        )

    def run(self, plan: Plan) -> RoundResult:
        steps = plan.steps
        started = time.perf_counter()
        self.grammars.release(plan.released_grammars)
        grammars = [self.grammars.get(step.grammar) for step in steps]
        search = (
            AdaptiveSearch(steps, plan.cost_model, grammars)
            if plan.cost_model
            else FixedSearch(steps, grammars)
        )
        self.drafter.propose(search)
        drafts = search.drafts()
        drafted = time.perf_counter()
        verdicts = verify(self.target, steps, drafts, grammars)
        verify_seconds = time.perf_counter() - drafted
        draft_lengths = self.drafter.absorb(search.trees, verdicts)
        works = [grammar.take_work() if grammar else (0, 0.0) for grammar in grammars]
        results = tuple(
            StepResult(
                tokens=verdict.tokens,
                proposed=len(draft.tokens),
                target_length=tree.step.target.length + len(verdict.kept_rows),
                draft_length=draft_length,
                trace=tuple(verdict.trace),
                branches=len(draft.tokens) - draft.depth,
                outcomes=search.outcomes(tree, verdict.tokens),
                logprobs=tuple(verdict.logprobs),
                prompt_logprobs=tuple(verdict.prompt_logprobs),
                error=verdict.error,
                grammar_seconds=seconds,
                grammar_masks=masks,
                draft_counts=count_drafts(tree, draft, verdict.tokens),
            )
            for tree, draft, verdict, draft_length, (masks, seconds) in zip(
                search.trees, drafts, verdicts, draft_lengths, works, strict=True
            )
        )
        draft_seconds = time.perf_counter() - started - verify_seconds
        passes = tuple(search.passes)
        return RoundResult(results, draft_seconds, verify_seconds, passes, search.tried)

    def prepare_grammar(
        self, key: str, grammar: str, emitted: Sequence[int] = ()
    ) -> Future[str | None]:
        """Compiles beside the rounds, and takes in what a resumed request had already emitted.

        Gives why the grammar cannot be used, if so.
        """
        return self.grammars.prepare(key, grammar, emitted)

    def close(self) -> None:
        """Leaves the group, so that no other rank waits for this one."""
        self._backend.comm.close()
        self.grammars.close()


def _reader(
    spec: RankSpec,
    backend: Backend,
    checkpoint: Checkpoint,
    quantization: Quantization | None,
    progress: Progress,
) -> ShardReader:
    kernel_set = kernel_sets.choose(spec.isa)
    quantizer = Quantizer(quantization, spec.cores, kernel_set) if quantization else None
    return ShardReader(checkpoint, spec.index, spec.group.size, progress, quantizer, backend.move)


def _checked_target(
    spec: RankSpec, reader: ShardReader, backend: Backend
) -> tuple[ModelRunner, bool, list[str]]:
    """The target on the first ops that may be used, whether they are exact, and any warnings."""
    model = Decoder(reader)
    warnings: list[str] = []
    for name, ops in backend.candidates():
        target = ModelRunner(ops, model, spec.limits, taps_of(spec))
        fault = warmup.find_fault(target, reader.matrices)
        if fault is None:
            return target, True, warnings
        failure = f"{name} failed the start-up check: {fault}"
        if spec.allow_inexact:
            warnings.append(f"{failure}. --allow-inexact keeps it, so output can vary")
            return target, False, warnings
        warnings.append(f"{failure}. Using the next exact kernels; --allow-inexact would keep it")
    raise SetupError(f"no kernel set keeps results exact on this machine: {failure}")


def _fingerprint(spec: RankSpec, backend: Backend, numerics: str) -> str:
    formats = f"{spec.dtype} {spec.quantize}" if spec.quantize else spec.dtype
    if spec.kv_dtype != "auto":
        formats += f" kv {spec.kv_dtype}"
    formats += backend.compiler
    weights = digest_of([spec.target.digests, formats])
    return f"{numerics}-v{kernel_sets.NUMERICS_VERSION}-{weights[:16]}"
