"""Writing a model's item or query vectors as Parquet."""

from collections.abc import Sequence
from itertools import groupby

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.inference.files import Scorer
from rayrec.inference.model import Model, embedding_of_rows
from rayrec.inference.output import PARQUET, Output
from rayrec.inference.parts import PartsOutput, names_folder
from rayrec.inference.predict import PredictionResult, RowsOutput, write_rows
from rayrec.inference.protected import files_named_in
from rayrec.inference.runner import Runner
from rayrec.runtime.process import computing

_BLOCKS_PER_PART = 32


def embed_files(
    snapshot: Snapshot, inputs: Sequence[str], out: str, keep: Sequence[str], items: bool, run: Runner, device: str
) -> PredictionResult:
    """Write a vector for each row of `inputs`, a query or one of the `items`, after its id and the kept columns."""
    task = snapshot.build_task()
    score, id_columns = embedding_of_rows(task, items)
    output = RowsOutput(out, PARQUET, keep, id_columns)
    return write_rows(Scorer(snapshot, device), task, inputs, score, output, run, of_items=items)


def embed_catalogue(snapshot: Snapshot, out: str, device: str) -> PredictionResult:
    """Write the id and the vector of each item that the model knows."""
    protected = files_named_in(snapshot.config.data, snapshot.config.features)
    output = PartsOutput(out, [], protected) if names_folder(out) else Output(out, [], PARQUET, protected)
    with computing():
        tables = Model(snapshot, device).item_tables()
        if isinstance(output, Output):
            return PredictionResult(rows=output.write(tables), output=str(output.location))
        with output.drafting() as folder:
            parts = groupby(enumerate(tables), lambda pair: pair[0] // _BLOCKS_PER_PART)
            drafts = list(filter(None, (folder.write(table for _, table in part) for _, part in parts)))
            output.commit(drafts)
    return PredictionResult(rows=sum(draft.num_rows for draft in drafts), output=str(output.location))
