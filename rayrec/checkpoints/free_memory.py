"""How much host memory a worker may take for the copy of a checkpoint."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
# The rest is left to the uploading threads, the readers and growing tables. Ray kills workers on a nearly full node.
_SHARE_FOR_COPIES = 0.5


class FreeMemory(NamedTuple):
    """The bytes that one process could still allocate, and the names by which to tell who shares them."""

    machine: str
    on_machine: int
    container: str
    in_container: int
    """At most `on_machine`. Without a limit on the container, the two are equal."""

    @classmethod
    def here(cls) -> "FreeMemory":
        on_machine = psutil.virtual_memory().available
        machine = container = socket.gethostname()
        with suppress(OSError):  # containers on one machine have their own host names, but one kernel
            machine = (_PROC / "sys/kernel/random/boot_id").read_text()
        return cls(machine, on_machine, container, min([on_machine, *_room_in_cgroups()]))


def copy_allowance(own: FreeMemory, all_ranks: Sequence[FreeMemory]) -> int:
    """The bytes that one rank may fill with a copy, if all ranks do so at once."""
    ranks_on_machine = sum(other.machine == own.machine for other in all_ranks)
    ranks_in_container = sum((other.machine, other.container) == (own.machine, own.container) for other in all_ranks)
    return int(_SHARE_FOR_COPIES * min(own.on_machine / ranks_on_machine, own.in_container / ranks_in_container))


def _room_in_cgroups() -> Iterator[int]:
    """What is left under each of Linux's limits on this process's memory, of which psutil knows nothing."""
    try:
        memberships = (_PROC / "self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers:  # cgroups version 2
            root, files = _CGROUPS, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            root, files = _CGROUPS / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        cgroup = Path(name.lstrip("/"))
        for level in [cgroup, *cgroup.parents]:
            with suppress(OSError, ValueError):  # a container does not see every level, and "max" means no limit
                yield _room_in(root / level, *files)


def _room_in(cgroup: Path, limit_file: str, usage_file: str, cache_statistic: str) -> int:
    """A cgroup's limit less its use. Cached files that are not in use count as free, since the kernel drops them."""
    room = int((cgroup / limit_file).read_text()) - int((cgroup / usage_file).read_text())
    with suppress(OSError, KeyError):
        statistics = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        room += int(statistics[cache_statistic])
    return max(0, room)
