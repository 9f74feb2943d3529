"""The messages that rank 0 sends to the driver while it trains."""

from typing import Literal, TypedDict

from rayrec.checkpoints.history import Line


class NoteEvent(TypedDict):
    """A sentence for the user."""

    kind: Literal["note"]
    text: str


class WaitEvent(TypedDict):
    """What the workers are busy with while they make no steps."""

    kind: Literal["wait"]
    text: str


class SizeEvent(TypedDict):
    """The size of the model that the workers have built."""

    kind: Literal["size"]
    dense_weights: int
    tables: int
    table_weights: int  # without those of dynamic tables
    dynamic_tables: int  # they are among `tables`, and grow with the ids that training meets


class ProgressEvent(TypedDict):
    """How far training has come. It is sent a few times a second."""

    kind: Literal["progress"]
    done: float  # the fraction of the run, from 0 to 1
    loss: float | None
    step: int
    rows: int
    epoch: float
    time: float  # by `time.time`


class LineEvent(TypedDict):
    """A new line of metrics.jsonl, with either the training loss or the metrics of a validation."""

    kind: Literal["line"]
    line: Line


Event = NoteEvent | WaitEvent | SizeEvent | ProgressEvent | LineEvent
