"""Whether memory grows with the input: the peak of all processes on four million rows against one million."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import psutil

from benchmarks.common import criteo_files, medians, report, scratch_folder, train

SMALL, LARGE = 1_000_000, 4_000_000


def peak_during(work: Callable[[], object], size_of: Callable[[list[psutil.Process]], float]) -> float:
    """The highest `size_of` this process's descendants while `work` runs."""
    sizes, done = [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.25):
            with suppress(psutil.Error, OSError):  # one of them has just ended
                sizes.append(size_of(psutil.Process().children(recursive=True)))

    threading.Thread(target=watch, daemon=True).start()
    try:
        work()
    finally:
        done.set()
    return max(sizes)


def summed_pss(processes: list[psutil.Process]) -> float:
    return sum(process.memory_full_info().pss for process in processes if process.status() != psutil.STATUS_ZOMBIE)


def peak_mib(rows: int) -> float:
    """Hashed tables are written whole at the start, so they count in full on either input."""
    data = [f"data.train={criteo_files(rows)}", f"data.valid={criteo_files(50_000, seed=1)}"]
    with scratch_folder() as scratch:
        return peak_during(partial(train, scratch, "criteo-light", *data), summed_pss) / 2**20


def main(rounds: int) -> None:
    peaks = medians({str(rows): partial(peak_mib, rows) for rows in (LARGE, SMALL)}, rounds)
    report("Peak memory of all processes, 4M rows", peaks[str(LARGE)], "1M rows", peaks[str(SMALL)], "MiB")
