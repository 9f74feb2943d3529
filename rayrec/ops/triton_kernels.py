"""The Triton kernels of the tables. Importing this module imports Triton, so only `triton_launch.launch` does.

A program works on a tile of ROWS whole rows, each padded from WIDTH to COLUMNS, a power of two. Row numbers become
int64 before they are multiplied by the width, so a table may have more than 2^31 elements. An argument that is None
compiles its branch away. Counts and index arrays are not specialized on, as they would compile a kernel anew whenever
a batch's size or alignment changed.
"""

import triton
import triton.language as tl

_UNROLL = tl.constexpr(4)  # terms of a sum whose loads are in flight together


@triton.jit
def _tile(count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    """This program's items [ROWS] of `count`, whether each exists, the columns [1, COLUMNS], and the tile's mask."""
    items = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    exists = items < count
    columns = tl.arange(0, COLUMNS)[None, :]
    return items, exists, columns, exists[:, None] & (columns < WIDTH)


@triton.jit(do_not_specialize=["index", "rows", "factors", "count"])
def gather(
    result: tl.tensor,
    source: tl.tensor,
    index: tl.tensor,
    rows: tl.tensor,
    factors: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """result[i] = source[rows[index[i]]] * factors[i]. `rows` and `factors` may be None."""
    items, exists, columns, mask = _tile(count, WIDTH, ROWS, COLUMNS)
    row = tl.load(index + items, mask=exists, other=0).to(tl.int64)
    if rows is not None:
        row = tl.load(rows + row, mask=exists, other=0).to(tl.int64)
    vectors = tl.load(source + row[:, None] * WIDTH + columns, mask=mask, other=0.0)
    if factors is not None:
        vectors = vectors * tl.load(factors + items, mask=exists, other=0.0)[:, None]
    tl.store(result + items[:, None] * WIDTH + columns, vectors, mask=mask)


@triton.jit
def _sum_spans(
    values: tl.tensor,
    order: tl.tensor,
    factors: tl.tensor,
    piece_sums: tl.tensor,
    num_ids: tl.tensor,
    bounds: tl.tensor,
    exists: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """For each item, the sum of values[order[i]] * factors[i], one i after another from bounds[0] to bounds[1].

    An i from `num_ids` on stands for a row of `piece_sums`. `order`, `factors` and `piece_sums` may be None.
    """
    begin = tl.load(bounds, mask=exists, other=0).to(tl.int32)
    length = tl.load(bounds + 1, mask=exists, other=0).to(tl.int32) - begin
    longest = tl.max(length, axis=0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, longest, _UNROLL):
        for ahead in tl.static_range(_UNROLL):
            at = begin + done + ahead
            is_term = done + ahead < length
            is_id = is_term & (at < num_ids)
            row = at.to(tl.int64)
            if order is not None:
                row = tl.load(order + at, mask=is_id, other=0).to(tl.int64)
            in_row = columns < WIDTH
            mask = is_id[:, None] & in_row
            term = tl.load(values + row[:, None] * WIDTH + columns, mask=mask, other=0.0)
            if factors is not None:
                term = term * tl.load(factors + at, mask=is_id, other=0.0)[:, None]
            if piece_sums is not None:
                piece = (at - num_ids).to(tl.int64)
                is_piece = is_term & (at >= num_ids)
                term += tl.load(piece_sums + piece[:, None] * WIDTH + columns, is_piece[:, None] & in_row, other=0.0)
            total += term
    return total


@triton.jit(do_not_specialize=["order", "factors", "spans", "span_stride", "num_ids", "count"])
def sum_spans(
    result: tl.tensor,
    values: tl.tensor,
    order: tl.tensor,
    factors: tl.tensor,
    piece_sums: tl.tensor,
    spans: tl.tensor,
    span_stride: tl.tensor,
    num_ids: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """result[k] = the sum over span k. `span_stride` is 2 for pairs of a begin and an end, and 1 for offsets."""
    items, exists, columns, mask = _tile(count, WIDTH, ROWS, COLUMNS)
    bounds = spans + items * span_stride
    total = _sum_spans(values, order, factors, piece_sums, num_ids, bounds, exists, columns, WIDTH, ROWS, COLUMNS)
    tl.store(result + items[:, None] * WIDTH + columns, total, mask=mask)


@triton.jit(do_not_specialize=["rows", "order", "spans", "rates", "scale", "num_ids", "count"])
def update_rows(
    weights: tl.tensor,
    squares: tl.tensor,
    means: tl.tensor,
    rows: tl.tensor,
    gradients: tl.tensor,
    order: tl.tensor,
    piece_sums: tl.tensor,
    spans: tl.tensor,
    rates: tl.tensor,
    scale: tl.tensor,
    num_ids: tl.tensor,
    count: tl.tensor,
    ROWWISE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Update `rows`, each by the sum of its span of `gradients` or, without `spans`, by its own gradient.

    The rule follows from the state: none for SGD, `squares` for Adagrad, and `means` too for Adam.
    """
    items, exists, columns, mask = _tile(count, WIDTH, ROWS, COLUMNS)
    if spans is not None:
        bounds = spans + 2 * items
        gradient = _sum_spans(
            gradients, order, None, piece_sums, num_ids, bounds, exists, columns, WIDTH, ROWS, COLUMNS
        )
    else:
        gradient = tl.load(gradients + items[:, None] * WIDTH + columns, mask=mask, other=0.0)
    lr, eps, weight_decay = tl.load(rates), tl.load(rates + 1), tl.load(rates + 2)
    factor = tl.load(scale).to(tl.float32)
    changes = tl.where(exists, factor, 0.0) != 0  # it masks every store, so a refused step's NaN reaches nothing
    store_mask = mask & changes[:, None]

    row = tl.load(rows + items, mask=exists, other=0).to(tl.int64)
    at = row[:, None] * WIDTH + columns
    weight = tl.load(weights + at, mask=mask, other=0.0)
    gradient = gradient * factor + weight * weight_decay
    direction = gradient
    if ROWWISE:
        row_square = tl.load(squares + row, mask=exists, other=0.0) + tl.sum(gradient * gradient, axis=1) / WIDTH
        direction = gradient / (tl.sqrt(row_square) + eps)[:, None]
        tl.debug_barrier()  # several warps read a row's one square, and all must have it before one overwrites it
        tl.store(squares + row, row_square, mask=changes)
    elif squares is not None:
        square = tl.load(squares + at, mask=mask, other=0.0)
        if means is not None:
            mean = tl.load(means + at, mask=mask, other=0.0)
            direction = mean + (gradient - mean) * tl.load(rates + 3)
            tl.store(means + at, direction, mask=store_mask)
            square += (gradient * gradient - square) * tl.load(rates + 4)
        else:
            square += gradient * gradient
        tl.store(squares + at, square, mask=store_mask)
        direction = direction / (tl.sqrt(square) + eps)
    tl.store(weights + at, weight - lr * direction, mask=store_mask)
