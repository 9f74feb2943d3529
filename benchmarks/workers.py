"""What sharding costs: two one-thread workers against one worker with two threads, and memory with large tables."""

import re
from functools import partial
from pathlib import Path

import psutil

from benchmarks.common import criteo_files, medians, report, scratch_folder, train
from benchmarks.memory import peak_during

ROWS = 4_000_000
STEPS = 600
TABLE_MB = 2000  # with the optimizer's state


def steady(workers: int) -> float:
    with scratch_folder() as scratch:
        settings = [f"data.train={criteo_files(ROWS)}", f"cluster.workers={workers}", f"cluster.threads={2 // workers}"]
        return train(scratch, "criteo-light", *settings, f"train.max_steps={STEPS}")["steady"]


def highest_resident_size(processes: list[psutil.Process]) -> float:
    statuses = "".join(Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return 1024 * max(map(int, re.findall(r"VmHWM:\s+(\d+)", statuses)), default=0)


def largest_process_mb() -> float:
    """The highest peak resident size of any process, over a run that saves and one that loads and saves again."""
    table_rows = TABLE_MB * 10**6 // (26 * 16 * 4 * 2)
    settings = [f"features.sparse.rows={table_rows}", "embeddings.optimizer.name=adagrad", "cluster.workers=2"]
    with scratch_folder() as scratch:
        runs = [partial(train, scratch, "demo", *settings, f"train.max_steps={steps}") for steps in (10, 20)]
        return max(peak_during(run, highest_resident_size) for run in runs) / 1e6


def main(rounds: int) -> None:
    found = medians({"two": partial(steady, 2), "one": partial(steady, 1), "memory": largest_process_mb}, rounds)
    report("Two workers of one thread", found["two"], "one worker of two threads", found["one"], "rows/s")
    what = "Largest process of two workers, while they train, save and load"
    report(what, found["memory"], "all tables with their optimizer's state", TABLE_MB, "MB")
