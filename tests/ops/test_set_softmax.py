import numpy as np
import pytest
import torch

from rayrec.data.ragged import Ragged
from rayrec.ops import softmax
from rayrec.ops.set_softmax import Cells, set_softmax_loss


def cells(lists):
    return Cells.of(Ragged.of_lengths(list(map(len, lists)), np.concatenate(lists)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(3))
def test_it_is_the_cross_entropy_of_each_target_against_the_negatives_that_are_left(monkeypatch, seed, dtype):
    monkeypatch.setattr(softmax, "_MAX_LOGITS", 40)  # several blocks
    monkeypatch.setattr(softmax, "_CACHED_LOGITS", 40)
    random = np.random.default_rng(seed)
    queries, items = (torch.tensor(random.normal(size=(n, 5)), dtype=dtype, requires_grad=True) for n in (9, 14))
    targets = [random.choice(14, random.integers(4), replace=False) for _ in queries]
    left_out = [np.arange(10), *(random.choice(10, random.integers(5), replace=False) for _ in queries[1:])]
    biases, target_biases = (torch.tensor(random.normal(size=n), dtype=dtype) for n in (10, sum(map(len, targets))))
    biases[3] = -torch.inf

    expected, remaining = 0, iter(target_biases)
    for query, own, without in zip(queries, targets, left_out, strict=True):
        negatives = (items[:10] @ query + biases)[np.setdiff1d(np.arange(10), without)]
        for target in own:
            logits = torch.cat([(items[target] @ query + next(remaining))[None], negatives])
            expected = expected + torch.nn.functional.cross_entropy(logits, torch.tensor(0))
    loss = set_softmax_loss(queries, items, biases, cells(targets), target_biases, cells(left_out))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * value, [queries, items]) for value in (loss, expected)))
