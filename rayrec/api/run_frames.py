"""Keeping a run's frames in its folder, so that all workers, trials and resumes read the same rows."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rayrec.api.frames import have_same_rows, is_query, store
from rayrec.checkpoints import lock
from rayrec.checkpoints.run_folder import RunFolder
from rayrec.config.keys import may_change_on_resume, names_input
from rayrec.config.loading import flatten
from rayrec.config.schema import Config
from rayrec.data.frames.layout import parts_in, shown_name
from rayrec.errors import UserError
from rayrec.settings import as_list
from rayrec.storage import Location
from rayrec.sweeps.folder import SweepFolder, holds_work
from rayrec.training.monitor import say

FRAMES = "frames"
"""The folder for them, within that of the run."""

_executed: weakref.WeakValueDictionary[Location, Any] = weakref.WeakValueDictionary()
"""The queries that this process has stored, by their folders. A repeated call does not execute one again."""


@contextmanager
def kept_in_run(frames: Mapping[Location, Any], config: Config, is_sweep: bool, address: str | None) -> Iterator[None]:
    """Store each frame in its folder, for the run that the block then starts.

    A run that resumes keeps the copies that it began with, and refuses other rows. If a run is refused, the copies
    that were made for it are deleted.
    """
    root = RunFolder.of(config).root
    for folder in frames:
        if not _key_of(folder).startswith("tune.space.") and not names_input(config, _key_of(folder)):
            raise UserError(f"{_key_of(folder)} takes no data, but was given a frame.")
    if is_sweep:
        SweepFolder(root).read_identity()
    else:
        RunFolder(root).check_is_ours()
    was_new = not root.exists() or not root.children()
    is_resumed = holds_work(root)
    added: list[Location] = []
    try:
        with lock.hold(root, lambda: None):
            for folder, frame in frames.items():
                may_change = all(may_change_on_resume(config, key) for key in _keys_naming(folder, config))
                if not is_resumed or not (may_change or parts_in(folder)):
                    added.append(folder)
                if is_resumed:
                    _store_for_resume(frame, folder, may_change, address)
                else:
                    folder.delete()
                    _store(frame, folder, address)
        yield
    except BaseException as error:
        has_begun = any((root / name).exists() for name in ("run.json", "sweep.json"))
        if not has_begun or (is_resumed and isinstance(error, UserError)):
            _clear_away(added, root, was_new)
        raise


def _key_of(folder: Location) -> str:
    """The config key that a frame was given for, without its place in a list."""
    return shown_name(folder.path).partition("(")[0]


def _keys_naming(folder: Location, config: Config) -> list[str]:
    """All the keys that a frame was given for."""
    others = [key for key, value in flatten(config.as_dict()) if str(folder) in as_list(value)]
    return [_key_of(folder), *others]


def _store(frame: Any, folder: Location, address: str | None) -> None:
    _executed.pop(folder, None)
    store(frame, folder, address)
    _remember(frame, folder)


def _remember(frame: Any, folder: Location) -> None:
    if is_query(frame):
        with suppress(TypeError):  # some classes allow no weak reference
            _executed[folder] = frame


def _store_for_resume(frame: Any, folder: Location, may_change: bool, address: str | None) -> None:
    """Leave the stored copy as it is if it holds the rows of `frame`. Otherwise replace it, if that is allowed."""
    name = shown_name(folder.path)
    root = folder.parent.parent
    if parts_in(folder) and _executed.get(folder) is frame:
        say(f"{name} has been executed for this run before, and the run goes on with those rows.")
        return
    drafts = folder.parent / ".drafts"
    draft = drafts / folder.name
    drafts.delete()
    try:
        store(frame, draft, address)
        if not parts_in(folder) or not have_same_rows(frame, draft, folder, address):
            if parts_in(folder) and not may_change:
                raise UserError(
                    f"The input of the run in {root} is not as it was: {name} holds other rows than the run began "
                    f"with. To go on with its stored rows, give {root / 'config.yaml'} as the config. For the new "
                    "rows, start a new run.dir with train.init_from set to this one."
                )
            folder.delete()
            _move(draft, folder)
        _remember(frame, folder)
    finally:
        drafts.delete()


def _move(draft: Location, folder: Location) -> None:
    if folder.is_local:
        return draft.move(folder)
    for part in parts_in(draft):
        part.move(folder / part.name)


def _clear_away(folders: list[Location], root: Location, was_new: bool) -> None:
    """Delete copies that no run reads, and what else was made for them in a folder that was empty."""
    with suppress(OSError, UserError):
        for folder in folders:
            folder.delete()
        if root.is_local:
            Path(root.path, FRAMES).rmdir()
            if was_new and folders and [child.name for child in root.children()] == [".lock"]:
                (root / ".lock").delete()
