"""What sharding costs: two one-thread workers against one worker with two threads, and memory with large tables."""

import threading
from contextlib import suppress
from functools import partial

import psutil

from benchmarks.common import criteo_files, medians, report, scratch_folder, train

ROWS = 4_000_000


def steady(workers: int) -> float:
    with scratch_folder() as scratch:
        settings = [f"data.train={criteo_files(ROWS)}", f"cluster.workers={workers}", f"cluster.threads={2 // workers}"]
        return train(scratch, "criteo-light", *settings)["steady"]


def largest_process_mb(table_rows: int) -> float:
    """The highest peak resident size of any process, over a run that saves and one that loads and saves again."""
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.1):
            for process in psutil.Process().children(recursive=True):
                with suppress(OSError, IndexError), open(f"/proc/{process.pid}/status") as status:
                    peak = max(peak, 1024 * int(status.read().split("VmHWM:")[1].split()[0]))

    threading.Thread(target=watch, daemon=True).start()
    with scratch_folder() as scratch:
        for steps in (10, 20):
            settings = [f"features.sparse.rows={table_rows}", "embeddings.optimizer.name=adagrad", "cluster.workers=2"]
            train(scratch, "demo", *settings, f"train.max_steps={steps}")
    done.set()
    return peak / 1e6


def main(rounds: int) -> None:
    speeds = medians({"two": partial(steady, 2), "one": partial(steady, 1)}, rounds)
    report("Two workers of one thread", speeds["two"], "one worker of two threads", speeds["one"], "rows/s")
    rows_for_4_gb = 4 * 10**9 // (26 * 16 * 4 * 2)
    large, tiny = largest_process_mb(rows_for_4_gb), largest_process_mb(100)
    report("Largest process, 4 GB of tables and state on two workers", large, "tiny tables", tiny, "MB")
