"""The passes over the data that come before training, done once for a run or a sweep."""

from contextlib import suppress
from dataclasses import astuple, replace
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from rayrec.checkpoints.manifest import Damaged
from rayrec.checkpoints.run_folder import RunFolder, find_model
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.data.digest import digest
from rayrec.data.findings import Findings
from rayrec.data.overlap import without_scored_files
from rayrec.data.preparation import FittedState, RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.rows import BadRow
from rayrec.data.stored_rows import make_private
from rayrec.storage import Location
from rayrec.training import ordering, status
from rayrec.training.caching import uses_plugin_code
from rayrec.training.monitor import say
from rayrec.training.plan import Plan

_PREPARED = "prepared"
_DONE = "done.json"
_FITTED_STATE = "learned.safetensors"
_USED = "used.json"  # in a run's or a trial's own prepared/: the name of the folder that it began with


class _Done(NamedTuple):
    """The record of a finished preparation: the fields of `Prepared`, and the bad rows that were met."""

    folders: list[str]
    left_out: dict[str, int]
    bad_rows: list[BadRow]


def prepare(plan: Plan, run: RunWork, root: Location | None = None) -> Plan:
    """The plan with its task ready and its sources final. Files go under `root`, by default the run's `prepared/`."""
    if plan.is_prepared:
        return plan
    is_shared = root is not None
    root = root or RunFolder.of(plan.config).root / _PREPARED
    run_folder = _run_served_by(root, plan)
    # A run or a sweep holds the lock of its folder. A trial shares `root` with others that are at work.
    holds_lock = run_folder is not None and run_folder.root == root.parent
    note = say if holds_lock else lambda text: None
    if holds_lock:
        status.waiting_for("Preparing the data")
    if root.exists():
        make_private(root)
        if holds_lock:
            _delete_leftovers(root)
    if files := plan.files_left_out:
        more = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
        note(f"Left out of training, as validation or test files: {files[0]}{more}.")
    if plan.task.inputs.needs_preparing:
        plan = _prepare_task(plan, run, root, run_folder)
        for text in Findings.of(plan.task.fitted_state).notes():
            note(text)
    if holds_lock and uses_plugin_code(plan):
        ordering.delete_all(root)  # no key shows whether the user's code has changed since
    ordered = ordering.evenly_ordered(plan, root, run, note, is_shared)
    return replace(ordered, unshuffled=plan.sources, is_prepared=True)


def _run_served_by(root: Location, plan: Plan) -> RunFolder | None:
    """The run, sweep or trial that `root` belongs to. A job that keeps nothing, such as `time`, has none."""
    if not plan.config.run.dir or root.name != _PREPARED:
        return None
    folder = RunFolder.of(plan.config)
    return folder if root.parent in (folder.root, folder.root.parent.parent) else None


def _delete_leftovers(root: Location) -> None:
    """Delete the drafts and the unfinished work of a process that was killed."""
    for child, info in root.children().items():
        if child.name.startswith("."):
            child.delete()
        elif child.name.startswith(ordering.PREFIX):
            ordering.delete_unfinished_copies(child)
        elif info.is_file:
            continue
        elif (child / _DONE).exists():
            for scratch in child.children():
                if scratch.name.startswith("."):
                    scratch.delete()
        else:
            child.delete()


