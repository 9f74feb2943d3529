"""Writing rows as a click model sees them. As a pipe it must start quickly, so a shipped config imports no torch."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa

from rayrec.config.loading import SHIPPED, find_config, load_config, read_settings
from rayrec.data.blocks import encode_chunk
from rayrec.data.config import DataConfig, absolute_inputs
from rayrec.data.files import codec_of
from rayrec.data.formats.detect import HEAD_BYTES, detect_format
from rayrec.data.formats.pipe import PipeReader, arriving
from rayrec.data.ragged import Ragged
from rayrec.data.rejects import Rejects
from rayrec.data.rows import BadRow, Rows
from rayrec.data.source import OpenedInput, Source, SplitGroup
from rayrec.errors import UserError
from rayrec.inference.output import Output
from rayrec.inference.protected import files_named_in
from rayrec.inference.runner import Runner
from rayrec.kernels.allocator import keep_freed_memory
from rayrec.tasks.click.features.config import ClickFeatures
from rayrec.tasks.click.features.encoder import ClickEncoder
from rayrec.upstream.formats.multislot_writer import MultiSlotWriter

STANDARD = "-"
"""Standard input, or standard output."""


def encode_files(
    config: str, overrides: Sequence[str], inputs: Sequence[str], out: str, as_multislot: bool, run: Runner
) -> tuple[int, str]:
    """Returns the number of rows and where they are."""
    if out == STANDARD and not as_multislot:
        raise UserError("Parquet cannot go to standard output. Name a file, or add --format multislot.")
    encoder, data = _encoder(config, overrides)
    protected = [name for name in inputs if name != STANDARD] + files_named_in(data)
    endings = ["" if as_multislot else ".parquet"]
    keep_freed_memory()
    with _opened(inputs, replace(encoder, exact_dense=as_multislot), data) as source:
        output = None if out == STANDARD else Output(out, source.files, endings, protected)
        convert: Callable[[Rows], Any] = MultiSlotWriter() if as_multislot else _as_table
        work = [partial(_converted, convert, group) for group in source.groups(0)]
        rejects, num_rows = Rejects([source], data.max_bad_rows), 0

        def pieces() -> Iterator[Any]:
            nonlocal num_rows
            with closing(run(work, source)) as results:  # type: ignore[type-var]
                for piece, count, bad_rows in results:
                    rejects.add(bad_rows)
                    num_rows += count
                    yield piece

        if output is None:
            _print(pieces())
        elif as_multislot:
            with output.creating() as file:
                for piece in pieces():
                    file.write(piece)
        else:
            output.write(pieces())
    if rejects.rows:
        print(f"{len(rejects.rows):,} bad rows were skipped.", file=sys.stderr)
    return num_rows, str(output.location) if output else STANDARD


def _encoder(name: str, overrides: Sequence[str]) -> tuple[ClickEncoder, DataConfig]:
    settings = read_settings(name, overrides)
    if settings.get("task", "click") == "click" and not overrides and find_config(name).parent == SHIPPED:
        # A shipped config needs no checking, which would import the models.
        features, data = ClickFeatures(**settings.get("features", {})), DataConfig(**settings.get("data", {}))
    else:
        config = load_config(settings)
        if config.task != "click":
            raise UserError(
                f"encode is for click configs: a {config.task} model's numbers depend on its training data."
            )
        features, data = cast(ClickFeatures, config.features), config.data
    encoder = ClickEncoder(features)
    if unfitted := next((field.name for field in encoder.fields.all if field.id_mapper.must_learn), None):
        raise UserError(f"encode cannot number {unfitted}: vocabularies and quantiles depend on the training data.")
    return encoder, data


@contextmanager
def _opened(inputs: Sequence[str], encoder: ClickEncoder, data: DataConfig) -> Iterator[Source]:
    """Delimited text streams from standard input. Anything else there is first copied to a file."""
    if STANDARD not in inputs:
        yield Source(absolute_inputs(inputs), encoder, data)
        return
    if len(inputs) > 1:
        raise UserError("Standard input (-) cannot be read together with other inputs.")
    pieces = arriving(sys.stdin.fileno(), data.chunk_bytes)
    head = next(pieces, b"")
    kind = data.format or detect_format(head[:HEAD_BYTES], "standard input", encoder.columns, data)
    if not head or (kind == "text" and not codec_of(head)):
        yield Source([OpenedInput(PipeReader(head, pieces, encoder.columns, data), [])], encoder, data)
        return
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "standard input")).open("wb") as file:
            file.writelines(chain([head], pieces))
        yield Source([str(path)], encoder, data)


def _converted(convert: Callable[[Rows], Any], group: SplitGroup) -> Iterator[tuple[Any, int, list[BadRow]]]:
    for split in group.splits:
        for chunk in split.reader.chunks(split.number):
            encoded = encode_chunk(chunk, split.reader.name, group.encoder)
            yield convert(encoded.rows), len(encoded.table), encoded.bad_rows[: group.config.max_bad_rows + 1]


def _print(pieces: Iterator[pa.Buffer]) -> None:
    try:
        for piece in pieces:
            sys.stdout.buffer.write(piece)
            sys.stdout.flush()
    except BrokenPipeError:  # the reader has had enough; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _as_table(rows: Rows) -> pa.Table:
    return pa.table({name: _as_column(array) for name, array in rows.items()})


def _as_column(array: np.ndarray | Ragged) -> pa.Array:
    if isinstance(array, Ragged):
        return pa.ListArray.from_arrays(array.offsets.astype(np.int32), array.values)
    if array.ndim == 1:
        return pa.array(array)
    return pa.ListArray.from_arrays(np.arange(len(array) + 1, dtype=np.int32) * array.shape[1], array.ravel())
