"""Training from a real S3 server with 25 ms added to each request, against the same files on disk; and an outage."""

import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import criteo_files, medians, report, run_command, scratch_folder, train
from benchmarks.s3_server import S3Server, s3_server
from rayrec.storage import Location

ROWS = 1_500_000
OUTAGE_ROWS = 300_000
OUTAGE_SECONDS = 60


def upload(server: S3Server, folder: Path) -> str:
    """Copy a folder of files to the bucket, and return its URI."""
    uri = server.uri(folder.name)
    for file in folder.iterdir():
        (Location.of(uri) / file.name).write(file.read_bytes())
    return uri


def rate(data: object, digests: set[str]) -> float:
    """The rows a second of one epoch on Ray, once it is under way. The run's digest is added to `digests`."""
    with scratch_folder() as scratch:
        result = train(scratch / "run", "criteo-light", f"data.train={data}", "cache.use=false")
    digests.add(result["digest"])
    return result["steady"]


def rates(rounds: int, forms: tuple[str, ...] = ("parquet", "text")) -> None:
    with s3_server() as server:
        for form in forms:
            folder = criteo_files(ROWS, form)
            digests: set[str] = set()
            inputs = {"s3": upload(server, folder), "disk": folder}
            found = medians({name: partial(rate, data, digests) for name, data in inputs.items()}, rounds)
            if len(digests) != 1:
                raise RuntimeError(f"The runs on {form} have different digests: {digests}")
            report(f"Training on {form} from S3, 25 ms a request", found["s3"], "from disk", found["disk"], "rows/s")


def _train_briefly(data: object, folder: Location, *options: str) -> dict[str, Any]:
    """One epoch in many small blocks, with checkpoints, so that an outage meets both reads and writes."""
    settings = ["data.block_mb=2", "checkpoint.every=40", "cache.use=false", "features.sparse.rows=1000", *options]
    run_command(["-m", "rayrec", "train", "criteo-light", f"data.train={data}", f"run.dir={folder}", *settings])
    return json.loads((folder / "result.json").read())


@contextmanager
def _outage_at_first_checkpoint(server: S3Server, folder: Location) -> Iterator[None]:
    has_ended = False

    def watch() -> None:
        while not has_ended and not (folder / "checkpoints").children():
            time.sleep(0.1)
        server.proxy.fail_for(0 if has_ended else OUTAGE_SECONDS)

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield
        finally:
            has_ended = True
        watching.result()


def outage() -> None:
    """Train with the data and the run folder in the bucket, which answers only 503 for a minute."""
    data = criteo_files(OUTAGE_ROWS)
    with s3_server() as server, scratch_folder() as scratch:
        unbroken = _train_briefly(data, Location.of(scratch / "run"), "--local")
        folder = Location.of(server.uri("run"))
        with _outage_at_first_checkpoint(server, folder):
            broken = _train_briefly(upload(server, data), folder)
        refused = server.proxy.num_refused
    if not refused or broken["resumed_from"] or broken["digest"] != unbroken["digest"]:
        raise RuntimeError(f"After {refused} refused requests, the run gave {broken} and not {unbroken}.")
    print(f"| {OUTAGE_SECONDS} s of 503s in mid-run | {refused:,} requests refused | unbroken run | same digest |")


def main(rounds: int) -> None:
    rates(rounds)
    outage()


if __name__ == "__main__":  # one round of a single part: parquet, text or outage
    if sys.argv[1] == "outage":
        outage()
    else:
        rates(1, (sys.argv[1],))
