from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from rayrec.models.negatives import NegativesConfig
from rayrec.tasks.catalogue.softmax import CatalogueSoftmax, softmax_loss

NETWORK = SimpleNamespace(autocast=torch.enable_grad)
COUNTS = 10_000 // np.arange(1, 501)
TARGETS = np.array([0, 0, 1, 7, 499, 250])


def vectors():
    random = torch.Generator().manual_seed(0)
    return (0.5 * torch.randn(rows, 8, generator=random, dtype=torch.float64) for rows in (len(TARGETS), len(COUNTS)))


def loss_of(config, queries, items, targets, step):
    numbers, candidates = CatalogueSoftmax(config, COUNTS).candidates(targets, (0, step))
    return softmax_loss(NETWORK, queries, items[numbers], candidates)


def test_only_a_large_catalogue_is_sampled_by_default():
    assert [NegativesConfig().num_negatives(size) for size in (50_000, 50_001)] == [0, 4096]
    queries, items = vectors()
    expected = cross_entropy(queries @ items.T, torch.from_numpy(TARGETS), reduction="sum")
    assert loss_of(NegativesConfig(), queries, items, TARGETS, 0) == pytest.approx(expected.item())


@pytest.mark.parametrize("popular", [0, 0.5, 0.9])
@pytest.mark.parametrize("row", [0, 4])
def test_negatives_estimate_the_whole_denominator_without_bias(popular, row):
    config = NegativesConfig(negatives=100, popular_negatives=popular)
    queries, items = vectors()
    items[0] = 3 * queries[0]  # the most popular item, so a missed accidental hit or correction would show
    query, target = queries[row : row + 1], TARGETS[row : row + 1]
    estimates = [loss_of(config, query, items, target, step).exp().item() for step in range(300)]
    assert np.mean(estimates) == pytest.approx(
        cross_entropy(query @ items.T, torch.from_numpy(target)).exp().item(), rel=0.03
    )


def test_the_loss_does_not_depend_on_how_a_batch_is_divided_and_has_the_right_gradient():
    config = NegativesConfig(negatives=50)
    queries, items = vectors()
    parts = [loss_of(config, queries[part], items, TARGETS[part], 3) for part in (slice(0), slice(2), slice(2, None))]
    assert sum(parts) == pytest.approx(loss_of(config, queries, items, TARGETS, 3).item())
    leaves = [queries.requires_grad_(), items.requires_grad_()]
    loss_of(config, *leaves, TARGETS, 3).backward()
    for place, leaf in enumerate(leaves):
        step = 1e-6 * torch.randn_like(leaf)
        moved = [[x + sign * step if n == place else x for n, x in enumerate(leaves)] for sign in (1, -1)]
        ahead, behind = (loss_of(config, *pair, TARGETS, 3).item() for pair in moved)
        assert (ahead - behind) / 2 == pytest.approx((leaf.grad * step).sum().item(), rel=1e-4)
