"""The training loop. Every rank runs it, and every decision in it comes out the same on all of them."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from typing import Any

from rayrec.checkpoints.best_model import choose_model
from rayrec.checkpoints.fences import RunFence
from rayrec.checkpoints.history import History, write_lines
from rayrec.checkpoints.run_folder import RunFolder
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.checkpoints.state import digest_term
from rayrec.checkpoints.stored_format import FORMAT_VERSION
from rayrec.data.batches import Batch
from rayrec.data.blocks import ROW_HASH
from rayrec.data.loader import Loader
from rayrec.data.rejects import Rejects
from rayrec.distributed.process_group import ProcessGroup
from rayrec.distributed.rank_zero import on_first_rank
from rayrec.errors import Diverged, Interrupted, UserError
from rayrec.storage import behind
from rayrec.tasks.base import Curves, Metrics
from rayrec.training.evaluation import evaluate
from rayrec.training.plan import Plan, Reporter
from rayrec.training.restore import restore
from rayrec.training.step import Totals
from rayrec.training.streams import Streams

Result = dict[str, Any]
_PROGRESS_SECONDS = 0.25


def train(fence: RunFence, plan: Plan, group: ProcessGroup, loader: Loader, reporter: Reporter) -> Result:
    """Train from the run folder's newest checkpoint, or from the start. Returns the content of result.json.

    `fence` is the driver's. The workers write only as long as it holds, and until other workers replace them.
    """
    folder = RunFolder.of(plan.config)
    # A node that joined after the start was never checked, and would write the run to a disk of its own.
    if not all(group.all_gather(folder.identity.exists())):
        raise UserError(f"A worker cannot see {folder.root}. On several nodes, run.dir must be on shared storage.")
    workers_fence: RunFence = on_first_rank(group, lambda: fence.for_new_workers())
    with behind(workers_fence):
        loop = _Loop(plan, group, loader, reporter)
        try:
            return loop.run()
        finally:
            if group.rank == 0 and loop.rejects.rows and loop.rejects.limit:
                write_lines(folder.root / "rejected.jsonl", loop.rejects.records(), private=True)


class _Loop:
    def __init__(self, plan: Plan, group: ProcessGroup, loader: Loader, reporter: Reporter) -> None:
        self.plan, self.config, self.group, self.reporter = plan, plan.config, group, reporter
        self.task, self.folder = plan.task, RunFolder.of(self.config)
        self.streams = Streams(plan, loader, group)
        self.train_step, self.state = restore(self.config, self.task, group, self._note)
        self.rejects = Rejects([*plan.inputs.values(), *plan.sources.values()], self.config.data.max_bad_rows)
        self.rejects.restore([*self.state.bad_rows, *plan.bad_rows])
        self.history = History(self.folder.root / "metrics.jsonl", self.state.step) if group.rank == 0 else None
        self.first_step, self.saved_step = self.state.step, self.state.step or None
        self.lr_scale = self.config.schedule.lr_scale(self.state.step, self.state.epochs_done)
        self.own_digest = 0  # since the last checkpoint
        self.unread: deque[Callable[[], Totals]] = deque()
        self.stop_agreed = self.save_agreed = False
        self.saved_at = self.logged_at = self.shown_at = time.monotonic()
        self.started_at = self.saved_at - self.state.seconds
        self.rows_when_logged = self.state.rows_trained
        self.first_step_time: float | None = None

    def run(self) -> Result:
        state = self.state
        self.group.watch.reset()
        for reason, count in self.plan.left_out.items():
            self._note(f"Left out of training, {reason.replace('_', ' ')}: {count:,} rows.")
        if self.config.checkpoint.at_start and not self.state.step:
            self._save()
        with closing(self.streams.training(state.position, step=state.step, others=state.other_positions)) as batches:
            while not self._finished():
                with self.group.watch.phase("data"):
                    batch = next(batches)
                done_before = self._done()
                self._train_on(batch)
                self._between_steps(batch.ends_epoch, done_before)
        if self.first_step == self.state.step:  # the limit was lowered to a step that had been saved in passing
            self._between_steps(False, self._done())
        return self._finish()

    def _done(self) -> float:
        """The share of the run."""
        train = self.config.train
        return max(self.state.step / (train.max_steps or math.inf), self.state.epochs_done / train.last_epoch)

    def _finished(self) -> bool:
        train, patience = self.config.train, self.config.eval.patience
        return (
            self.state.step >= (train.max_steps or math.inf)
            or self.state.position.epoch >= train.last_epoch
            or self.state.evaluations_since_best >= (patience or math.inf)
        )

    def _train_on(self, batch: Batch) -> None:
        state, minutes = self.state, self.config.checkpoint.every_minutes
        self.rejects.add(batch.bad_rows)
        overdue = time.monotonic() - self.saved_at > 60 * (minutes or math.inf)
        scale_before, self.lr_scale = self.lr_scale, self.config.schedule.lr_scale(state.step, state.epochs_done)
        if (
            not self.lr_scale
            and state.step > self.config.schedule.warmup_steps
            and (scale_before or not self.first_step_time)
        ):
            self._note("The schedule has decayed the rate to 0, so these steps learn nothing. See schedule.floor.")
        self.unread.append(
            self.train_step.step(batch.rows, state.step, self.lr_scale, self.reporter.stop_requested(), overdue)
        )
        self.first_step_time = self.first_step_time or time.time()
        self.own_digest += digest_term(batch.rows[ROW_HASH], state.step)
        state.step, state.position, state.epochs_done = state.step + 1, batch.after, batch.epochs_done
        state.other_positions = batch.others_after
        state.rows_trained += batch.size
        state.rows_rejected_in_training += len(batch.bad_rows)
        self._read_totals(leave=int(self.group.device.type == "cuda"))

    def _read_totals(self, leave: int = 0) -> None:
        while len(self.unread) > leave:
            totals = self.unread.popleft()()
            if not math.isfinite(totals.loss):
                advice = "Lower the learning rates, or scale the inputs."
                if self.config.train.precision == "fp16":
                    advice += " Or use bf16, or a smaller train.loss_scale."
                raise Diverged(
                    f"The loss or its gradient is not finite at step {self.state.step - len(self.unread)}. That step "
                    f"changed no weights. {advice}"
                )
            self.state.loss_sum += totals.loss
            self.state.loss_targets += totals.targets
            self.stop_agreed |= totals.stop_votes > 0
            self.save_agreed |= totals.save_votes > 0

    def _between_steps(self, ends_epoch: bool, done_before: float) -> None:
        config, state = self.config, self.state

        def every(period: int | None, count: int = state.step) -> bool:
            return period is not None and count % period == 0

        validate = (bool(self.plan.parts("valid")) and state.evaluated_step != state.step) and (
            every(config.eval.every)
            or (ends_epoch and config.eval.each_epoch)
            or any(done_before < share <= self._done() for share in config.eval.at)
            or self._finished()
        )
        if every(config.train.log_every) or validate or self._finished():
            self._log_loss()
        self._show_progress(force=False)
        if validate:
            self._validate()
            self.saved_step = None
        if self.saved_step != state.step and (
            every(config.checkpoint.every)
            or (ends_epoch and every(config.checkpoint.every_epochs, state.position.epoch))
            or (validate and (config.checkpoint.after_eval or state.best_step == state.step))
            or self.save_agreed
            or self.stop_agreed
            or self._finished()
        ):
            self._save()
        if self.stop_agreed:
            raise Interrupted(f"Stopped and saved after step {state.step}.")

    def _log_loss(self) -> None:
        self._read_totals()
        state, now = self.state, time.monotonic()
        if state.loss_targets:
            state.loss, state.loss_sum, state.loss_targets = state.loss_sum / state.loss_targets, 0, 0
            speed = (state.rows_trained - self.rows_when_logged) / (now - self.logged_at)
            lr = self.config.optimizer.lr * self.lr_scale
            self._show_progress(force=True)
            self._record({"loss": state.loss, "lr": lr, "rows_per_second": round(speed, 1)})
        self.logged_at, self.rows_when_logged = now, state.rows_trained

    def _show_progress(self, force: bool) -> None:
        if self.group.rank == 0 and (force or time.monotonic() - self.shown_at > _PROGRESS_SECONDS):
            self.shown_at, state = time.monotonic(), self.state
            loss = state.loss_sum / state.loss_targets if state.loss_targets else state.loss
            counts = {"step": state.step, "rows": state.rows_trained, "epoch": state.epochs_done, "time": time.time()}
            self.reporter.emit({"kind": "progress", "done": self._done(), "loss": loss} | counts)

    def _validate(self) -> None:
        state, metric = self.state, self.config.metric
        state.metrics, state.curves = self._evaluate("valid", self.config.eval.max_batches)
        state.evaluated_step = state.step
        score, best = state.metrics[metric], state.best_metrics.get(metric)
        sign = 1 if self.task.higher_is_better[metric] else -1
        if score is not None and (best is None or sign * score > sign * best):
            state.best_metrics, state.best_curves, state.evaluations_since_best = state.metrics, state.curves, 0
            state.best_step = state.step if self.config.eval.keep == "best" else None
        elif best is not None:
            state.evaluations_since_best += 1
        self._record(state.metrics)

    def _evaluate(self, name: str, limit: int | None = None) -> tuple[Metrics, Curves]:
        began = time.monotonic()
        with self.group.watch.phase("evaluation", whole=True):
            sources = {part: self.streams.scoring(key) for part, key in self.plan.parts(name).items()}
            found = evaluate(self.task, self.train_step.network, sources, self.rejects, limit)
        self.logged_at += time.monotonic() - began
        return found

    def _save(self) -> None:
        self._read_totals()
        state, began = self.state, time.monotonic()
        with self.group.watch.phase("checkpoint", whole=True):
            state.digest, self.own_digest = (state.digest + sum(self.group.all_gather(self.own_digest))) % 2**64, 0
            state.bad_rows, state.seconds = sorted(self.rejects.rows), began - self.started_at
            if self.history:
                self.history.flush()
            stored, folder = state.model_dump(mode="json"), self.folder.new_checkpoint(state.step)
            was_loaded = 0 < state.step == self.first_step and on_first_rank(self.group, folder.exists)
            if not was_loaded:
                Snapshot.write(folder, self.train_step, stored)
            elif self.group.rank == 0:  # the weights are the ones that were loaded from there
                Snapshot.open(folder).replace_state(stored)
            if self.group.rank == 0:
                self.folder.prune(state.step, self.config.checkpoint.keep)
        self.saved_step, self.saved_at, self.save_agreed = state.step, time.monotonic(), False
        self.logged_at += self.saved_at - began

    def _finish(self) -> Result:
        state, root = self.state, self.folder.root
        kept = choose_model(self.config, self.task, state, self.group)
        result: Result = {
            "format": FORMAT_VERSION,
            "steps": state.step,
            "model_step": kept.step,
            "metrics": kept.metrics,
        }
        if self.group.rank == 0 and not kept.snapshot.is_model:
            kept.snapshot.copy_weights(self.folder.model)
        if self.plan.parts("test"):
            if kept.step != state.step:
                self.train_step.network.tables.clear()
                kept.snapshot.load(self.train_step.network)
            result["test_metrics"] = self._evaluate("test")[0]
        read = state.rows_trained + state.rows_rejected_in_training
        phases = {name: round(seconds, 3) for name, seconds in self.group.watch.seconds.items()}
        result |= {
            "loss": state.loss,
            "epochs": state.position.epoch,
            "stopped_early": state.evaluations_since_best >= (self.config.eval.patience or math.inf),
            "rows": {
                "read": read,
                "trained": state.rows_trained,
                "rejected": len(self.rejects.rows),
                **self.plan.left_out,
            },
            "digest": f"{state.digest:016x}",
            "skipped_steps": state.loss_scale.skipped,
            "workers": self.group.size,
            "device": self.group.device.type,
            "resumed_from": self.first_step or None,
            "timings": {"training": round(time.monotonic() - self.started_at, 3), "phases": phases},
            "first_step_time": self.first_step_time,
            "curves": kept.curves,
            "run_dir": str(root),
        }
        return result

    def _record(self, values: dict[str, Any]) -> None:
        if self.history:
            line = {"step": self.state.step, "epoch": round(self.state.epochs_done, 4)} | values
            self.history.add(line)
            self.reporter.emit({"kind": "line", "line": line})

    def _note(self, text: str) -> None:
        if self.group.rank == 0:
            self.reporter.emit({"kind": "note", "text": text})
