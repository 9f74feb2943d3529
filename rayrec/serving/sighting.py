"""Looking at what a model's name stands for at this moment, cheaply enough to do so every second."""

import os
from typing import NamedTuple

from rayrec.checkpoints.manifest import MANIFEST, Damaged, checksum
from rayrec.checkpoints.run_folder import find_model
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.storage import Location


class StoredFile(NamedTuple):
    """A file of a model. Writing to it or replacing it changes `changed_ns`."""

    size: int
    changed_ns: int


class Sighting(NamedTuple):
    """A stored model as it was seen once. It may yet prove to be damaged."""

    snapshot: Snapshot
    """Its folder is named without links, so it stays the same folder when a link moves."""
    identity: str
    """A digest of the manifest and the other records, such as the index's. Their checksums cover all other files."""
    files: dict[str, StoredFile]
    """The files that are there, without those that only further training needs."""

    @property
    def num_bytes(self) -> int:
        return sum(file.size for file in self.files.values())

    def check_has_all_files(self) -> None:
        """Raise Damaged if a file of the model is absent, before any time is spent on the others."""
        for name, entry in self.snapshot.manifest["files"].items():
            if entry["role"] != "state" and name not in self.files:
                raise Damaged(f"{self.snapshot.folder / name} is missing.")


def look_at(name: Location) -> Sighting:
    """The model that `name` stands for. Raises UserError if there is none, or OSError."""
    snapshot = find_model(without_links(name))
    if (folder := without_links(snapshot.folder)) != snapshot.folder:
        snapshot = Snapshot.open(folder)
    listed = snapshot.manifest["files"]
    for_training = {name for name, entry in listed.items() if entry["role"] == "state"}
    files = {name: file for name, file in _files_in(folder).items() if name not in for_training}
    records = [(folder / name).read() for name in sorted(files.keys() - {MANIFEST, *listed}) if name.endswith(".json")]
    # The manifest is not read again, since it might be another one by now.
    return Sighting(snapshot, checksum(b"".join([repr(snapshot.manifest).encode(), *records])), files)


def without_links(location: Location) -> Location:
    """The place that `location` leads to now."""
    return Location("", os.path.realpath(location.path)) if location.is_local else location


def _files_in(folder: Location) -> dict[str, StoredFile]:
    """The files of a folder by name, without hidden ones, which are drafts."""
    if folder.is_local:
        with os.scandir(folder.path) as entries:
            found = {entry.name: entry.stat() for entry in entries if entry.is_file() and entry.name[0] != "."}
        # Not the time of modification, which `cp -p` and rsync carry over.
        return {name: StoredFile(status.st_size, status.st_ctime_ns) for name, status in found.items()}
    infos = [info for info in folder.children().values() if info.is_file and info.base_name[0] != "."]
    return {info.base_name: StoredFile(info.size, info.mtime_ns or 0) for info in infos}
