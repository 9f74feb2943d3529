"""Sharded, stored and reference tables serve the same lookups, which are compared with plain NumPy indexing."""

import numpy as np
import pytest
import torch

from rayrec.data.ragged import Ragged
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.initial_values import initial_values
from rayrec.embeddings.lookup import Ids, Tables
from rayrec.embeddings.reference import ReferenceCollection
from rayrec.embeddings.sharded import ShardedTables
from rayrec.embeddings.spec import TableSpec, collections_of
from rayrec.embeddings.stored import StoredCollection, StoredPart
from rayrec.optim.config import TableOptimizerConfig
from rayrec.training.reference import add_sparse_decay, plain_optimizer

SEED = 3
CONFIG = EmbeddingsConfig(init_range=0.5)
ADAM = TableOptimizerConfig(name="adam", lr=0.1, weight_decay=0.1)
SGD = TableOptimizerConfig(name="sgd", lr=0.1)
SPECS = [
    TableSpec("users", 11, 3, ADAM),
    TableSpec("items", 23, 20, TableOptimizerConfig(name="rowwise_adagrad", lr=0.1)),
    TableSpec("shops", 7, 5, SGD, collection="context"),
    TableSpec("hours", 9, 5, SGD, collection="context"),
    TableSpec("queries", None, 4, TableOptimizerConfig(name="adagrad", lr=0.1)),
]


def ids(tables, values):
    return Ids(tables, np.array(values, np.int64))


def lists(table, *rows):
    values = np.array([value for row in rows for value in row], np.int64)
    return Ids(table, Ragged.of_lengths(np.array([len(row) for row in rows], np.int64), values))


EVERY_TABLE = {
    "user": ids("users", [0, 10, 0, 5]),
    "item": ids("items", [22, 1, 1]),
    "context": ids(("shops", "hours"), [[6, 0], [0, 8], [6, 6]]),
    "query": ids("queries", [-(2**63), 7, 2**63 - 1, 7]),
}
# A case is a list of steps, a step is a list of lookups, and a lookup is its features by name.
CASES = {
    "different widths and optimizers": [[EVERY_TABLE]] * 3,
    "jagged ids": [[{"item": ids("items", [4, 9]), "history": lists("items", [4, 4, 2], [], [22])}]] * 2,
    "jagged ids of two tables in a collection": [
        [{"shops": lists("shops", [1, 6], [1]), "hours": lists("hours", [], [1, 8])}]
    ],
    "a table in two of three columns": [[{"trip": ids(("shops", "hours", "shops"), [[1, 1, 2], [2, 8, 2]])}]],
    "ids of two dimensions": [[{"pairs": ids("items", [[1, 2], [2, 3], [1, 1]])}]],
    "one row, so a rank has none": [[{"user": ids("users", [4]), "queries": lists("queries", [5, 5])}]],
    "empty lookups": [
        [EVERY_TABLE],
        [{name: Ids(tables, values[:0]) for name, (tables, values, _) in EVERY_TABLE.items()}, {}],
        [{"history": lists("items", [], []), "item": ids("items", [])}],
        [EVERY_TABLE],
    ],
    "tables that a step does not look up": [
        [{"item": ids("items", [1])}],
        [EVERY_TABLE],
        [{"shop": ids("shops", [0, 6])}],
        [EVERY_TABLE],
    ],
    "the same table twice": [[EVERY_TABLE, {"friend": ids("users", [5, 2]), "earlier": ids("queries", [7, 8])}]] * 2,
}


def flat(feature):
    return feature.values.values if isinstance(feature.values, Ragged) else feature.values


def share_of(features, group):
    """This rank's rows of each feature."""
    shares = {}
    for name, (tables, values, _) in features.items():
        if isinstance(values, Ragged):
            rows = np.array_split(np.arange(len(values.lengths)), group.size)[group.rank]
            shares[name] = Ids(tables, Ragged.of_ranges(values.values, values.offsets[rows], values.offsets[rows + 1]))
        else:
            shares[name] = Ids(tables, np.array_split(values, group.size)[group.rank])
    return shares


def loss_of(tables, step, group):
    """A loss that gives each vector a gradient of its own."""
    results = [tables.lookup(share_of(features, group)) for features in step]
    return sum((vectors + 1).sin().sum() for result in results for vectors in result.values())


def read(tables, steps, group):
    """The vectors of every lookup of a case, joined over the ranks."""
    with torch.no_grad():
        results = [tables.lookup(share_of(features, group)) for step in steps for features in step]
    return [
        {name: np.concatenate(group.all_gather(vectors.numpy())) for name, vectors in result.items()}
        for result in results
    ]


