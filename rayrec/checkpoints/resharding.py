"""Loading table rows that were divided among the ranks in another way: one rank reads a part and deals its rows out."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import safetensors.numpy
import torch

from rayrec.checkpoints.manifest import FileEntry
from rayrec.checkpoints.tensor_bytes import to_safetensors
from rayrec.distributed.agreement import on_every_rank
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.routing import owners
from rayrec.embeddings.shards import KEYS, Arrays
from rayrec.tasks.warm_start import CarryOver


def reading_order(files: Mapping[str, FileEntry]) -> list[str]:
    """The first part of every writer, then the second of each, and so on.

    All parts of one writer may belong to one rank now. Were they read together, that rank would get them all at once.
    """
    parts_so_far: Counter[int] = Counter()
    places = {}
    for name, entry in files.items():
        places[name] = (parts_so_far[entry["rank"]], entry["rank"])
        parts_so_far[entry["rank"]] += 1
    return sorted(files, key=places.__getitem__)


def with_present_keys(part: Arrays, collection: str, carry_over: CarryOver) -> Arrays:
    """Those rows of a stored part that a warm start keeps, with the keys that they have now."""
    moved = carry_over.move_rows(collection, part[KEYS])
    return {name: array[moved.kept] for name, array in part.items()} | {KEYS: moved.keys}


def exchange_rows(own_parts: Iterator[Arrays], num_parts: int, group: ProcessGroup) -> Iterator[Arrays]:
    """This rank's rows of `num_parts` parts, of which rank r of n reads the parts r, r + n, and so on.

    It is a collective. In each round every rank deals out one part, and if one cannot be read, all ranks raise.
    """
    if group.size == 1:
        yield from own_parts
        return
    messages: list[np.ndarray] = []

    def read_next_part() -> list[int]:
        messages[:] = _messages_by_owner(next(own_parts, None), group.size)
        return [len(message) for message in messages]

    for _ in range(0, num_parts, group.size):
        sizes = on_every_rank(group, read_next_part)
        received_sizes = [sent[group.rank] for sent in sizes]
        received = group.all_to_all(torch.from_numpy(np.concatenate(messages)), sizes[group.rank], received_sizes)
        messages.clear()
        for message in received.split(received_sizes):
            if len(message):
                yield safetensors.numpy.load(message.numpy().tobytes())


def _messages_by_owner(part: Arrays | None, num_ranks: int) -> list[np.ndarray]:
    """Each rank's rows of `part`. They travel as bytes, because the parts of one round may hold different arrays."""
    messages = [np.empty(0, np.uint8)] * num_ranks
    if part is not None:
        owner_of_row = owners(part[KEYS], num_ranks)
        for rank in np.unique(owner_of_row):
            rows = np.flatnonzero(owner_of_row == rank)
            messages[rank] = to_safetensors({name: array.take(rows, axis=0) for name, array in part.items()})
    return messages
