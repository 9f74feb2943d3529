"""A rank's side of the feed: asking the coordinator for parcels, and fetching them."""

from collections import Counter
from collections.abc import Generator
from contextlib import closing
from typing import Any

import ray

from rayrec.cluster.coordinator import StreamKey
from rayrec.cluster.dealing import Parcel, Placement
from rayrec.cluster.pipeline import unpacked
from rayrec.data.batches import BlockShards, Position
from rayrec.data.loader import prefetch
from rayrec.errors import PeerLost, UserError


class RayLoader:
    """A worker's loader on Ray: it takes this rank's shards out of the parcels for its node."""

    def __init__(self, coordinator: Any, attempt: str, rank: int, placement: Placement) -> None:
        self._coordinator = coordinator
        self._attempt = attempt
        self._rank = rank
        self._placement = placement
        self._opened: Counter[str] = Counter()

    def shards(self, name: str, start: Position) -> BlockShards:
        key = StreamKey(self._attempt, name, self._opened[name], start, self._placement)
        self._opened[name] += 1
        deliveries = self._deliveries(key)
        if len(self._placement) > 1:  # a parcel takes longer to cross the network than one shard lasts
            deliveries = prefetch(deliveries)
        with closing(deliveries):
            for parcels in deliveries:
                for parcel in parcels:
                    if isinstance(parcel, Exception):
                        raise parcel
                    yield from parcel.shards(self._rank)

    def _deliveries(self, key: StreamKey) -> Generator[list[Parcel | Exception], None, None]:
        """The parcels that each call of the coordinator gives."""
        try:
            while references := ray.get(self._coordinator.next_parcels.remote(key, self._rank)):
                yield list(map(unpacked, ray.get(references)))
        except ray.exceptions.RayError as error:
            cause: BaseException = error
            while isinstance(cause, ray.exceptions.RayTaskError):
                cause = cause.cause
            if isinstance(cause, UserError | OSError | PeerLost):
                raise cause from None
            if isinstance(cause, ray.exceptions.RayError):  # a reader, or the node that held a parcel, is gone
                raise PeerLost(str(cause)) from error
            raise
        finally:
            self._coordinator.close_stream.remote(key, self._rank)
