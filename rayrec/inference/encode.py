"""Writing rows as a model sees them. As a pipe it must start quickly, so that path imports no torch."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rayrec.config.loading import SHIPPED, find_config, load_config, read_settings
from rayrec.data.config import DataConfig, absolute_inputs
from rayrec.data.files import codec_of
from rayrec.data.formats.detect import HEAD_BYTES, detect_format
from rayrec.data.formats.pipe import PipeReader, arriving
from rayrec.data.passes import EncodedChunk, map_chunks
from rayrec.data.ragged import Ragged
from rayrec.data.rejects import Rejects
from rayrec.data.rows import Encoder, Rows
from rayrec.data.source import OpenedInput, Source
from rayrec.errors import UserError
from rayrec.inference.runner import Runner
from rayrec.kernels.allocator import keep_freed_memory
from rayrec.tasks.registry import unchecked_inputs
from rayrec.upstream.formats.multislot_writer import MultiSlotWriter

STANDARD = "-"
"""Standard input, or standard output."""


def encode_files(
    config: str, overrides: Sequence[str], inputs: Sequence[str], out: str, as_multislot: bool, run: Runner
) -> tuple[int, str]:
    """Write the encoded rows of `inputs` as Parquet or as MultiSlot text. Returns their number, and where they are."""
    if out == STANDARD and not as_multislot:
        raise UserError("Parquet cannot go to standard output. Name a file, or add --format multislot.")
    encoder, data = _load_encoder(config, overrides, full_precision=as_multislot)
    convert: Callable[[Rows], Any] = MultiSlotWriter() if as_multislot else _as_table
    keep_freed_memory()
    with _opened(inputs, encoder, data) as source:
        rejects = Rejects([source], data.max_bad_rows)
        results = map_chunks(partial(_convert_chunk, convert), [source], rejects, lambda work: run(work, source))
        num_rows = 0

        def converted_chunks() -> Iterator[Any]:
            nonlocal num_rows
            for converted, count in results:
                num_rows += count
                yield converted

        with closing(results):
            if out == STANDARD:
                _print(converted_chunks())
            else:
                out = _write_file(converted_chunks(), out, as_multislot, inputs, source)
    if rejects.rows:
        print(f"{len(rejects.rows):,} bad rows were skipped.", file=sys.stderr)
    return num_rows, out


def _load_encoder(name: str, overrides: Sequence[str], full_precision: bool) -> tuple[Encoder, DataConfig]:
    """The encoder and the `data` section of a config."""
    settings = read_settings(name, overrides)
    # A shipped config needs no checking, which would import the models.
    is_shipped = not overrides and find_config(name).parent == SHIPPED
    if is_shipped and (inputs := unchecked_inputs(settings)):
        data = DataConfig(**settings.get("data", {}))
    else:
        config = load_config(settings)
        inputs = config.build_task().inputs
        data = config.data
    encoder = inputs.standalone_encoder(full_precision)
    if encoder is None:
        task = settings["task"]
        raise UserError(f"encode is for click configs: a {task} model's numbers depend on its training data.")
    return encoder, data


@contextmanager
def _opened(inputs: Sequence[str], encoder: Encoder, data: DataConfig) -> Iterator[Source]:
    """Open the inputs. Delimited text streams from standard input; anything else there is first copied to a file."""
    if STANDARD not in inputs:
        yield Source(absolute_inputs(inputs), encoder, data)
        return
    if len(inputs) > 1:
        raise UserError("Standard input (-) cannot be read together with other inputs.")
    buffers = arriving(sys.stdin.fileno(), data.chunk_bytes)
    head = next(buffers, b"")
    kind = data.format or detect_format(head[:HEAD_BYTES], "standard input", encoder.columns, data)
    if not head or (kind == "text" and not codec_of(head)):
        yield Source([OpenedInput(PipeReader(head, buffers, encoder.columns, data), [])], encoder, data)
        return
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "standard input")).open("wb") as file:
            file.writelines(chain([head], buffers))
        yield Source([str(path)], encoder, data)


def _convert_chunk(convert: Callable[[Rows], Any], chunk: EncodedChunk) -> tuple[Any, int]:
    return convert(chunk.rows), len(chunk.table)


def _write_file(chunks: Iterator[Any], out: str, as_multislot: bool, inputs: Sequence[str], source: Source) -> str:
    """Write buffers of text, or tables, to the file `out`. Returns its full name."""
    # These know the folders of runs and models, and so import torch.
    from rayrec.inference.output import Output
    from rayrec.inference.protected import files_named_in

    protected = [name for name in inputs if name != STANDARD] + files_named_in(source.config)
    output = Output(out, source.files, ["" if as_multislot else ".parquet"], protected)
    if as_multislot:
        with output.creating() as file:
            for text in chunks:
                file.write(text)
    else:
        output.write(chunks)
    return str(output.location)


def _print(chunks: Iterator[pa.Buffer]) -> None:
    try:
        for text in chunks:
            sys.stdout.buffer.write(text)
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
