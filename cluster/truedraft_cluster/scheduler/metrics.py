"""A replica's Prometheus metrics. docs/metrics.md describes each, and their names are frozen."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, generate_latest

from truedraft_cluster.protocol.engine import FinishReason, ReplicaInfo
from truedraft_cluster.scheduler.block_pool import PagePool
from truedraft_workers.config.kv_cache import PAGE_TOKENS, TARGET
from truedraft_workers.protocol.cost_model import PassCosts
from truedraft_workers.protocol.disk import DiskCounts, DiskResult, DiskStep
from truedraft_workers.protocol.plan import DraftCounts, RoundResult, Source, Step

Ending = FinishReason | Literal["error"]

WINDOW_PASSES = 256

_ENDING_LABELS = {"stop": "stop", "length": "length", "abort": "cancelled", "error": "error"}
_TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.25, 2.5, 5, 10)
_REQUEST_BUCKETS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._define_speculation()
        self._define_sources()
        self._define_speed_up()
        self._define_load()
        self._define_disk()
        self._define_latency()
        self._inexact = self._gauge("inexact", "1 if output may depend on batch or draft width.")
        self._info = Info("truedraft_replica", "What the replica runs.", registry=self.registry)

    def _define_speculation(self) -> None:
        self._window: deque[tuple[int, int]] = deque(maxlen=WINDOW_PASSES)
        self._gauge(
            "spec_accept_length", "Accepted drafts plus the target's token, per recent pass."
        ).set_function(self._recent_accept_length)
        self._gauge(
            "spec_accept_rate", "Accepted over proposed drafts, in recent passes."
        ).set_function(self._recent_accept_rate)
        self._passes = self._counter("spec_verify_passes", "Steps after prefill, of any width.")
        self._proposed = self._counter("spec_proposed_drafts", "Drafts that were verified.")
        self._accepted = self._counter("spec_accepted_drafts", "Drafts that became output.")
        self._passes_in_round = 0
        self._pass_draft_seconds = self._counter(
            "spec_pass_draft_seconds", "The draft phase of each pass's round."
        )
        self._pass_verify_seconds = self._counter(
            "spec_pass_verify_seconds", "The verify phase of each pass's round."
        )
        self._proposed_by_position = self._counter(
            "spec_position_proposed_drafts", "Verified drafts, by place in the pass.", "position"
        )
        self._accepted_by_position = self._counter(
            "spec_position_accepted_drafts", "Accepted drafts, by place in the pass.", "position"
        )

    def _define_sources(self) -> None:
        def by_source(name: str, description: str) -> dict[Source, Counter]:
            counter = self._counter(name, description, "source")
            return {source: counter.labels(source) for source in get_args(Source)}

        self._proposed_by_source = by_source(
            "spec_source_proposed_drafts", "Verified drafts, by their source."
        )
        self._accepted_by_source = by_source(
            "spec_source_accepted_drafts", "Accepted drafts, by their source."
        )
        self._first_choices = self._counter(
            "spec_first_choices", "Output tokens that the drafter network was asked for."
        )
        self._right_first_choices = self._counter(
            "spec_right_first_choices", "Output tokens that were the network's first choice."
        )

    def _define_speed_up(self) -> None:
        self._plain: PlainDecoding | None = None
        self._gained_in_round = 0
        spent = self._counter("spec_spent_seconds", "Time in rounds, by their work.", "work")
        plain = self._counter(
            "spec_plain_seconds", "An estimate of plain decoding's time for those rounds.", "work"
        )
        self._seconds_by_work = {
            work: (spent.labels(work), plain.labels(work)) for work in ("decode", "prefill")
        }

    def _define_load(self) -> None:
        self.running_requests = self._gauge("running_requests", "Requests that hold KV pages.")
        self.queued_requests = self._gauge("queued_requests", "Requests that wait, or wait again.")
        self._kv_used = self._gauge("kv_cache_used_tokens", "Positions in pages in use.", "pool")
        self._kv_cached = self._gauge(
            "kv_cache_cached_tokens", "Positions that only the prefix cache holds.", "pool"
        )
        self._kv_capacity = self._gauge("kv_cache_capacity_tokens", "Positions in all.", "pool")
        self._states = self._gauge("recurrent_states", "Slots for recurrent state.", "status")
        self.preemptions = self._counter("preemptions", "Times that a request lost its pages.")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, cached or not.")
        self.cached_prompt_tokens = self._counter(
            "cached_prompt_tokens", "Prompt tokens that the prefix cache supplied."
        )
        self.generation_tokens = self._counter("generation_tokens", "Tokens of output.")
        self._tower_runs = self._counter("vision_runs", "Images or tiles that the tower encoded.")
        self._tower_seconds = self._counter("vision_seconds", "Time in the vision tower.")
        self._rounds = self._counter("rounds", "Plans that the ranks ran.")
        phases = self._counter("phase_seconds", "Time in rounds, by phase.", "phase")
        self._draft_seconds = phases.labels("draft")
        self._verify_seconds = phases.labels("verify")
        self._control_seconds = phases.labels("control")
        endings = self._counter("finished_requests", "Requests that ended, by reason.", "reason")
        self._endings = {ending: endings.labels(label) for ending, label in _ENDING_LABELS.items()}

    def _define_disk(self) -> None:
        self._disk_tokens = self._counter("disk_cache_loaded_tokens", "Tokens read from disk.")
        self._disk_seconds = self._counter("disk_cache_seconds", "Time that rounds gave the disk.")
        self._disk_bytes = self._gauge("disk_cache_bytes", "The size of the fullest host's folder.")
        files = self._counter("disk_cache_files", "Files of the cache, by outcome.", "outcome")
        self._disk_files = [files.labels(outcome) for outcome in DiskCounts._fields]

    def _define_latency(self) -> None:
        self.queue_time = self._histogram(
            "queue_time_seconds", "From arrival to a request's first round.", _REQUEST_BUCKETS
        )
        self.time_to_first_token = self._histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _REQUEST_BUCKETS
        )
        self.time_per_output_token = self._histogram(
            "time_per_output_token_seconds", "A request's mean after its first.", _TOKEN_BUCKETS
        )
        self.chunk_gap = self._histogram(
            "chunk_gap_seconds", "Between a request's chunks, whatever their size.", _TOKEN_BUCKETS
        )
        self.request_latency = self._histogram(
            "e2e_request_latency_seconds", "From arrival to the last token.", _REQUEST_BUCKETS
        )

    def describe(self, info: ReplicaInfo) -> None:
        if info.width and (costs := info.rank.costs or info.rank.rough_costs):
            self.estimate_from(costs)
        self._inexact.set(not info.rank.exact)
        self._info.info(
            {
                "drafter": info.drafter_kind,
                "width": str(info.width),
                "tp": str(info.tp),
                "transport": info.transport,
                "kernel_set": info.rank.kernel_set,
                "matmul": info.rank.matmul,
                "system_fingerprint": info.rank.system_fingerprint,
            }
        )

    def estimate_from(self, costs: PassCosts) -> None:
        self._plain = PlainDecoding(costs)

    def watch_pool(self, kind: str, pool: PagePool) -> None:
        self._kv_capacity.labels(kind).set(pool.size * PAGE_TOKENS)
        self._kv_used.labels(kind).set_function(lambda: pool.used * PAGE_TOKENS)
        self._kv_cached.labels(kind).set_function(lambda: pool.cached * PAGE_TOKENS)

    def watch_states(self, pool: PagePool) -> None:
        self._states.labels("used").set_function(lambda: pool.used)
        self._states.labels("cached").set_function(lambda: pool.cached)
        self._states.labels("free").set_function(lambda: pool.available - pool.cached)

    def record_pass(self, proposed: int, accepted: int, branches: int = 0) -> None:
        self._window.append((proposed, accepted))
        self._passes.inc()
        self._passes_in_round += 1
        self._proposed.inc(proposed)
        self._accepted.inc(accepted)
        for position in range(1, proposed - branches + 1):
            self._proposed_by_position.labels(position).inc()
            self._accepted_by_position.labels(position).inc(position <= accepted)

    def record_draft_counts(self, counts: DraftCounts, committed: int) -> None:
        """Only the first `committed` tokens of the pass became output."""
        self._gained_in_round += max(0, committed - 1)
        for source in set(counts.proposed):
            self._proposed_by_source[source].inc(counts.proposed.count(source))
            self._accepted_by_source[source].inc(counts.accepted[:committed].count(source))
        if asked := [right for right in counts.first_choices[:committed] if right is not None]:
            self._first_choices.inc(len(asked))
            self._right_first_choices.inc(sum(asked))

    def record_round(
        self, result: RoundResult, round_seconds: float, steps: Sequence[Step]
    ) -> None:
        """`round_seconds` leaves out the vision tower and the disk."""
        self._rounds.inc()
        self._tower_runs.inc(result.encoded)
        self._tower_seconds.inc(result.tower_seconds)
        self._draft_seconds.inc(result.draft_seconds)
        self._verify_seconds.inc(result.verify_seconds + result.tower_seconds)
        self._pass_draft_seconds.inc(self._passes_in_round * result.draft_seconds)
        self._pass_verify_seconds.inc(self._passes_in_round * result.verify_seconds)
        self._passes_in_round = 0
        rank_seconds = result.draft_seconds + result.verify_seconds
        control_seconds = max(0.0, round_seconds - rank_seconds)
        self._control_seconds.inc(control_seconds)
        if steps:
            self._record_speed_up(steps, result, control_seconds)

    def record_disk(self, step: DiskStep, result: DiskResult) -> None:
        pages = sum(entry.pool == TARGET for entry in step.loads[: result.loaded])
        self._disk_tokens.inc(pages * PAGE_TOKENS)
        self._disk_seconds.inc(result.seconds)
        self._disk_bytes.set(result.folder_bytes)
        for counter, files in zip(self._disk_files, result.counts, strict=True):
            counter.inc(files)

    def record_ending(self, ending: Ending) -> None:
        self._endings[ending].inc()

    def render(self) -> bytes:
        return generate_latest(self.registry)

    def _record_speed_up(
        self, steps: Sequence[Step], result: RoundResult, control_seconds: float
    ) -> None:
        gained, self._gained_in_round = self._gained_in_round, 0
        spent_seconds = result.draft_seconds + result.verify_seconds + control_seconds
        if self._plain:
            plain_seconds = self._plain.seconds(steps, result, control_seconds, gained)
        elif any(step_result.proposed for step_result in result.steps):
            return  # A request asked a plain replica, which keeps no estimate, for drafts.
        else:
            plain_seconds = spent_seconds
        work = "decode" if all(step.decodes for step in steps) else "prefill"
        spent, plain = self._seconds_by_work[work]
        spent.inc(spent_seconds)
        plain.inc(plain_seconds)

    def _recent_totals(self) -> tuple[int, int, int]:
        """Passes, proposed drafts and accepted drafts."""
        window = self._window.copy()  # a scrape runs beside the rounds
        proposed = sum(proposed for proposed, _ in window)
        accepted = sum(accepted for _, accepted in window)
        return len(window), proposed, accepted

    def _recent_accept_length(self) -> float:
        passes, _, accepted = self._recent_totals()
        return 1 + accepted / passes if passes else 0.0

    def _recent_accept_rate(self) -> float:
        _, proposed, accepted = self._recent_totals()
        return accepted / proposed if proposed else 0.0

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"truedraft_{name}", description, labels, registry=self.registry)

    def _gauge(self, name: str, description: str, *labels: str) -> Gauge:
        return Gauge(f"truedraft_{name}", description, labels, registry=self.registry)

    def _histogram(self, name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"truedraft_{name}", description, buckets=buckets, registry=self.registry)


class PlainDecoding:
    """Estimates how long plain decoding would have taken over the work of a round.

    The warm-up's timings say only how a pass's cost grows with its rows. The scale comes from the
    round itself, so a machine that slows down slows both sides of the comparison.
    """

    def __init__(self, costs: PassCosts) -> None:
        self._costs = replace(costs, verify=costs.verify.without_stalls())

    def seconds(
        self, steps: Sequence[Step], result: RoundResult, control_seconds: float, gained: int
    ) -> float:
        """The same round without drafts, then plain ones for the tokens that drafts `gained`."""
        own = [(step.end, step.end - step.target.length) for step in steps]
        drafted = [
            (end, rows + step_result.proposed)
            for (end, rows), step_result in zip(own, result.steps, strict=True)
        ]
        # Plain decoding needs a mask for each token too, so that time is never saved.
        masks = min(
            sum(step_result.grammar_seconds for step_result in result.steps), result.verify_seconds
        )
        scale = (result.verify_seconds - masks) / self._pass_seconds(drafted)
        seconds = scale * self._pass_seconds(own) + control_seconds + masks
        if gained:
            batch = [(step.end, 1) for step in steps if step.samples]
            seconds += gained / len(batch) * (scale * self._pass_seconds(batch) + control_seconds)
        return seconds

    def _pass_seconds(self, sequences: Sequence[tuple[int, int]]) -> float:
        """Takes each sequence's context length and row count."""
        weights = self._costs.verify.at(sum(rows for _, rows in sequences))
        return weights + sum(self._costs.attention_seconds(*each) for each in sequences)
