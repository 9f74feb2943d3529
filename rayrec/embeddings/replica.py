"""The small tables of a collection that every rank holds whole, so that their ids need not be exchanged."""

from collections.abc import Mapping

import numpy as np
import torch

from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.routing import owners
from rayrec.embeddings.shards import Shard
from rayrec.embeddings.spec import Collection
from rayrec.optim.row_store import RowStore

NOT_REPLICATED = -1


class Replica:
    """A rank's copy of the tables with fewer than `limit` rows.

    Their rows keep their places in the shards too, so checkpoints need not know which tables were replicated.
    """

    def __init__(self, collection: Collection, limit: int, widths: Mapping[str, int], group: ProcessGroup) -> None:
        self._group = group
        sizes = np.where((collection.table_rows < limit) & (group.size > 1), collection.table_rows, 0)
        self.starts = np.where(sizes > 0, np.cumsum(sizes) - sizes, NOT_REPLICATED)
        """For each table, where its rows start in `store`."""
        # The key of each row of `store`.
        self._keys = np.arange(sizes.sum()) + np.repeat(collection.offsets - self.starts, sizes)
        self.store = RowStore(len(self._keys), widths, group.device)

    def __len__(self) -> int:
        return len(self._keys)

    def copy_to(self, shard: Shard) -> None:
        """Bring this rank's shard up to date, before it is saved."""
        places, rows = self._owned_rows(shard)
        for name, array in self.store.arrays.items():
            shard.store.write(name, torch.from_numpy(rows), array[places])

    def gather_from(self, shard: Shard) -> None:
        """Fill the copy from the shards of all ranks. It is a collective."""
        if not len(self):
            return
        places, rows = self._owned_rows(shard)
        for name, array in self.store.arrays.items():
            array.zero_()
            self.store.write(name, torch.from_numpy(places), torch.from_numpy(shard.store.read(name, rows)))
            self._group.all_reduce(array)

    def _owned_rows(self, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
        """The replicated rows that this rank owns: their places in `store`, and in its shard."""
        places = np.flatnonzero(owners(self._keys, self._group.size) == self._group.rank)
        return places, shard.find(self._keys[places])
