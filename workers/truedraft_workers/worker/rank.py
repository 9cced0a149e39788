"""One rank: a shard of the target and of the drafter, which executes the coordinator's plans."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.drafter import AssistantConfig, Eagle3Config, MtpConfig
from truedraft_workers.config.kv_cache import RECURRENT, TARGET, WINDOW
from truedraft_workers.config.model import Quantization
from truedraft_workers.executor.backend import Backend, open_backend
from truedraft_workers.executor.model_runner import ModelRunner
from truedraft_workers.executor.vision_runner import VisionRunner
from truedraft_workers.layers.decoder import Decoder
from truedraft_workers.layers.vision import VisionTower
from truedraft_workers.loader.fingerprint import digest_of, unchanged
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops import kernel_sets
from truedraft_workers.protocol.plan import CATCH_UP_TOKENS, Plan, RoundResult, StepResult
from truedraft_workers.protocol.rank_config import RankInfo, RankSpec
from truedraft_workers.quantization.packed import Quantizer
from truedraft_workers.sampling.grammar import GrammarStore
from truedraft_workers.spec_decode.adaptive_search import AdaptiveSearch
from truedraft_workers.spec_decode.assistant import Assistant, AssistantDrafter
from truedraft_workers.spec_decode.dflash import DFlashDrafter, RowByRowDrafter
from truedraft_workers.spec_decode.dflash_model import DFlash
from truedraft_workers.spec_decode.draft_model import ModelDrafter, SelfDrafter
from truedraft_workers.spec_decode.drafter import Drafter, NoNetwork
from truedraft_workers.spec_decode.eagle import ChainDrafter, Eagle3, Mtp
from truedraft_workers.spec_decode.search import FixedSearch
from truedraft_workers.spec_decode.verify import verify
from truedraft_workers.utils.startup import Progress, SetupError, no_progress
from truedraft_workers.worker import warmup
from truedraft_workers.worker.cache_folder import CacheFolder
from truedraft_workers.worker.disk_store import DiskStore


class Rank:
    """All ranks of a group are constructed at the same time, and run the same plans in order."""

    def __init__(self, spec: RankSpec, progress: Progress = no_progress) -> None:
        self._backend = open_backend(spec)
        self.grammars = GrammarStore(spec.target, spec.tokenizer_json, spec.limits.widest > 0)
        self._disk: DiskStore | None = None
        try:
            limits = warmup.with_room_for_probe(spec.limits, max(warmup.ROWS))
            if spec.target.stack.is_recurrent:
                scratch = limits.sequences if spec.drafts_itself else 0
                limits = replace(limits, states=max(limits.states, 1) + scratch)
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
        folder = CacheFolder(spec.cache_dir, spec.cache_dir_bytes) if spec.cache_dir else None
        disk_warnings = folder.check() if folder else []
        reader = _reader(spec, backend, spec.target, spec.quantize, progress)
        self.target, exact, warnings = _checked_target(spec, reader, backend)
        self.packed_bytes = reader.packed_bytes
        kernel_set = self.target.ops.kernel_set
        numerics_class = backend.numerics_class(kernel_set)
        weight_bytes = reader.bytes_read
        self._tower = network = None
        if spec.target.vision:
            tower_reader = _reader(spec, backend, spec.target.tower, None, progress)
            self._tower = VisionRunner(self.target.ops, VisionTower(tower_reader))
            weight_bytes += tower_reader.bytes_read
        if spec.draft:
            draft_reader = _reader(spec, backend, spec.draft, spec.draft_quantize, progress)
            network = _load_drafter(spec, draft_reader, self.target)
            weight_bytes += draft_reader.bytes_read
        self.drafter: Drafter = network or NoNetwork()
        costs = rough_costs = None
        fingerprint = _fingerprint(spec, backend, numerics_class if exact else "inexact")
        if spec.adaptive:
            costs = warmup.measure_costs(
                self.target, self.packed_bytes, network, spec.limits, fingerprint
            )
        else:
            rough_costs = warmup.measure_rough_costs(
                self.target, self.packed_bytes, spec.limits, fingerprint
            )
        self.info = RankInfo(
            kernel_set=kernel_set,
            matmul=self.target.ops.matmul_kind,
            exact=exact,
            numerics_class=numerics_class,
            numerics_version=kernel_sets.NUMERICS_VERSION,
            system_fingerprint=fingerprint,
            weight_bytes=weight_bytes,
            warnings=(*warnings, *backend.caveats(kernel_set), *disk_warnings),
            costs=costs,
            rough_costs=rough_costs,
        )
        if folder:
            self._disk = DiskStore(self.target.ops, folder, self._pools(spec))

    def _pools(self, spec: RankSpec) -> dict[str, tuple[list[Any], object]]:
        """The target's entries do not depend on the drafter, but a drafter may read its states."""
        cache, target = self.target.cache, self.info.system_fingerprint
        pools = {TARGET: cache.pages, WINDOW: cache.window_pages, RECURRENT: cache.slots}
        drafter = [target, spec.draft and spec.draft.digests, spec.draft_quantize]
        return {
            **{kind: (arrays, target) for kind, arrays in pools.items()},
            **{kind: (arrays, drafter) for kind, arrays in self.drafter.pool_arrays().items()},
        }

    def run(self, plan: Plan) -> RoundResult:
        disk = self._disk.run(plan.disk) if self._disk and plan.disk else None
        result = self._decode(plan)
        if disk:
            result = replace(result, disk=disk)
        if plan.tower is None:
            return result
        if self._tower is None:
            raise ValueError("a plan has an image, and the model has no vision tower")
        started = time.perf_counter()
        encoded = self._tower.advance(plan.tower)
        return replace(result, tower_seconds=time.perf_counter() - started, encoded=encoded)

    def _decode(self, plan: Plan) -> RoundResult:
        """Drafts, verifies all drafts in one pass of the target, and keeps the accepted ones."""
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
        images = self._tower.embeddings if self._tower else {}
        verifications = verify(self.target, steps, drafts, grammars, images)
        verify_seconds = time.perf_counter() - drafted
        draft_lengths = self.drafter.absorb(search.trees, verifications)
        works = [grammar.take_work() if grammar else (0, 0.0) for grammar in grammars]
        results = tuple(
            StepResult(
                tokens=verified.tokens,
                proposed=len(draft.tokens),
                target_length=tree.step.target.length + len(verified.kept_rows),
                draft_length=draft_length,
                trace=tuple(verified.trace),
                branches=len(draft.tokens) - draft.depth,
                observations=search.observations(tree, verified.tokens),
                logprobs=tuple(verified.logprobs),
                prompt_logprobs=tuple(verified.prompt_logprobs),
                error=verified.error,
                grammar_seconds=seconds,
                grammar_masks=masks,
                draft_counts=tree.count_drafts(draft, verified.tokens),
            )
            for tree, draft, verified, draft_length, (masks, seconds) in zip(
                search.trees, drafts, verifications, draft_lengths, works, strict=True
            )
        )
        draft_seconds = time.perf_counter() - started - verify_seconds
        passes = tuple(search.passes)
        experts = self.target.model.mean_active_experts() if plan.cost_model else 0.0
        return RoundResult(
            results, draft_seconds, verify_seconds, passes, search.explored, active_experts=experts
        )

    def prepare_grammar(
        self, key: str, grammar: str, emitted: Sequence[int] = ()
    ) -> Future[str | None]:
        """Compiles beside the rounds, and advances past what a resumed request had emitted.

        The future gives the reason why the grammar cannot be used, or None.
        """
        return self.grammars.prepare(key, grammar, emitted)

    def close(self) -> None:
        """Leaves the group, so that no other rank waits for this one."""
        self._backend.comm.close()
        self.grammars.close()
        if self._disk:
            self._disk.close()


