"""A shard: the rows of a collection that one rank owns. Rank r of n owns the keys that are r modulo n."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch

from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.initial_values import initial_values
from rayrec.embeddings.row_cache import RowCache, default_cache_rows
from rayrec.embeddings.spec import Collection
from rayrec.optim.row_store import WEIGHTS, RowStore

Arrays = dict[str, np.ndarray]
"""The content of one stored part: KEYS, and other arrays with a row for each key."""
KEYS = "keys"
PART_BYTES = 2**24  # of the weights in one part, which bounds the memory that saving and loading need

WAITING = "waiting"
"""An array beside the weights of a shared table: how often the leading feature has yet to meet each row's id before it
reads that row in training. See `Ids.leading`."""
SIGHTINGS_TO_READ = 3


class Shard(ABC):
    """Maps keys to rows of a RowStore, and moves them in and out in parts of bounded size.

    Every row has its place in `home`. Lookups and updates work on `store`, which is `home` itself or, for rows that are
    kept on the host, a cache of them on the device. With a cache, finding rows moves them, so only the thread that
    trains may do it.
    """

    needs_counts = False
    """Whether `find_for_training` must be told how often each key occurs."""

    def __init__(
        self,
        num_rows: int,
        collection: Collection,
        config: EmbeddingsConfig,
        widths: Mapping[str, int],
        group: ProcessGroup,
        seed: int,
    ) -> None:
        """`widths` names the arrays of the store: the weights, and in training the optimizer's state."""
        self.collection = collection
        self.config = config
        self.group = group
        self.seed = seed
        device = group.device if config.placement == "device" else torch.device("cpu")
        folder = Path(config.disk_dir or Path.home() / ".cache" / "rayrec") if config.placement == "disk" else None
        self.home = RowStore(num_rows, widths, device, folder)
        cache_rows = self._cache_rows(row_bytes=4 * sum(widths.values()))
        self._cache = RowCache(self.home, cache_rows, group.device) if cache_rows else None
        self.store = self.home if self._cache is None else self._cache.store
        self.part_rows = max(1, PART_BYTES // (4 * collection.dim))

    def _cache_rows(self, row_bytes: int) -> int:
        """How many rows the cache may hold, or 0 for no cache."""
        if self.config.placement == "device" or not len(self.home):
            return 0
        if self.config.cache_rows is None:
            return default_cache_rows(row_bytes, self.group.device)
        return self.config.cache_rows

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The rows in `store` of this rank's `keys`, which a cache keeps until the next call. Nothing is created."""
        rows = self._home_rows(keys)
        return rows if self._cache is None else self._cache.fetch(rows, for_update=False)

    @abstractmethod
    def _home_rows(self, keys: np.ndarray) -> np.ndarray:
        """The rows in `home` of this rank's `keys`."""

    def initial_values(self, table: int, ids: np.ndarray) -> np.ndarray:
        """The first vectors of some ids of the collection's table at the place `table`."""
        number = self.collection.first_number + table
        bound = self.collection.init_range(table, self.config.init_range)
        return initial_values(self.seed, number, ids, self.collection.dim, bound)

    def find_for_training(self, keys: np.ndarray, counts: np.ndarray | None, leading: np.ndarray | None) -> np.ndarray:
        """Like `find`, but a dynamic shard may create rows, and the result is valid until `after_update`.

        `counts` says how often each key occurs in all ranks' batches, and `leading` how often as a leading id.
        """
        rows = self._home_rows_for_training(keys, counts, leading)
        return rows if self._cache is None else self._cache.fetch(rows, for_update=True)

    def _home_rows_for_training(
        self, keys: np.ndarray, counts: np.ndarray | None, leading: np.ndarray | None
    ) -> np.ndarray:
        return self._home_rows(keys)

    def count_down(self, rows: torch.Tensor, leading: torch.Tensor) -> torch.Tensor:
        """Take the `leading` sightings off the WAITING of `rows`, and return what is left as [rows, 1]."""
        left = (self.store.arrays[WAITING].index_select(0, rows) - leading[:, None]).clamp_(min=0)
        self.store.write(WAITING, rows, left)
        return left

    def after_update(self) -> None:
        """Called after the optimizer has changed the rows."""
        if self._cache is not None:
            self._cache.end_step()

    def initialize(self) -> None:  # noqa: B027
        """Give the rows that exist from the start their initial values."""

    def clear(self) -> None:  # noqa: B027
        """Forget whatever loading another snapshot would not overwrite."""

    def _empty_cache(self) -> None:
        """Make `home` the only copy of every row, before rows are changed there."""
        if self._cache is not None:
            self._cache.evict_all()

    @abstractmethod
    def key_parts(self) -> Iterator[np.ndarray]:
        """Every key that has a row, ascending, in parts of at most `part_rows`."""

    def parts(self) -> Iterator[tuple[Arrays, Arrays]]:
        """The shard in parts, each a pair of the weights and the state that only further training needs.

        Each of the two is either empty or holds KEYS.
        """
        if self._cache is not None:
            self._cache.flush()
        for keys in self.key_parts():
            rows = self._home_rows(keys)
            state = {name: self.home.read(name, rows) for name in self.home.arrays}
            weights = {KEYS: keys, WEIGHTS: state.pop(WEIGHTS)}
            yield weights, (state | {KEYS: keys} if state else {})

    def load(self, part: Arrays) -> None:
        """Take in arrays from `parts`, already narrowed to this rank's keys."""
        self._empty_cache()
        rows = torch.from_numpy(self._home_rows(part[KEYS]))
        for name in part.keys() & self.home.arrays.keys():
            self.home.write(name, rows, torch.from_numpy(part[name]))


class FixedShard(Shard):
    """A shard of tables whose sizes are known. With n ranks, key k lies in row k // n."""

    def __init__(
        self,
        collection: Collection,
        config: EmbeddingsConfig,
        widths: Mapping[str, int],
        group: ProcessGroup,
        seed: int,
    ) -> None:
        self.offsets = np.cumsum([0, *collection.table_rows])
        self._keys = range(group.rank, self.offsets[-1], group.size)
        super().__init__(len(self._keys), collection, config, widths, group, seed)

    def _home_rows(self, keys: np.ndarray) -> np.ndarray:
        return keys if self.group.size == 1 else keys // self.group.size

    def initialize(self) -> None:
        self._empty_cache()
        if WAITING in self.home.arrays:
            self.home.arrays[WAITING].fill_(SIGHTINGS_TO_READ)
        # For each table, the first of this rank's rows that belongs to it.
        first_rows = (self.offsets - self.group.rank + self.group.size - 1) // self.group.size
        block_rows = max(1, self.part_rows // 16)  # small enough to stay in the cache
        for table, offset in enumerate(self.offsets[:-1]):
            spec = self.collection.tables[table]
            given = spec.given_rows(self.seed) if spec.given_rows else None
            for start in range(first_rows[table], first_rows[table + 1], block_rows):
                stop = min(start + block_rows, first_rows[table + 1])
                ids = _as_array(self._keys[start:stop]) - offset
                values = self.initial_values(table, ids)
                if given:
                    given.overwrite(ids, values)
                self.home.weights[start:stop] = torch.from_numpy(values)

    def key_parts(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self._keys), self.part_rows):
            yield _as_array(self._keys[start : start + self.part_rows])


def _as_array(keys: range) -> np.ndarray:
    return np.arange(keys.start, keys.stop, keys.step)
