from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.metrics import ndcg_score

from rayrec.data.ragged import Ragged
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.initial_values import initial_values
from rayrec.embeddings.lookup import Ids
from rayrec.embeddings.sharded import ShardedTables
from rayrec.embeddings.spec import TableSpec
from rayrec.ops.backend import fused_kernels
from rayrec.tasks.catalogue import search
from rayrec.tasks.catalogue.metrics import RankingMetrics
from rayrec.tasks.catalogue.popularity import Popularity
from rayrec.tasks.catalogue.search import NEVER, Catalogue, KeptVectors

NUM_ITEMS, DIM, K = 301, 8, 7
ITEMS = initial_values(0, 0, np.arange(NUM_ITEMS), DIM, 1.0)


def lists(rows):
    return Ragged.of_lengths(np.array([len(row) for row in rows], int), np.array([x for row in rows for x in row], int))


def problem():
    random = np.random.default_rng(0)
    queries = random.normal(size=(40, DIM)).astype(np.float32)
    targets = [random.choice(NUM_ITEMS + 1, random.integers(4), replace=False) - 1 for _ in queries]
    excluded = [random.integers(-1, NUM_ITEMS, random.integers(150)) for _ in queries]
    excluded[0] = np.arange(3, NUM_ITEMS)  # leaves fewer than K
    return queries, lists(targets), lists(excluded)


def by_sorting(logits, targets, excluded, allowed=None):
    """The ranks of the targets and the top items."""
    ranks, top = [], []
    for row, scores in enumerate(logits):
        left = set(range(len(scores)) if allowed is None else allowed) - set(excluded[row : row + 1].values)
        for target in targets[row : row + 1].values:
            ranks.append(sum(scores[item] >= scores[target] for item in left) if target in left else NEVER)
        top.append((sorted(left, key=lambda item: (-scores[item], item)) + [-1] * K)[:K])
    return ranks, top


def search_in_a_table(cuts, allowed, group):
    config = EmbeddingsConfig(init_range=1)
    tables = ShardedTables([TableSpec("items", NUM_ITEMS, DIM, config.optimizer)], config, group, 0, trainable=False)
    tables.initialize()
    catalogue = Catalogue(NUM_ITEMS, lambda items: tables.lookup({"": Ids("items", items)})[""], group, allowed)
    queries, targets, excluded = (part[cuts[group.rank] : cuts[group.rank + 1]] for part in problem())
    small_blocks = patch.multiple("rayrec.ops.softmax", _MAX_LOGITS=500, _CACHED_LOGITS=500)
    with patch.dict(search._BLOCK_ITEMS, cpu=50), small_blocks:
        assert catalogue.search(torch.zeros(0, DIM), K, lists([])).items.shape == (0, K)
        assert catalogue.search(torch.from_numpy(queries), targets=targets).items.shape == (len(queries), 0)
        return catalogue.search(torch.from_numpy(queries), K, targets, excluded, log_totals=True)


def check(results, allowed):
    queries, targets, excluded = problem()
    logits = queries @ ITEMS.T
    ranks, top = by_sorting(logits, targets, excluded, allowed)
    assert Ragged.concat([found.ranks for found in results]).values.tolist() == ranks
    assert np.concatenate([found.items for found in results]).tolist() == top
    if allowed is None:
        expected = np.take_along_axis(softmax(logits, 1), np.array(top), 1) * (np.array(top) >= 0)
        np.testing.assert_allclose(np.concatenate([found.probabilities() for found in results]), expected, rtol=1e-5)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("allowed", [None, np.arange(2, NUM_ITEMS, 3)])
def test_ranks_and_top_items_are_those_of_sorting(fused, allowed):
    with fused_kernels(fused):
        check([search_in_a_table([0, 40], allowed, ProcessGroup())], allowed)


@pytest.mark.parametrize(("cuts", "one_machine"), [([0, 25, 25, 40], False), ([0, 0, 40], True)])
def test_several_ranks_find_the_same_even_if_one_has_no_queries(ranks, cuts, one_machine):
    check(ranks.run(len(cuts) - 1, partial(search_in_a_table, cuts, None), one_machine), None)


@pytest.mark.parametrize("value", [0.37, float("nan")])
def test_a_model_that_cannot_tell_items_apart_ranks_every_target_last(value):
    vector = value * torch.randn(1, 100, generator=torch.Generator().manual_seed(0))
    catalogue = Catalogue(1000, lambda items: vector.repeat(len(items), 1), ProcessGroup())
    found = catalogue.search(torch.randn(200, 100), targets=lists([[row] for row in range(200)]))
    assert set(found.ranks.values) == {1000}


def test_kept_vectors_are_computed_once():
    asked = []

    def vectors_of(items):
        asked.append(len(items))
        return torch.from_numpy(ITEMS[items])

    catalogue = Catalogue(NUM_ITEMS, vectors_of, ProcessGroup(), kept=KeptVectors())
    first, second = (catalogue.search(torch.ones(2, DIM), K).items for _ in range(2))
    assert asked == [NUM_ITEMS] and (first == second).all()


def test_the_popular_baseline_is_a_model_whose_logits_are_counts():
    _, targets, excluded = problem()
    counts = np.random.default_rng(1).integers(1, 30, NUM_ITEMS)
    ranks, top = by_sorting(np.tile(counts, (len(targets), 1)), targets, excluded)
    assert Popularity(counts).ranks(targets, excluded).values.tolist() == ranks
    assert Popularity(counts).top_without(K, excluded).tolist() == top


def test_metrics_of_several_targets_match_scikit_learn():
    random = np.random.default_rng(2)
    logits, is_target = random.normal(size=(50, 30)), random.random((50, 30)) < 0.2
    is_target[:, 0] = True
    order = np.argsort(-logits)
    ranks = lists([row[mask] for row, mask in zip(order.argsort() + 1, is_target, strict=True)])
    hits = np.take_along_axis(is_target, order, 1)[:, :5]
    observed = {"rank": ranks, "popular_rank": np.full(50, 2), "top": order[:, :5]}
    metrics = RankingMetrics(["hr", "mrr", "ndcg", "recall"], [1, 5]).of(observed, 30)
    assert metrics["ndcg@5"] == pytest.approx(ndcg_score(is_target, logits, k=5))
    assert metrics["recall@5"] == pytest.approx((hits.sum(1) / is_target.sum(1)).mean())
    assert metrics["hr@5"] == pytest.approx(hits.any(1).mean())
    assert metrics["mrr@5"] == pytest.approx((hits.any(1) / (hits.argmax(1) + 1)).mean())
    assert metrics["coverage@1"] == len(set(order[:, 0])) / 30
    assert (metrics["popular_hr@1"], metrics["popular_mrr@5"]) == (0, 0.5)
