"""A sequence-to-sequence model's part in `rayrec check`."""

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile, find_files
from rayrec.data.formats.registry import format_of
from rayrec.errors import UserError
from rayrec.inspection.wording import in_bytes
from rayrec.storage import Location
from rayrec.tasks.checks import TaskChecks
from rayrec.tasks.seq2seq.inputs import TextInputs

_MAX_SENTENCE_BYTES = 2**27  # files of sentences are read whole when they are opened


class TextChecks(TaskChecks):
    """Samples parallel corpora, whose files come in pairs."""

    inputs: TextInputs

    def find_files(self, name: str) -> list[InputFile]:
        """The files of an input. Of a parallel corpus these are the source side's, which find their partners."""
        features = self.inputs.features
        is_prefix = not Location.of(name).exists() and "*" not in name
        try:
            files = find_files(f"{name}.{features.source}*" if is_prefix else name)
        except UserError:  # opening it says more
            return []
        return [file for file in files if features.target not in _endings(file)] or files

    def reason_to_skip(self, chosen: list[InputFile], data: DataConfig) -> str | None:
        size = sum(file.size for file in chosen)
        if size <= _MAX_SENTENCE_BYTES or {"csv", "tsv"} & _endings(chosen[0]):
            return None
        if format_of(chosen[0], {}, data) != "text":
            return None
        return f"to line up {in_bytes(size)} of sentences takes a pass over them"


def _endings(file: InputFile) -> set[str]:
    return set(file.location.name.split(".")[1:])
