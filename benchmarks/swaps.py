"""A server's latency and memory over 100 swaps under load, against the same server when calm.

The server has one core, and wrk another. One server makes all the swaps, and each round is a calm spell and then its
share of them. Of every ten swaps, one is to a model that is large enough to be copied and mapped. Each swap is asked
for as soon as the last one is reported, so the server is loading a model all the time.
"""

import os
import statistics
import sys
import time
from pathlib import Path
from typing import IO

import psutil

from benchmarks.common import scratch_folder
from benchmarks.traffic import Traffic, click_model, server

SWAPS = 100
CALM_SECONDS = 5
_SETTLING_SECONDS = 0.5
_SMALL_ROWS, _LARGE_ROWS = 4000, 45_000  # 7 MB and 84 MB


def holdings(process: psutil.Process, folder: Path) -> dict[str, float]:
    """What the server holds of all that a swap could leak."""
    time.sleep(_SETTLING_SECONDS)
    return {
        "MB of memory": process.memory_info().rss / 1e6,
        "mapped files": sum("rayrec-models" in mapping.path for mapping in process.memory_maps(grouped=False)),
        "descriptors": process.num_fds(),
        "copies": len(list(folder.glob("rayrec-models-*/*"))),
    }


def swap(link: Path, model: Path, messages: IO[str]) -> float:
    """Point the link at a model, and return the seconds until the server reports the swap."""
    link.with_name("next").symlink_to(model)
    link.with_name("next").replace(link)
    asked = time.perf_counter()
    if not (said := messages.readline()).startswith("Swapped"):
        raise RuntimeError(f"The server did not swap: {said}")
    return time.perf_counter() - asked


def print_row(what: str, now: float, other: str, then: float, digits: int = 0) -> None:
    print(f"| {what} | {now:,.{digits}f} | {other}: {then:,.{digits}f} | {now / then:.2f}x |", flush=True)


def main(rounds: int, swaps: int = SWAPS) -> None:
    large, small = click_model(_LARGE_ROWS), [click_model(_SMALL_ROWS, seed) for seed in (0, 1)]
    models = [small[number % 2] if number % 10 else large for number in range(1, swaps + 1)]
    cores = sorted(os.sched_getaffinity(0))
    on_first_core, on_last_core = (["taskset", "-c", str(core)] for core in (cores[0], cores[-1]))
    calm, swapping, waits = [], [], []
    with scratch_folder() as folder:
        link = folder / "production"
        link.symlink_to(large)
        prefix = ["env", f"TMPDIR={folder}", *on_first_core]
        with server(link, "--poll-seconds", 0.05, prefix=prefix) as (process, url):
            assert process.stderr
            Traffic(url, folder, 2, prefix=on_last_core).wait()
            before = holdings(psutil.Process(process.pid), folder)
            for number in range(rounds):
                calm.append(Traffic(url, folder, CALM_SECONDS, prefix=on_last_core).wait())
                traffic = Traffic(url, folder, 3600, prefix=on_last_core)
                try:
                    for model in models[number * swaps // rounds : (number + 1) * swaps // rounds]:
                        waits.append(swap(link, model, process.stderr))
                finally:
                    swapping.append(traffic.stop())
                print(f"  calm: {calm[-1]}\n  swapping: {swapping[-1]}", file=sys.stderr, flush=True)
                time.sleep(_SETTLING_SECONDS)  # for the last model to be freed
            after = holdings(psutil.Process(process.pid), folder)

    # The worst round's percentile is at least that of all the swaps together.
    worst_p99, calm_p99 = max(each.p99_ms for each in swapping), statistics.median(each.p99_ms for each in calm)
    print_row(f"99th percentile over {swaps} swaps, ms", worst_p99, "calm", calm_p99, 1)
    rate, calm_rate = (statistics.median(each.per_second for each in spells) for spells in (swapping, calm))
    print_row("Requests a second meanwhile", rate, "calm", calm_rate)
    for name in before:
        print_row(f"After the swaps: {name}", after[name], "before", before[name])
    print(f"| Failed requests | {sum(each.failed for each in calm + swapping)} | | |")
    print(f"| The slowest swap | {max(waits):.1f} s | | |", flush=True)


if __name__ == "__main__":
    main(1, *map(int, sys.argv[1:]))
