"""The softmax loss of queries that each have a set of targets. A query's logits are computed once for all of them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from rayrec.data.ragged import Ragged
from rayrec.ops.matmul import times_transposed, to_autocast_dtype, transposed_times
from rayrec.ops.row_pairs import add_scaled_rows, paired_products
from rayrec.ops.row_softmax import softmax_in_place
from rayrec.ops.softmax import score_blocks

_LEFT_OUT = -1e4  # a logit that counts for nothing. With -inf, a query that leaves out every negative would give NaN


class Cells(NamedTuple):
    """Some items of each query, query after query."""

    rows: torch.Tensor
    columns: torch.Tensor
    offsets: np.ndarray
    """Where each query's begin, and where the last one's end. They stay on the host."""

    @classmethod
    def of(cls, columns: Ragged) -> "Cells":
        rows, values = columns.row_numbers(), columns.values.astype(np.int64)
        return cls(torch.from_numpy(rows), torch.from_numpy(values), columns.offsets)

    def span(self, queries: slice) -> slice:
        """Where the cells of these queries lie."""
        return slice(int(self.offsets[queries.start]), int(self.offsets[min(queries.stop, len(self.offsets) - 1)]))


def set_softmax_loss(
    queries: torch.Tensor,
    items: torch.Tensor,
    negative_biases: torch.Tensor,
    targets: Cells,
    target_biases: torch.Tensor,
    left_out: Cells,
) -> torch.Tensor:
    """The cross-entropy of each target against its query's negatives, summed over all targets.

    A logit is the product of one of the `queries` [n, dim] and one of the `items` [m, dim], plus a bias. The first
    `len(negative_biases)` items are the negatives of every query, but for those that it has in `left_out`. Under
    autocast the products with them take its precision.
    """
    return _SetSoftmaxLoss.apply(queries, items, negative_biases, targets, target_biases, left_out)


class _SetSoftmaxLoss(torch.autograd.Function):
    """It finds its gradients in the forward pass, while a block of logits is in the cache, and keeps no logits."""

    @staticmethod
    def forward(
        context: Any,
        queries: torch.Tensor,
        items: torch.Tensor,
        negative_biases: torch.Tensor,
        targets: Cells,
        target_biases: torch.Tensor,
        left_out: Cells,
    ) -> torch.Tensor:
        queries, items = queries.detach(), items.detach()
        query_gradient, item_gradient = torch.empty_like(queries), torch.zeros_like(items)
        factors, negatives = to_autocast_dtype(queries), to_autocast_dtype(items[: len(negative_biases)])
        loss = queries.new_zeros(())
        with torch.autocast(queries.device.type, enabled=False):  # all but the products keep their precision
            for rows, logits in score_blocks(factors, negatives):
                block = queries[rows]
                if logits.dtype == torch.float16:  # in which a likelihood soon rounds to zero
                    logits = logits.float()
                span = left_out.span(rows)
                cells = (left_out.rows[span] - rows.start) * len(negatives) + left_out.columns[span]
                logits.view(-1).index_fill_(0, cells, _LEFT_OUT)
                log_totals = softmax_in_place(logits, negative_biases)
                probabilities = logits.to(negatives.dtype)

                span = targets.span(rows)
                owners, columns = targets.rows[span] - rows.start, targets.columns[span]
                margins = log_totals[owners] - paired_products(block, owners, items, columns) - target_biases[span]
                loss += torch.nn.functional.softplus(margins).sum()
                errors = margins.sigmoid()  # the negatives' share of each target's softmax
                weights = block.new_zeros(len(block)).index_add_(0, owners, errors)[:, None]

                query_gradient[rows] = times_transposed(probabilities, negatives.T) * weights
                add_scaled_rows(query_gradient[rows], owners, items, columns, -errors)
                weighted = (block * weights).to(negatives.dtype)
                item_gradient[: len(negatives)] += transposed_times(probabilities, weighted)
                add_scaled_rows(item_gradient, columns, block, owners, -errors)
        context.gradients = query_gradient, item_gradient
        return loss

    @staticmethod
    @once_differentiable
    def backward(context: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query_gradient, item_gradient = context.gradients
        context.gradients = None  # they are scaled in place, so they serve only once
        return query_gradient.mul_(scale), item_gradient.mul_(scale), None, None, None, None
