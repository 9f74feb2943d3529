"""The places that an output must not be written to, because that would destroy work or change an input."""

import os
from collections.abc import Iterable
from contextlib import suppress

from rayrec.checkpoints.manifest import MANIFEST
from rayrec.checkpoints.run_folder import is_identity
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.config.input_names import resolved, would_read
from rayrec.config.loading import flatten
from rayrec.data.files import find_files
from rayrec.errors import UserError
from rayrec.settings import Settings, as_list
from rayrec.storage import Location, is_uri

# What rayrec writes, or empties, in the folder of a run or a sweep.
_RUN_ENTRIES = {
    *("run.json", "config.yaml", "result.json", "report.html", "metrics.jsonl", "rejected.jsonl", "mlflow.json"),
    *("model", "checkpoints", "prepared", "sweep.json", "best.yaml", "trials", "trials.csv", "trial.json"),
}


def files_named_in(*sections: Settings) -> list[str]:
    """The files, folders and globs that these sections of a config read, such as data and vocabularies."""
    names = []
    for section in sections:
        for _, value in flatten(section.model_dump(mode="json")):
            texts = [member for member in as_list(value) if isinstance(member, str)]
            names += [text for text in texts if (os.path.isabs(text) and text.strip("/")) or is_uri(text)]
    return names


def check_is_no_input(output: Location, inputs: Iterable[str]) -> None:
    """Refuse an output that one of `inputs` stands for, or would once it is written."""
    for name in inputs:
        source = Location.of(name)
        if source.root != output.root:
            continue
        if output.is_same_file(source) or _is_among_files(output, name):
            raise UserError(f"{output} is input of this command or of the model's training. Write somewhere else.")
        if would_read(source, output):
            raise UserError(f"{output} would from then on be read as a part of {name}. Write somewhere else.")


def check_is_no_stored_work(output: Location) -> None:
    """Refuse an output among the files of any run, sweep or model."""
    entry = resolved(output)
    with suppress(OSError):  # one may be allowed to write where one may not read
        if _is_snapshot(entry.parent):
            raise UserError(f"{entry.parent} holds a model, and nothing else belongs there. Write somewhere else.")
    while entry.name:
        with suppress(OSError):
            if entry.name in _RUN_ENTRIES and _is_run_folder(entry.parent):
                raise UserError(f"{entry} belongs to the run in {entry.parent}. Write somewhere else.")
        entry = entry.parent


def _is_among_files(output: Location, name: str) -> bool:
    """Whether the input `name` leads to the output, as through a link or a list of files."""
    try:
        return output.exists() and any(output.is_same_file(file.location) for file in find_files(name))
    except (UserError, OSError):  # the training data may be gone
        return False


def _is_run_folder(folder: Location) -> bool:
    return is_identity(folder / "run.json") or is_identity(folder / "sweep.json")


def _is_snapshot(folder: Location) -> bool:
    try:
        return (folder / MANIFEST).exists() and bool(Snapshot.open(folder))
    except UserError:
        return False
