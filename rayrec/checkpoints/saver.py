"""Saving a run's checkpoints, in the background where that is of use and there is the memory for it.

A background save has three stages. The ranks move from one to the next together, between two steps.

1. Each rank copies its state into host memory. Only this holds training up.
2. A thread of each rank uploads that copy.
3. The ranks tell each other what they wrote, and a thread of rank 0 commits: it writes the manifest, and then prunes.

Only the loop's thread calls collectives. A save that ends before its manifest is written leaves a folder that does not
count, and that the next pruning deletes.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from rayrec.checkpoints.free_memory import FreeMemory, copy_allowance
from rayrec.checkpoints.manifest import write_manifest
from rayrec.checkpoints.run_folder import RunFolder
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.checkpoints.writing import FileEntries, TensorFile, Trainable, files_of, manifest_of, write_files
from rayrec.distributed.agreement import on_every_rank, on_rank_zero
from rayrec.storage import Location, behind


@dataclass(frozen=True)
class _Upload:
    """A save in its second stage."""

    folder: Location
    state: Mapping[str, Any]
    task: Future[FileEntries]


@dataclass(frozen=True)
class _Commit:
    """A save in its third stage."""

    task: Future[None]


class Saver:
    """One rank's part in saving checkpoints, of which at most one is in flight.

    All ranks must call `save`, `advance` and `finish` at the same steps. If storage fails one of them, all raise.
    `close` must be called before the run folder's fence is taken down.
    """

    def __init__(self, train_step: Trainable, start_step: int, flush_history: Callable[[], None]) -> None:
        """`flush_history` stores metrics.jsonl. It is called on rank 0 before each manifest is written."""
        self._train_step = train_step
        self._config = train_step.config
        self._group = train_step.network.group
        self._run = RunFolder.of(self._config)
        self._fence = self._run.root.fence
        self._start_step = start_step
        self._flush_history = flush_history
        self._thread = ThreadPoolExecutor(1, "rayrec-saver")
        self._stage: _Upload | _Commit | None = None
        self._abandoned = threading.Event()

    @property
    def in_flight(self) -> bool:
        """Whether a save has begun and not ended. It is the same on all ranks."""
        return self._stage is not None

    @property
    def can_advance(self) -> bool:
        """Whether this rank's part of the present stage has ended, well or badly."""
        return self._stage is not None and self._stage.task.done()

    def save(self, state: Mapping[str, Any], may_overlap: bool) -> None:
        """Save the present weights with the run's `state`. With `may_overlap`, the save may be left in flight."""
        self.finish()
        step = state["step"]
        folder = self._run.new_checkpoint(step)
        has_these_weights = 0 < step == self._start_step and on_rank_zero(self._group, folder.exists)
        if may_overlap and not folder.is_local and not has_these_weights and self._begin_upload(folder, state):
            return
        on_rank_zero(self._group, self._flush_history)
        if has_these_weights:
            on_rank_zero(self._group, lambda: Snapshot.open(folder).replace_state(state))
        else:
            Snapshot.write(folder, self._train_step, state)
        on_rank_zero(self._group, lambda: self._run.prune(step, self._config.checkpoint.keep))

    def advance(self) -> None:
        """Wait until all ranks have ended the present stage, and begin the next. Raises if it failed on any rank."""
        stage, self._stage = self._stage, None
        if isinstance(stage, _Upload):
            written = on_every_rank(self._group, stage.task.result)
            self._stage = _Commit(self._thread.submit(self._commit, stage, written))
        elif isinstance(stage, _Commit):
            on_every_rank(self._group, stage.task.result)

    def finish(self) -> None:
        """Wait until the save in flight, if there is one, is committed."""
        while self.in_flight:
            self.advance()

    def close(self) -> None:
        """Abandon the files that are yet to be uploaded, and wait for the writes under way. It is no collective."""
        self._abandoned.set()
        self._thread.shutdown()

    def _begin_upload(self, folder: Location, state: Mapping[str, Any]) -> bool:
        """Copy this rank's state and start to upload it, unless the copy of some rank does not fit in memory."""
        group = self._group
        free = group.all_gather(FreeMemory.here())

        def clear_folder() -> None:
            if group.rank == 0 and folder.exists():
                folder.delete()

        clearing = self._thread.submit(clear_folder)  # its requests take no time beside the copy
        files = self._copy_within(copy_allowance(free[group.rank], free))
        on_every_rank(group, clearing.result)  # no rank writes until the folder is cleared
        if not all(group.all_gather(files is not None)):
            return False
        assert files is not None
        uploading = self._thread.submit(write_files, folder, self._until_abandoned(files), group.rank)
        self._stage = _Upload(folder, state, uploading)
        return True

    def _copy_within(self, allowance: int) -> deque[TensorFile] | None:
        """A copy of this rank's files, or None if it would take more than `allowance` bytes."""
        network = self._train_step.network
        tensors = [array for rows in network.tables.collections.values() for array in rows.shard.home.arrays.values()]
        if self._group.rank == 0:
            tensors += [*network.model.state_dict().values(), *self._train_step.dense.state().values()]
        if sum(tensor.nbytes for tensor in tensors) > allowance:
            return None
        # That sum lacks the keys, and the counts of dynamic tables, which may be many.
        files: deque[TensorFile] = deque()
        for file in files_of(self._train_step, copy=True):
            allowance -= file.nbytes
            if allowance < 0:
                return None
            files.append(file)
        return files

    def _until_abandoned(self, files: deque[TensorFile]) -> Iterator[TensorFile]:
        """Take the files out one by one, so that the memory of each is freed once it is uploaded."""
        while files and not self._abandoned.is_set():
            yield files.popleft()
        if files:
            files.clear()
            raise InterruptedError("The save was abandoned.")

    def _commit(self, upload: _Upload, written: list[FileEntries]) -> None:
        if self._group.rank != 0:
            return
        # Repeated Ctrl-C can break off `close`. Pruning must stay behind the fence even then.
        with behind(self._fence) if self._fence else nullcontext():
            self._flush_history()
            write_manifest(upload.folder, manifest_of(self._config, upload.state, written))
            self._run.prune(upload.state["step"], self._config.checkpoint.keep)
