"""That ranks are dealt the shards that they would read themselves, for few objects and calls. None of it needs Ray."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from rayrec.cluster.dealing import Dealer, Rounds, placement_of, reading_work
from rayrec.cluster.reader_sizing import PoolSize
from rayrec.config.loading import load_config
from rayrec.data.batches import Position
from rayrec.data.blocks import read_blocks
from rayrec.data.loader import LocalLoader, remaining_groups
from rayrec.data.preparation import run_here
from rayrec.data.rows import as_plain_arrays
from rayrec.errors import Diverged, StorageOutage, Unavailable, UserError, with_outage_named
from rayrec.training.plan import Plan
from tests.helpers import lines, source, write
from tests.tasks.session.test_models import SESSIONS


class ReadyResults:
    """Stands in for a Reading. It gives the results themselves in place of references."""

    def __init__(self, results):
        self.left = [pickle.loads(pickle.dumps(result)) for result in results]

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop(0)

    def wait_until_ready(self, count, seconds):
        return len(self.left) >= count


def comparable(shard):
    rows = {name: (array.dtype, array.tolist()) for name, array in as_plain_arrays(shard.rows).items()}
    return vars(shard) | {"rows": rows}


def deliveries(dealer):
    """What each call gives each rank, with all ranks calling at once."""
    ranks = range(sum(dealer.placement))
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(lambda rank: list(iter(lambda: dealer.next(rank), [])), ranks))


@pytest.fixture
def clicks(tmp_path):
    """A long split and many short ones, with a bad row."""
    write(tmp_path / "long.gz", lines(2000))
    write(tmp_path / "short.tsv", [*lines(1500), "a bad row"])
    return source(tmp_path, ["data.block_mb=0.01", "data.max_bad_rows=5"]).replace(seed=1)


@pytest.mark.parametrize(
    ("placement", "round_blocks", "start"),
    [((1,), 1, Position()), ((2,), 1, Position(1, 1)), ((2, 1, 4), 3, Position()), ((3, 2), 4, Position(0, 0, 1))],
)
def test_ranks_get_the_shards_that_they_would_read_themselves(clicks, placement, round_blocks, start):
    work = reading_work(remaining_groups(clicks, start), placement, round_blocks, read_blocks)
    for rank, calls in enumerate(deliveries(Dealer(ReadyResults(run_here(work)), placement, 3))):
        found = [shard for parcels in calls for parcel in parcels for shard in parcel.shards(rank)]
        expected = list(LocalLoader({"a": clicks}, rank, sum(placement)).shards("a", start))
        assert len(expected) > 5
        assert list(map(comparable, found)) == list(map(comparable, expected))


def test_ragged_rows_and_more_ranks_than_rows():
    config = load_config(SESSIONS, {"data.train": "synthetic:90", "data.valid": None, "data.block_mb": 0.01})
    sessions = Plan.of(config).sources["train"]
    placement = (150, 1, 249)
    parcels = list(run_here(reading_work(remaining_groups(sessions, Position()), placement, 2, read_blocks)))
    for rank, node in [(0, 0), (149, 0), (150, 1), (151, 2), (399, 2)]:
        found = [shard for parcel in parcels[node::3] for shard in parcel.shards(rank)]
        expected = LocalLoader({"a": sessions}, rank, 400).shards("a", Position())
        assert list(map(comparable, found)) == list(map(comparable, expected))


def test_a_node_gets_only_its_own_rows_and_a_rank_copies_none(clicks):
    first, second, *_ = run_here(reading_work(remaining_groups(clicks, Position()), (2, 2), 2, read_blocks))
    assert len(first.rows["label"]) + len(second.rows["label"]) == sum(block.block_rows for block in first.blocks)
    assert all(shard.rows["label"].base is second.rows["label"] for shard in second.shards(3))


def test_objects_and_calls_for_a_block_do_not_grow_with_the_ranks():
    groups = remaining_groups(source("synthetic:134217728", ["data.block_mb=32"]), Position())
    assert len(groups) == 1024
    for nodes in (1, 2, 8):
        placement = (8,) * nodes
        blocks, per_call = Rounds.of(8 * nodes, PoolSize(16, 1, 1e12), 2**25, 2**35)
        objects = len(reading_work(groups, placement, blocks, read_blocks)) * nodes
        calls = sum(map(len, deliveries(Dealer(ReadyResults(range(objects)), placement, per_call))))
        assert objects <= len(groups) / 8
        assert calls <= len(groups) / 2


def test_rounds_shrink_for_few_ranks_a_small_store_or_a_small_input():
    roomy = PoolSize(10, 1, 1e9)
    assert [Rounds.of(ranks, roomy, 100, 10**9) for ranks in (1, 2, 8, 64)] == [(1, 1), (1, 1), (8, 2), (64, 8)]
    assert Rounds.of(64, roomy._replace(store_bytes=5000), 100, 10**9).blocks == 10
    assert Rounds.of(64, roomy, 100, 3000).blocks == 3
    assert Rounds.of(64, roomy, 100, 10).blocks == 1


def test_a_fault_comes_to_every_node_after_the_blocks_before_it(clicks):
    def read(group, first_block):
        yield next(read_blocks(group, first_block))
        raise StorageOutage("down")

    (task, *_) = reading_work(remaining_groups(clicks, Position()), (1, 1), 4, read)
    results = ReadyResults(task()).left
    assert [len(parcel.blocks) for parcel in results[:2]] == [1, 1]
    assert [(type(error), str(error)) for error in results[2:]] == [(StorageOutage, "down")] * 2


def test_a_failure_of_the_reading_is_never_taken_for_the_end():
    def results():
        yield "first"
        raise RuntimeError("lost")

    dealer = Dealer(results(), (2,), 1)
    for rank in (0, 1):
        assert dealer.next(rank) == ["first"]
        for _ in range(2):
            with pytest.raises(RuntimeError, match="lost"):
                dealer.next(rank)


def test_a_placement_counts_neighbouring_ranks():
    assert placement_of(["a", "a", "b", "a"]) == (2, 1, 1)


@pytest.mark.parametrize(
    ("error", "behind", "named"),
    [
        (OSError("gone"), None, Unavailable),
        (UserError("gone"), OSError(), Unavailable),
        (UserError("gone"), None, UserError),
        (StorageOutage("gone"), OSError(), StorageOutage),
        (Diverged("gone"), OSError(), Diverged),
        (KeyError("gone"), OSError(), KeyError),
    ],
)
def test_an_outage_is_still_one_in_another_process(error, behind, named):
    error.__context__ = behind
    sent = pickle.loads(pickle.dumps(with_outage_named(error)))
    assert (type(sent), sent.args) == (named, ("gone",))
