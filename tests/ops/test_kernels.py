"""Each fused kernel against slow and obvious torch."""

from functools import partial
from itertools import combinations

import numpy as np
import pytest
import torch

from rayrec.data.ragged import Ragged
from rayrec.embeddings.initial_values import initial_values
from rayrec.embeddings.routing import owners, route
from rayrec.ops.backend import fused_kernels
from rayrec.ops.gather_scatter import sum_by_index, take
from rayrec.ops.history_attention import attention_weights
from rayrec.ops.interaction import dot_interaction
from rayrec.ops.narrow_linear import narrow_linear
from rayrec.ops.pooling import Bags, pool
from rayrec.ops.row_pairs import add_scaled_rows, paired_products
from rayrec.ops.row_softmax import softmax_in_place
from rayrec.ops.unit_rows import unit_rows
from rayrec.ops.weighted_sum import weighted_sum
from rayrec.ops.wide_and_deep import wide_and_deep

in_both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def assert_same_values_and_gradients(fast, slow, *inputs):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    found, expected = fast(*inputs), slow(*inputs)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
    weights = torch.randn_like(expected)
    gradients = [torch.autograd.grad(result, inputs, weights) for result in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def assert_same_in(dtype, fast, slow, *inputs):
    """`fast` under autocast to `dtype` against `slow` in float32. In bfloat16 they may differ by its rounding."""
    if dtype == torch.float32:
        return assert_same_values_and_gradients(fast, slow, *inputs)
    inputs = [tensor.bfloat16().float().requires_grad_() for tensor in inputs]
    with torch.autocast("cpu", dtype):
        found = fast(*inputs).float()
    expected = slow(*inputs)
    weights = torch.randn_like(expected).bfloat16().float()
    results = [(result, *torch.autograd.grad(result, inputs, weights)) for result in (found, expected)]
    for mine, theirs in zip(*results, strict=True):
        assert mine.shape == theirs.shape and (mine - theirs).norm() <= 0.01 * theirs.norm()


@pytest.mark.parametrize(("fused", "dtype"), [(True, torch.float32), (False, torch.float32), (True, torch.bfloat16)])
@pytest.mark.parametrize("itself", [False, True])
@pytest.mark.parametrize(
    ("rows", "fields", "dim"), [(75, 26, 16), (3, 1, 1), (33, 4, 3), (1, 15, 10), (4, 16, 33), (2, 40, 128), (0, 3, 8)]
)
def test_dot_interaction(rows, fields, dim, itself, fused, dtype):
    def pair_by_pair(first, others):
        vectors = [first, *others.unbind(1)]
        dots = [(vectors[i] * vectors[j]).sum(1) for i in range(fields + 1) for j in range(i + itself)]
        return torch.cat([first, torch.stack(dots, dim=1)], dim=1)

    torch.manual_seed(0)
    with fused_kernels(fused):
        inputs = torch.randn(rows, dim), torch.randn(rows, fields, dim)
        assert_same_in(dtype, lambda a, b: dot_interaction(a.to(dtype), b, itself), pair_by_pair, *inputs)


def test_a_row_that_is_not_finite_spoils_no_other_in_the_interaction():
    torch.manual_seed(0)
    first, others = torch.randn(40, 5), torch.randn(40, 6, 5)
    others[17, 2] = torch.nan
    result = dot_interaction(first, others.requires_grad_(), False)
    (gradient,) = torch.autograd.grad(result, others, result)
    for values in (result, gradient.flatten(1)):
        assert values.isnan().any(1).nonzero().tolist() == [[17]]


@in_both_types
@pytest.mark.parametrize(
    ("rows", "width", "outputs", "bias"), [(300, 64, 1, True), (129, 429, 8, False), (1, 1, 2, True), (0, 5, 1, True)]
)
def test_narrow_linear(rows, width, outputs, bias, dtype):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(width, outputs, bias), torch.randn(rows, width).to(dtype).requires_grad_()
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        found = narrow_linear(x, layer)
    expected = layer(x.float())  # to float32's precision in either type, so that scores do not tie
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(expected)
    gradients = [torch.autograd.grad(result, [x, *layer.parameters()], weights) for result in (found, expected)]
    torch.testing.assert_close(gradients[0][0], gradients[1][0])
    torch.testing.assert_close(gradients[0][1:], gradients[1][1:], atol=1e-3, rtol=1e-4)


@in_both_types
@pytest.mark.parametrize(
    ("rows", "length", "dim", "share"), [(37, 9, 16, 0.5), (5, 3, 21, 1), (4, 1, 2, 0), (0, 1, 3, 1)]
)
def test_attention_weights(rows, length, dim, share, dtype):
    def network(inputs):
        return inputs.float().mul(factors).sum(-1) + 1

    def on_padded(items, candidate):
        of_item, of_candidate, of_product = factors.view(3, dim)
        return (
            items @ of_item + (candidate @ of_candidate)[:, None] + items * candidate[:, None] @ of_product + 1
        ) * mask

    torch.manual_seed(0)
    factors, mask = torch.randn(3 * dim), torch.rand(rows, length) < share
    inputs = torch.randn(rows, length, dim), torch.randn(rows, dim)
    assert_same_in(dtype, lambda items, other: attention_weights(network, items, mask, other), on_padded, *inputs)


@in_both_types
@pytest.mark.parametrize("shape", [(37, 4, 128), (5, 39, 17), (1, 1, 1), (0, 2, 3)])
def test_weighted_sum(shape, dtype):
    torch.manual_seed(0)
    inputs = torch.randn(shape[:2]), torch.randn(shape)
    slow = partial(torch.einsum, "rc,rcw->rw")
    assert_same_in(dtype, lambda weights, vectors: weighted_sum(weights, vectors.to(dtype)), slow, *inputs)


@pytest.mark.parametrize(("fused", "dtype"), [(True, torch.float32), (False, torch.float32), (True, torch.bfloat16)])
@pytest.mark.parametrize("with_pairs", [False, True])
@pytest.mark.parametrize(
    ("rows", "fields", "dim", "num_dense"),
    [(37, 26, 16, 13), (3, 5, 17, 0), (4, 3, 40, 20), (2, 4, 1, 1), (0, 2, 3, 1)],
)
def test_wide_and_deep(rows, fields, dim, num_dense, with_pairs, fused, dtype):
    def fast(embedded):
        wide, deep = wide_and_deep(dense, embedded, with_pairs)
        assert deep.dtype == dtype and wide.dtype == torch.float32
        return torch.cat([wide[:, None], deep], dim=1)

    def field_by_field(embedded):
        vectors = [embedded[:, field, 1:] for field in range(fields)]
        terms = [embedded[:, field, 0] for field in range(fields)]
        if with_pairs:
            terms += [(a * b).sum(1) for a, b in combinations(vectors, 2)]
        return torch.cat([sum(terms)[:, None], *vectors, dense], dim=1)

    torch.manual_seed(0)
    dense = torch.randn(rows, num_dense)
    with fused_kernels(fused):
        assert_same_in(dtype, fast, field_by_field, torch.randn(rows, fields, dim))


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


in_both_forms = pytest.mark.parametrize("fused", [True, False])


@in_both_forms
@pytest.mark.parametrize(("rows", "width"), [(50, 64), (7, 21), (3, 1), (0, 4)])
def test_unit_rows(rows, width, fused):
    torch.manual_seed(0)
    with fused_kernels(fused):
        assert_same_values_and_gradients(unit_rows, torch.nn.functional.normalize, torch.randn(rows, width))
        assert unit_rows(torch.zeros(rows, width)).equal(torch.zeros(rows, width))


@in_both_forms
@pytest.mark.parametrize(("pairs", "width"), [(200, 32), (9, 19), (0, 3)])
def test_pairs_of_rows(pairs, width, fused):
    torch.manual_seed(0)
    a, b, factors = torch.randn(5, width), torch.randn(11, width), torch.randn(pairs)
    a_rows, b_rows = torch.randint(5, (pairs,)), torch.randint(11, (pairs,))
    expected = a + torch.zeros(5, 11).index_put_((a_rows, b_rows), factors, accumulate=True) @ b
    with fused_kernels(fused):
        torch.testing.assert_close(paired_products(a, a_rows, b, b_rows), (a @ b.T)[a_rows, b_rows])
        add_scaled_rows(a, a_rows, b, b_rows, factors)
    torch.testing.assert_close(a, expected, atol=1e-4, rtol=1e-4)


@in_both_types
def test_pooling_with_and_without_an_index(dtype):
    torch.manual_seed(0)
    bags = Bags.of(Ragged.of_lengths([3, 0, 5, 1], torch.rand(9).numpy()))
    index = torch.randint(4, (9,))
    shares = (bags.row_numbers == torch.arange(4)[:, None]) * bags.weights
    assert_same_in(dtype, lambda x: pool(x, bags, index), lambda x: shares @ x[index], torch.randn(6, 20))
    assert_same_in(dtype, lambda x: pool(x, bags), lambda x: shares @ x, torch.randn(9, 20))


@in_both_forms
@in_both_types
@pytest.mark.parametrize(("rows", "columns", "shift"), [(40, 64, 0), (3, 37, -200), (2, 5, 200), (2, 1, 0), (0, 3, 0)])
def test_softmax_in_place(rows, columns, shift, dtype, fused):
    torch.manual_seed(0)
    logits = (torch.randint(-5, 5, (rows, columns)) + shift).to(dtype)  # whole numbers, which bfloat16 holds exactly
    biases = torch.randint(-2, 2, (columns,)).float()
    biases[1:2] = -torch.inf
    expected = logits.float() + biases
    with fused_kernels(fused):
        log_totals = softmax_in_place(logits, biases)
    torch.testing.assert_close(logits, expected.softmax(1).to(dtype))
    torch.testing.assert_close(log_totals, expected.logsumexp(1), rtol=0, atol=1e-4 if dtype == torch.float32 else 0.01)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_shows_in_its_rows_softmax_alone(value):
    logits = torch.zeros(3, 40)
    logits[1, 17] = value
    assert softmax_in_place(logits, torch.zeros(40)).isfinite().tolist() == [True, False, True]
