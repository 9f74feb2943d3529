"""Whole commands, calls and jobs, each on a small and a ten times larger input.

`python -m benchmarks interfaces` times each kind of work in one way. `python -m benchmarks.interfaces [WORK ...]` times
it once in every way that it has. A job runs on a cluster that is up already, and has run that job before.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import interface_inputs as inputs
from benchmarks.common import criteo_files, medians, run_command, scratch_folder, seconds
from benchmarks.plain_ray import cluster_for_jobs

SIZES = (100_000, 1_000_000)
WAYS = ("command", "command with --local", "Python program", "job")


class Call(NamedTuple):
    """One use of rayrec, in a form from which each way can be made."""

    verb: str
    subject: str  # the config or the model
    settings: Mapping[str, Any] = {}  # for training
    data: Path | None = None  # for scoring
    as_frame: bool = False  # whether `data.train` is first read into a pandas frame


def frame(rows: int, models: Path) -> Call:
    return Call("train", "criteo-light", {"data.train": criteo_files(rows, "parquet")}, as_frame=True)


def delta(rows: int, models: Path) -> Call:
    return Call("train", "criteo-light", {"data.train": inputs.delta_table(rows), "data.where": "day >= 2 and I2 > 1"})


def joined(rows: int, models: Path) -> Call:
    folder = inputs.impressions_and_items(rows)
    return Call("train", str(folder / "config.yaml"))


def sequential(rows: int, models: Path) -> Call:
    settings = {"data.train": inputs.events(rows // 5), "train.epochs": 1, "model.dim": 64}
    return Call("train", "amazon-sequential", settings)


def retrieval(rows: int, models: Path) -> Call:
    settings = {"data.train": inputs.events(rows // 5), "train.epochs": 1, "model.dim": 64}
    return Call("train", "gowalla-retrieval", settings)


def embed(rows: int, models: Path) -> Call:
    return Call("embed", trained(sequential(SIZES[0], models), models / "sequential"), data=inputs.events(rows))


def predict(rows: int, models: Path) -> Call:
    clicks = Call("train", "criteo-light", {"data.train": criteo_files(SIZES[0])})
    return Call("predict", trained(clicks, models / "clicks"), data=criteo_files(rows))


class Work(NamedTuple):
    title: str  # with a place for the number of rows
    call: Callable[[int, Path], Call]
    usual_way: str
    divisor: int = 1  # of SIZES, for the title


WORK = {
    "frame": Work("`train` on a pandas frame of {} rows", frame, "Python program"),
    "delta": Work("`train` on a Delta table of {} rows, with a filter", delta, "command"),
    "join": Work("`train` on {} rows that are joined to a side table", joined, "job"),
    "sequential": Work("An epoch of SASRec on {} events", sequential, "command with --local", 5),
    "retrieval": Work("An epoch of two towers on {} events", retrieval, "command with --local", 5),
    "embed": Work("`embed` of the users in {} events", embed, "Python program"),
    "predict": Work("`predict` of {} raw rows", predict, "command"),
}


def trained(call: Call, folder: Path) -> str:
    if not folder.exists():
        run_command(arguments_of(call, "command with --local", folder))
    return str(folder)


def arguments_of(call: Call, way: str, out: Path) -> list[object]:
    """The arguments of Python that make the call in this way, with its run folder or its output at `out`."""
    settings = {key: str(value) if isinstance(value, Path) else value for key, value in call.settings.items()}
    if call.data:
        words = [call.data, "-o", f"{out}.parquet"]
        in_python = f"{str(call.data)!r}, '{out}.parquet'"
    else:
        settings["run.dir"] = str(out)
        words = [f"{key}={value}" for key, value in settings.items()]
        in_python = repr(settings)
        if call.as_frame:
            in_python += f" | {{'data.train': __import__('pandas').read_parquet({settings['data.train']!r})}}"
    if way == "Python program":
        return ["-c", f"import rayrec; rayrec.{call.verb}({call.subject!r}, {in_python})"]
    if way == "job":
        return ["-m", "rayrec", "submit", call.verb, call.subject, *words]
    return ["-m", "rayrec", call.verb, call.subject, *words, *(["--local"] if way.endswith("--local") else [])]


def seconds_of(call: Call, way: str, variables: Mapping[str, str]) -> float:
    with scratch_folder() as scratch:
        return seconds(lambda: run_command(arguments_of(call, way, scratch / "out"), **variables))


def measure(work: Work, way: str, rounds: int, models: Path) -> None:
    calls = {f"{rows // work.divisor:,}": work.call(rows, models) for rows in SIZES}
    with ExitStack() as stack:
        variables = {}
        if way == "job":
            variables = stack.enter_context(cluster_for_jobs())
            seconds_of(next(iter(calls.values())), way, variables)  # the first job compiles the kernels that it ships
        times = medians({rows: partial(seconds_of, call, way, variables) for rows, call in calls.items()}, rounds)
    for rows, taken in times.items():
        print(f"| {work.title.format(rows)}, whole {way} | {taken:.1f} s | | |", flush=True)


def main(rounds: int) -> None:
    with scratch_folder() as models:
        for work in WORK.values():
            measure(work, work.usual_way, rounds, models)
    usage = medians({"help": partial(seconds, partial(run_command, ["-m", "rayrec", "--help"]))}, rounds)
    print(f"| `rayrec --help` | {usage['help']:.2f} s | | |")


if __name__ == "__main__":
    with scratch_folder() as folder:
        for name in sys.argv[1:] or WORK:
            for each_way in ["Python program"] if name == "frame" else WAYS:
                measure(WORK[name], each_way, 1, folder)
