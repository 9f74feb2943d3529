"""The host's side of the Triton kernels: their tiles, their arguments, and `launch`, through which they all start."""

from collections.abc import Mapping

import torch

from rayrec.ops.segments import Segments

Argument = torch.Tensor | int | None

_THREADS_IN_WARP = 32
_ELEMENTS_FOR_THREAD = 4  # one load of 16 bytes


def launch(kernel: str, num_programs: int, num_warps: int, arguments: Mapping[str, Argument]) -> None:
    """Start the kernel of this name in `triton_kernels`. Tests replace this function, to count or to interpret."""
    from rayrec.ops import triton_kernels

    # Triton starts a kernel on the current device, wherever its tensors are.
    with torch.cuda.device_of(next(value for value in arguments.values() if isinstance(value, torch.Tensor))):
        getattr(triton_kernels, kernel)[(num_programs,)](**arguments, num_warps=num_warps)


def gather(
    source: torch.Tensor, index: torch.Tensor, rows: torch.Tensor | None = None, factors: torch.Tensor | None = None
) -> torch.Tensor:
    """`source[rows[index]] * factors[..., None]`, without whichever of `rows` and `factors` is None."""
    width = source.shape[1]
    result = source.new_empty((*index.shape, width))
    _run("gather", index.numel(), width, result=result, source=source, index=index, rows=rows, factors=factors)
    return result


def sum_spans(
    values: torch.Tensor,
    spans: torch.Tensor,
    order: torch.Tensor | None,
    factors: torch.Tensor | None = None,
    piece_sums: torch.Tensor | None = None,
) -> torch.Tensor:
    """The sum of `values[order] * factors[:, None]` over each span, given as pairs [n, 2] or as offsets [n + 1]."""
    width = values.shape[-1]
    count = len(spans) if spans.dim() == 2 else len(spans) - 1
    result = values.new_empty((count, width))
    _run(
        "sum_spans",
        count,
        width,
        result=result,
        values=values,
        order=order,
        factors=factors,
        piece_sums=piece_sums,
        spans=spans,
        span_stride=spans.dim(),
        num_ids=len(values if order is None else order),
    )
    return result


def sum_segments(values: torch.Tensor, segments: Segments, num_keys: int) -> torch.Tensor:
    """The sum of each key's `values`: [..., width] -> [num_keys, width]."""
    values = values.contiguous()
    return sum_spans(values, segments.spans, segments.order, piece_sums=_sum_pieces(values, segments, num_keys))


def update_rows(
    weights: torch.Tensor,
    squares: torch.Tensor | None,
    means: torch.Tensor | None,
    rows: torch.Tensor,
    gradients: torch.Tensor,
    segments: Segments | None,
    rates: torch.Tensor,
    scale: torch.Tensor,
) -> None:
    """Update `rows` in place. `gradients` has a vector for each id of `segments` or, without them, for each row."""
    if not all(array is None or array.is_contiguous() for array in (weights, squares, means)):
        raise ValueError("Rows that are updated in place must be contiguous.")
    width = weights.shape[1]
    gradients = gradients.contiguous()
    _run(
        "update_rows",
        len(rows),
        width,
        weights=weights,
        squares=squares,
        means=means,
        rows=rows,
        gradients=gradients,
        order=None if segments is None else segments.order,
        piece_sums=None if segments is None else _sum_pieces(gradients, segments, len(rows)),
        spans=None if segments is None else segments.spans,
        rates=rates,
        scale=scale,
        num_ids=gradients.numel() // width,
        ROWWISE=squares is not None and squares.shape[1] < width,
    )


def _sum_pieces(values: torch.Tensor, segments: Segments, num_keys: int) -> torch.Tensor:
    """The sum of each piece of the hot keys."""
    if segments.spans.shape != (num_keys, 2) or len(segments.order) * values.shape[-1] != values.numel():
        raise ValueError("The segments are those of another lookup.")  # the kernels check no bounds
    if not len(segments.pieces):
        # Never read. None would be another kernel, compiled in mid-run, and not the one that the first batch proved.
        return values
    return sum_spans(values, segments.pieces, segments.order, piece_sums=values)


def _run(kernel: str, count: int, width: int, **arguments: Argument) -> None:
    """Launch a kernel over `count` items of `width` columns.

    A tile has an element for every thread at least, so no two threads hold the same one of a row that is updated.
    """
    if not count:
        return
    columns = 1 << (width - 1).bit_length()
    # Narrow rows get fewer warps, not taller tiles. A tile takes as long as its longest sum, and Triton 3.7 fails to
    # compile some sums in tiles of 32 or 64 rows on 4 warps.
    num_warps = 8 if columns >= 1024 else min(max(columns // 8, 1), 4)
    rows = max(1, num_warps * _THREADS_IN_WARP * _ELEMENTS_FOR_THREAD // max(columns, _ELEMENTS_FOR_THREAD))
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            arguments[name] = value.contiguous()
    tile = {"count": count, "WIDTH": width, "ROWS": rows, "COLUMNS": columns}
    launch(kernel, (count + rows - 1) // rows, num_warps, arguments | tile)
