"""Each fused kernel against slow and obvious torch."""

import numpy as np
import pytest
import torch

from rayrec.embeddings.initial_values import initial_values
from rayrec.embeddings.routing import owners, route
from rayrec.ops.backend import fused_kernels
from rayrec.ops.gather_scatter import sum_by_index, take
from rayrec.ops.interaction import dot_interaction


def assert_same_values_and_gradients(fast, slow, *inputs):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    found, expected = fast(*inputs), slow(*inputs)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
    weights = torch.randn_like(expected)
    gradients = [torch.autograd.grad(result, inputs, weights) for result in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("itself", [False, True])
@pytest.mark.parametrize(
    ("rows", "fields", "dim"), [(5, 26, 16), (3, 1, 1), (1, 15, 10), (4, 16, 33), (2, 40, 128), (0, 3, 8)]
)
def test_dot_interaction(rows, fields, dim, itself, fused):
    def pair_by_pair(first, others):
        vectors = [first, *others.unbind(1)]
        dots = [(vectors[i] * vectors[j]).sum(1) for i in range(fields + 1) for j in range(i + itself)]
        return torch.cat([first, torch.stack(dots, dim=1)], dim=1)

    torch.manual_seed(0)
    with fused_kernels(fused):
        inputs = torch.randn(rows, dim), torch.randn(rows, fields, dim)
        assert_same_values_and_gradients(lambda *both: dot_interaction(*both, itself), pair_by_pair, *inputs)


@pytest.mark.parametrize("seed", range(10))
def test_routing_and_row_sums(seed):
    rng = np.random.default_rng(seed)
    rows, fields, num_ranks, width = rng.integers(0, 300), rng.integers(1, 6), rng.integers(1, 5), rng.integers(1, 40)
    ids, offsets = rng.integers(0, 50, (rows, fields)), 50 * np.arange(fields) - 100
    sent = route(ids, offsets, np.full(fields, -1), 0, num_ranks)
    np.testing.assert_array_equal(sent.keys[sent.inverse], ids + offsets)
    np.testing.assert_array_equal(np.sort(sent.keys), np.unique(ids + offsets))
    np.testing.assert_array_equal(owners(sent.keys, num_ranks), np.repeat(np.arange(num_ranks), sent.counts))

    index, values = torch.from_numpy(sent.inverse), torch.randn(rows, fields, width)
    summed = sum_by_index(values, index, len(sent.keys))
    torch.testing.assert_close(summed, torch.zeros_like(summed).index_add(0, index.flatten(), values.flatten(0, 1)))
    assert torch.equal(take(summed, index), summed[index])


def test_first_values_are_uniform_and_belong_to_the_row():
    values = initial_values(3, 1, np.arange(5000), 10, 0.5)
    assert np.abs(values).max() <= 0.5
    assert (values.mean(), values.std()) == pytest.approx((0, 0.5 / 3**0.5), abs=0.005)
    np.testing.assert_array_equal(initial_values(3, 1, np.array([4000, 7]), 10, 0.5), values[[4000, 7]])
    for seed, table in ((4, 1), (3, 2)):
        assert (
            abs(np.corrcoef(values.ravel(), initial_values(seed, table, np.arange(5000), 10, 0.5).ravel())[0, 1]) < 0.02
        )
