"""Item and query vectors as Arrow tables, in the form that vector databases load."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from rayrec.data.rows import Rows
from rayrec.tasks.catalogue.recommender import Recommender
from rayrec.tasks.network import Network

VECTOR = "vector"


def vector_column(vectors: np.ndarray) -> pa.FixedSizeListArray:
    return pa.FixedSizeListArray.from_arrays(pa.array(vectors.reshape(-1), pa.float32()), vectors.shape[1])


def query_table(recommender: Recommender, network: Network, rows: Rows) -> pa.Table:
    """Each row's `vector`, and whether it is `known`. An unknown one is all zeros, since few loaders take nulls."""
    queries = recommender.queries(network, rows)
    vectors = np.zeros((len(queries.is_known), queries.vectors.shape[1]), np.float32)
    vectors[queries.is_known] = queries.vectors.cpu().numpy()
    return pa.table({VECTOR: vector_column(vectors), "known": queries.is_known})


def described_item_table(recommender: Recommender, network: Network, rows: Rows) -> pa.Table:
    return pa.table({VECTOR: vector_column(recommender.described_items(network, rows).cpu().numpy())})


@torch.no_grad()
def item_tables(recommender: Recommender, network: Network) -> Iterator[pa.Table]:
    """The id and the `vector` of every item, a block at a time."""
    for items, vectors in replace(recommender.catalogue(network), kept=None).blocks():
        columns = [recommender.item_ids(items), vector_column(vectors.cpu().numpy())]
        yield pa.table(columns, [recommender.item_column, VECTOR])