def _prepare_task(plan: Plan, run: RunWork, root: Location, run_folder: RunFolder | None) -> Plan:
    """The plan with a task that has its fitted state, and with the sources that this task reads.

    A resumed run keeps the state of its checkpoint and the files that it began with, even if preparing again would give
    others.
    """
    config = plan.config
    resumed_state = _fitted_state_of_checkpoint(run_folder) if run_folder else None
    inherited: FittedState = {}
    if config.train.init_from:  # a checkpoint's fitted state includes that of init_from, which may be gone by now
        inherited = find_model(config.train.init_from).fitted_state() if resumed_state is None else resumed_state
    original_folder = _folder_of_resumed(run_folder, root, resumed_state) if run_folder and resumed_state else None
    if resumed_state is not None and original_folder is None and not plan.task.inputs.prepares_files:
        return _with_task(plan, resumed_state, folders={})  # preparing again could only refuse what was once accepted
    folder = original_folder or _prepared_afresh(plan, inherited, root, run)
    if run_folder:
        make_private(run_folder.root / _PREPARED)
        (run_folder.root / _PREPARED / _USED).write_json({"folder": folder.name})

    done = _read_done(folder)
    folders = {name: folder / name for name in done.folders}
    if original_folder and folders:  # the test input may change between the starts of a run
        folders.pop("test", None)
        if "test" in plan.inputs:
            current = _prepared_afresh(plan, inherited, root, run)
            if "test" in _read_done(current).folders:
                folders["test"] = current / "test"
    plan = replace(plan, bad_rows=done.bad_rows, left_out=done.left_out)
    return _with_task(plan, resumed_state or _read_fitted_state(folder), folders)


def _with_task(plan: Plan, fitted_state: FittedState, folders: dict[str, Location]) -> Plan:
    """The plan with a task of this fitted state, which reads the prepared `folders` if there are any."""
    config = plan.config
    task = config.build_task(fitted_state)
    sources, _ = without_scored_files(task.inputs.open_all(config.data, config.seed, folders), config.data)
    return replace(plan, task=task).reading(sources)


def _prepared_afresh(plan: Plan, inherited: FittedState, root: Location, run: RunWork) -> Location:
    """The folder for these inputs and settings. The task fills it, unless it has done so before."""
    config = plan.config
    fingerprints = [list(source.fingerprints.items()) for source in plan.inputs.values()]
    settings = config.data.model_dump(exclude={"shuffle"})
    joins = plan.task.inputs.joins
    folder = root / digest(fingerprints, inherited, config.task, config.features, settings, joins and joins.cache_key())
    if not (folder / _DONE).exists():
        make_private(root)
        rejects = Rejects(plan.inputs.values(), config.data.max_bad_rows)
        prepared = config.build_task(inherited).inputs.prepare(plan.inputs, config.data, folder, rejects, run)
        (folder / _FITTED_STATE).write(safetensors.numpy.save(prepared.fitted_state))
        bad_rows = list(map(astuple, rejects.rows))
        (folder / _DONE).write_json({"folders": prepared.folders, "left_out": prepared.left_out, "bad_rows": bad_rows})
    return folder


def _fitted_state_of_checkpoint(run_folder: RunFolder) -> FittedState | None:
    """The fitted state in a run's first readable checkpoint, if it has one."""
    for step in run_folder.checkpoint_steps():
        with suppress(Damaged):
            return Snapshot.open(run_folder.checkpoint(step)).fitted_state()
    return None


def _folder_of_resumed(run_folder: RunFolder, root: Location, fitted_state: FittedState) -> Location | None:
    """The prepared folder that a resumed run began with, if it is still there.

    Runs of format 1 did not record its name. For those it is the newest folder with the checkpoint's fitted state.
    """
    used = run_folder.root / _PREPARED / _USED
    if used.exists():
        folder = root / used.read_json()["folder"]
        return folder if (folder / _DONE).exists() else None
    records = [child / _DONE for child, info in root.children().items() if not info.is_file]
    saved_at = {record.parent: record.info().mtime_ns or 0 for record in records if record.exists()}
    # A resumed sweep has prepared again by now, and named that folder as its own. A trial's is the earlier one.
    of_sweep = (root / _USED).read_json()["folder"] if (root / _USED).exists() else None
    for folder in sorted(saved_at, key=lambda child: (child.name == of_sweep, -saved_at[child])):
        stored = _read_fitted_state(folder)
        if stored.keys() == fitted_state.keys() and all(
            np.array_equal(stored[name], fitted_state[name]) for name in fitted_state
        ):
            return folder
    return None


def _read_done(folder: Location) -> _Done:
    record = (folder / _DONE).read_json()
    return _Done(record["folders"], record["left_out"], [BadRow(*fields) for fields in record["bad_rows"]])


def _read_fitted_state(folder: Location) -> FittedState:
    return safetensors.numpy.load((folder / _FITTED_STATE).read())
