"""Peak memory of all processes on 20 million rows against 2 million."""

import threading
from contextlib import suppress

import psutil

from benchmarks.common import criteo_files, report, scratch_folder, train


def peak_mib(rows: int, form: str) -> float:
    """Summed PSS. Hashed tables are written whole at the start, so they count in full on either input."""
    data, peak, done = [criteo_files(rows, form), criteo_files(200_000, seed=1)], 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.25):
            total = 0
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    total += process.memory_full_info().pss
            peak = max(peak, total)

    threading.Thread(target=watch, daemon=True).start()
    with scratch_folder() as scratch:
        train(scratch, "criteo-light", f"data.train={data[0]}", f"data.valid={data[1]}")
    done.set()
    return peak / 2**20


def main(rounds: int) -> None:
    for form in ("text", "gzip"):
        report(
            f"Peak memory, 20M rows, {form}", peak_mib(20_000_000, form), "2M rows", peak_mib(2_000_000, form), "MiB"
        )
