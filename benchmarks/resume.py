"""The time from the command to the first step when a run resumes at 90% of an epoch, against a fresh start."""

from collections.abc import Callable
from itertools import count
from pathlib import Path

from benchmarks.common import criteo_files, medians, report, scratch_folder, train

ROWS = 2_000_000


def run(folder: Path, form: str, steps: int, *flags: str) -> float:
    settings = [f"data.train={criteo_files(ROWS, form)}", "features.sparse.rows=10007", f"train.max_steps={steps}"]
    return train(folder, "criteo-light", *settings, *flags)["to_first_step"]


def resumer(folder: Path, form: str) -> Callable[[], float]:
    steps = count(int(0.9 * ROWS / 2048))
    run(folder, form, next(steps), "--local")
    return lambda: run(folder, form, next(steps))


def fresh() -> float:
    with scratch_folder() as scratch:
        return run(scratch, "text", 1)


def main(rounds: int) -> None:
    forms = {"text": "text files", "gzip": "one gzip file"}
    with scratch_folder() as scratch:
        found = medians({form: resumer(scratch / form, form) for form in forms} | {"fresh": fresh}, rounds)
    for form, name in forms.items():
        report(f"First step of a resume at 90% of 2M rows, {name}", found[form], "a fresh start", found["fresh"], "s")
