"""Small inputs, runs and commands that tests in several folders share."""

import gzip
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

import rayrec
from rayrec.config.loading import load_config
from rayrec.data.blocks import read_group
from rayrec.data.formats.synthetic import generate
from rayrec.data.rejects import Rejects
from rayrec.data.rows import concat_rows
from rayrec.data.source import Source

ROOT = Path(__file__).parents[1]
SMALL = {
    "features.dense.columns": "I1..I3",
    "features.sparse": {"columns": "C1..C5", "rows": [50, 101, 3000, 997, 7]},
    "embeddings": {"dim": 8, "optimizer.lr": 0.1},
    "model": {"bottom_mlp": [16, 8], "top_mlp": [16]},
    "optimizer.lr": 0.01,
    "data.block_mb": 0.04,
    "train.batch_size": 64,
    "eval.batch_size": 256,
    "run.tensorboard": False,
}
COLUMNS = load_config(SMALL).build_task().inputs.encoder().columns
NAMES = list(COLUMNS)


def table(rows, seed=0):
    """Synthetic clicks with the columns of SMALL."""
    return generate(COLUMNS, rows, (seed,))


def lines(rows, seed=0, separator="\t"):
    """The rows of `table` as lines of text, without a header."""

    def text(cell):
        return "" if cell is None else cell if isinstance(cell, str) else str(int(cell))

    return [separator.join(map(text, row.values())) for row in table(rows, seed).to_pylist()]


def write(path, rows, ending="\n"):
    """Write lines to a file, which is compressed if its name ends in .gz."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content = "".join(row + ending for row in rows).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def source(path, overrides=(), seed=None):
    """A source on `path`, with the features of SMALL."""
    config = load_config(SMALL, overrides)
    return Source([str(path)], config.build_task().inputs.encoder(), config.data, seed)


def read(path, overrides=()):
    """Every row, encoded, in file order. Raises as training would."""
    opened = source(path, overrides)
    shards = [shard for group in opened.groups(0) for shard in read_group(group, 1)]
    Rejects([opened], opened.config.max_bad_rows).add(row for shard in shards for row in shard.bad_rows)
    return concat_rows([shard.rows for shard in shards])


def assert_same_arrays(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


def train(settings, **overrides):
    """Train in this process. `train__epochs=2` stands for train.epochs=2."""
    return rayrec.train(settings, {key.replace("__", "."): value for key, value in overrides.items()}, local=True)


def loss_of(task, network, rows):
    """The summed loss of encoded rows, and their number of targets."""
    batch = task.collate(rows, (0, 0))
    return task.loss(network, batch), batch.num_targets


def scores(model, rows: pa.Table | None = None):
    return rayrec.load(model).predict(table(700, seed=1) if rows is None else rows)["score"].to_numpy()


def weight_bytes(model):
    return {file.name: file.read_bytes() for file in Path(model).glob("*.weights.safetensors")}


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def command(*arguments):
    return [sys.executable, "-m", "rayrec", *map(str, arguments)]


def run(*arguments, **options):
    """Run the rayrec command in a process of its own."""
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=300, **options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
