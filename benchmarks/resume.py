"""The time from the command to the first step, resuming at 90% of an epoch against 10%."""

from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.common import criteo_files, medians, report, scratch_folder, train

ROWS = 4_000_000


def run(folder: Path, form: str, steps: int, *flags: str) -> float:
    settings = [f"data.train={criteo_files(ROWS, form)}", "features.sparse.rows=10007", f"train.max_steps={steps}"]
    return train(folder, "criteo-light", *settings, *flags)["to_first_step"]


def resumer(folder: Path, form: str, share: float) -> partial[float]:
    steps = count(int(share * ROWS / 2048))
    run(folder, form, next(steps), "--local")
    return partial(lambda: run(folder, form, next(steps)))


def main(rounds: int) -> None:
    for form in ("text", "parquet", "gzip"):
        with scratch_folder() as scratch:
            found = medians({str(share): resumer(scratch / str(share), form, share) for share in (0.9, 0.1)}, rounds)
        report(f"Resume at 90% of an epoch, {form}", found["0.9"], "at 10%", found["0.1"], "s")