def train_sharded(group):
    """For each case, the trained vectors as the sharded tables give them, and as their stored parts do."""
    results = {}
    for case, steps in CASES.items():
        tables = ShardedTables(SPECS, CONFIG, group, SEED, trainable=True)
        tables.initialize()
        for number, step in enumerate(steps):
            tables.begin_step()
            gradients = torch.autograd.grad(loss_of(tables, step, group), tables.looked_up())
            tables.update(gradients, torch.tensor(1.0), 1, number)
        stored = []
        for rows in tables.collections.values():
            parts = [StoredPart(group.rank, part["keys"], part["weights"]) for part, _ in rows.parts()]
            all_parts = [part for parts_of_rank in group.all_gather(parts) for part in parts_of_rank]
            stored.append(StoredCollection(rows.collection, all_parts, group.size, ProcessGroup()))
        results[case] = read(tables, steps, group), read(Tables(stored), steps, ProcessGroup())
    return results


def reference_tables(steps):
    tables = Tables(ReferenceCollection(collection, CONFIG, SEED) for collection in collections_of(SPECS))
    read(tables, steps, ProcessGroup())
    for rows in tables.collections.values():
        rows.make_rows()
    return tables


def train_reference(steps):
    tables = reference_tables(steps)
    collections = tables.collections.values()
    optimizers = [plain_optimizer(rows.collection.optimizer, [rows.weight], sparse=True) for rows in collections]
    with torch.sparse.check_sparse_tensor_invariants(False):
        for step in steps:
            loss_of(tables, step, ProcessGroup()).backward()
            for rows, optimizer in zip(collections, optimizers, strict=True):
                add_sparse_decay(rows.weight, rows.collection.optimizer.weight_decay)
                optimizer.step()
                optimizer.zero_grad()
    return read(tables, steps, ProcessGroup())


def assert_same_vectors(results, expected, tolerance):
    for result, wanted in zip(results, expected, strict=True):
        assert result.keys() == wanted.keys()
        for name in wanted:
            np.testing.assert_allclose(result[name], wanted[name], rtol=0, atol=tolerance, err_msg=name, strict=True)


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def trained(request, ranks):
    return train_sharded(ProcessGroup()) if request.param == 1 else ranks.run(2, train_sharded)[0]


@pytest.mark.parametrize("case", CASES)
def test_each_id_reads_the_row_of_its_table(case):
    numbers = {spec.name: number for number, spec in enumerate(SPECS)}

    def initial_vectors(table, values):
        dim = SPECS[numbers[table]].dim
        return initial_values(SEED, numbers[table], values.ravel(), dim, CONFIG.init_range).reshape(*values.shape, dim)

    def expected(feature):
        if isinstance(feature.tables, str):
            return initial_vectors(feature.tables, flat(feature))
        return np.stack([initial_vectors(*column) for column in zip(feature.tables, flat(feature).T, strict=True)], 1)

    steps = CASES[case]
    wanted = [{name: expected(feature) for name, feature in features.items()} for step in steps for features in step]
    assert_same_vectors(read(reference_tables(steps), steps, ProcessGroup()), wanted, 0)


@pytest.mark.parametrize("case", CASES)
def test_sharded_and_stored_tables_equal_the_reference_after_training(trained, case):
    sharded, stored = trained[case]
    assert_same_vectors(sharded, train_reference(CASES[case]), 1e-5)
    assert_same_vectors(stored, sharded, 0)


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        (ids("films", [0]), "no collection with the tables films"),
        (ids(("users", "items"), [[0, 0]]), "no collection with the tables users, items"),
        (ids(("shops", "hours"), [0, 1, 2, 3]), "wrong names 2 tables"),
        (ids("users", [11]), "wrong has the id 11, but the table users has 11 rows"),
        (lists("items", [3], [-1]), "wrong has the id -1, but the table items has 23 rows"),
        (ids(("shops", "hours"), [[6, 8], [7, 0]]), "wrong has the id 7, but the table shops has 7 rows"),
    ],
)
def test_ids_that_do_not_fit_their_tables_are_refused(feature, message):
    with pytest.raises(ValueError, match=message):
        ShardedTables(SPECS, CONFIG, ProcessGroup(), SEED, trainable=True).lookup({"wrong": feature})


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (TableSpec("users", 5, 3, SGD), "same name"),
        (TableSpec("dense", 5, 3, SGD), "cannot name"),
        (TableSpec("a/b", 5, 3, SGD), "cannot name"),
        (TableSpec("days", 5, 6, SGD, collection="context"), "differ"),
        (TableSpec("days", 5, 5, ADAM, collection="context"), "differ"),
        (TableSpec("days", None, 5, SGD, collection="context"), "differ"),
    ],
)
def test_tables_that_do_not_fit_together_are_refused(spec, message):
    with pytest.raises(ValueError, match=message):
        collections_of([*SPECS, spec])
