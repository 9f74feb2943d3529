"""Making sure, before a run, that every node sees the driver's files."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple
from uuid import uuid4

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayrec.data.files import InputFile
from rayrec.errors import UserError
from rayrec.storage import Location

_CHECKED_FILES = 200  # of more, an evenly spread sample is checked


class _ExpectedFile(NamedTuple):
    location: Location
    size: int
    name: str  # for the message


def check_visible(files: Sequence[InputFile], folders: Iterable[Location] = ()) -> None:
    """Refuse files and folders that some node with CPUs cannot see.

    A marker is written to each of `folders`, so a folder of the same name on another disk does not count.
    """
    here = ray.get_runtime_context().get_node_id()
    others = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here and node["Resources"].get("CPU")]
    if not others:
        return
    markers = [folder / f".seen-{uuid4().hex}" for folder in folders]
    sample = files[:: len(files) // _CHECKED_FILES + 1]
    expected = [_ExpectedFile(file.location, file.size, str(file)) for file in sample]
    expected += [_ExpectedFile(marker, 1, str(marker.parent)) for marker in markers]
    look = ray.remote(num_cpus=0, max_retries=0)(_first_unseen)
    try:
        for marker in markers:
            marker.write(b"\n")
        placements = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in others]
        answers = [look.options(scheduling_strategy=placement).remote(expected) for placement in placements]
        for node, answer in zip(others, answers, strict=True):
            if unseen := _answer(answer, node["NodeManagerAddress"]):
                raise UserError(
                    f"Node {node['NodeManagerAddress']} cannot see {unseen}. On several nodes, data and run folders "
                    "must be on shared storage, such as NFS or S3, and each node needs its own credentials."
                )
    finally:
        for marker in markers:
            marker.delete()


def _answer(answer: ray.ObjectRef, address: str) -> str | None:
    """Wait for the result of `_first_unseen` from the node at `address`."""
    try:
        return ray.get(answer)
    except ray.exceptions.RayTaskError as error:
        cause = str(error.cause).strip().splitlines()[-1]
        raise UserError(f"Node {address} cannot run rayrec ({cause}). `rayrec submit` ships it.") from None
    except ray.exceptions.RayError:
        return None  # the node has just died, and will get no work


def _first_unseen(expected: list[_ExpectedFile]) -> str | None:
    """The name of the first file that this node lacks or sees with another size, if there is one."""
    for location, size, name in expected:
        try:
            if location.info().size != size:
                return name
        except (OSError, UserError):
            return name
    return None
