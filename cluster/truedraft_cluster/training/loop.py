"""The training loop: it generates, trains, evaluates and saves until the time budget is spent."""

import json
import logging
import statistics
from collections.abc import Callable

from truedraft_cluster.runtime.waiting import deferred_signals
from truedraft_cluster.training.dataset import Dataset
from truedraft_cluster.training.options import TrainingOptions
from truedraft_cluster.training.plan import default_learning_rate
from truedraft_cluster.training.state import WEIGHTS_FILE, Evaluation, OutputDir, TrainerState
from truedraft_cluster.training.worker_group import WorkerGroup
from truedraft_workers.loader.filenames import CONFIG_FILE
from truedraft_workers.training.drafter_config import to_hf_config
from truedraft_workers.training.job import Job, stop_path
from truedraft_workers.training.worker import Worker
from truedraft_workers.utils.startup import SetupError

_WARM_UP_STEPS = 20
_DECAY_SHARE = 0.6
_EVALUATIONS = 12
_SAVE_SECONDS = 60
_REPORT_SECONDS = 30
_COMMIT_SECONDS = 5
_TRAINING_PER_OVERHEAD = 30
"""Training gets this many times as long as the last evaluation or save, before the next."""

logger = logging.getLogger(__name__)


class TrainingLoop:
    def __init__(
        self,
        options: TrainingOptions,
        job: Job,
        workers: WorkerGroup,
        dataset: Dataset,
        folder: OutputDir,
        state: TrainerState,
        clock: Callable[[], float],
        report: Callable[[str], None],
    ) -> None:
        """`clock` returns the seconds of the whole run, earlier processes included."""
        self._options, self._job, self._workers, self._dataset = options, job, workers, dataset
        self._folder, self._state, self._clock, self._report_line = folder, state, clock, report
        self._budget = 60 * options.minutes
        self._step = state.saved_step or 0
        self._losses: list[float] = []
        self._step_seconds = 0.0
        self._evaluated_at = self._saved_at = self._reported_at = clock()

    def run(self) -> None:
        state = self._state
        while self._dataset.needs_samples(self._clock()) and self._clock() < self._budget:
            self._generate()
        self._initialize()
        while self._progress() < 1 or not self._step:
            if self._dataset.needs_samples(self._clock()):
                self._generate()
            self._train_step()
            self._after_step()
        if not state.curve or state.curve[-1].step != self._step:
            self._evaluate()
        if self._step < min(_WARM_UP_STEPS, self._options.steps or _WARM_UP_STEPS):
            logger.warning(
                "--minutes %g left time for only %d of the %d warm-up steps, "
                "so the drafter has learnt next to nothing",
                self._options.minutes,
                self._step,
                _WARM_UP_STEPS,
            )
        self._folder.write_curve(state.curve)
        state.finished, state.saved_step, state.shards, state.unanswered = True, None, [], []
        self._commit()

    def _generate(self) -> None:
        state, started = self._state, self._clock()
        self._workers.execute(Worker.load_target)
        with deferred_signals(hurry=stop_path(self._folder.work).touch):
            self._dataset.generate()
            state.answering_seconds += self._clock() - started
            self._commit()
        if self._dataset.is_complete:
            self._workers.execute(Worker.unload_target)
        if self._dataset.is_complete or self._clock() - self._reported_at >= _REPORT_SECONDS:
            self._report(f"{state.answers:,} prompts answered, in {state.answer_tokens:,} tokens")

    def _initialize(self) -> None:
        state = self._state
        if not self._dataset.has_both_splits:
            raise SetupError(
                "too few prompts got an answer of 2 tokens or more, to train on and to hold out"
                if self._dataset.is_complete
                else f"--minutes {self._options.minutes:g} ran out before the first answers"
            )
        if state.saved_step is not None:
            self._workers.execute(
                Worker.load_checkpoint, self._folder.checkpoint_path(state.saved_step)
            )
        else:
            self._workers.execute(Worker.initialize, self._dataset.shards(held_out=False))
            if self._job.init and not state.curve:
                self._evaluate()
        self._evaluated_at = self._saved_at = self._clock()
        if state.training_from is None:
            if self._clock() >= self._budget:
                self._commit()
                raise SetupError(
                    f"--minutes {self._options.minutes:g} ran out before the first step; "
                    "the answers are kept, so repeat the command with more --minutes"
                )
            state.training_from = self._clock()

    def _progress(self) -> float:
        """Goes from 0 at the first step to 1 at the last, and leaves time to evaluate and save."""
        state = self._state
        start = state.training_from or 0.0
        closing = self._step_seconds + 1.5 * (state.evaluation_seconds + state.save_seconds)
        span = self._budget - closing - start
        by_time = (self._clock() - start) / span if span > 0 else 1.0
        return max(by_time, self._step / self._options.steps if self._options.steps else 0.0)

    def _train_step(self) -> None:
        started, number = self._clock(), self._step + 1
        share = min(1.0, number / _WARM_UP_STEPS, max(0.0, 1 - self._progress()) / _DECAY_SHARE)
        lr = share * (self._options.learning_rate or default_learning_rate(self._job))
        loss, *_ = self._workers.execute(
            Worker.step, number, lr, self._dataset.shards(held_out=False)
        )
        self._step, self._step_seconds = number, self._clock() - started
        self._losses = [*self._losses[-49:], loss]

    def _after_step(self) -> None:
        now, state, steps = self._clock(), self._state, self._options.steps
        if self._progress() >= 1:
            return
        gap = max(self._budget / _EVALUATIONS, _TRAINING_PER_OVERHEAD * state.evaluation_seconds)
        save_gap = max(_SAVE_SECONDS, _TRAINING_PER_OVERHEAD * state.save_seconds)
        # An early evaluation shows that all is well, and how long one takes.
        is_due = now - self._evaluated_at >= (gap if state.curve else gap / 4)
        if is_due or (steps and self._step % max(100, steps // _EVALUATIONS) == 0):
            self._evaluate()
            self._save_checkpoint()
        elif now - self._saved_at >= save_gap:
            self._save_checkpoint()
        elif now - state.seconds >= _COMMIT_SECONDS:
            self._commit()
        if self._clock() - self._reported_at >= _REPORT_SECONDS:
            self._report(f"step {self._step:,}, loss {statistics.fmean(self._losses):.3f}")

    def _evaluate(self) -> None:
        """Exports the drafter if it is the best so far."""
        state, started = self._state, self._clock()
        shares = self._workers.execute(Worker.evaluate, self._dataset.shards(held_out=True))
        tokens, rounds = map(sum, zip(*shares, strict=True))
        evaluation = Evaluation(
            minutes=round(self._clock() / 60, 2),
            step=self._step,
            answer_tokens=state.answer_tokens,
            loss=round(statistics.fmean(self._losses), 4) if self._losses else None,
            tokens_per_round=round(tokens / rounds, 4),
        )
        if state.best is None or evaluation.tokens_per_round >= state.best.tokens_per_round:
            # A run's drafter never changes shape, so the config fits old and new weights.
            config = to_hf_config(self._job.drafter, self._job.target)
            self._folder.write(self._folder.out / CONFIG_FILE, json.dumps(config, indent=2))
            self._workers.execute(Worker.export, self._folder.out / WEIGHTS_FILE)
        state.curve.append(evaluation)
        self._folder.write_curve(state.curve)
        self._evaluated_at = self._clock()
        state.evaluation_seconds = self._evaluated_at - started
        self._report(
            f"step {self._step:,}, {evaluation.tokens_per_round:.2f} held-out tokens a round"
        )

    def _save_checkpoint(self) -> None:
        started = self._clock()
        self._workers.execute(Worker.save_checkpoint, self._folder.checkpoint_path(self._step))
        self._state.saved_step = self._step
        self._saved_at = self._clock()
        self._state.save_seconds = self._saved_at - started
        self._commit()

    def _commit(self) -> None:
        self._state.seconds = self._clock()
        self._folder.commit(self._state)

    def _report(self, message: str) -> None:
        self._reported_at = self._clock()
        self._report_line(
            f"{self._reported_at / 60:.1f} of {self._options.minutes:g} min: {message}"
        )
