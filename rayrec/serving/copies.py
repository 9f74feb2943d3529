"""The copies of models that servers map, shared by all of a user's servers on a machine.

A mapping shows whatever is written to its file, and reading it ends the process once the file is cut short. So a server
maps a copy that nothing else writes to. Each process that uses a copy holds a shared lock on its folder, which the
system releases when the process dies. A copy that nobody holds is deleted.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rayrec.checkpoints.parallel import map_in_threads, threads_for
from rayrec.errors import Unavailable, UserError
from rayrec.serving.sighting import Sighting
from rayrec.storage import Location

_CHUNK_BYTES = 2**18


@contextmanager
def private_copy(sighting: Sighting) -> Iterator[Location]:
    """A local folder with the files of a model, which lasts for the length of the block. They are not checked."""
    root = _root()
    _delete_unused(root)
    folder = root / sighting.identity
    with _locked(root):
        folder.mkdir(exist_ok=True)
        in_use = os.open(folder, os.O_RDONLY)
        fcntl.flock(in_use, fcntl.LOCK_SH)
    try:
        (folder / ".filling").touch()
        with _locked(folder / ".filling"):  # of several replicas, one copies and the others wait
            _fill(folder, sighting)
        yield Location.of(folder)
    finally:
        os.close(in_use)
        with suppress(FileNotFoundError):  # something has cleaned up the temporary folder
            _delete_unused(root)


def _root() -> Path:
    """The folder of this user's copies."""
    root = Path(tempfile.gettempdir(), f"rayrec-models-{os.getuid()}")
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = root.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise UserError(f"Other users have access to {root}, where models are copied. Remove it, or set TMPDIR.")
    return root


def _fill(folder: Path, sighting: Sighting) -> None:
    """Copy the files that no other process has copied in full."""
    source = sighting.snapshot.folder
    present = {file.name: file.stat().st_size for file in folder.iterdir()}
    wanted = {name: file.size for name, file in sighting.files.items() if present.get(name) != file.size}
    if (free := shutil.disk_usage(folder).free) < (needed := sum(wanted.values())):
        raise Unavailable(
            f"A copy of {source} needs {needed / 1e9:.1f} GB, but {folder.parent} has {free / 1e9:.1f} GB free. "
            "Set TMPDIR to a larger disk."
        )

    def copy(name: str) -> None:
        (folder / name).unlink(missing_ok=True)
        with (source / name).open() as original, open(folder / name, "xb") as target:
            shutil.copyfileobj(original, target, _CHUNK_BYTES)

    if source.is_local:
        for name in wanted:  # in this thread, which takes turns with the requests
            copy(name)
    else:
        for _ in map_in_threads(copy, wanted, threads_for(source)):
            pass


def _delete_unused(root: Path) -> None:
    """Delete the copies that no process holds, those of killed ones too."""
    with _locked(root):
        for folder in root.iterdir():
            with suppress(BlockingIOError), _locked(folder, fcntl.LOCK_NB):
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(path: Path, flags: int = 0) -> Iterator[None]:
    """Hold the exclusive lock of a file or folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)
