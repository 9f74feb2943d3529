"""Comparing files with a model's profile."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NotRequired

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.data.rejects import Rejects
from rayrec.data.rows import concat_rows
from rayrec.errors import UserError, did_you_mean
from rayrec.inference.files import open_files
from rayrec.inference.model import Model
from rayrec.inference.noticed import Noticed
from rayrec.inference.runner import Runner, in_this_process
from rayrec.profiles.comparison import FALSE_ALARM_RATE, Figures, compare
from rayrec.profiles.profile import Profile
from rayrec.profiles.sampling import SAMPLE_ROWS, Sampler, rows_to_score
from rayrec.profiles.values import score_arrays
from rayrec.runtime.process import computing
from rayrec.tasks.base import PredictOptions, Task


class DriftResult(Figures):
    """What `drift --json` prints."""

    rows: dict[str, int]
    """How many were `read`, `rejected` as bad, and `compared`."""
    false_alarm_rate: float
    unmatched: NotRequired[dict[str, float]]
    """By side table, the fraction of the rows whose key it lacks."""


def drift_of_files(
    snapshot: Snapshot,
    inputs: Sequence[str],
    ignored: Collection[str] = (),
    run: Runner = in_this_process,
    device: str = "auto",
) -> DriftResult:
    """Read all rows of `inputs`, and compare a bounded sample of them. What is `ignored` gets no flag."""
    task = snapshot.build_task()
    profile = _profile_of(snapshot, task)
    features = task.inputs.watched()
    ignored = _named_by(ignored, [*(feature.name for feature in features), *profile.scores])

    data = snapshot.config.data
    noticed = Noticed(sampler=Sampler(SAMPLE_ROWS))
    with open_files(task, task.inputs.purpose_for_drift(inputs, data), inputs, data) as opened:
        rejects = Rejects([opened.source], data.max_bad_rows)
        notice = partial(Noticed.of, source_bytes=opened.source.nbytes, sample_rows=SAMPLE_ROWS)
        for of_chunk in opened.results(notice, rejects, run):
            noticed.add(of_chunk)
    sample = noticed.sampler.sample()
    if sample is None:
        raise UserError(f"{', '.join(inputs)} holds no usable rows.")

    scores = {}
    if profile.scores:
        with computing():
            model = Model(snapshot, device)
            batches = model.predict_batches(rows_to_score(sample.rows, task), PredictOptions(top_k=1, exact=True))
        scores = concat_rows([score_arrays(batch) for batch in batches])
    num_rejected = len(rejects.rows) + len(opened.skipped)
    result = DriftResult(
        **compare(features, profile, sample.rows, scores, ignored),
        rows={"read": sample.num_read + num_rejected, "rejected": num_rejected, "compared": sample.num_rows},
        false_alarm_rate=FALSE_ALARM_RATE,
    )
    if noticed.unmatched.shares:
        result["unmatched"] = noticed.unmatched.shares
    return result


def _named_by(names: Collection[str], known: Sequence[str]) -> set[str]:
    """The `known` features and scores that `--ignore` names. A column stands for all that is made of it."""
    named: set[str] = set()
    for name in names:
        if not (matching := [one for one in known if one == name or one.startswith(f"{name} (")]):
            raise UserError(f"--ignore {name}: the model has no such feature or score.{did_you_mean(name, known)}")
        named.update(matching)
    return named


def _profile_of(snapshot: Snapshot, task: Task) -> Profile:
    """The model's profile, or a refusal that says why it has none."""
    if stored := snapshot.read_profile():
        return Profile.from_bytes(stored)
    if not task.inputs.watched():
        raise UserError(f"A {snapshot.config.task} model has no profile, as its task names no features to watch.")
    if not snapshot.is_model:
        raise UserError(
            f"{snapshot.folder} is a checkpoint, which has no profile. A run's model/ gets one when the run ends."
        )
    if snapshot.run_root.parent.name == "trials":
        raise UserError(f"{snapshot.run_root} is a trial, which has no profile. Its sweep's own model/ gets one.")
    raise UserError(
        f"The model in {snapshot.folder} has no profile: an earlier rayrec trained it, or its data could not be read "
        "at the end of its run. If the run still has its checkpoints and its data, repeating its `rayrec train` "
        "command adds a profile without training further. Otherwise train it again."
    )
