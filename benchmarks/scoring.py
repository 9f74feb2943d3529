"""`rayrec predict` against Polars plus TorchRec, the latency of scoring from Python, and `compare` on 4M rows."""

import json
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq

import rayrec
from benchmarks.common import criteo_files, criteo_table, medians, report, run_command, scratch_folder, seconds
from rayrec.config.loading import load_config

ROWS, COMPARED_ROWS = 2_000_000, 4_000_000


def trained(folder: Path, steps: int) -> Path:
    rayrec.train(
        "criteo-light", {"data.train": "synthetic:300000", "train.max_steps": steps, "run.dir": folder}, local=True
    )
    return folder


def whole_command(model: Path, scratch: Path, rounds: int) -> None:
    from benchmarks.peers import torchrec_scoring

    config, data, out = load_config("criteo-light"), criteo_files(ROWS), scratch / "scores.parquet"
    shape = config.features.sparse.rows, config.embeddings.dim, config.model.bottom_mlp, config.model.top_mlp
    torchrec_scoring.save(scratch / "peer.pt", *shape)

    def speed(*arguments: object) -> float:
        taken = seconds(lambda: run_command(["-m", *arguments]))
        assert pq.read_metadata(out).num_rows == ROWS
        out.unlink()
        return ROWS / taken

    contenders = {
        "rayrec": lambda: speed("rayrec", "predict", model, data, "-o", out),
        "peer": lambda: speed(torchrec_scoring.__name__, scratch / "peer.pt", data, out),
    }
    speeds = medians(contenders, rounds)
    report("`predict`, 2M raw rows, whole command", speeds["rayrec"], "Polars plus TorchRec", speeds["peer"], "rows/s")


def latency(folder: Path) -> None:
    """From raw values to scores, with other rows in every call."""
    model, table = rayrec.load(folder), criteo_table(100_000, seed=7)
    forms = {
        "dicts": lambda rows: rows.to_pylist(),
        "Arrow": lambda rows: rows,
        "pandas": lambda rows: rows.to_pandas(),
    }
    for size in (1, 500):
        for name, convert in forms.items():
            requests = (convert(table.slice(start, size)) for start in range(0, len(table), 500))
            taken = [1000 * seconds(lambda rows=rows: model.predict(rows)) for rows in requests][10:]
            median, slow = statistics.median(taken), statistics.quantiles(taken, n=20)[-1]
            what = f"{size} row{'s' * (size > 1)}, {name}"
            print(f"| Median latency, {what} | {median:.2f} ms | | |")
            print(f"| 95th percentile, {what} | {slow:.2f} ms | | |")


def comparing(a: Path, b: Path) -> dict[str, float]:
    """The time and the peak memory of one `compare`."""
    data = criteo_files(COMPARED_ROWS)
    command = [sys.executable, "-m", "rayrec", "compare", a, b, data, "--group=C3", "--json", "--local"]
    began, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        assert json.load(process.stdout)["rows"]["compared"] == COMPARED_ROWS
    return {"seconds": time.perf_counter() - began, "MiB": peak / 2**20}


def main(rounds: int) -> None:
    with scratch_folder() as scratch:
        a, b = trained(scratch / "a", 20), trained(scratch / "b", 100)
        rayrec.load(b).predict(criteo_table(5000, seed=0))  # so that no timed command compiles a kernel
        whole_command(b, scratch, rounds)
        latency(b)
        cost = medians({"compare": lambda: comparing(a, b)}, rounds)["compare"]
    print(f"| `compare --group`, {COMPARED_ROWS:,} raw rows | {cost['seconds']:.1f} s | | |")
    print(f"| Its peak memory | {cost['MiB']:,.0f} MiB | | |")
