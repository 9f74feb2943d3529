"""The training loop, which is the same for every task.

Every rank runs it. Validating and saving are collectives, so each decision must come out the same on all ranks. It
therefore depends only on the config and the RunState, or else on a vote that is all-reduced with the gradients.
"""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager

from rayrec.checkpoints.best_model import choose_model
from rayrec.checkpoints.fences import RunFence
from rayrec.checkpoints.history import write_lines
from rayrec.checkpoints.run_folder import RunFolder
from rayrec.checkpoints.saver import Saver
from rayrec.checkpoints.state import digest_term
from rayrec.checkpoints.stored_format import FORMAT_VERSION
from rayrec.data.batches import Batch
from rayrec.data.blocks import ROW_HASH
from rayrec.data.findings import Findings
from rayrec.data.loader import Loader
from rayrec.data.rejects import Rejects
from rayrec.distributed.agreement import on_rank_zero
from rayrec.distributed.process_group import ProcessGroup
from rayrec.errors import Diverged, Interrupted, UserError
from rayrec.storage import behind
from rayrec.training.evaluation import Evaluation, evaluate
from rayrec.training.events import NoteEvent
from rayrec.training.plan import Plan, Reporter
from rayrec.training.profiling import profile_of_run
from rayrec.training.progress import ProgressLog, telling_of_waits
from rayrec.training.restore import restore
from rayrec.training.result import Outcome, Result, Timings
from rayrec.training.step import PendingTotals
from rayrec.training.streams import Streams


def train(fence: RunFence, plan: Plan, group: ProcessGroup, loader: Loader, reporter: Reporter) -> Outcome:
    """Train as one rank, from the run folder's newest checkpoint or from the start.

    `fence` is the driver's. The workers write only as long as it holds, and until other workers replace them.
    """
    folder = RunFolder.of(plan.config)
    # A node that joined after the start was never checked, and would write the run to a disk of its own.
    if not all(group.all_gather(folder.identity.exists())):
        raise UserError(f"A worker cannot see {folder.root}. On several nodes, run.dir must be on shared storage.")
    workers_fence: RunFence = on_rank_zero(group, lambda: fence.for_new_workers())
    with behind(workers_fence), telling_of_waits(reporter, group.rank):
        loop = TrainingLoop(plan, group, loader, reporter)
        try:
            with loop.ending_saves():
                return loop.run()
        finally:
            if group.rank == 0 and loop.rejects.rows and loop.rejects.limit:
                write_lines(folder.root / "rejected.jsonl", loop.rejects.records(), private=True)


