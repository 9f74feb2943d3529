"""Writing a folder of Parquet parts, each by the task that made its rows.

Tasks write drafts into a hidden folder within the output. Only when all have succeeded do the drafts take the place of
an earlier output. An object store cannot do that in one step, and most readers ignore `_SUCCESS`. So whenever the
folder is not whole it holds a file that is named like a part but is no Parquet, on which every reader fails.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple
from uuid import uuid4

import pyarrow as pa

from rayrec.config.input_names import resolved
from rayrec.data.files import InputFile
from rayrec.errors import UserError
from rayrec.inference.output import TEXT_OR_TABLES, write_tables
from rayrec.inference.protected import check_is_no_input, check_is_no_stored_work
from rayrec.storage import Location, absolute_output

SUCCESS = "_SUCCESS"
UNFINISHED = "UNFINISHED.rayrec.parquet"
_NOTICE = b"rayrec predict is writing this folder, or was stopped while it did. The predictions are not whole.\n"
# These names are all that tells rayrec's files from others. A list of them in the folder would trip up Polars.
_PART = re.compile(r"part-\d+-[0-9a-f]{8}\.rayrec\.parquet")
_DRAFTS = re.compile(r"_rayrec-drafts-[0-9a-f]{8}")
_OPEN = "open"
_THREADS = 16


def names_folder(name: str) -> bool:
    """Whether an output is meant as a folder: it ends in a slash, has no ending, or is a folder already."""
    location = Location.of(absolute_output(name))
    if name.partition("?")[0].endswith("/") or "." not in location.name:
        return True
    return not location.name.lower().endswith(TEXT_OR_TABLES) and location.exists() and not location.info().is_file


class Draft(NamedTuple):
    """A part that a task has written."""

    location: Location
    num_rows: int


@dataclass(frozen=True)
class Drafts:
    """The hidden folder of one command's drafts. It is sent to the tasks."""

    folder: Location

    def write(self, tables: Iterable[pa.Table]) -> Draft | None:
        """Write the tables as one draft, or nothing if there are none. A task that is run again gets a new name."""
        if not (self.folder / _OPEN).exists():
            raise UserError(
                f"A task cannot see {self.folder}. On several nodes the output must be on shared storage, such as NFS "
                "or S3, and only one command at a time may write it."
            )
        location = self.folder / uuid4().hex
        with location.create() as file:
            num_rows = write_tables(file, tables, "parquet")
        return None if num_rows is None else Draft(location, num_rows)


class PartsOutput:
    """A folder that a command is about to fill, checked so that it holds nothing but an earlier output."""

    def __init__(self, name: str, inputs: Sequence[InputFile], protected: Iterable[str] = ()) -> None:
        """`protected` names further files, folders and globs that must neither lose nor gain a file."""
        self.location = Location.of(absolute_output(name))
        self._id = uuid4().hex[:8]
        if self.location.info().is_file:
            raise UserError(f"{self.location} is a file, so it cannot hold parts. Write somewhere else.")
        if self.location.name.lower().endswith((".csv", ".txt")):
            raise UserError(f"The parts in a folder are Parquet. For one file, leave out the slash: {name}")
        real = resolved(self.location)
        if held := next((file for file in inputs if resolved(file.location).is_within(real)), None):
            raise UserError(f"{self.location} holds the input {held}. Write somewhere else.")
        protected = list(protected)
        for part in [self._part(0, 1), *self._earlier_parts()[:1]]:
            check_is_no_input(part, protected)
        check_is_no_stored_work(self._part(0, 1))

    @contextmanager
    def drafting(self) -> Iterator[Drafts]:
        """Where tasks may write until the block ends. Without a `commit`, an earlier output is left as it was."""
        existed = self.location.exists()
        drafts = self.location / f"_rayrec-drafts-{self._id}"
        try:
            if not self._earlier_parts():  # or the folder would read as an output without rows
                (self.location / UNFINISHED).write(_NOTICE)
            (drafts / _OPEN).write(b"")
            yield Drafts(drafts)
        finally:
            with suppress(OSError, UserError):  # the error that ended the block says more
                self._clean_up(drafts, existed)

    def commit(self, drafts: Sequence[Draft]) -> None:
        """Make the drafts the folder's parts, in this order, in place of all earlier ones."""
        if not drafts:
            raise UserError("The input holds no rows.")
        own_folder = drafts[0].location.parent
        overtaken = UserError(f"Another command wrote {self.location} at the same time. Run this one again.")
        if not {draft.location for draft in drafts} <= own_folder.children().keys():
            raise overtaken
        earlier = self._earlier_parts()
        other_drafts = [child for child in self.location.children() if _DRAFTS.fullmatch(child.name)]
        other_drafts.remove(own_folder)
        parts = [self._part(number, len(drafts)) for number in range(len(drafts))]

        (self.location / UNFINISHED).write(_NOTICE)
        (self.location / SUCCESS).delete()
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(Location.delete, other_drafts + earlier))
            list(pool.map(Location.move, [draft.location for draft in drafts], parts))
        if self._earlier_parts() != parts:
            (self.location / UNFINISHED).write(_NOTICE)
            raise overtaken
        own_folder.delete()
        (self.location / UNFINISHED).delete()
        (self.location / SUCCESS).write(b"")

    def _part(self, number: int, count: int) -> Location:
        return self.location / f"part-{number:0{max(5, len(str(count)))}}-{self._id}.rayrec.parquet"

    def _earlier_parts(self) -> list[Location]:
        """The parts that the folder holds now. Refuses a folder with anything else that a reader would see."""
        parts = []
        for child, info in self.location.children().items():
            if info.is_file and _PART.fullmatch(child.name):
                parts.append(child)
                continue
            is_own = info.is_file and (child.name == UNFINISHED or (child.name == SUCCESS and not info.size))
            if not (is_own or _DRAFTS.fullmatch(child.name) or child.name.startswith(".")):
                raise UserError(
                    f"{self.location} holds {child.name}, which rayrec predict did not write. Name a new or empty "
                    "folder, or one with earlier predictions alone."
                )
        return parts

    def _clean_up(self, drafts: Location, existed: bool) -> None:
        """Delete the drafts and, if nothing else was written, the notice and a folder that was made for them."""
        drafts.delete()
        names = [child.name for child in self.location.children()]
        if any(_PART.fullmatch(name) or _DRAFTS.fullmatch(name) for name in names):
            return
        (self.location / UNFINISHED).delete()
        if not existed and self.location.is_local:
            os.rmdir(self.location.path)
