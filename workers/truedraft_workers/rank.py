"""One rank: a shard of the target and of the drafter, which runs the coordinator's plans."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace

from truedraft_workers import exactness, rehearsal
from truedraft_workers.backend import Backend, open_backend
from truedraft_workers.checkpoint.contents import digest_of, unchanged
from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.checkpoint.types import Checkpoint
from truedraft_workers.drafters.base import Drafter, NoNetwork
from truedraft_workers.drafters.load import load_drafter, taps_of
from truedraft_workers.errors import SetupError
from truedraft_workers.grammar.store import GrammarStore
from truedraft_workers.models.decoder import Decoder
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.quantizer import Quantizer
from truedraft_workers.plan import Plan, RoundResult, StepResult
from truedraft_workers.progress import Progress, no_progress
from truedraft_workers.runner import Runner
from truedraft_workers.search.adaptive import AdaptiveSearch
from truedraft_workers.search.fixed import FixedSearch
from truedraft_workers.spec import Quantization, RankInfo, RankSpec
from truedraft_workers.tally import tally_of
from truedraft_workers.verify import verify


class Rank:
    """All ranks of a group are constructed at the same time, and run the same plans in order."""

    def __init__(self, spec: RankSpec, progress: Progress = no_progress) -> None:
        self._backend = open_backend(spec)
        self.grammars = GrammarStore(spec.target, spec.tokenizer_json, spec.limits.widest > 0)
        try:
            limits = exactness.with_room_for_probe(spec.limits, max(rehearsal.ROWS))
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
            costs = rehearsal.measure_costs(self.target, self.packed_bytes, network, spec.limits)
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
                None
                if costs
                else rehearsal.sketch_costs(self.target, self.packed_bytes, spec.limits)
            ),
        )

    def run(self, plan: Plan) -> RoundResult:
        steps = plan.steps
        started = time.perf_counter()
        self.grammars.release(plan.released_grammars)
        grammars = [self.grammars.get(step.grammar) for step in steps]
        search = (
            AdaptiveSearch(steps, plan.prices, grammars)
            if plan.prices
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
                tally=tally_of(tree, draft, verdict.tokens),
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
) -> tuple[Runner, bool, list[str]]:
    """The target on the first ops that may be used, whether they are exact, and any warnings."""
    model = Decoder(reader)
    warnings: list[str] = []
    for name, ops in backend.candidates():
        target = Runner(ops, model, spec.limits, taps_of(spec))
        fault = exactness.find_fault(target, reader.matrices)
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
