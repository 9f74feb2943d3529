"""The collectives, through gloo and through shared memory, against results worked out in one process."""

import multiprocessing
import os
import pickle

import numpy as np
import pytest
import torch

from rayrec.distributed.agreement import on_rank_zero
from rayrec.distributed.process_group import ProcessGroup
from rayrec.distributed.shared_memory import SharedMemory
from rayrec.errors import PeerLost

ROUNDS = 5  # more than the two outboxes that shared memory uses in turn
needs_memfd = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="shared memory is used only on Linux")


def message(number, sender, receiver):
    """Up to two rows, and sometimes none, that say where they came from."""
    return [[number, sender, receiver]] * ((number + sender * receiver) % 3)


def run_collectives(group):
    results = []
    for number in range(ROUNDS):
        parts = [message(number, group.rank, receiver) for receiver in range(group.size)]
        sent = [len(part) for part in parts]
        rows = torch.tensor([row for part in parts for row in part], dtype=torch.int64).view(-1, 3)
        received = group.all_to_all(rows, sent, group.all_to_all_counts(sent))
        summed = group.all_reduce(torch.tensor([float(group.rank), number]))
        results.append((received.tolist(), summed.tolist()))
    objects = group.all_gather(group.rank), group.gather(group.rank), on_rank_zero(group, lambda: group.rank + 7)
    return results, objects, group._shared_memory is not None


@pytest.mark.parametrize("one_machine", [False, pytest.param(True, marks=needs_memfd)])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_rank_gets_what_was_sent(ranks, size, one_machine):
    everyone = list(range(size))
    for rank, (results, objects, shares_memory) in enumerate(ranks.run(size, run_collectives, one_machine)):
        assert results == [
            ([row for sender in everyone for row in message(number, sender, rank)], [sum(everyone), size * number])
            for number in range(ROUNDS)
        ]
        assert objects == (everyone, everyone if rank == 0 else [], 7)
        assert shares_memory == (one_machine and size > 1)


def connect_two(rank, pipe):
    def all_gather(value):
        pipe.send(value)
        other = pipe.recv()
        return [value, other] if rank == 0 else [other, value]

    return SharedMemory.connect(rank, 2, all_gather)


@needs_memfd
def test_shared_memory_notices_a_peer_that_has_gone():
    spawn = multiprocessing.get_context("spawn")
    here, there = spawn.Pipe()
    peer = spawn.Process(target=connect_two, args=(1, there))
    peer.start()
    there.close()
    connection = connect_two(0, here)
    peer.join()
    with pytest.raises(PeerLost):
        connection.all_reduce(np.ones(3, np.float32))


def test_a_pickled_group_of_one_puts_arrays_on_its_device():
    array = np.arange(3)
    assert pickle.loads(pickle.dumps(ProcessGroup(device="meta"))).to_device(array).is_meta
    assert np.shares_memory(ProcessGroup().to_device(array).numpy(), array)
    with pytest.raises(TypeError, match="several workers"):
        pickle.dumps(ProcessGroup(0, 2))