def _reader(
    spec: RankSpec,
    backend: Backend,
    checkpoint: Checkpoint,
    quantization: Quantization | None,
    progress: Progress,
) -> ShardReader:
    kernel_set = kernel_sets.choose(spec.isa)
    quantizer = Quantizer(quantization, spec.cores.pins, kernel_set) if quantization else None
    return ShardReader(checkpoint, spec.index, spec.group.size, progress, quantizer, backend.move)


def _checked_target(
    spec: RankSpec, reader: ShardReader, backend: Backend
) -> tuple[ModelRunner, bool, list[str]]:
    """The target on the first ops that pass the check, whether they are exact, and warnings."""
    model = Decoder(reader)
    taps = spec.draft.taps_in(spec.target.config) if spec.draft else ()
    warnings: list[str] = []
    for name, ops in backend.candidates():
        target = ModelRunner(ops, model, spec.limits, taps, vision=spec.target.vision)
        fault = warmup.find_fault(target, reader.matrices)
        if fault is None:
            return target, True, warnings
        failure = f"{name} failed the start-up check: {fault}"
        if spec.allow_inexact:
            warnings.append(f"{failure}. --allow-inexact keeps it, so output can vary")
            return target, False, warnings
        warnings.append(f"{failure}. Using the next exact kernels; --allow-inexact would keep it")
    raise SetupError(f"no kernel set keeps results exact on this machine: {failure}")


def _load_drafter(spec: RankSpec, reader: ShardReader, target: ModelRunner) -> Drafter:
    draft, limits = reader.checkpoint, spec.limits.for_drafter
    if draft.dflash:
        network = DFlash(reader, draft.dflash, target.model)
        kind = RowByRowDrafter if network.has_row_heads else DFlashDrafter
        return kind(target.ops, network, target.tapped, limits)
    if isinstance(draft.drafter, AssistantConfig):
        return AssistantDrafter(target, Assistant(reader, target.model), limits)
    if isinstance(draft.drafter, MtpConfig):
        mtp = Mtp(reader, draft.drafter, target.model)
        return ChainDrafter(target.ops, mtp, target.tapped, limits)
    if isinstance(draft.drafter, Eagle3Config):
        eagle = Eagle3(reader, draft.drafter, target.model)
        return ChainDrafter(target.ops, eagle, target.tapped, limits)
    model = Decoder(reader)
    limits = spec.limits if spec.drafts_itself else limits
    # A draft model that has fallen behind also has committed tokens to read.
    catch_up_rows = CATCH_UP_TOKENS + limits.sequences
    limits = replace(limits, prefill_tokens=limits.prefill_tokens + catch_up_rows)
    if spec.drafts_itself:
        # It needs the target's rope positions, which images move.
        return SelfDrafter(
            ModelRunner(target.ops, model, limits, cache=target.cache, vision=spec.target.vision)
        )
    return ModelDrafter(
        ModelRunner(target.ops, model, limits, ids_below=target.model.config.vocab_size)
    )


def _fingerprint(spec: RankSpec, backend: Backend, numerics: str) -> str:
    formats = f"{spec.dtype} {spec.quantize}" if spec.quantize else spec.dtype
    if spec.kv_dtype != "auto":
        formats += f" kv {spec.kv_dtype}"
    formats += backend.compiler
    weights = digest_of([spec.target.digests, formats])
    return f"{numerics}-v{kernel_sets.NUMERICS_VERSION}-{weights[:16]}"
