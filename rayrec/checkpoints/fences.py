"""Fences: what keeps a process from changing a run folder after another one has taken it over.

A driver may stall and wake after a takeover, and a worker may outlive its driver or its replacement. Each holds a
fence, which `Location` consults before every write and delete in the folder.
"""

import os
import re
from dataclasses import dataclass, replace
from typing import NamedTuple
from uuid import uuid4

from rayrec.errors import UserError
from rayrec.storage import Location


class FolderLost(UserError):
    """This process no longer owns its run folder."""

    def __init__(self, message: str = "Another run took over the run folder, or it is gone.") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class DiskFence:
    """A fence on a disk, where every change is a rename out of or into the owner's folder of drafts.

    A successor removes that folder. From then on the renames fail, however long ago the owner last checked.
    """

    folder: Location
    drafts: Location
    term: str = ""

    @classmethod
    def take(cls, folder: Location, parent: Location | None = None) -> "DiskFence":
        """Shut out all who keep their drafts in `parent`, by default the folder itself, and delete those drafts."""
        parent = parent or folder
        earlier = [child for child in parent.children() if re.fullmatch(r"\.drafts-[0-9a-f]{32}", child.name)]
        fence = cls(folder, parent / f".drafts-{uuid4().hex}")
        try:
            os.mkdir(fence.drafts.path)
        except FileNotFoundError:
            raise FolderLost from None
        for drafts in earlier:
            drafts.discard_through(fence.drafts)
        return fence

    def check(self) -> None:
        if not os.path.isdir(self.drafts.path):
            raise FolderLost

    def for_new_workers(self) -> "DiskFence":
        """A fence that ends with this one, or when these workers are replaced."""
        return DiskFence.take(self.folder, self.drafts)


class Claim(NamedTuple):
    """An entry in the `.owners/` of an object store. No two processes ever write the same one."""

    generation: int
    """A number that is higher than that of every earlier owner."""
    token: str
    event: str
    """`alive` for the heartbeat, `released`, or the number of a set of workers."""

    def file_in(self, folder: Location) -> Location:
        return folder / ".owners" / f"{self.generation:010}-{self.token}-{self.event}"


def claims_on(folder: Location) -> list[Claim]:
    """The claims on a run folder in an object store, oldest first."""
    names = (re.fullmatch(r"(\d+)-(\w+)-(\w+)", child.name) for child in (folder / ".owners").children())
    return sorted(Claim(int(name[1]), name[2], name[3]) for name in names if name)


@dataclass(frozen=True)
class LeaseFence:
    """A fence on an object store, where a write that was checked may still land after a takeover.

    So checkpoints and models carry the writer's `term` in their names, and the late write replaces nobody's work.
    """

    folder: Location
    claim: Claim
    attempt: int = 0
    """Which of the driver's sets of workers holds this fence, from 1. The driver itself has 0."""
    drafts: None = None

    @property
    def term(self) -> str:
        return f"{self.claim.generation:010}-{self.attempt:04}"

    def check(self) -> None:
        claims = claims_on(self.folder)
        is_owner = self.claim in claims and self.claim._replace(event="released") not in claims
        is_replaced = 0 < self.attempt < self._last_attempt(claims)
        if not is_owner or is_replaced or claims[-1].generation > self.claim.generation:
            raise FolderLost

    def for_new_workers(self) -> "LeaseFence":
        """A fence that ends with this one, or when these workers are replaced."""
        self.check()
        attempt = self._last_attempt(claims_on(self.folder)) + 1
        self.claim._replace(event=str(attempt)).file_in(self.folder).write(b"")
        return replace(self, attempt=attempt)

    def _last_attempt(self, claims: list[Claim]) -> int:
        events = [claim.event for claim in claims if claim.token == self.claim.token]
        return max((int(event) for event in events if event.isdigit()), default=0)


RunFence = DiskFence | LeaseFence
