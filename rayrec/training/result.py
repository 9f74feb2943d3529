"""The result of a run: what `rayrec.train` returns and result.json holds."""

from typing import NamedTuple, NotRequired, TypedDict

from rayrec.data.findings import ReportedFindings
from rayrec.tasks.base import Curves, Metrics


class Timings(TypedDict):
    """Where the time went, in seconds."""

    training: float  # in the loop, over all starts of the run
    phases: dict[str, float]  # of this start, on rank 0
    first_step_at: float | None  # by `time.time`; None if this start made no step
    startup: NotRequired[float | None]  # from the command's start to the first step; the driver adds it
    total: NotRequired[float]  # of the whole command; the driver adds it


class Result(ReportedFindings):
    """The content of result.json."""

    format: int
    steps: int
    model_step: int  # whose weights became the model
    metrics: Metrics  # of that model, on the validation data
    test_metrics: NotRequired[Metrics]
    loss: float | None  # the last that was logged
    epochs: int
    stopped_early: bool
    rows: dict[str, int]  # `read`, `trained`, `rejected`, and a count for each reason to leave rows out
    digest: str  # identifies which rows each step trained on
    skipped_steps: int  # whose fp16 gradients overflowed
    workers: int
    device: str
    resumed_from: int | None
    timings: Timings
    run_dir: str


class Outcome(NamedTuple):
    """What the workers hand to the driver, which writes result.json and the report from it."""

    result: Result
    curves: Curves
