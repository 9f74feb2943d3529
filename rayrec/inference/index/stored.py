"""The files of a model's index: faiss's own, and a record that is written last.

They lie beside the model's files but are not in its manifest, so writing them can do the model no harm. The record
names the weights that it was built for, and counts for no others.
"""

import json
import re
from typing import NamedTuple, TypedDict, cast

from rayrec.checkpoints.manifest import Damaged, checksum
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.data.digest import digest
from rayrec.data.joins import joins
from rayrec.inference.index.effort import PROMISED_RECALL
from rayrec.inference.index.quantized import Effort, QuantizedIndex, has_library
from rayrec.storage import Location
from rayrec.tasks.base import Task
from rayrec.tasks.catalogue.approximate import MEASURED_DEPTH

INDEXED_FROM = 100_000
"""A catalogue of fewer items is always searched exactly."""
RECORD = "index.json"
FORMAT = 1
_INDEX_FILE = re.compile(r"index-[0-9a-f]{16}\.faiss")
INSTALL = "In rayrec's folder, run: pip install '.[index]'"


class IndexReport(TypedDict):
    """What was measured when an index was built."""

    items: int
    recall: float
    """The share of the exact top 100 that it found."""
    queries: int
    """How many real queries that is the mean of."""
    score_error: float | None
    """If scores are probabilities: the median of their relative error."""
    cells: int
    shortlist: int
    used: bool
    """False if no effort gave enough recall, so that search stays exact."""


class _Record(TypedDict):
    format: int
    model: str
    report: IndexReport
    file_checksum: str | None


class StoredIndex(NamedTuple):
    """What a model has by way of an index."""

    quantized: QuantizedIndex | None = None
    report: IndexReport | None = None
    why_exact: str | None = None
    """A note for the user, if a large catalogue has to be searched exactly."""


def model_key(snapshot: Snapshot, task: Task) -> str:
    """A digest of all that the item vectors depend on. Of side tables, that is only what the task has made of them."""
    state = {key: array for key, array in task.fitted_state.items() if not key.startswith(joins.STATE_KEY)}
    files = snapshot.manifest["files"].values()
    return digest(sorted(entry["checksum"] for entry in files if entry["role"] == "weights"), state)


def find_index(snapshot: Snapshot, task: Task, read: bool = True) -> StoredIndex:
    """The index of a model, if it has one that can be used here. Without `read`, only what is known of it."""
    recommender = task.recommender()
    if recommender is None or recommender.num_items < INDEXED_FROM:
        return StoredIndex()
    record = _read_record(snapshot, task)
    exact = f"Searching all {recommender.num_items:,} items exactly"
    if record and not record["report"]["used"]:
        return StoredIndex(None, record["report"], describe(record["report"]))
    command = f"rayrec index {snapshot.folder}"
    if snapshot.replaced_state:
        command += " (with the same --set)"
    if not has_library():
        then = "" if record else f", and then: {command}"
        return StoredIndex(why_exact=f"{exact}, as an approximate index needs faiss. {INSTALL}{then}")
    if record is None:
        return StoredIndex(why_exact=f"{exact}. For an approximate index, run: {command}")
    report = record["report"]
    if not read:
        return StoredIndex(None, report)
    file = _index_file(snapshot, record)
    try:
        content = file.read()
    except FileNotFoundError:
        raise _damaged(snapshot, file) from None
    if checksum(content) != record["file_checksum"]:
        raise _damaged(snapshot, file)
    return StoredIndex(QuantizedIndex.from_bytes(content, Effort(report["cells"], report["shortlist"])), report)


def write_index(snapshot: Snapshot, task: Task, index: QuantizedIndex, report: IndexReport) -> None:
    """Store an index. At every moment the model has its earlier one, if any, or the whole new one."""
    record = _Record(format=FORMAT, model=model_key(snapshot, task), report=report, file_checksum=None)
    if report["used"]:
        content = index.to_bytes()
        record["file_checksum"] = checksum(content)
        _index_file(snapshot, record).write(content)
        snapshot.folder.sync()
    (snapshot.folder / RECORD).write_json({**record, "checksum": _record_checksum(record)})
    _delete_index_files(snapshot, but=_index_file(snapshot, record))


def delete_stale_index(snapshot: Snapshot, task: Task) -> None:
    """Delete an index that was built for other weights, as when a run has trained on."""
    if (snapshot.folder / RECORD).exists() and _read_record(snapshot, task) is None:
        (snapshot.folder / RECORD).delete()
        _delete_index_files(snapshot)


def describe(report: IndexReport) -> str:
    """What was measured, as a sentence or two."""
    found = f"{report['recall']:.1%} of the exact top {MEASURED_DEPTH} for {report['queries']:,} real queries"
    if not report["used"]:
        return (
            f"Search among the {report['items']:,} items stays exact: at its highest effort, an index found {found}, "
            f"which is not safely above {PROMISED_RECALL:.0%}."
        )
    text = f"The index of {report['items']:,} items finds {found}."
    if report["score_error"] is not None:
        text += f" Its scores are typically within {report['score_error']:.1%} of the exact ones."
    return text


def _read_record(snapshot: Snapshot, task: Task) -> _Record | None:
    """The record, unless there is none for these weights in a format that this rayrec reads. Raises Damaged."""
    file = snapshot.folder / RECORD
    try:
        record = file.read_json()
        if record["format"] != FORMAT:
            return None
        is_intact = record.pop("checksum") == _record_checksum(record)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        is_intact = False
    if not is_intact:
        raise _damaged(snapshot, file)
    return cast(_Record, record) if record["model"] == model_key(snapshot, task) else None


def _record_checksum(record: _Record) -> str:
    return checksum(json.dumps(record, sort_keys=True).encode())


def _index_file(snapshot: Snapshot, record: _Record) -> Location:
    return snapshot.folder / f"index-{record['file_checksum']}.faiss"


def _delete_index_files(snapshot: Snapshot, but: Location | None = None) -> None:
    for file in snapshot.folder.children():
        if file != but and _INDEX_FILE.fullmatch(file.draft_of or file.name):
            file.delete()


def _damaged(snapshot: Snapshot, file: Location) -> Damaged:
    return Damaged(f"{file} is missing or damaged. To build the index again, run: rayrec index {snapshot.folder}")
