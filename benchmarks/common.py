"""Generated inputs, timing in alternating rounds, and the table of results."""

import gzip
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from rayrec.data.formats.synthetic import generate
from rayrec.tasks.features.encoder import ClickEncoder, ClickFeatures

DATA = Path(os.environ.get("RAYREC_BENCHMARK_DATA", Path(tempfile.gettempdir()) / "rayrec-benchmark-data"))
COLUMNS = ClickEncoder(ClickFeatures()).columns
PART_ROWS = 250_000


def criteo_table(rows: int, seed: int) -> pa.Table:
    table = generate(COLUMNS, rows, (seed,))
    return pa.table({name: table[name].cast(pa.int64()) if name[0] == "I" else table[name] for name in COLUMNS})


def criteo_files(rows: int, form: str = "text", seed: int = 0) -> Path:
    """A folder of raw Criteo-shaped rows: `text` parts, `parquet` parts, or one `gzip` file. Made once."""
    folder = DATA / f"criteo-{rows}-{seed}-{form}"
    if not folder.exists():
        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        if form == "gzip":
            with gzip.open(draft / "day.gz", "wb", compresslevel=1) as packed:
                for part in sorted(criteo_files(rows, "text", seed).iterdir()):
                    packed.write(part.read_bytes())
        for part_number, start in enumerate(range(0, rows, PART_ROWS) if form != "gzip" else ()):
            table = criteo_table(min(PART_ROWS, rows - start), 1000 * seed + part_number)
            if form == "parquet":
                pq.write_table(table, draft / f"part-{part_number:05}.parquet")
            else:
                options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
                csv.write_csv(table, draft / f"part-{part_number:05}.tsv", options)
        draft.rename(folder)
    return folder


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, Any]:
    """Contenders take turns, so a slow spell of the machine hits them alike. Each returns a number, or a dict."""
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            results[name].append(measure())
            print(f"  {name}: {results[name][-1]}", file=sys.stderr, flush=True)
    return {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        if isinstance(runs[0], dict)
        else statistics.median(runs)
        for name, runs in results.items()
    }


def report(what: str, ours: float, peer: str, theirs: float, unit: str) -> None:
    digits = 0 if ours >= 100 else 1
    print(f"| {what} | {ours:,.{digits}f} {unit} | {peer}: {theirs:,.{digits}f} | {ours / theirs:.2f}x |", flush=True)


def run_command(arguments: Sequence[object], **environment: str) -> str:
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=os.environ | environment
    )
    if done.returncode:
        raise RuntimeError(f"{arguments} failed:\n{done.stderr[-3000:]}")
    return done.stdout


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def train(folder: Path, *arguments: object, **environment: str) -> dict[str, Any]:
    """Run `rayrec train`. Adds to its result `steady`: rows/s after the first 100 steps of this start."""
    launched = time.time()
    run_command(["-m", "rayrec", "train", *arguments, f"run.dir={folder}"], **environment)
    result = json.loads((folder / "result.json").read_text())
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    speeds = [line["rows_per_second"] for line in lines if "loss" in line and line["step"] % 100 == 0][1:]
    result["steady"] = statistics.harmonic_mean(speeds) if speeds else None
    result["to_first_step"] = result["timings"]["first_step_at"] - launched
    result["wall"] = time.time() - launched
    return result
