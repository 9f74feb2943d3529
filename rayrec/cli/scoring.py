"""Commands that read files with a model or with its features."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from rayrec.cli.options import Address, AsJson, ConfigName, Data, Local, ModelName, Out, Sets
from rayrec.errors import UserError

if TYPE_CHECKING:
    from rayrec.data.config import DataConfig
    from rayrec.data.preparing import Work
    from rayrec.data.source import Source
    from rayrec.inference.files import Runner
    from rayrec.training.snapshot import Snapshot

_HOW_TO_READ = ("data.", "features.layout=", "features.items=", "features.events.")
LARGE_INPUT_BYTES = 4 * 2**30  # from here on, starting Ray costs little beside the work


def evaluate(
    model: ModelName,
    data: Data,
    as_json: AsJson = False,
    sets: Sets = None,
    local: Local = False,
    address: Address = None,
) -> None:
    """Print a model's metrics on labelled rows."""
    from rayrec.inference.files import evaluate_files
    from rayrec.training.monitor import format_metrics

    snapshot, data_config = _open(model, sets)
    result = evaluate_files(snapshot, data, data_config, _runner(local, address, snapshot))
    rows = f"rows {result['rows']['read']:,}" + (f"  rejected {n:,}" if (n := result["rows"]["rejected"]) else "")
    print(json.dumps(result) if as_json else f"{format_metrics(result['metrics'])}  {rows}")


def predict(
    model: ModelName,
    data: Data,
    out: Out,
    keep: Annotated[list[str] | None, Option(metavar="COLUMNS", help="Input columns to copy, with commas.")] = None,
    top_k: Annotated[int | None, Option(metavar="K", help="Items for each session; by default 20.")] = None,
    exclude_seen: Annotated[bool, Option("--exclude-seen", help="Leave out a session's own items.")] = False,
    sets: Sets = None,
    local: Local = False,
    address: Address = None,
) -> None:
    """Score rows into a .parquet or .csv file, one row for each input row, in order."""
    from rayrec.inference.files import predict_files
    from rayrec.tasks.base import PredictOptions

    snapshot, data_config = _open(model, sets)
    kept = [name.strip() for names in keep or [] for name in names.split(",") if name.strip()]
    num_rows, where = predict_files(
        snapshot, data, out, kept, PredictOptions(top_k, exclude_seen), data_config, _runner(local, address, snapshot)
    )
    print(f"{num_rows:,} rows in {where}")


def encode(
    config: ConfigName, data: Data, out: Out, sets: Sets = None, local: Local = False, address: Address = None
) -> None:
    """Write rows as the model sees them: label, dense and ids."""
    from rayrec.inference.files import encode_files
    from rayrec.training.config_file import load_config

    num_rows, where = encode_files(load_config(config, sets or []), data, out, _runner(local, address))
    print(f"{num_rows:,} rows in {where}")


def _open(model: str, sets: list[str] | None) -> tuple[Snapshot, DataConfig]:
    from rayrec.training.config_file import load_config
    from rayrec.training.run_folder import find_model

    if fixed := [text for text in sets or [] if not text.startswith(_HOW_TO_READ)]:
        raise UserError(f"Only data.* and the layout of sessions can change for a trained model, not {fixed[0]}.")
    snapshot = find_model(model)
    config = load_config(snapshot.config, sets or [])
    return replace(snapshot, manifest=snapshot.manifest | {"config": config.as_dict()}), config.data


def _runner(local: bool, address: str | None, model: Snapshot | None = None) -> Runner:
    def run(work: Sequence[Work], source: Source) -> Iterator[Any]:
        large = source.nbytes > LARGE_INPUT_BYTES and len(work) > 1
        if local or not (address or os.environ.get("RAY_ADDRESS") or large):
            from rayrec.data.preparing import run_here

            return run_here(work)
        from rayrec.cluster.scoring import run_on_ray

        return run_on_ray(address, work, source, model)

    return run
