"""Making a run independent of the order and the compression of its training files.

What is found and written lies in `prepared/order-KEY`, so that later starts and a sweep's trials use it again.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from uuid import uuid4

from pydantic import BaseModel

from rayrec.data.config import DataConfig
from rayrec.data.digest import digest
from rayrec.data.external_shuffle import read_shuffled, write_shuffled
from rayrec.data.order_survey import needs_survey, survey
from rayrec.data.preparation import RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.rows import BadRow
from rayrec.data.source import Source, SplitSize
from rayrec.data.stored_rows import Extent, make_private
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.training.caching import input_keys
from rayrec.training.plan import Plan

PREFIX = "order-"
_RECORD = "order.json"


class _Order(BaseModel):
    """The stored result of a survey, which says how a source is to be read."""

    sizes: list[SplitSize]
    """The true sizes of the splits whose readers could only estimate them."""
    copy_name: str | None = None
    """The folder of the shuffled copy, if there is one. Trials may write side by side, so each picks its own name."""
    extents: list[Extent] = []
    bad_rows: list[BadRow] = []


def evenly_ordered(plan: Plan, root: Location, run: RunWork, note: Callable[[str], None], is_shared: bool) -> Plan:
    """The plan with true sizes for its training sources, and shuffled copies of those that need one.

    Unless `root` is shared with other trials, the copies that this plan does not read are deleted.
    """
    if plan.config.data.order != "even":
        return plan
    sources = dict(plan.sources)
    surveyed = [name for name in plan.source_keys("train").values() if needs_survey(sources[name])]
    folders = {name: root / _folder_name(sources[name], plan) for name in surveyed}
    if not is_shared:
        delete_all(root, keep=folders.values())
    for name, folder in folders.items():
        source = sources[name]
        # A task may have shrunk the source's blocks because its rows grow when encoded. In a copy they have grown.
        config = source.config.model_copy(update={"block_mb": plan.config.data.block_mb})
        order = _stored_order(folder)
        if order is None:
            make_private(root)
            order = _find_order(source, plan.bytes_per_input_byte[name], config, folder, run, note)
        if order.copy_name:
            sources[name] = read_shuffled(source, config, folder / order.copy_name, order.extents, order.bad_rows)
        else:
            sources[name] = _measured(source, order)
    return replace(plan, sources=sources)


def delete_all(root: Location, keep: Collection[Location] = ()) -> None:
    """Delete the surveys and shuffled copies in `root`, but for the folders in `keep`."""
    for folder in root.children():
        if folder.name.startswith(PREFIX) and folder not in keep:
            folder.delete()


def delete_unfinished_copies(folder: Location) -> None:
    """Keep only what the record in `folder` names. No other process may be at work there."""
    order = _stored_order(folder)
    if order is None:
        folder.delete()
        return
    for child in folder.children():
        if child.name not in (_RECORD, order.copy_name):
            child.delete()


def _folder_name(source: Source, plan: Plan) -> str:
    """A name that changes with whatever would change the source's survey or its shuffled copy."""
    identity: list[object] = [input_keys(source), source.selection.holdout, source.seed is None]
    if not source.is_cacheable:
        # The encoder has no key, so everything that a task is built from stands in for one.
        config = plan.config
        identity += [config.task, config.features, config.model, config.embeddings, plan.task.fitted_state]
    return PREFIX + digest(identity)


def _stored_order(folder: Location) -> _Order | None:
    """The record in `folder`, or None unless it and all the files that it names are there."""
    try:
        order = _Order.model_validate_json((folder / _RECORD).read())
    except (FileNotFoundError, ValueError):
        return None
    present = {file.name for file in (folder / order.copy_name).children()} if order.copy_name else set()
    return order if all(extent.file in present for extent in order.extents) else None


def _find_order(
    source: Source,
    bytes_per_input_byte: float,
    config: DataConfig,
    folder: Location,
    run: RunWork,
    note: Callable[[str], None],
) -> _Order:
    """Survey a source, write a shuffled copy if it needs one, and record both in `folder`."""
    surveyed = survey(source, run)
    order = _Order(sizes=surveyed.sizes)
    if not surveyed.needs_shuffling:
        (folder / _RECORD).write(order.model_dump_json().encode())
        return order
    note(f"The rows of {source.name} are not in random order, so a shuffled copy is written to {folder}.")
    source = _measured(source, order)
    copy = folder / f"copy-{uuid4().hex[:8]}"
    rejects = Rejects([source], config.max_bad_rows)
    is_in_use = False
    try:
        extents = write_shuffled(source, source.nbytes * bytes_per_input_byte, config, copy, rejects, run)
        if finished_first := _stored_order(folder):  # by another trial, with the same rows
            return finished_first
        if extents:  # without any, reading the source itself says why it has no rows
            order = _Order(sizes=surveyed.sizes, copy_name=copy.name, extents=extents, bad_rows=sorted(rejects.rows))
        (folder / _RECORD).write(order.model_dump_json().encode())
        is_in_use = bool(extents)
        return order
    finally:
        if not is_in_use:
            copy.delete()


def _measured(source: Source, order: _Order) -> Source:
    """The source with the true sizes of its splits, which may show that it is empty."""
    measured = source.with_sizes(order.sizes)
    if not measured.nbytes:
        raise UserError(f"{source.name} holds no rows.")
    return measured