class TrainingLoop:
    """One start of a run on one rank: it makes steps, and logs, validates and saves between them.

    Whatever must survive a restart is in `state`. The other attributes begin afresh at each start.
    """

    def __init__(self, plan: Plan, group: ProcessGroup, loader: Loader, reporter: Reporter) -> None:
        self.plan = plan
        self.config = plan.config
        self.group = group
        self.reporter = reporter
        self.folder = RunFolder.of(self.config)
        self.streams = Streams(plan, loader, group)
        self.train_step, self.state = restore(self.config, plan.task, group, self._note)
        self.rejects = Rejects([*plan.inputs.values(), *plan.sources.values()], self.config.data.max_bad_rows)
        self.rejects.restore([*self.state.bad_rows, *plan.bad_rows])
        self.log = ProgressLog(self.folder.root / "metrics.jsonl", self.state, reporter, group.rank)
        self.log.show_start(self.train_step.network.model, plan.task.tables())
        self.saver = Saver(self.train_step, self.state.step, self.log.flush)

        self._start_step = self.state.step
        self._started_at = time.monotonic() - self.state.seconds  # as if the run had never stopped
        self._first_step_at: float | None = None
        self._has_validation = bool(plan.source_keys("valid"))
        self._lr_scale = self.config.schedule.lr_scale(self.state.step, self.state.epochs_done)
        self._pending_totals: deque[PendingTotals] = deque()
        self._stop_agreed = False
        self._save_agreed = False  # to begin a save or, if one is in flight, its next stage
        self._saved_step = self.state.step or None  # whose checkpoint is up to date, or in flight
        self._saved_at = time.monotonic()
        self._unsaved_digest = 0  # of this rank's rows since the last checkpoint

    def run(self) -> Outcome:
        """Train until a limit is reached. Raises Interrupted, after saving, if the driver asks it to stop."""
        state = self.state
        self.group.watch.reset()
        for reason, count in self.plan.left_out.items():
            self._note(f"Left out of training, {reason.replace('_', ' ')}: {count:,} rows.")
        if self.config.checkpoint.at_start and state.step == 0:
            self._save()
        with (
            closing(self.streams.training(state.position, step=state.step, others=state.other_positions)) as stream,
            closing(self.train_step.working_ahead(stream, state.step, self._note)) as batches,
        ):
            while not self._is_finished():
                with self.group.watch.phase("data"):
                    batch = next(batches)
                fraction_before = self._fraction_done()
                self._train_on(batch)
                self._between_steps(batch.ends_epoch, fraction_before)
        if state.step == self._start_step:
            # The limit was lowered to the step of the checkpoint, which may not have been validated yet.
            self._between_steps(ends_epoch=False, fraction_before=self._fraction_done())
        return self._finish()

    @contextmanager
    def ending_saves(self) -> Iterator[None]:
        """Leave no save running after this block. If it raises, the save in flight is committed or else abandoned."""
        with closing(self.saver):
            try:
                yield
            except Exception as error:
                # Committing is a collective, and only a divergence is sure to reach all ranks at the same point.
                # Here an interruption is the second Ctrl-C, which does not wait.
                if isinstance(error, Diverged) or (self.group.size == 1 and not isinstance(error, Interrupted)):
                    try:
                        self.saver.finish()
                    except (UserError, OSError) as failure:
                        self._note(f"The last save did not end well: {failure}")
                raise

    # One step

    def _train_on(self, batch: Batch) -> None:
        state = self.state
        self.rejects.add(batch.bad_rows)
        self._update_lr_scale()
        totals = self.train_step.step(
            batch.rows, state.step, self._lr_scale, stop=self.reporter.stop_requested(), save=self._save_vote()
        )
        self._pending_totals.append(totals)
        if self._first_step_at is None:
            self._first_step_at = time.time()
        self._unsaved_digest += digest_term(batch.rows[ROW_HASH], state.step)

        state.step += 1
        state.position = batch.after
        state.other_positions = batch.others_after
        state.epochs_done = batch.epochs_done
        state.rows_trained += batch.size
        state.rows_rejected_in_training += len(batch.bad_rows)
        # Reading the totals waits for the device, so a GPU's are read one step late.
        self._read_totals(keep_pending=1 if self.group.device.type == "cuda" else 0)

    def _update_lr_scale(self) -> None:
        """Follow the schedule, and tell the user once if it has decayed to zero."""
        schedule = self.config.schedule
        was_already_zero = self._lr_scale == 0 and self.state.step > self._start_step
        self._lr_scale = schedule.lr_scale(self.state.step, self.state.epochs_done)
        if self._lr_scale == 0 and self.state.step > schedule.warmup_steps and not was_already_zero:
            self._note("The schedule has decayed the rate to 0, so these steps learn nothing. See schedule.floor.")

    def _save_vote(self) -> bool:
        """Whether this rank is ready for the next stage of the save in flight or, without one, wants a new save.

        The first needs the votes of all ranks. The second needs one, and is cast after `checkpoint.every_minutes`.
        """
        if self.saver.in_flight:
            return self.saver.can_advance
        minutes = self.config.checkpoint.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at > 60 * minutes

    def _read_totals(self, keep_pending: int = 0) -> None:
        """Take in the losses and votes of the steps so far, except the last `keep_pending`. Raises Diverged."""
        while len(self._pending_totals) > keep_pending:
            wait_for_totals = self._pending_totals.popleft()
            totals = wait_for_totals()
            if not math.isfinite(totals.loss):
                raise self._divergence(step=self.state.step - len(self._pending_totals))
            self.state.loss_sum += totals.loss
            self.state.loss_targets += totals.targets
            self._stop_agreed |= totals.stop_votes > 0
            self._save_agreed |= totals.save_votes >= (self.group.size if self.saver.in_flight else 1)

    def _divergence(self, step: int) -> Diverged:
        advice = "Lower the learning rates, or scale the inputs."
        if self.config.train.precision == "fp16":
            advice += " Or use bf16, or a smaller train.loss_scale."
        return Diverged(
            f"The loss or its gradient is not finite at step {step}. That step changed no weights. {advice}"
        )

    # What is due between two steps

    def _between_steps(self, ends_epoch: bool, fraction_before: float) -> None:
        """Log, validate, save and stop, where each is due. `fraction_before` was done before the last step."""
        validates = self._is_validation_due(ends_epoch, fraction_before)
        if validates or _is_multiple(self.state.step, self.config.train.log_every) or self._is_finished():
            self._log_loss()
        self.log.show_progress(self._fraction_done())
        if self.saver.in_flight and self._save_agreed:
            with self._saving():
                self.saver.advance()
        if validates:
            self._validate()
        if self._is_checkpoint_due(ends_epoch, validates):
            self._save()
        if self._stop_agreed:
            self._finish_saving()
            raise Interrupted(f"Stopped and saved after step {self.state.step}.")

    def _fraction_done(self) -> float:
        """The fraction of training done, from 0 to 1, by steps or by epochs, whichever is further."""
        train = self.config.train
        return max(self.state.step / (train.max_steps or math.inf), self.state.epochs_done / train.last_epoch)

    def _is_finished(self) -> bool:
        train = self.config.train
        return (
            self.state.step >= (train.max_steps or math.inf)
            or self.state.position.epoch >= train.last_epoch
            or self._is_out_of_patience()
        )

    def _is_out_of_patience(self) -> bool:
        return self.state.evaluations_since_best >= (self.config.eval.patience or math.inf)

    def _is_validation_due(self, ends_epoch: bool, fraction_before: float) -> bool:
        config = self.config.eval
        if not self._has_validation or self.state.evaluated_step == self.state.step:
            return False
        return (
            _is_multiple(self.state.step, config.every)
            or (ends_epoch and config.each_epoch)
            or any(fraction_before < fraction <= self._fraction_done() for fraction in config.at)
            or self._is_finished()
        )

    def _is_checkpoint_due(self, ends_epoch: bool, has_validated: bool) -> bool:
        config, state = self.config.checkpoint, self.state
        if self._saved_step == state.step:
            return False
        return (
            _is_multiple(state.step, config.every)
            or (ends_epoch and _is_multiple(state.position.epoch, config.every_epochs))
            or (has_validated and (config.after_eval or state.best_step == state.step))
            or (self._save_agreed and not self.saver.in_flight)
            or self._stop_agreed
            or self._is_finished()
        )

    # Logging, validating and saving

    def _note(self, text: str) -> None:
        if self.group.rank == 0:
            self.reporter.emit(NoteEvent(kind="note", text=text))

    def _log_loss(self) -> None:
        """Log the mean loss and the speed since the last such line."""
        self._read_totals()
        state = self.state
        speed = self.log.end_interval()
        if not state.loss_targets:
            return
        state.loss = state.loss_sum / state.loss_targets
        state.loss_sum = state.loss_targets = 0
        self.log.show_progress(self._fraction_done(), force=True)
        lr = self.config.optimizer.lr * self._lr_scale
        self.log.add_line({"loss": state.loss, "lr": lr, "rows_per_second": round(speed, 1)})

    def _validate(self) -> None:
        """Evaluate on the validation data, and keep track of the best result so far."""
        state, metric = self.state, self.config.metric
        state.metrics, state.curves = self._evaluate("valid", self.config.eval.max_batches)
        state.evaluated_step = state.step
        score, best = state.metrics[metric], state.best_metrics.get(metric)
        sign = 1 if self.plan.task.higher_is_better[metric] else -1
        if score is not None and (best is None or sign * score > sign * best):
            state.best_metrics = state.metrics
            state.best_curves = state.curves
            state.best_step = state.step if self.config.eval.keep == "best" else None
            state.evaluations_since_best = 0
        elif best is not None:
            state.evaluations_since_best += 1
        self.log.add_line(state.metrics)
        self._saved_step = None  # a checkpoint of this step lacks these metrics

    def _evaluate(self, role: str, max_batches: int | None = None) -> Evaluation:
        """Score the `valid` or the `test` sources."""
        self.log.show_wait("Validating" if role == "valid" else "Scoring the test rows")
        with self.log.paused(), self.group.watch.phase("evaluation", whole=True):
            sources = {name: self.streams.scoring(key) for name, key in self.plan.source_keys(role).items()}
            return evaluate(self.plan.task, self.train_step.network, sources, self.rejects, max_batches)

    def _save(self) -> None:
        """Take a checkpoint of the current step. If training goes on, it may be written in the background."""
        state = self.state
        with self._saving():
            state.seconds = time.monotonic() - self._started_at
            state.bad_rows = sorted(self.rejects.rows)
            state.digest = (state.digest + sum(self.group.all_gather(self._unsaved_digest))) % 2**64
            self._unsaved_digest = 0
            goes_on = not (self._stop_agreed or self._is_finished())
            if not goes_on:
                self.log.show_wait("Saving a checkpoint")
            self.saver.save(state.model_dump(mode="json"), may_overlap=goes_on)
        self._saved_step = state.step
        self._saved_at = time.monotonic()

    def _finish_saving(self) -> None:
        """Wait for the save in flight, if there is one."""
        with self._saving():
            self.saver.finish()

    @contextmanager
    def _saving(self) -> Iterator[None]:
        """A block in which the saver may change its stage. No vote from before it counts afterwards."""
        self._read_totals()
        with self.log.paused(), self.group.watch.phase("checkpoint", whole=True):
            yield
        self._save_agreed = False

    # The end of the run

    def _finish(self) -> Outcome:
        """Make the best or the last weights the run's model, profile and test them, and sum the run up."""
        state = self.state
        self.log.show_wait("Saving the model")
        self._finish_saving()
        kept = choose_model(self.config, self.plan.task, state, self.group)
        network = self.train_step.network
        has_test = bool(self.plan.source_keys("test"))
        if kept.step != state.step and (has_test or self.plan.makes_profile):
            network.tables.clear()
            kept.snapshot.load(network)
        if not kept.snapshot.is_model:
            profile = profile_of_run(self.plan, network, self._note) if self.plan.makes_profile else None
            kept.snapshot.copy_weights(self.folder.model, self.group, profile)
        test_metrics = self._evaluate("test").metrics if has_test else None
        result = Result(
            format=FORMAT_VERSION,
            steps=state.step,
            model_step=kept.step,
            metrics=kept.metrics,
            loss=state.loss,
            epochs=state.position.epoch,
            stopped_early=self._is_out_of_patience(),
            rows={
                "read": state.rows_trained + state.rows_rejected_in_training,
                "trained": state.rows_trained,
                "rejected": len(self.rejects.rows),
                **self.plan.left_out,
            },
            digest=f"{state.digest:016x}",
            skipped_steps=state.loss_scale.skipped,
            workers=self.group.size,
            device=self.group.device.type,
            resumed_from=self._start_step or None,
            timings=Timings(
                training=round(time.monotonic() - self._started_at, 3),
                phases={name: round(seconds, 3) for name, seconds in self.group.watch.seconds.items()},
                first_step_at=self._first_step_at,
            ),
            run_dir=str(self.folder.root),
            **Findings.of(self.plan.task.fitted_state).reported(),
        )
        if test_metrics is not None:
            result["test_metrics"] = test_metrics
        return Outcome(result, kept.curves)


def _is_multiple(count: int, period: int | None) -> bool:
    """Whether something that happens every `period` steps or epochs is due. None means never."""
    return period is not None and count % period == 0
