"""Training from Python: an Arrow table against its Parquet, and memory on a Dataset of 20 million rows against 2."""

import json
import re
import sys
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import ray

import rayrec
from benchmarks.common import criteo_files, medians, report, run_command, scratch_folder
from rayrec.cluster.connection import connected

ROWS = 2_000_000


def train_on(form: str, rows: int) -> float:
    """The seconds that `rayrec.train` takes, from the call to its return. A table is in memory before that."""
    files = criteo_files(rows, "parquet")
    with scratch_folder() as scratch, ExitStack() as stack:
        data: object = str(files)
        if form == "table":
            data = pq.read_table(files)
        elif form == "dataset":
            stack.enter_context(connected("local"))
            data = ray.data.read_parquet(str(files))
        start = time.perf_counter()
        rayrec.train("criteo-light", {"data.train": data, "data.valid": None, "run.dir": str(scratch / "run")})
        return time.perf_counter() - start


def seconds_in_a_process(form: str, rows: int) -> float:
    criteo_files(rows, "parquet")
    return json.loads(run_command(["-m", "benchmarks.frames", form, rows]).splitlines()[-1])


def peak_mib(rows: int) -> float:
    """The peak of the summed PSS of all processes, without shared memory, which is where Ray's object store lies."""
    peak = 0
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.25):
            total = 0
            for process in psutil.Process().children(recursive=True):
                with suppress(OSError):
                    sizes = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                    total += sum(map(int, re.findall(r"Pss_(?:Anon|File): +(\d+) kB", sizes)))
            peak = max(peak, total)

    threading.Thread(target=watch, daemon=True).start()
    seconds_in_a_process("dataset", rows)
    done.set()
    return peak / 2**10


def main(rounds: int) -> None:
    times = medians({form: partial(seconds_in_a_process, form, ROWS) for form in ("table", "parquet")}, rounds)
    report("Training on an Arrow table", ROWS / times["table"], "its Parquet", ROWS / times["parquet"], "rows/s")
    peaks = medians({"large": partial(peak_mib, 10 * ROWS), "small": partial(peak_mib, ROWS)}, rounds)
    report("Peak memory, a Dataset of 20M rows", peaks["large"], "2M rows", peaks["small"], "MiB")


if __name__ == "__main__":
    print(train_on(sys.argv[1], int(sys.argv[2])))
