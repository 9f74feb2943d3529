"""The same run through each way of starting it, on a small and a ten times larger input."""

import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.common import criteo_files, run_command, scratch_folder, seconds, train


def main(rounds: int) -> None:
    """Whole commands, once each. A job runs on a cluster that is already up."""

    def in_python(files: Path, folder: Path) -> None:
        settings = {"data.train": str(files), "run.dir": str(folder)}
        run_command(["-c", f"import rayrec; rayrec.train('criteo-light', {settings})"])

    def as_a_job(files: Path, folder: Path) -> None:
        run_command(["-m", "rayrec", "submit", "train", "criteo-light", f"data.train={files}", f"run.dir={folder}"])

    def on_the_command_line(files: Path, folder: Path, *flags: str) -> None:
        train(folder, "criteo-light", f"data.train={files}", *flags)

    def each_size(name: str, way: Callable[[Path, Path], None]) -> None:
        with scratch_folder() as scratch:
            times = [seconds(partial(way, criteo_files(rows), scratch / str(rows))) for rows in (200_000, 2_000_000)]
        print(f"| {name} | {times[0]:.1f} s for 200,000 rows | {times[1]:.1f} s for 2,000,000 | |", flush=True)

    criteo_files(200_000), criteo_files(2_000_000)
    each_size("`train --local`", lambda files, folder: on_the_command_line(files, folder, "--local"))
    each_size("`train`", on_the_command_line)
    each_size("`rayrec.train`", in_python)
    ray = shutil.which("ray", path=Path(sys.executable).parent)
    run_command([ray, "get-auth-token", "--generate"])
    run_command([ray, "start", "--head", "--disable-usage-stats"])
    try:
        time.sleep(3)  # the Jobs API takes no job until its agent is up
        each_size("`submit train`", as_a_job)
    finally:
        run_command([ray, "stop"])
    quickest = min(seconds(partial(run_command, ["-m", "rayrec", "--help"])) for _ in range(5))
    print(f"| `rayrec --help` | {quickest:.2f} s | | |")
