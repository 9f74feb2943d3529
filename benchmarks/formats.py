"""Each format read and encoded on one thread; TFRecord against the tfrecord package; and the MultiSlot pipe."""

import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.common import COLUMNS, DATA, criteo_files, criteo_table, medians, report, seconds
from rayrec.config.loading import load_config
from rayrec.data.blocks import encode_chunk
from rayrec.data.source import Source
from rayrec.kernels.allocator import keep_freed_memory
from tests.writers import WRITERS

DISTINCT_ROWS, COPIES = 5_000, 20
ROWS = DISTINCT_ROWS * COPIES
PEER_ROWS = 10_000
PIPE_ROWS, PIPE_COPIES = 250_000, 12
DENSE, SPARSE = ([name for name in COLUMNS if name[0] == letter] for letter in "IC")
LAYOUTS = {
    "40 columns": {},
    "2 vectors": {"features.dense.columns": "dense[0..12]", "features.sparse.columns": "ids[0..25]"},
}


def rows_of(layout: str) -> list[dict]:
    """Criteo rows in a layout: ids as hexadecimal text in 26 columns, or as integers in one vector, as upstream."""
    rows = []
    for row in criteo_table(DISTINCT_ROWS, 0).to_pylist():
        if layout == "2 vectors":
            cells = {"dense": [float(row[n] or 0) for n in DENSE], "ids": [int(row[n], 16) % 2**25 for n in SPARSE]}
        else:
            cells = {name: float(row[name] or 0) for name in DENSE} | {name: row[name] for name in SPARSE}
        rows.append(cells | {"label": row["label"]})
    return rows


def file_of(kind: str, layout: str) -> Path:
    """The input of this format and layout, which is written on first use."""
    path = DATA / f"formats-{ROWS}-{layout.replace(' ', '-')}.{kind}"
    if not path.exists():
        DATA.mkdir(parents=True, exist_ok=True)
        rows, write = rows_of(layout), WRITERS[kind]
        if kind == "mindrecord":
            content = write(rows * COPIES, ROWS // 2)
        else:  # the records repeat, and a header does not
            header_bytes = 2 * len(write(rows[:1])) - len(write(rows[:1] * 2))
            content = write(rows)
            content += content[header_bytes:] * (COPIES - 1)
        path.with_suffix(".draft").write_bytes(content)
        path.with_suffix(".draft").rename(path)
    return path


def ours(kind: str, layout: str) -> float:
    """The rows a second at which rayrec reads and encodes a format."""
    names = ["dense", "ids", "label"] if layout == "2 vectors" else [*DENSE, *SPARSE, "label"]
    config, path = load_config("criteo-light", LAYOUTS[layout] | {"data.columns": names}), file_of(kind, layout)

    def read() -> None:
        source = Source([str(path)], config.build_task().inputs.encoder(), config.data)
        (reader,) = source.readers
        chunks = (chunk for split in range(len(reader.split_sizes())) for chunk in reader.chunks(split))
        assert sum(len(encode_chunk(chunk, reader.name, source.encoder).table) for chunk in chunks) == ROWS

    return ROWS / seconds(read)


def tfrecord_package(layout: str) -> float:
    """The rows a second of the tfrecord package, which only decodes: no checksums, hashing or batches."""
    from tfrecord.reader import example_loader

    rows = example_loader(str(file_of("tfrecord", layout)), None)

    def read() -> None:
        for _ in islice(rows, PEER_ROWS):
            pass

    return PEER_ROWS / seconds(read)


def piped(copies: int, *arguments: str) -> float:
    """The rows a second of a Python command that reads Criteo text from a pipe, with its start included."""
    with subprocess.Popen(["cat", *sorted(criteo_files(PIPE_ROWS).iterdir()) * copies], stdout=subprocess.PIPE) as text:
        run = partial(subprocess.run, [sys.executable, *arguments], stdin=text.stdout, stdout=subprocess.DEVNULL)
        return copies * PIPE_ROWS / seconds(lambda: run(check=True))


def main(rounds: int) -> None:
    keep_freed_memory()
    for layout in LAYOUTS:
        readers = {kind: partial(ours, kind, layout) for kind in WRITERS}
        speeds = medians(readers | {"peer": partial(tfrecord_package, layout)}, rounds)
        report(f"TFRecord, {layout}, one thread", speeds["tfrecord"], "the tfrecord package", speeds["peer"], "rows/s")
        slowest = min(readers, key=speeds.__getitem__)
        what = f"The slowest of {len(readers)} formats to read and encode, {layout}, one thread: {slowest}"
        print(f"| {what} | {speeds[slowest]:,.0f} rows/s | | |", flush=True)
    pipe = partial(piped, PIPE_COPIES, "-m", "rayrec", "encode", "criteo-dnn", "-", "-o", "-", "--format", "multislot")
    speeds = medians({"rayrec": pipe, "peer": partial(piped, 1, "-m", "benchmarks.peers.paddlerec_reader")}, rounds)
    report("MultiSlot pipe, 3M rows, start included", speeds["rayrec"], "Row-wise Python", speeds["peer"], "rows/s")
