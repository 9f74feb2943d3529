"""The profile that a run stores with its model, made once the last step is done."""

from collections.abc import Callable

from rayrec.data.rows import Rows, concat_rows, count_rows, slice_rows
from rayrec.distributed.agreement import on_rank_zero
from rayrec.errors import UserError
from rayrec.profiles.building import Sample, build_profile
from rayrec.profiles.sampling import rows_to_score, sample_of_source
from rayrec.profiles.values import score_arrays
from rayrec.runtime.network import uncompiled
from rayrec.tasks.base import PredictOptions
from rayrec.tasks.network import Network
from rayrec.training.evaluation import scoring
from rayrec.training.plan import Plan


def profile_of_run(plan: Plan, network: Network, note: Callable[[str], None]) -> bytes | None:
    """The profile of the main source's rows and of their scores by `network`. All ranks call this, and rank 0 gets it.

    It is made of the inputs and not of the batches, so neither the number of workers nor a resume changes it.
    """
    task, group = plan.task, network.group
    features = task.inputs.watched()
    if not features:
        return None
    samples: list[Sample] = []

    def read_samples() -> list[Rows]:
        samples.extend(_samples(plan))
        return [rows_to_score(sample.rows, task) for sample in samples] if task.gives_scores else []

    try:
        to_score = on_rank_zero(group, read_samples)
    except (UserError, OSError) as error:  # the weights are worth more than their profile
        note(why_no_profile(error))
        return None
    # Scoring is a collective, so every rank scores the same rows.
    scores = [_scores(plan, network, rows) for rows in to_score]
    if not samples:
        return None
    for place, of_sample in enumerate(scores):
        samples[place] = samples[place]._replace(scores=of_sample)
    return build_profile(features, *samples).to_bytes()


def why_no_profile(error: Exception) -> str:
    return f"The model gets no profile for `rayrec drift`, as its data could not be read again: {error}"


def _scores(plan: Plan, network: Network, rows: Rows) -> Rows:
    network = uncompiled(network, plan.config, plan.task)  # compiling for these few batches would take longer
    size = plan.config.eval.batch_size
    batches = [slice_rows(rows, start, start + size) for start in range(0, count_rows(rows), size)]
    with scoring(network):
        return concat_rows([score_arrays(plan.task.predict(network, one, PredictOptions(top_k=1))) for one in batches])


def _samples(plan: Plan) -> list[Sample]:
    """A sample of the training rows, and then one of any held-out rows."""
    main = plan.config.data.main or ""
    readable = plan.unshuffled if plan.task.inputs.encodes_again_for_profile else plan.sources
    by_role = {source.role: source for source in readable.values() if source.mix_name == main}
    sources = plan.task.inputs.profiled_sources(by_role, plan.config.data)
    trained = sample_of_source(sources.trained)
    held_out = sample_of_source(sources.held_out) if trained and sources.held_out else None
    return [sample for sample in (trained, held_out) if sample]
